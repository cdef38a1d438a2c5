package postgres

// In a backlog, one batch after another joins a single flight and a single transaction, until the next Flush. The target
// then never waits for a round trip, or for the next batch to be folded. The price is that a batch is gone by the time
// its failure is known, so the stream has to come again, and is applied a batch at a time until it is past that point.

import (
	"context"
	"fmt"
	"slices"

	"lockstep/internal/change"
	"lockstep/internal/pg"
)

// haste is what decides whether the sink hurries.
type haste struct {
	aloft   bool       // a flight has yet to land, so the connection cannot be used for anything else
	reached change.LSN // the last transaction in it
	failed  change.LSN // and in the last one that failed
	// calm counts the attempts since one failed. It must pass caution, which grows with every hurry that has failed.
	calm, caution int
}

func (s *Sink) mayHurry(batch *change.Batch, changes []change.Change) bool {
	if !batch.More || batch.Awaited || batch.Schema != nil || len(changes) == 0 || len(s.indexer.pending) > 0 || s.Conflicts.BothWays ||
		s.haste.calm <= s.haste.caution || batch.Transactions[changes[0].Transaction].Commit <= s.haste.failed {
		return false
	}
	var known *change.Layout
	return !slices.ContainsFunc(changes, func(c change.Change) bool {
		if c.Layout != known && s.tables[c.Layout] != nil && s.tables[c.Layout].text == batch.Text {
			known = c.Layout
		}
		return c.Layout != known || c.Op == change.Truncate
	})
}

// hurry sends a batch and does not wait for the answers.
func (s *Sink) hurry(ctx context.Context, batch *change.Batch, changes []change.Change) error {
	f := &s.flight
	if !s.haste.aloft {
		f.start(ctx)
		if !s.conn.InTransaction() {
			f.command("BEGIN")
		}
		if s.deferConstraints(f); s.Conflicts.SharesAny() {
			f.command(giveWay)
		}
	}
	s.writing = batch.Transactions[changes[len(changes)-1].Transaction].Commit
	s.haste.aloft, s.haste.reached = true, s.writing
	defer s.folder.reset()
	s.fold(changes)
	for _, t := range s.folder.touched {
		if t.swaps > 0 { // this is no time to find out whether it still needs moves
			t.swaps = swapBatches
		}
		s.writer.write(f, t)
	}
	if s.Conflicts.SharesAny() {
		s.writer.expectUnwritten(f, s.tables, changes)
	}
	if f.send(); f.err != nil {
		return s.settle(ctx)
	}
	return nil
}

// settle waits for what has been hurried.
func (s *Sink) settle(ctx context.Context) error {
	if !s.haste.aloft {
		return nil
	}
	s.haste.aloft, s.flight.ctx = false, ctx
	err := s.flight.land()
	if err == nil || pg.Transient(err) && !contended(err) {
		return err
	}
	s.haste = haste{failed: s.haste.reached, caution: 2*s.haste.caution + 1}
	return fmt.Errorf("%w: %w", change.ErrAgain, err)
}
