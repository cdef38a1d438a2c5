package e2e

import (
	"fmt"
	"strings"
	"testing"
)

const bySQL = "reading a backlog by SQL"

// unspilled has transactions arrive whole, as they do by default.
var unspilled = map[string]string{"logical_decoding_work_mem": "64MB"}

// pileUp commits rows a thousand at a time, and then lengthens the WAL by four segments.
func (db *Database) pileUp(thousands int) {
	db.t.Helper()
	db.SQL(fmt.Sprintf(`DO $$ BEGIN FOR i IN 1..%d LOOP INSERT INTO items (tag) SELECT 'x' FROM generate_series(1, 1000); COMMIT; END LOOP; END $$;`, thousands) +
		strings.Repeat("SELECT pg_logical_emit_message(false, 'padding', ''), pg_switch_wal();", 4))
}

func TestLongBacklog(t *testing.T) {
	t.Parallel()
	server := NewServer(t, sourceServer.Bin, unspilled)
	p := Between(t, NewDatabase(t, server), NewDatabase(t, targetServer))
	p.Source.SQL(`CREATE TABLE items (id serial PRIMARY KEY, tag text); CREATE TABLE seats (id int PRIMARY KEY, seat int UNIQUE);
		INSERT INTO seats VALUES (1, 1), (2, 2)`)
	p.Must("run", "--until", "caught-up")
	const touch = "UPDATE seats SET seat = seat;"

	t.Log("windows carry schema changes, a swap that trips the hurried way, and a transaction that is open across them")
	open := p.Source.Connect()
	_, err := open.Exec(t.Context(), "CREATE TABLE late (id int PRIMARY KEY)")
	must(t, err)
	_, err = open.Exec(t.Context(), "BEGIN; INSERT INTO late VALUES (1)")
	must(t, err)
	p.Source.SQL(touch)
	p.Source.pileUp(160)
	p.Source.SQL("ALTER TABLE items ADD n int DEFAULT 7;" + touch)
	p.Source.pileUp(110)
	p.Source.SQL("UPDATE seats SET seat = -seat; UPDATE seats SET seat = 3 + seat")
	_, err = open.Exec(t.Context(), "COMMIT")
	must(t, err)
	p.Source.pileUp(60)
	run := p.Start()
	end := p.Source.SQL("SELECT pg_current_wal_lsn()")
	p.level(0)
	if log := run.Log(); !strings.Contains(log, bySQL) || strings.Contains(log, "cannot read") {
		t.Error("it did not read the backlog by SQL")
	}

	t.Log("the slot follows, and the stream goes on after them")
	p.Source.Until("(SELECT bool_and(confirmed_flush_lsn >= '" + end + "' AND NOT temporary) FROM pg_replication_slots)")
	p.Source.SQL(touch + "TRUNCATE items")
	p.level(0)
	Eventually(t, "the slot has a recent restart point", func() bool {
		return p.Source.SQL("CHECKPOINT; SELECT bool_and(restart_lsn >= '"+end+"') FROM pg_replication_slots") == "t"
	})
	run.Terminate()

	t.Log("a kill leaves no slot behind, a row at fault deep in a backlog is named, and all before it arrives")
	p.Target.SQL("SET lockstep.writer = on; DELETE FROM seats WHERE id = 2")
	p.Source.SQL("UPDATE seats SET seat = seat WHERE id = 1")
	p.Source.pileUp(160)
	p.Source.SQL(touch)
	p.Source.pileUp(60)
	run = p.Start()
	run.Await(bySQL)
	run.Kill()
	p.Source.Until("(SELECT count(*) FROM pg_replication_slots) = 1")
	says(t, p.Call("run"), 1, "public.seats", "(id)=(2)", "missing")
	if rows := p.Target.Int("SELECT count(*) FROM items"); rows != 160_000 {
		t.Errorf("the target has %d rows, want the 160000 before the fault", rows)
	}
}

func TestSlotFollowsARunThatEndsInABacklog(t *testing.T) {
	t.Parallel()
	p := Between(t, NewDatabase(t, NewServer(t, sourceServer.Bin, unspilled)), NewDatabase(t, targetServer))
	p.Source.SQL("CREATE TABLE items (id serial PRIMARY KEY, tag text)")
	p.Must("run", "--until", "caught-up")
	p.Source.pileUp(120)
	end := p.Source.SQL("SELECT pg_current_wal_lsn()")
	says(t, p.Must("run", "--until", "caught-up"), 0, bySQL)
	p.Source.Until("(SELECT bool_and(confirmed_flush_lsn >= '" + end + "' AND NOT temporary) FROM pg_replication_slots)")
	p.SameRows()
}

// A window's result is kept on the source, and only a privileged user can cap it.
func TestBacklogIsStreamedWhereWindowsCannotBeCapped(t *testing.T) {
	t.Parallel()
	p := Between(t, NewDatabase(t, NewServer(t, sourceServer.Bin, unspilled)), NewDatabase(t, targetServer))
	owner := "owner_" + p.Source.Name
	p.Source.SQL(fmt.Sprintf(`CREATE ROLE %[1]s LOGIN REPLICATION; ALTER DATABASE %[2]s OWNER TO %[1]s;
		CREATE TABLE items (id serial PRIMARY KEY, tag text); ALTER TABLE items OWNER TO %[1]s`, owner, p.Source.Name))
	p.Flags = []string{"--source", p.Source.URLAs(owner)}
	p.Must("run", "--until", "caught-up")
	p.Source.pileUp(120)
	if result := p.Must("run", "--until", "caught-up"); result.Says(bySQL) {
		t.Errorf("it used windows: %s", result)
	}
	p.SameRows()
}
