package pair

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"lockstep/internal/change"
	"lockstep/internal/pg"
	"lockstep/internal/schema"
	"lockstep/internal/store"
)

// A switch makes the following end the writable one. Two durable facts decide it, and they change in this order:
//
//	leader's gate   follower's gate   writable
//	open            shut              the leader
//	fenced          shut              neither: switching again finishes, switching back reopens the leader
//	fenced          open              the follower, for good
//
// The leader is reopened only once the follower is known to be shut and can no longer be opened by this attempt. So
// wherever the process is killed, the two are never both writable. A rollback is the same switch in the other direction.

// recentVerify is how long a verify counts for.
const recentVerify = time.Hour

// SwitchOptions say how to cut over or roll back.
type SwitchOptions struct {
	Back     bool // a rollback: make the original source writable
	Reverse  bool // afterwards, stream the other way
	NoVerify bool
	DryRun   bool
	Progress func(done, total int64) // of the verify
}

// Switched is the outcome of a Switch.
type Switched struct {
	Writable string // the end that now takes writes, or would
	Report   Report
	Already  bool // it did before
	Pause    time.Duration
	Reversed bool // changes flow from the writable end to the other
}

// Switch cuts over or rolls back.
func (p *Pair) Switch(ctx context.Context, options SwitchOptions, confirm Confirm) (*Switched, error) {
	l, err := p.existing(ctx)
	if err != nil {
		return nil, err
	}
	defer l.close()
	wanted := l.away
	if options.Back {
		wanted, options.Reverse = l.home, true
	}
	switch {
	case l.finished() && options.Back:
		return nil, &change.Stop{Cause: "the cutover was made without --reverse, so the old source lacks whatever has been written since",
			Remedy: "lockstep drop --unfence opens it all the same; or set up a pipeline the other way with lockstep resync"}
	case l.finished() && options.Reverse:
		return nil, &change.Stop{Cause: "the cutover has been made, without --reverse",
			Remedy: "lockstep drop --unfence, then lockstep resync with the two URLs exchanged"}
	case l.finished() || l.from == wanted:
		return l.confirmSwitch(ctx, wanted, options, confirm)
	}

	c := &cutover{link: l, SwitchOptions: options}
	outcome := &Switched{Writable: wanted.db.Label, Reversed: options.Reverse}
	if outcome.Report, err = c.check(ctx); err != nil || options.DryRun {
		return outcome, err
	}
	if obstacles := outcome.Report.Of(Obstacle); len(obstacles) > 0 {
		return nil, Obstacles(obstacles)
	}
	var plan []string
	for _, finding := range outcome.Report {
		plan = append(plan, finding.String())
	}
	if err := confirm(plan); err != nil {
		return nil, err
	}
	if c.needsVerify() {
		if err := c.verifyFirst(ctx); err != nil {
			return nil, err
		}
	}
	if outcome.Pause, err = c.run(ctx); err != nil {
		return nil, err
	}
	return outcome, nil
}

// confirmSwitch is for when the wanted end already leads. It undoes a switch away from it that was interrupted, and
// finishes the tidying of the one that made it leader.
func (l *link) confirmSwitch(ctx context.Context, wanted *side, options SwitchOptions, confirm Confirm) (*Switched, error) {
	outcome := &Switched{Writable: wanted.db.Label, Already: wanted.end.Gate == store.Open, Reversed: !l.finished()}
	if options.DryRun {
		return outcome, nil
	}
	if !outcome.Already {
		if err := confirm([]string{"Open " + wanted.db.Label + " for writes again, giving up the switch that was interrupted."}); err != nil {
			return nil, err
		}
		lease, ctx, err := l.lease(ctx, true)
		if err != nil {
			return nil, err
		}
		defer lease.Release()
		if l.finished() {
			return nil, errFinished
		}
		return outcome, l.giveUp(ctx)
	}
	if f := wanted.end.Follower; f != nil && f.Finished && !f.Settled {
		other := map[*side]*side{l.home: l.away, l.away: l.home}[wanted]
		if err := l.hook(ctx, "after-switch", l.AfterSwitch, other, wanted); err != nil {
			return nil, &change.Stop{Cause: err.Error(), Remedy: "run the same command again to repeat the hook"}
		}
		return outcome, l.settle(ctx, options.Back)
	}
	return outcome, nil
}

type cutover struct {
	*link
	SwitchOptions
	engine *engine
	// opening is set once the follower may have been opened.
	opening bool
}

func (c *cutover) needsVerify() bool {
	at := c.follower().VerifiedAt
	return !c.NoVerify && (at == nil || time.Since(*at) > recentVerify || c.follower().Unguarded)
}

func (c *cutover) verifyFirst(ctx context.Context) error {
	slog.Info("verifying")
	result, err := c.verify(ctx, VerifyOptions{Progress: c.Progress})
	if err != nil || result.Equal {
		return err
	}
	var which []string
	for _, d := range result.Schema {
		which = append(which, d.Object+" ("+d.Problem+")")
	}
	for _, d := range result.Differences {
		which = append(which, "rows of "+d.Table)
	}
	return &change.Stop{Cause: "nothing has been changed, because the two ends differ in " + some(which),
		Remedy: "lockstep verify shows how, and --repair mends rows; --no-verify goes ahead regardless"}
}

func (c *cutover) run(ctx context.Context) (pause time.Duration, err error) {
	if err := c.caughtUp(ctx); err != nil {
		return 0, err
	}
	e, leased, err := c.takeOver(ctx, true)
	if err != nil {
		return 0, err
	}
	defer e.close()
	c.engine = e
	from, to := c.from, c.to
	driver, err := c.prepare(leased)
	defer driver.stop()
	if err != nil {
		return 0, errors.Join(err, c.discardReverse(context.WithoutCancel(ctx)))
	}

	started := time.Now()
	paused, cancel := context.WithTimeoutCause(leased, c.MaxPause, errTooLong)
	defer cancel()
	if err := c.pause(paused, driver); err != nil {
		if err := c.abort(context.WithoutCancel(ctx), errors.Join(context.Cause(paused), err)); err != nil {
			return 0, err
		}
	}
	// From here on an interrupt must not leave the application's connections paused.
	err = c.hook(context.WithoutCancel(ctx), "after-switch", c.AfterSwitch, from, to)
	pause = time.Since(started)
	if err != nil {
		return pause, &change.Stop{Cause: fmt.Sprintf("%s now takes writes, but %v", to.db.Label, err), Remedy: "run the same command again to repeat the hook"}
	}
	return pause, c.settle(ctx, c.Back)
}

var errTooLong = errors.New("the pause would have passed --max-pause")

// prepare does all the slow work, and returns with the stream running and close behind.
func (c *cutover) prepare(ctx context.Context) (*driver, error) {
	e := c.engine
	members, err := c.members(ctx)
	if err != nil {
		return nil, err
	}
	if c.Reverse {
		slog.Info("preparing to stream back")
		if err := c.back().CreateSlot(ctx); err != nil {
			return nil, err
		}
	}
	if tables := store.TablesOf(members); slices.ContainsFunc(tables, unstreamed) {
		if err := e.levelUnstreamed(ctx, unstreamed); err != nil {
			return nil, err
		}
	}
	if err := e.sink.FinishIndexes(ctx); err != nil {
		return nil, err
	}
	driver := drive(ctx, e)
	if err := c.guardLeader(ctx); err != nil {
		return driver, err
	}
	if err := c.syncOutsideStream(ctx, false); err != nil {
		return driver, err
	}
	patient, cancel := context.WithTimeoutCause(ctx, c.MaxPause, errTooLong)
	defer cancel()
	if err := c.awaitWriters(patient); err != nil {
		return driver, &change.Stop{Cause: "nothing has been changed, because " + err.Error(), Remedy: "end them or let them finish, then run this again"}
	}
	// Each round takes as long as the lag that built up during the one before.
	for round, last := 0, time.Duration(1<<62); ; round++ {
		started := time.Now()
		if err := driver.drain(ctx); err != nil {
			return driver, err
		}
		took := time.Since(started)
		if took < 50*time.Millisecond || took > last*9/10 && round >= 3 {
			return driver, nil
		}
		last = took
	}
}

// guardLeader puts the gate's triggers on the leader's tables. They let everything through until the fence.
func (c *cutover) guardLeader(ctx context.Context) error {
	members, err := c.members(ctx)
	if err != nil {
		return err
	}
	return c.from.write(ctx, func(conn *pg.Conn) error { return store.Guard(ctx, conn, c.id(), store.TablesOf(members)) })
}

// syncOutsideStream brings over sequences and large objects.
func (c *cutover) syncOutsideStream(ctx context.Context, final bool) error {
	e := c.engine
	return c.from.write(ctx, func(leader *pg.Conn) error {
		if err := leader.Run(ctx, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"); err != nil {
			return err
		}
		if err := errors.Join(e.objects.Sync(ctx, leader, c.to.conn), leader.Run(ctx, "ROLLBACK")); err != nil {
			return err
		}
		if final {
			return persist(ctx, func() error { return e.sequences.Finish(ctx, leader, c.to.conn) })
		}
		if err := schema.CopyClustering(ctx, leader, c.to.conn); err != nil {
			return err
		}
		return persist(ctx, func() error { return e.sequences.Sync(ctx, leader, c.to.conn) })
	})
}

// awaitWriters returns when the transactions that are writing to the leader now have ended.
func (c *cutover) awaitWriters(ctx context.Context) error {
	// A query that is cut short takes its connection with it, and this one may be needed afterwards.
	query := context.WithoutCancel(ctx)
	return c.from.write(query, func(conn *pg.Conn) error {
		writers, err := store.Writers(query, conn)
		for err == nil && len(writers) > 0 {
			if pg.Sleep(ctx, 2*time.Millisecond) != nil {
				return fmt.Errorf("transactions are still open on %s: %s", c.from.db.Label, describe(writers))
			}
			var now []store.Transaction
			now, err = store.Writers(query, conn)
			writers = slices.DeleteFunc(now, func(t store.Transaction) bool {
				return t.ID != store.Prepared && !slices.ContainsFunc(writers, func(w store.Transaction) bool { return w.ID == t.ID })
			})
		}
		return err
	})
}

func describe(writers []store.Transaction) string {
	names := make([]string, len(writers))
	for i, writer := range writers {
		names[i] = writer.Description
	}
	return some(names)
}

// pause is all that happens while the application cannot write.
func (c *cutover) pause(ctx context.Context, driver *driver) error {
	if c.from.end.Gate == store.Open {
		if err := c.hook(ctx, "before-fence", c.BeforeFence, c.from, c.to); err != nil {
			return err
		}
	}
	steps := []struct {
		name string
		run  func(context.Context) error
	}{
		{"fence", c.fence},
		{"drain", func(ctx context.Context) error { return c.drain(ctx, driver) }},
		{"sync", func(ctx context.Context) error { return c.syncOutsideStream(ctx, true) }},
		{"turn", c.turn},
		{"open", c.open},
	}
	for _, step := range steps {
		slog.Info("switching", "step", step.name)
		if err := step.run(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (c *cutover) fence(ctx context.Context) error {
	if err := c.from.write(ctx, func(conn *pg.Conn) error { return store.SetGate(ctx, conn, c.from.end, store.Fenced) }); err != nil {
		return err
	}
	if err := c.awaitWriters(ctx); err != nil {
		return err
	}
	// A table made in the last moments has no trigger yet, and so may have writers of its own.
	return c.from.write(ctx, func(conn *pg.Conn) error {
		tables, err := c.engine.source.Tables(ctx, conn)
		if err != nil {
			return err
		}
		return store.Guard(ctx, conn, c.id(), tables)
	})
}

// drain applies the rest of the stream, and then loads the tables that it does not carry.
func (c *cutover) drain(ctx context.Context, driver *driver) error {
	e := c.engine
	if err := driver.drain(ctx); err != nil {
		return err
	}
	driver.stop()
	state, err := e.sink.Resume(ctx)
	if err != nil {
		return err
	}
	drifted, err := e.source.Drift(ctx, c.from.conn, state.Tables)
	if err != nil {
		return err
	}
	if len(drifted) == 0 && !slices.ContainsFunc(state.Tables, unstreamed) && !e.sink.Behind() {
		return e.sink.FinishIndexes(ctx)
	}
	if err := e.sink.Invalidate(ctx, "", unstreamed); err != nil {
		return err
	}
	if c.from.Standby {
		return &change.Stop{Cause: "unlogged or new tables cannot be brought level from a standby", Remedy: "make them logged, or leave them out"}
	}
	snapshot, err := e.source.Still(ctx)
	if err != nil {
		return err
	}
	defer snapshot.Close()
	if err := e.sink.Load(ctx, snapshot); err != nil || !e.sink.Behind() {
		return err
	}
	return change.ErrMoved
}

// open is the point of no return. It commits as durably as the follower's own transactions, and with it all before.
func (c *cutover) open(ctx context.Context) error {
	c.opening = true
	conn := c.to.conn
	return conn.Atomically(ctx, func() error {
		if err := conn.Run(ctx, "SET LOCAL synchronous_commit = on"); err != nil {
			return err
		}
		if err := conn.Run(ctx, "SELECT lockstep.assert_epoch($1, $2)", c.id(), c.engine.lease.Epoch); err != nil {
			return err
		}
		if err := store.Release(ctx, conn, c.id()); err != nil {
			return err
		}
		if err := store.Update(ctx, conn, c.id(), "finished = true, stop = NULL"); err != nil {
			return err
		}
		return store.SetGate(ctx, conn, c.to.end, store.Open)
	})
}

// abort reopens the leader after a failure in the pause. It returns nil if the switch turns out to have been made.
func (c *cutover) abort(ctx context.Context, cause error) error {
	stuck := func(err error) error {
		return &change.Stop{Cause: fmt.Sprintf("the switch failed (%v), and %s may still be fenced: %v", cause, c.from.db.Label, err),
			Remedy: "once both ends are up, lockstep cutover makes the target writable, or lockstep rollback the source"}
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if c.opening {
		opened := false
		err := c.to.db.Use(ctx, func(conn *pg.Conn) (err error) {
			// This waits for an opening that is still under way, and defeats one that has yet to begin.
			if err := conn.Run(ctx, "UPDATE lockstep.position SET epoch = epoch + 1 WHERE pipeline = $1", c.id()); err != nil {
				return err
			}
			opened, err = pg.Value[bool](ctx, conn, "SELECT finished FROM lockstep.follower WHERE pipeline = $1", c.id())
			return err
		})
		if err != nil {
			return stuck(err)
		}
		if opened {
			return nil
		}
	}
	if err := c.giveUp(ctx); err != nil {
		return stuck(err)
	}
	if errors.Is(cause, errTooLong) {
		return &change.Stop{Cause: fmt.Sprintf("gave up after %s, and %s takes writes again: %s", c.MaxPause, c.from.db.Label, oneLine(cause)),
			Remedy: "try again at a quieter time, or raise --max-pause"}
	}
	return &change.Stop{Cause: fmt.Sprintf("gave up, and %s takes writes again: %s", c.from.db.Label, oneLine(cause)), Remedy: "remove the cause and run this again"}
}

// giveUp reopens the leader. The follower must be shut, with no attempt left that could open it.
func (l *link) giveUp(ctx context.Context) error {
	err := l.from.primary.Use(ctx, func(conn *pg.Conn) error {
		return conn.Atomically(ctx, func() error {
			if err := store.SetGate(ctx, conn, l.from.end, store.Open); err != nil {
				return err
			}
			return l.unturn(ctx, conn)
		})
	})
	if err != nil {
		return err
	}
	if err := l.hook(ctx, "on-abort", l.OnAbort, l.from, l.to); err != nil {
		slog.Error("a hook failed", "error", err)
	}
	if err := l.discardReverse(ctx); err != nil {
		slog.Warn("the slot for streaming back is left for lockstep run to remove", "error", err)
	}
	return nil
}
