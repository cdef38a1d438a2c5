package store

import (
	"context"
	"fmt"
	"log/slog"

	"lockstep/internal/pg"
)

// Release turns back on the triggers, rules, row security and foreign keys that were held on a pipeline's tables. The
// foreign keys act at once, and Validate proves them later.
func Release(ctx context.Context, conn *pg.Conn, id string) error {
	return conn.Run(ctx, `SELECT lockstep.release(ARRAY(SELECT to_regclass(format('%I.%I', shape ->> 'schema', shape ->> 'name'))
		FROM lockstep.member WHERE pipeline = $1)) WHERE EXISTS (SELECT FROM lockstep.held)`, id)
}

// Validate checks the rows against the foreign keys that Release put back. It does not block writes.
func Validate(ctx context.Context, conn *pg.Conn) error {
	statements, err := pg.Values[string](ctx, conn, `SELECT format('ALTER TABLE %s VALIDATE CONSTRAINT %I', conrelid::regclass, conname)
		FROM lockstep.held JOIN pg_constraint ON oid = released WHERE valid AND NOT convalidated`)
	if err != nil {
		return err
	}
	for _, statement := range statements {
		if err := conn.Run(ctx, statement); pg.Is(err, pg.ForeignKeyViolation) {
			slog.Warn("a foreign key stays NOT VALID", "statement", statement, "because", pg.Explain(err))
		} else if err != nil {
			return fmt.Errorf("%s: %w", statement, err)
		}
	}
	return conn.Run(ctx, "DELETE FROM lockstep.held WHERE released IS NOT NULL")
}

// Hold is something that is off while a table follows.
type Hold struct {
	Schema, Table, Kind, Name string
}

// Holds returns what is held on the database's tables.
func Holds(ctx context.Context, conn *pg.Conn) ([]Hold, error) {
	return pg.Rows[Hold](ctx, conn, `SELECT nspname, relname, kind, name FROM lockstep.held JOIN pg_class c ON c.oid = relation
		JOIN pg_namespace n ON n.oid = relnamespace`)
}
