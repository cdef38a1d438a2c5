package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
)

// backlog makes changes while both contenders are down, so that both read the
// very same WAL, and then times each from its start until the last row shows.
func (l *lab) backlog(ctx context.Context, w workload, r *result) error {
	sourceTemplate, err := l.load(ctx, l.source, w.setup)
	if err != nil {
		return err
	}
	targetTemplate, err := l.load(ctx, l.target, w.setup)
	if err != nil {
		return err
	}
	for run := range l.runs {
		source, err := l.clone(ctx, l.source, sourceTemplate.name)
		if err != nil {
			return err
		}
		pipelines, err := l.attachBoth(ctx, source, targetTemplate, r)
		if err != nil {
			return err
		}
		if err := errors.Join(source.exec(ctx, w.changes), source.mark(ctx, 1)); err != nil {
			return err
		}
		want, err := source.digest(ctx)
		if err != nil {
			return err
		}
		for _, who := range inTurn(run, builtIn, lockstep) {
			took, err := l.drain(ctx, who, pipelines[who])
			if err == nil {
				err = pipelines[who].target.mustHold(ctx, want)
			}
			if err != nil {
				return fmt.Errorf("%s: %w", who, err)
			}
			r.add(who, took)
		}
		// Only now, since Lockstep's leaving would add to the other's WAL.
		err = errors.Join(l.dismiss(ctx, builtIn, pipelines[builtIn]), l.dismiss(ctx, lockstep, pipelines[lockstep]), l.drop(ctx, source))
		if err != nil {
			return err
		}
	}
	return nil
}

// attachBoth gives each contender a target that is level with the source, and a waiting slot.
func (l *lab) attachBoth(ctx context.Context, source, targetTemplate database, r *result) (map[contender]pipeline, error) {
	empty, err := l.clone(ctx, l.target, "template0")
	if err != nil {
		return nil, err
	}
	loaded, err := l.clone(ctx, l.target, targetTemplate.name)
	if err != nil {
		return nil, err
	}
	pipelines := map[contender]pipeline{lockstep: {l.binary, source, empty, r}, builtIn: {l.binary, source, loaded, r}}
	if err := publish(ctx, source); err != nil {
		return nil, err
	}
	if err := pipelines[lockstep].catchUp(ctx); err != nil {
		return nil, err
	}
	if err := empty.exec(ctx, "VACUUM (FREEZE, ANALYZE)"); err != nil { // as the template was
		return nil, err
	}
	return pipelines, subscribe(ctx, source, loaded, false)
}

func (l *lab) drain(ctx context.Context, who contender, p pipeline) (time.Duration, error) {
	if _, err := p.target.digest(ctx); err != nil { // reads every row, so both start equally warm
		return 0, err
	}
	if who == builtIn {
		took, err := l.timed(ctx, func() error {
			if err := startSubscription(ctx, p.target); err != nil {
				return err
			}
			return p.target.awaitMark(ctx, 1)
		})
		return took, errors.Join(err, unsubscribe(ctx, p.target))
	}
	running, ctx := errgroup.WithContext(ctx)
	took, err := l.timed(ctx, func() error {
		running.Go(func() error { return p.catchUp(ctx) })
		return p.target.awaitMark(ctx, 1)
	})
	return took, errors.Join(running.Wait(), err)
}
