package cli

import (
	"errors"
	"fmt"
	"slices"

	"lockstep/internal/config"
	"lockstep/internal/pair"
	"lockstep/internal/relay"
)

// relayed is pipelineOf for a source in Kafka. The Pair only carries the settings, for relayOf.
func relayed(command string, settings config.Config) (*pair.Pair, error) {
	if !slices.Contains([]string{"check", "run", "wait", "status", "resync", "drop"}, command) {
		return nil, fmt.Errorf("%s needs a PostgreSQL source", command)
	}
	if settings.Conflicts.Given() {
		return nil, errors.New("--on-conflict, --both-ways and --interleave-sequences need a PostgreSQL source")
	}
	_, err := relay.New(settings)
	return &pair.Pair{Config: settings}, err
}

// relayOf returns nil for a pipeline from PostgreSQL.
func relayOf(p *pair.Pair) *relay.Relay {
	if !relay.Handles(p.Source) {
		return nil
	}
	r, _ := relay.New(p.Config) // relayed has seen to errors
	return r
}
