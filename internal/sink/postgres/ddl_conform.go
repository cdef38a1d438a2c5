package postgres

import (
	"context"
	"log/slog"
	"strings"

	"lockstep/internal/change"
	"lockstep/internal/pg"
	"lockstep/internal/schema"
	"lockstep/internal/store"
)

// conform follows a change of which only the shapes are known. What cannot be done now is left to a Load.
func (a *alteration) conform(ctx context.Context) error {
	for i, t := range a.Tables {
		member := a.members[t.Before.ID]
		if member == nil {
			continue
		}
		reason := "its schema changed in a way that was not recorded"
		if lapse := t.After.Lapse(); lapse != "" {
			member.Table, reason = member.Table.Lapsed(lapse), lapse
		} else if !t.Rewritten && member.State == store.Ready {
			err := conformTable(ctx, a.conn, member.Table, t.After)
			if err == nil || pg.Transient(err) {
				return err
			}
			reason += ": " + pg.Explain(err)
		}
		a.Tables[i].After = member.Table
		if err := a.invalidate(ctx, a.conn, reason, member); err != nil {
			return err
		}
	}
	return nil
}

func conformTable(ctx context.Context, conn *pg.Conn, before, after *change.Table) error {
	statements := schema.Conform(before, after)
	if len(statements) == 0 {
		return nil
	}
	return conn.Atomically(ctx, func() error {
		owner, err := pg.Value[string](ctx, conn, "SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = $1::text::regclass", before.Quoted())
		if err == nil {
			err = runAs(ctx, conn, owner, nil, statements)
		}
		if err == nil {
			slog.Info("followed a schema change", "table", after, "statements", strings.Join(statements, "; "))
		}
		return err
	})
}
