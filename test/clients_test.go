package e2e

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
)

// tillTables is the schema that tills write to: till1, till2 and so on, each with a sequence.
func tillTables(count int) string {
	return fmt.Sprintf(`SELECT format('CREATE TABLE till%%s (id serial PRIMARY KEY, amount int)', n) FROM generate_series(1, %d) n \gexec
		`, count)
}

// tills are an application that counts what it was told has committed. Each client moves on to the next URL when a
// database says that it is read-only. Any other error, such as a duplicate key, fails the test.
type tills struct {
	t                       *testing.T
	tables                  int
	commits, total, refused atomic.Int64
	group                   errgroup.Group
	stopping                atomic.Bool
}

func openTills(t *testing.T, tables, perSecond int, urls ...string) *tills {
	const clients = 4
	s := &tills{t: t, tables: tables}
	pace := rate.NewLimiter(rate.Limit(perSecond), clients)
	for range clients {
		s.group.Go(func() error {
			err := s.sell(pace, urls)
			s.stopping.Store(true)
			return err
		})
	}
	t.Cleanup(func() {
		s.stopping.Store(true)
		_ = s.group.Wait() // close has reported it, or the test has failed already
	})
	s.awaitSales()
	return s
}

func (s *tills) sell(pace *rate.Limiter, urls []string) error {
	ctx := s.t.Context()
	var conns []*pgx.Conn
	for _, url := range urls {
		conn, err := pgx.Connect(ctx, url+"&default_query_exec_mode=simple_protocol")
		if err != nil {
			return err
		}
		defer conn.Close(context.Background())
		conns = append(conns, conn)
	}
	for at := 0; !s.stopping.Load() && pace.Wait(ctx) == nil; {
		amount := rand.Int64N(1000)
		_, err := conns[at].Exec(ctx, fmt.Sprintf("INSERT INTO till%d (amount) VALUES (%d)", 1+rand.IntN(s.tables), amount))
		switch {
		case isReadOnly(err):
			s.refused.Add(1)
			at = (at + 1) % len(conns)
		case err != nil:
			return err
		default:
			s.total.Add(amount)
			s.commits.Add(1)
		}
	}
	return nil
}

func isReadOnly(err error) bool {
	server, ok := errors.AsType[*pgconn.PgError](err)
	return ok && server.Code == "25006"
}

// awaitSales returns once some more writes have gone through.
func (s *tills) awaitSales() {
	s.t.Helper()
	enough := s.commits.Load() + int64(10*s.tables)
	Eventually(s.t, "the application writes", func() bool { return s.commits.Load() >= enough || s.stopping.Load() })
	if s.stopping.Load() {
		s.close()
	}
}

func (s *tills) close() {
	s.t.Helper()
	s.stopping.Store(true)
	must(s.t, s.group.Wait())
}

// allIn fails the test unless the database has every write exactly once.
func (s *tills) allIn(db *Database) {
	s.t.Helper()
	got := db.SQL(fmt.Sprintf(`SELECT 'SELECT count(*), sum(amount) FROM (' || string_agg('TABLE till' || n, ' UNION ALL ') || ') sales'
		FROM generate_series(1, %d) n \gexec`, s.tables))
	if want := fmt.Sprintf("%d|%d", s.commits.Load(), s.total.Load()); got != want {
		s.t.Fatalf("%s has count|sum %s, and the application committed %s", db.Name, got, want)
	}
}

// takesWrites tries one on till1, and takes it back.
func (db *Database) takesWrites() bool {
	db.t.Helper()
	result := db.Try("BEGIN; DELETE FROM till1 WHERE false; ROLLBACK")
	if result.Code != 0 && !result.Says("read-only because Lockstep") {
		db.t.Fatal(result)
	}
	return result.Code == 0
}

// onlyWritable fails the test unless just this end takes writes, or for nil neither.
func (p *Pipeline) onlyWritable(want *Database) {
	p.t.Helper()
	if source, target := p.Source.takesWrites(), p.Target.takesWrites(); source != (want == p.Source) || target != (want == p.Target) {
		p.t.Fatalf("writable: the source %t, the target %t", source, target)
	}
}

// keepWriting repeats a pgbench script at a gentle rate, until the function that it returns is called.
func (db *Database) keepWriting(script string) (stop func()) {
	db.t.Helper()
	path := filepath.Join(db.t.TempDir(), "script.sql")
	must(db.t, os.WriteFile(path, []byte(script), 0o600))
	pgbench := db.Client("pgbench", "--no-vacuum", "--rate=100", "--time=600", "--file="+path)
	return func() {
		db.t.Helper()
		if !pgbench.Running() {
			db.t.Fatalf("the application failed: %s", pgbench.Exit())
		}
		pgbench.Kill()
		Eventually(db.t, "the application has gone", func() bool {
			return db.Int("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgbench'") == 0
		})
	}
}

// inOpenTransaction runs SQL and keeps its locks, until the function that it returns ends the transaction with a command.
func (db *Database) inOpenTransaction(sql string) (end func(command string)) {
	db.t.Helper()
	conn := db.Connect()
	_, err := conn.Exec(db.t.Context(), "BEGIN; "+sql)
	must(db.t, err)
	return func(command string) {
		db.t.Helper()
		_, err := conn.Exec(db.t.Context(), command)
		must(db.t, errors.Join(err, conn.Close(db.t.Context())))
	}
}

// byHand writes past the guard or the fence.
func (db *Database) byHand(script string) {
	db.t.Helper()
	db.SQL("SET lockstep.writer = on;" + script)
}

// answers fails the test unless a command ended with this status and said all of these things.
func answers(t *testing.T, result Result, code int, texts ...string) {
	t.Helper()
	if result.Code != code {
		t.Fatalf("want exit %d, got %s", code, result)
	}
	for _, text := range texts {
		if !result.Says(text) {
			t.Fatalf("want %q in %s", text, result)
		}
	}
}

// selects fails the test unless a script prints this.
func (db *Database) selects(script, want string) {
	db.t.Helper()
	if got := db.SQL(script); got != want {
		db.t.Fatalf("%s\ngot:  %s\nwant: %s", script, got, want)
	}
}

// dropsCleanly drops the pipeline, and checks that nothing of it is left.
func (p *Pipeline) dropsCleanly(flags ...string) {
	p.t.Helper()
	p.Must("drop", append(flags, "--yes")...)
	must(p.t, errors.Join(NothingLeft(p.Source), NothingLeft(p.Target)))
}

// A checkpoint is a hook that stops a command until the test lets it go on.
type checkpoint struct {
	t    *testing.T
	path string
}

func newCheckpoint(t *testing.T) checkpoint { return checkpoint{t, filepath.Join(t.TempDir(), "here")} }

func (c checkpoint) hook() string {
	return fmt.Sprintf("touch '%[1]s'; while [ -e '%[1]s' ]; do sleep 0.01; done", c.path)
}

func (c checkpoint) await(command *Process) {
	c.t.Helper()
	command.until("it reaches its hook", func() bool { _, err := os.Stat(c.path); return err == nil })
}

func (c checkpoint) pass() { must(c.t, os.Remove(c.path)) }

// until waits for a condition that the process must live to bring about.
func (p *Process) until(what string, condition func() bool) {
	p.t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(10 * time.Millisecond) {
		if !p.Running() || time.Now().After(deadline) {
			p.t.Fatalf("it never came about that %s: %s", what, p.Kill())
		}
	}
}
