package pair

// Where both ends draw from a sequence, two different rows get one key, and any policy then loses one of them. So the
// ends take turns: both ways from the start, and otherwise as soon as the target's application draws a value. Until
// then the source's sequences stay as they are, and the target's margin keeps the two apart.

import (
	"context"
	"errors"
	"log/slog"
	"slices"

	"lockstep/internal/change"
	"lockstep/internal/config"
	"lockstep/internal/pg"
	"lockstep/internal/sequence"
)

func interleaves(c config.Conflicts) bool { return c.Interleave || c.BothWays }

// interleavingDue reports whether some sequence that both ends draw from has yet to be interleaved. It returns
// change.ErrMoved if one is being altered.
func (l *link) interleavingDue(ctx context.Context) (bool, error) {
	always := interleaves(l.conflicts())
	if !always && !l.conflicts().SharesAny() {
		return false, nil
	}
	syncer := sequence.Syncer{Selection: l.selection(l.from)}
	pairs, err := syncer.Read(ctx, l.from.conn, l.to.conn)
	return err == nil && slices.ContainsFunc(sequence.Interleavable(pairs), func(p sequence.Pair) bool { return always || p.DrawnOnTarget() }), err
}

// interleaveOnceDrawn stores the setting as if it had been given, and has the run start again with it.
func (l *link) interleaveOnceDrawn(ctx context.Context) error {
	conflicts := l.conflicts()
	if interleaves(conflicts) {
		return nil
	}
	if due, err := l.interleavingDue(ctx); errors.Is(err, change.ErrMoved) {
		return nil
	} else if !due {
		return err
	}
	slog.Info("the target's application draws from a sequence, so from now on the two ends take turns")
	conflicts.Interleave = true
	if err := saveConflicts(ctx, l.away.conn, l.id(), conflicts); err != nil {
		return err
	}
	return errRestart
}

// keepSequences keeps the target's sequences from repeating the source's values, by turns or else by a margin.
func (l *link) keepSequences(ctx context.Context, syncer *sequence.Syncer) error {
	if !interleaves(l.conflicts()) {
		return syncer.Sync(ctx, l.from.conn, l.to.conn)
	}
	return l.from.write(ctx, func(conn *pg.Conn) error { return syncer.Interleave(ctx, conn, l.to.conn) })
}

// separateSequences undoes the interleaving, if both ends are there to say how far they have come.
func (l *link) separateSequences(ctx context.Context) error {
	if !interleaves(l.conflicts()) || l.home.end == nil {
		return nil
	}
	syncer := sequence.Syncer{Selection: l.selection(l.home)}
	return l.home.write(ctx, func(conn *pg.Conn) error {
		return persist(ctx, func() error { return syncer.Separate(ctx, conn, l.away.conn) })
	})
}
