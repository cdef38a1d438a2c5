package feed

import (
	"context"
	"fmt"
	"slices"
	"time"

	"lockstep/internal/change"
	"lockstep/internal/pair"
	"lockstep/internal/pg"
	"lockstep/internal/sink/event"
	"lockstep/internal/store"
)

// Monitor reads a pipeline's status again and again, over the same connections.
type Monitor struct {
	feed *Feed
	link *link
}

// Monitor returns a Monitor, which connects when first asked.
func (f *Feed) Monitor() *Monitor { return &Monitor{feed: f} }

// Close ends its connections.
func (m *Monitor) Close() {
	if m.link != nil {
		m.link.close()
		m.link = nil
	}
}

// Status needs the target. If the source is down, it says so in a note.
func (m *Monitor) Status(ctx context.Context) (status pair.Status, err error) {
	if m.link == nil {
		m.link, err = m.feed.open(ctx)
	} else {
		err = m.link.read(ctx)
	}
	l := m.link
	if err == nil && l.state.Settings != nil {
		status.Running, err = l.running(ctx)
	}
	if err == nil && l.state.Settings != nil {
		status.WAL, err = l.wal(ctx, l.state)
	}
	if err != nil {
		m.Close()
		status.Outage, status.Notes = err, []string{err.Error()}
	}
	switch {
	case err != nil && (l.state == nil || l.state.Settings == nil):
		return status, err
	case l.state.Settings == nil:
		return status, pair.ErrNoPipeline
	}
	l.describe(&status)
	return status, nil
}

func (l *link) running(ctx context.Context) (held bool, err error) {
	err = l.write(ctx, func(conn *pg.Conn) error {
		held, err = store.Held(ctx, conn, l.settings.ID)
		return err
	})
	return held, err
}

func (l *link) describe(status *pair.Status) {
	s := l.state
	status.Name, status.From, status.To, status.Position, status.Recopies = l.Name, l.source.Label, l.out.Label(), s.Position, s.Recopies
	status.Ready, status.Stop, status.ErrorAt, status.Tables = s.Position != 0 && s.Unsent() == 0, s.Stop, s.StopAt, []pair.TableStatus{}
	switch {
	case s.Stop != nil:
		status.Phase, status.LastError = pair.PhaseStopped, s.Stop.Error()
	case !status.Running:
		status.Phase = pair.PhaseDown
	case !status.Ready:
		status.Phase = pair.PhaseCopying
	default:
		status.Phase = pair.PhaseStreaming
	}
	for _, m := range s.Members() {
		table := pair.TableStatus{Name: m.Table.String(), State: "streaming", Bytes: m.Bytes, Copied: m.Bytes}
		switch {
		case m.Table.Kind != change.Ordinary:
			continue
		case s.Pending(m):
			table.State, table.Copied, table.Reason = "copying", m.Done, m.Reason
		case !m.Table.Published():
			table.State = "not published"
		}
		status.Tables = append(status.Tables, table)
	}
}

func (l *link) wal(ctx context.Context, state *event.State) (pair.WAL, error) {
	slot, err := l.stream().ReadSlot(ctx, l.conn)
	if slot == nil {
		return pair.WAL{SlotLost: err == nil && state.Position != 0}, err
	}
	return pair.Measure(slot, l.settings.WALBudget, state.Position, state.AsOf), err
}

func (l *link) mark(ctx context.Context) (position change.LSN, err error) {
	err = l.write(ctx, func(conn *pg.Conn) error {
		position, err = l.stream().Mark(ctx, conn)
		return err
	})
	return position, err
}

// Wait returns once everything committed on the source before the call is committed in the target. It waits through
// outages, and for the pipeline to be set up.
func (f *Feed) Wait(ctx context.Context) error { return f.wait(ctx, true) }

// restartAllowance is how long a `run` that is starting gets to clear the error of the one before.
const restartAllowance = 3 * time.Second

type waiter struct {
	started  time.Time
	heedStop bool
	marker   change.LSN
	drifted  []uint32
	looked   bool // drifted has been filled in
	holdup   string
}

func (f *Feed) wait(ctx context.Context, heedStop bool) error {
	w := waiter{started: time.Now(), heedStop: heedStop}
	for {
		l, err := f.open(ctx)
		for ; err == nil; err = l.read(ctx) {
			var done bool
			if done, err = w.check(ctx, l); done || err != nil {
				break
			}
			_ = pg.Sleep(ctx, min(10*time.Millisecond+time.Since(w.started)/50, 250*time.Millisecond))
		}
		l.close()
		switch {
		case err != nil && ctx.Err() != nil:
			return fmt.Errorf("%w: %s", context.Cause(ctx), w.holdup)
		case err == nil || !passing(err) && !pg.Is(err, pg.UndefinedTable) || pg.Is(err, pg.ClassAuthorization):
			return err
		}
		w.holdup = err.Error()
		_ = pg.Sleep(ctx, 200*time.Millisecond)
	}
}

func (w *waiter) check(ctx context.Context, l *link) (done bool, err error) {
	s := l.state
	if w.marker == 0 && s.Position != 0 {
		if w.marker, err = l.mark(ctx); err != nil {
			return false, err
		}
	}
	switch {
	case s.Stop != nil && w.heedStop && (s.StopAt.After(w.started) || time.Since(w.started) > restartAllowance):
		return false, fmt.Errorf("the pipeline has stopped: %w", s.Stop)
	case s.Stop != nil:
		w.holdup = "the pipeline has stopped"
	case s.Position == 0:
		w.holdup = "the pipeline has not been set up; is lockstep run running?"
	case s.Unsent() > 0:
		w.holdup = fmt.Sprintf("%d tables are still being sent", s.Unsent())
	case s.System != l.who.System:
		w.holdup = "the target's position is not in this source's history"
	case s.Position < w.marker:
		w.holdup = fmt.Sprintf("the target is at %s and has yet to reach %s", s.Position, w.marker)
	case l.guest():
		return true, nil
	default:
		w.holdup = "tables have yet to join the pipeline"
		drifted, err := l.stream().Drift(ctx, l.conn, s.Shapes())
		if err != nil {
			return false, err
		}
		if w.looked { // what drifts later came after the call
			drifted = slices.DeleteFunc(drifted, func(id uint32) bool { return !slices.Contains(w.drifted, id) })
		}
		w.drifted, w.looked = drifted, true
		return len(drifted) == 0, nil
	}
	return false, context.Cause(ctx)
}
