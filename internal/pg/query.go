package pg

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"lockstep/internal/change"
)

// Literal returns text as a string constant that means the same under every setting.
func Literal(text string) string {
	quoted := "'" + strings.ReplaceAll(text, "'", "''") + "'"
	if strings.Contains(text, `\`) {
		return "E" + strings.ReplaceAll(quoted, `\`, `\\`)
	}
	return quoted
}

// ColumnList returns the columns' names as SQL, with commas between.
func ColumnList(columns []change.Column) string {
	names := make([]string, len(columns))
	for i, column := range columns {
		names[i] = change.Quote(column.Name)
	}
	return strings.Join(names, ", ")
}

const maxUsed = 512 // as many as pgx keeps prepared

// unprepared spares a statement's first use the round trip that prepares it, since most are used only once. Its
// arguments then go as text, so they have to be plain.
func (c *Conn) unprepared(sql string, args []any) []any {
	for _, arg := range args {
		switch arg.(type) {
		case string, []string, bool, int, int32, int64:
		default:
			return args
		}
	}
	if c.used[sql] {
		return args
	}
	if c.used == nil || len(c.used) >= maxUsed {
		c.used = map[string]bool{}
	}
	c.used[sql] = true
	return append([]any{pgx.QueryExecModeExec}, args...)
}

// Query is pgx's, in fewer round trips.
func (c *Conn) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	return c.Conn.Query(ctx, sql, c.unprepared(sql, args)...)
}

// QueryRow is pgx's, in fewer round trips.
func (c *Conn) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return c.Conn.QueryRow(ctx, sql, c.unprepared(sql, args)...)
}

// Run executes SQL for its effect. Without arguments it may hold several statements.
func (c *Conn) Run(ctx context.Context, sql string, args ...any) error {
	if len(args) > 0 {
		args = c.unprepared(sql, args)
	}
	_, err := c.Exec(ctx, sql, args...)
	return err
}

// Value returns the one value that a query selects.
func Value[T any](ctx context.Context, c *Conn, sql string, args ...any) (value T, err error) {
	err = c.QueryRow(ctx, sql, args...).Scan(&value)
	return value, err
}

// Values returns the one column that a query selects.
func Values[T any](ctx context.Context, c *Conn, sql string, args ...any) ([]T, error) {
	rows, _ := c.Query(ctx, sql, args...) // an error shows in rows
	return pgx.CollectRows(rows, pgx.RowTo[T])
}

// Rows returns a query's rows as structs whose fields are in the order of its columns.
func Rows[T any](ctx context.Context, c *Conn, sql string, args ...any) ([]T, error) {
	rows, _ := c.Query(ctx, sql, args...) // an error shows in rows
	return pgx.CollectRows(rows, pgx.RowToStructByPos[T])
}

// LSN returns the one position that a query selects, or zero for NULL.
func (c *Conn) LSN(ctx context.Context, sql string, args ...any) (change.LSN, error) {
	text, err := Value[string](ctx, c, "SELECT coalesce(("+sql+")::text, '0/0')", args...)
	if err != nil {
		return 0, err
	}
	return change.ParseLSN(text)
}

// InTransaction reports whether a transaction is open.
func (c *Conn) InTransaction() bool { return c.PgConn().TxStatus() != 'I' }

// Atomically runs work so that it takes effect whole or not at all: in a transaction, or in a savepoint if one is open.
func (c *Conn) Atomically(ctx context.Context, work func() error) error {
	begin, commit, undo := c.transactionSQL()
	if err := c.Run(ctx, begin); err != nil {
		return err
	}
	if err := work(); err != nil {
		_ = c.Run(ctx, undo) // fails only with the connection, which rolls back too
		return err
	}
	return c.Run(ctx, commit)
}

// transactionSQL returns the statements for a transaction, or for a savepoint if one is open.
func (c *Conn) transactionSQL() (begin, commit, undo string) {
	if c.InTransaction() {
		return "SAVEPOINT atomically", "RELEASE atomically", "ROLLBACK TO atomically; RELEASE atomically"
	}
	return "BEGIN", "COMMIT", "ROLLBACK"
}

// Gently runs SQL that needs a strong lock on one table, without making the application queue behind it for more than
// a moment. It tries until it succeeds, saying who is in the way. A table that has been dropped is passed over.
func (c *Conn) Gently(ctx context.Context, table change.Name, sql string) error {
	// The first lock holds up no reads or writes, so it may wait long enough for autovacuum to give way.
	script := fmt.Sprintf(`SET LOCAL synchronous_commit = off; LOCK ONLY %s IN SHARE UPDATE EXCLUSIVE MODE;
		SET LOCAL lock_timeout = '100ms'; %s`, table.Quoted(), sql)
	for attempt := 1; ; attempt++ {
		err := c.Run(ctx, script)
		if Is(err, UndefinedTable, UnknownSchema) {
			return nil
		}
		if !Is(err, LockNotAvailable) {
			return err
		}
		if attempt%10 == 3 {
			holders, _ := Values[int32](ctx, c, `SELECT DISTINCT pid FROM pg_locks WHERE relation = to_regclass($1) AND granted
				AND pid IS NOT NULL AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`, table.Quoted())
			slog.Warn("waiting for a moment when the table is free", "on", c.DB.Role, "table", table, "held_by_pids", holders)
		}
		if err := Sleep(ctx, min(time.Duration(attempt)*100*time.Millisecond, time.Second)); err != nil {
			return err
		}
	}
}

// Sleep waits, unless the context ends first.
func Sleep(ctx context.Context, wait time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(wait):
		return nil
	}
}
