package postgres

import (
	"context"
	"fmt"
	"log/slog"
	"slices"

	"golang.org/x/sync/errgroup"

	"lockstep/internal/change"
	"lockstep/internal/config"
	"lockstep/internal/pg"
	"lockstep/internal/schema"
	"lockstep/internal/selection"
)

// Plans returns what the target should have of the source's schema, and what it has, as their snapshots see them.
func Plans(ctx context.Context, source, target *pg.Snapshot, tables []*change.Table, chosen config.Selection) (want, have schema.Plan, err error) {
	want, have, _, err = plans(ctx, source, target, tables, chosen)
	return want, have, err
}

func plans(ctx context.Context, source, target *pg.Snapshot, tables []*change.Table, chosen config.Selection) (want, have schema.Plan, unwanted schema.Set, err error) {
	var majors [2]int
	snapshots := [2]*pg.Snapshot{source, target}
	for i, snapshot := range snapshots {
		if err := snapshot.Read(ctx, func(conn *pg.Conn) error { majors[i] = conn.Major; return nil }); err != nil {
			return nil, nil, nil, err
		}
	}
	var plans [2]schema.Plan
	group, dumping := errgroup.WithContext(ctx)
	for i, snapshot := range snapshots {
		group.Go(func() error {
			return snapshot.Read(dumping, func(conn *pg.Conn) (err error) {
				if plans[i], err = schema.Dump(dumping, conn, snapshot.Name, max(majors[0], majors[1])); err != nil {
					return err
				}
				return plans[i].RestoreIdentities(dumping, conn)
			})
		})
	}
	if err := group.Wait(); err != nil {
		return nil, nil, nil, err
	}
	err = source.Read(ctx, func(conn *pg.Conn) (err error) {
		want, unwanted, err = selection.Plan(ctx, conn, plans[0], tables, chosen)
		return err
	})
	return want, plans[1], unwanted, err
}

// plans also creates the roles that the source's objects name.
func (l *load) plans(ctx context.Context) (want, have schema.Plan, err error) {
	target, err := l.db.Export(ctx)
	if err != nil {
		return nil, nil, err
	}
	defer target.Close()
	if want, have, l.unwanted, err = plans(ctx, l.source, target, l.snapshot.Tables, l.Selection); err != nil {
		return nil, nil, err
	}
	late := want.Dependents(func(e *schema.Entry) bool { return e.Late })
	for _, e := range want { // a comment belongs to no section of a dump
		e.Late = late[e.Key]
	}
	// pg_dump prints many definitions from today's catalog, whatever its snapshot.
	if altered, err := l.snapshot.Altered(ctx); err != nil {
		return nil, nil, err
	} else if altered {
		return nil, nil, fmt.Errorf("%w: %w", change.ErrMoved, pg.ErrRetry)
	}
	return want, have, l.source.Read(ctx, func(source *pg.Conn) error {
		roles, err := schema.MissingRoles(ctx, source, l.conn, l.Selection, nil)
		if err == nil {
			err = schema.CreateRoles(ctx, l.conn, l.Selection, roles)
		}
		if err != nil || l.copied {
			return err
		}
		return schema.CopyStanding(ctx, source, l.conn, l.Selection)
	})
}

// copySchema creates what the target lacks, for the first copy. What was there before is used as it is.
func (l *load) copySchema(ctx context.Context) error {
	want, have, err := l.plans(ctx)
	if err != nil {
		return err
	}
	restored, err := l.restored(ctx)
	if err != nil {
		return err
	}
	// An earlier attempt may have created objects that the source has changed since.
	current := map[schema.Key][]string{}
	for _, e := range want {
		current[e.Key] = append(current[e.Key], e.SQL)
	}
	outdated := restored.Dependents(func(e *schema.Entry) bool { return !slices.Contains(current[e.Key], e.SQL) })
	if err := restored.Where(func(e *schema.Entry) bool { return outdated[e.Key] }).Remove(ctx, l.conn); err != nil {
		return err
	}
	ours, present := restored.Without(outdated).Keys(), have.Without(outdated).Keys()
	tables := pg.ByID(l.snapshot.Tables)
	for id, member := range l.members {
		key := schema.TableKey(member.Table)
		if tables[id] == nil || tables[id].FullName() != member.Table.FullName() || outdated[key] {
			if err := l.forget(ctx, l.conn, id); err != nil {
				return err
			}
		}
	}
	kept := want.Belongings(func(e *schema.Entry) bool { return e.Kind == "TABLE" && present[e.Key] && !ours[e.Key] })
	missing := want.Without(present).Without(kept)
	slog.Info("creating the schema on the target", "objects", len(missing))
	if err := l.create(ctx, want, missing, ours, func(e *schema.Entry, err error) error { return e.Explain(err) }); err != nil {
		return err
	}
	return l.enrol(ctx, func(t *change.Table) bool { return ours[schema.TableKey(t)] })
}

func (l *load) restored(ctx context.Context) (schema.Plan, error) {
	return pg.Values[*schema.Entry](ctx, l.conn, "SELECT entry FROM lockstep.restored WHERE pipeline = $1 ORDER BY ordinal", l.ID)
}

// create adds the missing objects to ours and records that, then makes those that come before the rows.
func (l *load) create(ctx context.Context, want, missing schema.Plan, ours schema.Set, failed func(*schema.Entry, error) error) error {
	for _, e := range missing {
		ours[e.Key] = true
	}
	err := l.conn.Atomically(ctx, func() error {
		if err := l.conn.Run(ctx, l.assertEpoch()+"DELETE FROM lockstep.restored WHERE pipeline = "+pg.Literal(l.ID)); err != nil {
			return err
		}
		return l.conn.Run(ctx, "INSERT INTO lockstep.restored SELECT $1, n, entry FROM jsonb_array_elements($2) WITH ORDINALITY AS t(entry, n)",
			l.ID, append(schema.Plan{}, want.Where(func(e *schema.Entry) bool { return ours[e.Key] })...))
	})
	if err != nil {
		return err
	}
	l.late = missing.Where(func(e *schema.Entry) bool { return e.Late })
	return missing.Where(func(e *schema.Entry) bool { return !e.Late }).Create(ctx, l.conn, failed)
}
