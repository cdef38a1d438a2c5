package pair

import (
	"context"

	"lockstep/internal/sequence"
)

// Sequences returns each sequence on both ends, after bringing the target's level if sync is set.
func (p *Pair) Sequences(ctx context.Context, sync bool) (pairs []sequence.Pair, err error) {
	l, err := p.open(ctx)
	defer l.close()
	if err != nil {
		return nil, err
	}
	syncer := sequence.Syncer{Selection: l.selection(l.from)}
	if len(p.Selection.Sequences)+len(p.ExcludeSequences) > 0 {
		syncer.Selection.Sequences, syncer.Selection.ExcludeSequences = p.Selection.Sequences, p.ExcludeSequences
	}
	if sync {
		if l.to.end != nil && l.finished() {
			return nil, errFinished
		}
		if err := persist(ctx, func() error { return syncer.Sync(ctx, l.from.conn, l.to.conn) }); err != nil {
			return nil, err
		}
	}
	err = persist(ctx, func() error {
		pairs, err = syncer.Read(ctx, l.from.conn, l.to.conn)
		return err
	})
	for i, pair := range pairs {
		pairs[i] = pair.WithoutEcho()
	}
	return pairs, err
}
