package e2e

import (
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
)

func TestKafkaSnapshotResumesAndResyncs(t *testing.T) {
	t.Parallel()
	const rows = 30_000
	db, broker := NewDatabase(t, sourceServer), NewBroker(t)
	db.SQL(fmt.Sprintf(countersSQL, 1000, rows))
	p := broker.Feed(db, "shop")
	says(t, p.Must("check"), 0, "Nothing stands in the way")
	stop := Count(t, db, rows)
	run := p.Start(append(schemaless, "--workers", "1")...)
	Eventually(t, "a part is sent", func() bool { return len(broker.Records("shop.public")) > 0 })
	run.Kill()
	p.Start()
	p.Wait()
	p.Must("resync", "--table", "counters", "--yes")
	stop()
	p.Wait()
	// A row is read twice in one snapshot only if an update has moved it.
	if repeats, reads := CheckCounters(t, db, broker.Events("shop.public")); repeats > 0 || reads < 2*rows-1000 || reads > 2*rows+1000 {
		t.Errorf("%d changes were repeated, and %d rows read", repeats, reads)
	}
	if status := p.Status(); status.Phase != "streaming" || *status.Recopies != 1 {
		t.Errorf("status: %+v", status)
	}
	p.Must("drop", "--yes")
	if db.Int("SELECT (SELECT count(*) FROM pg_replication_slots WHERE database = current_database()) + (SELECT count(*) FROM pg_namespace WHERE nspname = 'lockstep')") != 0 {
		t.Error("drop left something on the source")
	}
}

func TestKafkaLosesNothingByDefault(t *testing.T) {
	t.Parallel()
	db, broker := NewDatabase(t, sourceServer), NewBroker(t)
	db.SQL(`CREATE TABLE t (id int PRIMARY KEY, d int DEFAULT 7, odd pg_lsn, n numeric, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
		INSERT INTO t VALUES (1, NULL, '0/10', 1, repeat('x', 3000))`)
	p := broker.Feed(db, "shop")
	run := p.Start(schemaless...)
	p.Wait()
	db.SQL(`UPDATE t SET n = 2; ALTER TABLE t ADD extra int; CREATE TABLE later AS SELECT 5 AS id; TRUNCATE later;
		SELECT pg_replication_origin_create(current_database()), pg_replication_origin_session_setup(current_database()); INSERT INTO later VALUES (6);
		SELECT pg_replication_origin_session_reset(); INSERT INTO t (id, n) VALUES (2, 'NaN')`)
	says(t, run.Exit(), 1, "public.t", "id = 2", "decimal.handling.mode")
	says(t, p.Call("status"), 1, "NaN")
	run = p.Start("--property", "decimal.handling.mode=string", "--property", "lockstep.toast=fetch")
	p.Wait()
	db.SQL("UPDATE t SET n = 3 WHERE id = 1; INSERT INTO t (id, big) VALUES (3, repeat('x', 1100000))")
	says(t, run.Exit(), 1, "public.t", "id = 3", "a record of 1100", "max.message.bytes", "column.exclude.list")
	admin := kadm.NewClient(broker.client())
	defer admin.Close()
	_, err := admin.AlterTopicConfigs(t.Context(), []kadm.AlterConfig{{Name: "max.message.bytes", Value: new("2000000")}}, "shop.public.t")
	must(t, err)
	p.Must("run", "--until", "caught-up")

	var got []string
	for _, e := range broker.Events("shop.") {
		got = append(got, fmt.Sprintf("%s%s %s %s%s %v %v %v %v %.10v", e.Op, e.Type, e.Source.Table, e.DDL, e.Source.Origin, e.After["id"], e.After["d"], e.After["odd"], e.After["n"], e.After["big"]))
	}
	says(t, Result{Stdout: strings.Join(got, "\n")}, 0, "r t  1 <nil> MC8xMA== map[scale:0 value:AQ==] xxx", "value:Ag==] __debezium", "ALTER t ALTER TABLE t ADD extra int", "CREATE later",
		"c later  5", "t later", "c later "+db.Name+" 6", "c t  2 7 <nil> NAN", "u t  1 <nil> MC8xMA== 3 xxx", "c t  3")
	if len(got) != 10 {
		t.Errorf("not each once:\n%s", strings.Join(got, "\n"))
	}
}

func TestKafkaSplitsALargeTransaction(t *testing.T) {
	t.Parallel()
	const rows = 250_010
	db, broker := NewDatabase(t, sourceServer), NewBroker(t)
	db.SQL("CREATE TABLE t (id int, n numeric)")
	p := broker.Feed(db, "shop")
	p.Must("run", append(schemaless, "--until", "caught-up", "--property", "extended.headers.enabled=false", "--property", "transforms=u",
		"--property", "transforms.u.type=io.debezium.transforms.ExtractNewRecordState")...)
	db.SQL(fmt.Sprintf("INSERT INTO t SELECT g, CASE WHEN g = %d THEN 'NaN'::numeric END FROM generate_series(1, %[1]d) g", rows))
	says(t, p.Call("run"), 1, "NaN") // which ends the process after the first part
	if sent := len(broker.Records("shop.public")); sent == 0 || sent >= rows {
		t.Errorf("%d events were committed before the stop", sent)
	}
	p.Must("run", "--until", "caught-up", "--property", "decimal.handling.mode=double")
	records, distinct := broker.Records("shop.public"), map[string]bool{}
	for _, r := range records {
		distinct[string(r.Value)] = true
	}
	if len(records) != rows || len(distinct) != rows {
		t.Errorf("%d events, of which %d differ", len(records), len(distinct))
	}
}

func TestKafkaGapIsNeverSilent(t *testing.T) {
	t.Parallel()
	db, broker := NewDatabase(t, sourceServer), NewBroker(t)
	db.SQL("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
	p := broker.Feed(db, "shop")
	loseSlot := func(id int) {
		Eventually(t, "the slot is dropped", func() bool {
			return db.Try("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()").Code == 0
		})
		db.SQL(fmt.Sprintf("INSERT INTO t VALUES (%d)", id))
	}
	p.Must("run", append(schemaless, "--until", "caught-up")...)
	loseSlot(2)
	says(t, p.Call("run"), 1, "changes have been missed", "lockstep resync")
	p.Must("resync", "--yes")
	loseSlot(3)
	p.Must("run", "--until", "caught-up", "--on-gap", "resend")
	if events := broker.Events("shop.public"); len(events) != 1+2+3 {
		t.Errorf("not every table was sent again each time: %v", events)
	}
}

func TestStdoutTakesOverASlot(t *testing.T) {
	t.Parallel()
	db := NewDatabase(t, sourceServer)
	db.SQL(`CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1); CREATE PUBLICATION theirs FOR ALL TABLES;
		SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput');
		INSERT INTO t VALUES (2); UPDATE t SET n = 0 WHERE id = 1; UPDATE t SET n = 0; ALTER TABLE t ALTER n SET NOT NULL; CREATE TABLE gone AS SELECT 3 AS id; DROP TABLE gone`)
	p := Between(t, db, &Database{URL: "stdout:"})
	p.Env = []string{"XDG_STATE_HOME=" + t.TempDir()}
	says(t, p.Call("run", "--slot", "misspelt", "--publication", "theirs", "--no-copy"), 1, "no slot misspelt")
	first := p.Must("run", "--slot", db.Name, "--publication", "theirs", "--no-copy", "--until", "caught-up")
	says(t, first, 0, `{"topic":"lockstep.public.t","key":{"schema":`, `"after":{"id":2,"n":null}`, `"after":{"id":3}`)
	db.SQL("DELETE FROM t WHERE id = 1")
	lines := slices.Collect(strings.Lines(p.Must("run", "--until", "caught-up").Stdout))
	if strings.Contains(first.Stdout, `"op":"r"`) || len(lines) != 2 || !json.Valid([]byte(lines[0])) || !strings.Contains(lines[1], `"value":null`) {
		t.Errorf("expected no snapshot, and then only a delete and its tombstone: %s", lines)
	}
	p.Must("drop", "--yes")
	if left := db.SQL(`SELECT (SELECT count(*) FROM pg_replication_slots WHERE database = current_database()), (SELECT string_agg(pubname, ' ') FROM pg_publication),
		(SELECT count(*) FROM pg_namespace WHERE nspname = 'lockstep')`); left != "1|theirs|0" {
		t.Errorf("the slot and the publication should be all that is there: %s", left)
	}
}

// A Registry stands in for a schema registry.
type Registry struct {
	*httptest.Server
	mu      sync.Mutex
	schemas []struct{ subject, definition string }
	refuse  bool
}

func NewRegistry(t *testing.T) *Registry {
	r, mux := &Registry{}, http.NewServeMux()
	mux.HandleFunc("POST /subjects/{subject}/versions", func(w http.ResponseWriter, request *http.Request) {
		var body struct{ Schema string }
		r.mu.Lock()
		defer r.mu.Unlock()
		_ = json.NewDecoder(request.Body).Decode(&body)
		entry := struct{ subject, definition string }{request.PathValue("subject"), body.Schema}
		if !slices.Contains(r.schemas, entry) && (r.refuse || !json.Valid([]byte(body.Schema))) {
			http.Error(w, `{"error_code":40901,"message":"incompatible"}`, http.StatusConflict)
			return
		} else if !slices.Contains(r.schemas, entry) {
			r.schemas = append(r.schemas, entry)
		}
		_, _ = fmt.Fprintf(w, `{"id":%d}`, slices.Index(r.schemas, entry))
	})
	r.Server = httptest.NewServer(mux)
	t.Cleanup(r.Close)
	return r
}

func (r *Registry) Flags() (flags []string) {
	for _, side := range []string{"key", "value"} {
		flags = append(flags, "--property", side+".converter=avro", "--property", side+".converter.schema.registry.url="+r.URL)
	}
	return flags
}

func TestKafkaWithTLSAndSASLAndAvro(t *testing.T) {
	t.Parallel()
	certified := httptest.NewTLSServer(nil) // for its certificate
	defer certified.Close()
	ca := filepath.Join(t.TempDir(), "ca.pem")
	must(t, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certified.Certificate().Raw}), 0o600))
	broker := NewBroker(t, kfake.TLS(&tls.Config{Certificates: certified.TLS.Certificates}), kfake.EnableSASL(),
		kfake.Superuser("PLAIN", "plain", "s@cret"), kfake.Superuser("SCRAM-SHA-256", "scram-sha-256", "s@cret"), kfake.Superuser("SCRAM-SHA-512", "scram-sha-512", "s@cret"))
	db, registry := NewDatabase(t, sourceServer), NewRegistry(t)
	db.SQL("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
	as := func(mechanism, password, ca string) *Pipeline {
		return Between(t, db, &Database{URL: fmt.Sprintf("kafka://%s:%s@%s/shop?sasl=%[1]s&%[4]s", mechanism, password, broker.Address, ca)})
	}
	says(t, as("plain", "s%40cret", "tls=true").Call("run"), 1, "certificate")
	if result := as("plain", "not-for-show", "ca="+ca).Call("run"); result.Code == 0 || result.Says("not-for-show") {
		t.Errorf("with a wrong password: %s", result)
	}
	as("plain", "s%40cret", "ca="+ca).Must("run", append(registry.Flags(), "--until", "caught-up")...)
	registry.mu.Lock()
	registry.refuse = true
	registry.mu.Unlock()
	db.SQL("INSERT INTO t VALUES (2)")
	as("scram-sha-256", "s%40cret", "ca="+ca).Must("run", "--until", "caught-up")
	db.SQL("ALTER TABLE t ADD n int; INSERT INTO t VALUES (3)")
	says(t, as("scram-sha-512", "s%40cret", "ca="+ca).Call("run"), 1, "409 Conflict", "compatibility")
}
