package sequence

import (
	"context"
	"fmt"
	"log/slog"
	"math/big"

	"lockstep/internal/change"
	"lockstep/internal/pg"
)

// Collides reports whether the two ends could draw the same value, if both use the sequence.
func (p Pair) Collides() bool {
	if p.Target == nil {
		return true
	}
	a, b := p.Source, *p.Target
	if a.Min > b.Max || b.Min > a.Max {
		return false
	}
	common := new(big.Int).GCD(nil, nil, big.NewInt(a.Increment), big.NewInt(b.Increment))
	apart := new(big.Int).Sub(big.NewInt(a.Last), big.NewInt(b.Last))
	return a.Cycle || b.Cycle || apart.Mod(apart, common).Sign() == 0
}

// Interleavable returns the pairs that collide, but for those that cycle, which repeat their values anyway.
func Interleavable(pairs []Pair) (colliding []Pair) {
	for _, p := range pairs {
		if p.Target != nil && !p.Source.Cycle && p.Collides() {
			colliding = append(colliding, p)
		}
	}
	return colliding
}

// Interleave doubles the step of each sequence that collides, and has the two ends take turns from beyond what either
// has drawn. It returns change.ErrMoved if a sequence was in use for too long.
func (s *Syncer) Interleave(ctx context.Context, source, target *pg.Conn) error {
	pairs, err := s.Read(ctx, source, target)
	if err != nil {
		return err
	}
	for _, p := range Interleavable(pairs) {
		step, err := pg.Value[int64](ctx, source, "SELECT coalesce(max(step), $2) FROM lockstep.interleaved WHERE relation = $1 AND step * 2 = $2",
			p.Source.ID, p.Source.Increment)
		if err != nil {
			return err
		}
		slog.Info("interleaving a sequence", "sequence", p.Source.Name)
		err = respace(ctx, source, target, p.Source.Name, 2*step, step, fmt.Sprintf(
			"INSERT INTO lockstep.interleaved VALUES (%d, %d) ON CONFLICT (relation) DO UPDATE SET step = excluded.step", p.Source.ID, step))
		if err != nil {
			return err
		}
	}
	return nil
}

// Separate undoes Interleave. Each end has rows with the other's values, so both go on from beyond those.
func (s *Syncer) Separate(ctx context.Context, source, target *pg.Conn) error {
	pairs, err := s.Read(ctx, source, target)
	for _, p := range pairs {
		steps, err := pg.Values[int64](ctx, source, "SELECT step FROM lockstep.interleaved WHERE relation = $1 AND step * 2 = $2", p.Source.ID, p.Source.Increment)
		if len(steps) > 0 && p.Target != nil {
			err = respace(ctx, source, target, p.Source.Name, steps[0], 0, fmt.Sprintf("DELETE FROM lockstep.interleaved WHERE relation = %d", p.Source.ID))
		}
		if err != nil {
			return err
		}
	}
	return err
}

// respace gives a sequence an increment on both ends, and restarts it past every value drawn, the target's further by an
// offset. The first ALTER keeps the application from drawing more meanwhile.
func respace(ctx context.Context, source, target *pg.Conn, name change.Name, increment, offset int64, note string) error {
	alter := "ALTER SEQUENCE " + name.Quoted()
	hold := func(conn *pg.Conn) (int64, error) {
		if err := conn.Run(ctx, fmt.Sprintf("%s %s INCREMENT %d", impatient, alter, increment)); err != nil {
			return 0, err
		}
		return pg.Value[int64](ctx, conn, "SELECT last_value FROM "+name.Quoted())
	}
	err := source.Atomically(ctx, func() error {
		return target.Atomically(ctx, func() error {
			there, err := hold(target)
			if err != nil {
				return err
			}
			here, err := hold(source)
			if err != nil {
				return err
			}
			next := max(here, there) + increment - offset
			if increment < 0 {
				next = min(here, there) + increment - offset
			}
			if err := source.Run(ctx, fmt.Sprintf("%s RESTART %d; %s", alter, next, note)); err != nil {
				return err
			}
			return target.Run(ctx, fmt.Sprintf("%s RESTART %d", alter, next+offset))
		})
	})
	if pg.Is(err, pg.ClassData, pg.InsufficientPrivilege) {
		return &change.Stop{Cause: fmt.Sprintf("cannot alter the sequence %s: %s", name, pg.Explain(err)), Remedy: "remove the cause and run this again"}
	}
	return busy(err)
}
