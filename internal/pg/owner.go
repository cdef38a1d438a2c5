package pg

import (
	"context"
	"fmt"

	"lockstep/internal/change"
)

// Merely planning a query runs code that the table's owner chose: the planner evaluates the constant parts of the
// table's index and statistics expressions. So a query on another role's table is planned as that role.

// AsOwner runs a statement on a table, as its owner if the table has code on it, and returns how many rows the
// statement changed or found. It is for the process that has the lease, so no DDL can come in between.
func (c *Conn) AsOwner(ctx context.Context, table change.Name, statement string) (rows int64, err error) {
	owner, err := Value[string](ctx, c, `SELECT CASE WHEN lockstep.runs_code(oid) THEN pg_get_userbyid(relowner) ELSE '' END
		FROM pg_class WHERE oid = $1::text::regclass`, table.Quoted())
	if err != nil {
		return 0, err
	}
	if owner != "" {
		return Value[int64](ctx, c, "SELECT lockstep.run_as($1, $2, '{}', NULL)", owner, statement)
	}
	results, err := c.PgConn().Exec(ctx, statement).ReadAll()
	if err != nil {
		return 0, err
	}
	return results[0].CommandTag.RowsAffected(), nil
}

// admit makes the function through which lockstep.run_as acts as a role, which a read-only transaction cannot do.
func (c *Conn) admit(ctx context.Context, owner string) error {
	if _, tried := c.admitted[owner]; tried {
		return nil
	}
	admitted, err := Values[int64](ctx, c, `SELECT lockstep.run_as(rolname, 'SELECT', '{}', NULL) FROM pg_roles
		WHERE rolname = $1 AND rolname <> current_user AND NOT rolsuper AND NOT pg_is_in_recovery()`, owner)
	if Is(err, InsufficientPrivilege) {
		err = nil
	}
	if c.admitted == nil {
		c.admitted = map[string]bool{}
	}
	c.admitted[owner] = len(admitted) > 0
	return err
}

// Planned returns what to run in place of a query on a table that ReadTable has locked: a fetch from a cursor that the
// table's owner has opened. If the owner cannot read its own table it returns the query itself, unless strict is set
// and the table has code on it.
func (c *Conn) Planned(ctx context.Context, table *change.Table, query string, strict bool) (string, error) {
	if !c.admitted[table.Owner] {
		return query, nil
	}
	var able, refused bool
	err := c.QueryRow(ctx, `SELECT able, CASE WHEN $3 AND NOT able THEN lockstep.runs_code(oid) ELSE false END FROM pg_class,
		LATERAL (SELECT has_table_privilege($2::name, oid, 'SELECT') AND has_schema_privilege($2::name, relnamespace, 'USAGE') AND NOT relforcerowsecurity) t(able)
		WHERE oid = $1`, table.ID, table.Owner, strict).Scan(&able, &refused)
	switch {
	case refused:
		return "", &change.Stop{Table: table.String(), Cause: "reading the table would run its owner's code, and " + table.Owner + " may not read it",
			Remedy: fmt.Sprintf("on the %s, grant the owner USAGE on the schema and SELECT on the table, with no forced row security", c.DB.Role)}
	case !able:
		return query, err
	}
	return "FETCH ALL lockstep_rows", c.Run(ctx, "SELECT lockstep.run_as($1, $2, '{}', NULL)", table.Owner, "DECLARE lockstep_rows NO SCROLL CURSOR FOR "+query)
}
