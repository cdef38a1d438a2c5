//go:build outside

package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"lockstep/internal/kafkalab"
)

// One real broker and one real Debezium serve all of these, in turn.
func TestOutsideKafka(t *testing.T) {
	t.Parallel()
	classPath, err := kafkalab.ClassPath("..")
	must(t, err)
	java := kafkalab.Java{ClassPath: classPath, Options: kafkalab.Quick}
	kafka, err := kafkalab.StartBroker(t.Context(), java)
	must(t, err)
	t.Cleanup(kafka.Close)
	connect, err := kafkalab.StartConnect(t.Context(), java, kafka.Address)
	must(t, err)
	t.Cleanup(connect.Close)

	t.Run("same as Debezium", func(t *testing.T) { sameAsDebezium(t, &Broker{Address: kafka.Address, t: t}, connect) })
	t.Run("takeover and back", func(t *testing.T) { takeoverAndBack(t, &Broker{Address: kafka.Address, t: t}, connect) })
	connect.Kill()
	t.Run("Avro in Java", func(t *testing.T) { avroInJava(t, &Broker{Address: kafka.Address, t: t}, java) })
	t.Run("kills", func(t *testing.T) { onceUnderKills(t, &Broker{Address: kafka.Address, t: t}, kafka) })
}

const variants = `
default:
other: key.converter=org.apache.kafka.connect.json.JsonConverter key.converter.schemas.enable=false value.converter=org.apache.kafka.connect.json.JsonConverter
	value.converter.replace.null.with.default=false provide.transaction.metadata=true skipped.operations=none decimal.handling.mode=string time.precision.mode=connect
	binary.handling.mode=hex interval.handling.mode=string hstore.handling.mode=map include.unknown.datatypes=true column.exclude.list=public.texts.v
	message.key.columns=public.keyless:t schema.name.adjustment.mode=avro field.name.adjustment.mode=avro
flat: table.include.list=public.(whole|parts_.*|the_end|indexed|defaults|numbers) skipped.operations=none decimal.handling.mode=double heartbeat.interval.ms=1000 transforms=r,u
	transforms.r.type=io.debezium.transforms.ByLogicalTableRouter transforms.r.topic.regex=(.*)parts_.* transforms.r.topic.replacement=$1parts
	transforms.u.type=io.debezium.transforms.ExtractNewRecordState transforms.u.delete.tombstone.handling.mode=rewrite transforms.u.add.fields=op,source.table,db:base
	transforms.u.add.headers=op,db
renamed: table.include.list=public.(whole|the_end|times) time.precision.mode=adaptive_time_microseconds transforms=u,r transforms.u.type=io.debezium.transforms.ExtractNewRecordState
	transforms.r.type=org.apache.kafka.connect.transforms.RegexRouter transforms.r.regex=([^.]+)\.public\.(.*) transforms.r.replacement=$1.$2 key.converter=org.apache.kafka.connect.storage.StringConverter
outbox: table.include.list=public.(outbox|the_end) transforms=o predicates=p predicates.p.type=org.apache.kafka.connect.transforms.predicates.TopicNameMatches
	predicates.p.pattern=.*outbox transforms.o.predicate=p transforms.o.type=io.debezium.transforms.outbox.EventRouter transforms.o.table.expand.json.payload=true
	transforms.o.table.fields.additional.placement=type:header:eventType transforms.o.route.topic.replacement=outbox.${routedByValue}
`

// sameAsDebezium posts the same connectors to both. Lockstep writes to a broker of its own, so even the prefix is the same.
func sameAsDebezium(t *testing.T, theirs *Broker, connect *kafkalab.Server) {
	db, ours := NewDatabase(t, sourceServer), NewBroker(t)
	db.File("testdata/debezium/tables.sql")
	db.SQL("CREATE PUBLICATION dbz_publication FOR ALL TABLES")
	api := Serve(t, t.TempDir(), "--kafka", "kafka://"+ours.Address)
	var prefixes []string
	for line := range strings.Lines(strings.TrimSpace(strings.ReplaceAll(variants, "\n\t", " "))) {
		prefix, properties, _ := strings.Cut(line, ":")
		config := kafkalab.Connector(db.Server, db.Name, prefix)
		for _, property := range strings.Fields(properties) {
			name, value, _ := strings.Cut(property, "=")
			config[name] = value
		}
		_, err := connect.Call(t.Context(), http.MethodPost, "/connectors", map[string]any{"name": prefix, "config": config})
		must(t, err)
		config["slot.name"] += "_lockstep"
		api.Must(http.StatusCreated, "POST", "/connectors", map[string]any{"name": prefix, "config": config})
		prefixes = append(prefixes, prefix)
	}
	await := func(rows int) {
		for _, broker := range []*Broker{ours, theirs} {
			for _, prefix := range prefixes {
				Eventually(t, "the last row of "+prefix, func() bool { return len(broker.Records(prefix+".public.the_end", prefix+".the_end")) == rows })
			}
		}
		Eventually(t, "all are streaming", func() bool {
			return db.Int("SELECT count(*) FROM pg_replication_slots WHERE active AND database = current_database()") == 2*len(prefixes)
		})
	}
	await(1)
	db.File("testdata/debezium/changes.sql")
	await(2)
	time.Sleep(2 * time.Second) // Debezium's topics do not arrive together

	want, got := byKey(theirs.Records(prefixes...)), byKey(ours.Records(prefixes...))
	if len(want) < 150 {
		t.Fatalf("Debezium wrote only %d keys", len(want))
	}
	all := maps.Clone(want)
	maps.Copy(all, got)
	for _, key := range slices.Sorted(maps.Keys(all)) {
		if a, b := want[key], got[key]; a != b {
			same := 0
			for same < min(len(a), len(b)) && a[same] == b[same] {
				same++
			}
			from := max(0, same-70)
			t.Errorf("%.50s ... %s\nDebezium: %.600s\nLockstep: %.600s", key, key[max(0, len(key)-50):], a[from:], b[from:])
		}
	}
	a, b := theirs.Records("__debezium-heartbeat.flat")[0], ours.Records("__debezium-heartbeat.flat")[0]
	if want, got := byKey([]*kgo.Record{a}), byKey([]*kgo.Record{b}); !maps.Equal(want, got) {
		t.Errorf("heartbeats differ:\n%v\n%v", want, got)
	}
	for _, prefix := range prefixes {
		_, err := connect.Call(t.Context(), http.MethodDelete, "/connectors/"+prefix, nil)
		must(t, err)
	}
}

// allowed is the list in docs/kafka.md of what may differ.
var allowed = [][2]string{
	{`("op":"."|"payload":\{),?"ts_ms":\d+(,"ts_us":\d+,"ts_ns":\d+)?`, "$1"}, // processing time
	{`runId=[-\w]+`, ""},
	{`"ts_ms":\d+,("snapshot":"(true|first|last)\w*","db":"\w+"),.*?("schema":"\w+","table":"[^"]+"),"txId":\w+,"lsn":\d+`, "$1,$3"}, // when a snapshot was taken
	{`"ts_ms":\d+(,[^{}]*)"ts_us":\d+,"ts_ns":\d+(,"schema":"","table":"","txId":null)`, "$1$2"},                                     // a message outside a transaction
	{`io\.debezium\.connector\.postgresql\.LogicalDecodingMessageMonitor[^"]*`, "LOGICAL_DECODING_MESSAGE"},
}

var collections = regexp.MustCompile(`\{"data_collection":.*\}\]`)

// byKey returns, for each topic, partition and key, all that was written, in order.
func byKey(records []*kgo.Record) map[string]string {
	written := map[string]string{}
	for _, r := range records {
		if strings.HasSuffix(r.Topic, ".public.parts") && bytes.Contains(r.Value, []byte(`"table":"parts"`)) {
			continue // Debezium reads a partitioned table's rows twice: as the parent's and as the partitions'
		}
		key, text := fmt.Sprintf("%s %d %s", r.Topic, r.Partition, r.Key), string(r.Value)
		if r.Key == nil {
			key = r.Topic
		}
		for _, h := range r.Headers {
			text += fmt.Sprintf(" %s=%s", h.Key, h.Value)
		}
		for _, rule := range allowed {
			text = regexp.MustCompile(rule[0]).ReplaceAllString(text, rule[1])
		}
		text = collections.ReplaceAllStringFunc(text, func(list string) string {
			return fmt.Sprint(slices.Sorted(strings.SplitSeq(strings.Trim(list, "{}]"), "},{")))
		})
		lines := append(slices.Collect(strings.Lines(written[key])), text+"\n")
		if r.Key == nil || strings.HasSuffix(r.Topic, ".transaction") { // no key, no order; and an END's ID may be the next BEGIN's
			slices.Sort(lines)
		}
		written[key] = strings.Join(lines, "")
	}
	return written
}

func takeoverAndBack(t *testing.T, broker *Broker, connect *kafkalab.Server) {
	db := NewDatabase(t, sourceServer)
	db.SQL(fmt.Sprintf(countersSQL, 1, 100))
	config := kafkalab.Connector(db.Server, db.Name, "taken")
	config["value.converter"], config["value.converter.schemas.enable"] = "org.apache.kafka.connect.json.JsonConverter", "false"
	call := func(method, path string, body any) {
		t.Helper()
		_, err := connect.Call(t.Context(), method, "/connectors"+path, body)
		must(t, err)
	}
	grows := func(who string) {
		before := len(broker.Records("taken.public"))
		Eventually(t, who+" streams", func() bool { return len(broker.Records("taken.public")) > max(before, 100)+100 })
	}
	call(http.MethodPost, "", map[string]any{"name": "taken", "config": config})
	stop := Count(t, db, 100)
	grows("Debezium")

	p := broker.Feed(db, "taken")
	run := p.Start("--slot", config["slot.name"], "--publication", "dbz_publication", "--no-copy", "--property", "value.converter.schemas.enable=false")
	Eventually(t, "Lockstep waits for the slot", func() bool { return strings.Contains(run.Log(), "still in use") })
	call(http.MethodPut, "/taken/stop", nil)
	p.Wait()
	grows("Lockstep")

	run.Terminate()
	var status struct{ Position string }
	must(t, json.Unmarshal([]byte(p.Must("status", "--json").Stdout), &status))
	lsn := db.Int("SELECT '" + status.Position + "'::pg_lsn - '0/0'")
	call(http.MethodPatch, "/taken/offsets", map[string]any{"offsets": []any{map[string]any{
		"partition": map[string]any{"server": "taken"}, "offset": map[string]any{"lsn": lsn, "lsn_commit": lsn}}}})
	p.Must("drop", "--yes")
	call(http.MethodPut, "/taken/resume", nil)
	grows("Debezium, again,")
	stop()
	last := db.Int("UPDATE counters SET n = n + 1 WHERE id = 1 RETURNING n")
	Eventually(t, "the last change", func() bool {
		return slices.ContainsFunc(broker.Events("taken.public"), func(e Event) bool { return e.After["n"] == float64(last) && e.After["id"] == 1.0 })
	})
	call(http.MethodDelete, "/taken", nil)
	repeats, reads := CheckCounters(t, db, broker.Events("taken.public"))
	if t.Logf("%d changes were repeated", repeats); reads != 100 {
		t.Errorf("%d rows were read, so there was another snapshot", reads)
	}
	if db.Int("SELECT count(*) FROM pg_namespace WHERE nspname = 'lockstep'") != 0 {
		t.Error("a takeover created the schema lockstep")
	}
}

func onceUnderKills(t *testing.T, broker *Broker, kafka *kafkalab.Server) {
	db := NewDatabase(t, sourceServer)
	db.SQL(fmt.Sprintf(countersSQL, 1000, 20_000))
	p := broker.Feed(db, "killed")
	stop := Count(t, db, 20_000)
	run := p.Start(append(schemaless, "--workers", "1")...)
	for i := range 8 {
		Eventually(t, "it runs", func() bool { return strings.Contains(run.Log(), "running") })
		time.Sleep(time.Duration(100+i*70) * time.Millisecond)
		if i == 4 {
			kafka.Kill()
			must(t, kafka.Start(t.Context()))
			p.Wait()
		}
		run.Kill()
		run = p.Start(schemaless...)
	}
	p.Wait()
	run.Signal(syscall.SIGSTOP)
	successor := p.Start()
	p.Wait()
	run.Signal(syscall.SIGCONT)
	Eventually(t, "the stale process stands by", func() bool { return strings.Contains(run.Log(), "standing by") })
	stop()
	p.Wait()
	if repeats, _ := CheckCounters(t, db, broker.Events("killed.public")); repeats > 0 || !successor.Running() {
		t.Errorf("%d changes were repeated; the successor said:\n%s", repeats, successor.Log())
	}
}

// avroInJava has Apache's library decode every record, and check that each new schema can read the data of the last.
func avroInJava(t *testing.T, broker *Broker, java kafkalab.Java) {
	db, registry := NewDatabase(t, sourceServer), NewRegistry(t)
	db.File("testdata/debezium/tables.sql")
	p := broker.Feed(db, "avro")
	p.Start(append(registry.Flags(), "--property", "event.converting.failure.handling.mode=warn", "--property", "provide.transaction.metadata=true")...)
	p.Wait()
	db.File("testdata/debezium/changes.sql")
	p.Wait()
	var input strings.Builder
	registry.mu.Lock()
	for i, s := range registry.schemas {
		fmt.Fprintf(&input, "schema\t%d\t%s\t%s\n", i, s.subject, s.definition)
	}
	registry.mu.Unlock()
	for _, r := range broker.Records("avro.") {
		for _, content := range [][]byte{r.Key, r.Value} {
			if content != nil {
				fmt.Fprintf(&input, "record\t%x\n", content)
			}
		}
	}
	cmd := java.Command("testdata/debezium/Decode.java")
	cmd.Stdin = strings.NewReader(input.String())
	says(t, Spawn(t, cmd).Exit(), 0, "compatible avro.public.Odd_Name_-value", `"a_b": "z", "extra": 5`, `"i2": -32768, "i8": 9223372036854775807, "o": 4000000000, "f4": 1.5, "f8": 0.1`,
		`"i4": [1, null, 3]`, `"pt": {"x": 1.5, "y": -2.0`, `{"id": 2, "i": null`, `"snapshot": "last"`, `"status": "END"`, `"type": "ALTER"`, `"content": "inside"`)
}
