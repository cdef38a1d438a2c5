package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"lockstep/internal/config"
	"lockstep/internal/feed"
	"lockstep/internal/pair"
	"lockstep/internal/relay"
)

// sending are the settings that only a target of messages has.
var sending = []string{"property", "slot", "publication", "no-copy", "on-gap"}

// pipelineOf checks the settings of a command. For a target of messages the Pair only carries them, for feedOf.
func pipelineOf(command string, settings config.Config) (*pair.Pair, error) {
	if relay.Handles(settings.Source) {
		return relayed(command, settings)
	}
	if !feed.Handles(settings.Target) {
		if settings.Given() {
			return nil, errors.New("--property, --slot, --publication, --no-copy and --on-gap do not go with a PostgreSQL target")
		}
		return pair.New(settings)
	}
	if settings.Conflicts.Given() {
		return nil, errors.New("--on-conflict, --both-ways and --interleave-sequences need a PostgreSQL target")
	}
	if !slices.Contains([]string{"check", "run", "wait", "status", "resync", "drop"}, command) {
		return nil, fmt.Errorf("%s needs a PostgreSQL target", command)
	}
	_, err := feed.New(settings, nil)
	return &pair.Pair{Config: settings}, err
}

// feedOf returns nil for a pipeline to PostgreSQL.
func feedOf(p *pair.Pair) *feed.Feed {
	if !feed.Handles(p.Target) {
		return nil
	}
	f, _ := feed.New(p.Config, nil) // pipelineOf has seen to errors
	return f
}

// driver is a pipeline to any target.
type driver interface {
	Check(context.Context) (pair.Report, error)
	Run(ctx context.Context, untilCaughtUp bool) error
	Resync(context.Context, pair.Confirm) error
}

func driverOf(p *pair.Pair) driver {
	if r := relayOf(p); r != nil {
		return r
	}
	if f := feedOf(p); f != nil {
		return f
	}
	return p
}

// flow is a pipeline to any target, or a built-in subscription.
type flow interface {
	Wait(context.Context) error
	Drop(ctx context.Context, unfence bool, confirm pair.Confirm) ([]string, error)
}

func flowOf(p *pair.Pair) flow {
	if r := relayOf(p); r != nil {
		return r
	}
	if f := feedOf(p); f != nil {
		return f
	}
	return subject(p)
}
