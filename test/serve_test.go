package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"lockstep/internal/kafkalab"
)

// An API is a `lockstep serve`.
type API struct {
	*Process
	URL string
}

// Serve starts one that keeps its connectors in a folder.
func Serve(t *testing.T, dir string, flags ...string) *API {
	t.Helper()
	process := Spawn(t, exec.Command(binary, append([]string{"serve", "--listen", ":0", "--state-dir", dir}, flags...)...))
	t.Cleanup(func() {
		if log := process.Log(); t.Failed() {
			t.Logf("serve said:\n%s", log[max(0, len(log)-3000):])
		}
	})
	return &API{process, dashboardOf(t, process)}
}

// Must makes a call that must have a status, and returns the reply. The headers are names and values in turn.
func (a *API) Must(status int, method, path string, body any, headers ...string) string {
	a.t.Helper()
	content, err := json.Marshal(body)
	must(a.t, err)
	request, err := http.NewRequest(method, a.URL+path, bytes.NewReader(content))
	must(a.t, err)
	request.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	response, err := http.DefaultClient.Do(request)
	must(a.t, err)
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	must(a.t, err)
	if response.StatusCode != status || bytes.Contains(reply, []byte("not-for-show")) {
		a.t.Fatalf("%s %s: %s, where %d and no secret were expected: %s", method, path, response.Status, status, reply)
	}
	return string(reply)
}

func (a *API) awaits(path, text string) {
	a.t.Helper()
	Eventually(a.t, path+" has "+text, func() bool { return strings.Contains(a.Must(200, "GET", path, nil), text) })
}

func TestServeConnectors(t *testing.T) {
	t.Parallel()
	db, broker, dir := NewDatabase(t, sourceServer), NewBroker(t), t.TempDir()
	db.SQL("CREATE TABLE t (id int PRIMARY KEY, n numeric DEFAULT 1, d int DEFAULT 1, odd pg_lsn); INSERT INTO t VALUES (1)")
	file := filepath.Join(dir, "pipelines.yaml")
	must(t, os.WriteFile(file, fmt.Appendf(nil, "kafka: kafka://%s\nsource: %s\nproperties:\n  value.converter.schemas.enable: false\n"+
		"pipelines:\n  - name: listed\n    target: kafka://%[1]s/listed\n", broker.Address, db.URL), 0o600))
	api := Serve(t, dir, "-c", file)
	sent := func(prefix string, count int) {
		t.Helper()
		Eventually(t, fmt.Sprint(count, " events of ", prefix), func() bool { return len(broker.Events(prefix+".public")) == count })
	}
	sent("listed", 1)
	config := kafkalab.Connector(db.Server, db.Name, "shop")
	config["publication.autocreate.mode"], config["topic.creation.default.partitions"], config["tasks.max"] = "filtered", "2", "1"
	with := func(name, key, value string) map[string]any {
		changed := maps.Clone(config)
		changed[key] = value
		return map[string]any{"name": name, "config": changed}
	}
	for key, value := range map[string]string{"signal.data.collection": "public.s", "snapshot.mode": "always", "table.include.list": "(?!x)", "database.password": "${env:X}"} {
		if reply := api.Must(400, "POST", "/connectors", with("shop", key, value)); !strings.Contains(reply, key) {
			t.Errorf("%s is not refused by name: %s", key, reply)
		}
	}
	body := with("shop", "name", "shop")
	api.Must(403, "POST", "/connectors", body, "Sec-Fetch-Site", "cross-site")
	api.Must(403, "POST", "/connectors", body, "Origin", "http://elsewhere.invalid")
	api.Must(403, "POST", "/connectors", body, "Host", "elsewhere.invalid")
	api.Must(415, "POST", "/connectors", body, "Content-Type", "text/plain")
	api.Must(404, "GET", "/connectors/shop", nil)
	api.Must(201, "POST", "/connectors", body)
	api.Must(409, "POST", "/connectors", body)
	api.Must(201, "POST", "/connectors", with("broken", "database.dbname", "missing"))
	api.awaits("/connectors/broken/status", "FAILED")
	api.awaits("/connectors", `["broken","listed","shop"]`)
	api.Must(200, "GET", "/connectors?expand=info&expand=status", nil)
	sent("shop", 1)
	says(t, Result{Stderr: api.Log()}, 0, "TRUNCATE is not sent", "left out (public.t.odd)", "sent as null (public.t.n)", "default (public.t.d)")
	api.awaits("/api/view", "shop: public.t")

	var shown map[string]string
	must(t, json.Unmarshal([]byte(api.Must(200, "GET", "/connectors/shop/config", nil)), &shown))
	api.Must(200, "PUT", "/connectors/shop/config", shown)
	shown["database.hostname"] = "localhost"
	api.Must(400, "PUT", "/connectors/shop/config", shown)

	api.Must(202, "PUT", "/connectors/shop/pause", nil)
	db.SQL("INSERT INTO t VALUES (2)")
	sent("listed", 2)
	if strings.Contains(api.Kill().Stderr, "not-for-show") {
		t.Error("the log has the password")
	}
	api = Serve(t, dir, "-c", file)
	api.awaits("/connectors/shop/status", "PAUSED")
	sent("shop", 1)
	api.Must(202, "PUT", "/connectors/shop/resume", nil)
	api.Must(204, "POST", "/connectors/shop/restart", nil)
	sent("shop", 2)

	api.Must(400, "DELETE", "/connectors/shop/offsets", nil)
	api.Must(204, "PUT", "/connectors/shop/stop", nil)
	api.awaits("/connectors/shop/offsets", "lsn_commit")
	offset := func(lsn int) any {
		return map[string]any{"offsets": []any{map[string]any{"offset": map[string]int{"lsn": lsn}}}}
	}
	api.Must(400, "PATCH", "/connectors/shop/offsets", offset(1))
	db.SQL("INSERT INTO t VALUES (3)")
	api.Must(200, "PATCH", "/connectors/shop/offsets", offset(db.Int("SELECT pg_current_wal_lsn() - '0/0'")))
	api.Must(202, "PUT", "/connectors/shop/resume", nil)
	db.SQL("INSERT INTO t VALUES (4)")
	sent("shop", 3)
	api.Must(204, "PUT", "/connectors/shop/stop", nil)
	api.Must(200, "DELETE", "/connectors/shop/offsets", nil)
	api.Must(202, "PUT", "/connectors/shop/resume", nil)
	sent("shop", 3+4)

	api.Must(204, "DELETE", "/connectors/shop", nil)
	slots := "SELECT count(*) FROM pg_replication_slots WHERE slot_name = '" + config["slot.name"] + "'"
	kept := db.Int(slots)
	broker.Feed(db, "shop").Must("drop", "--name", "shop", "--yes")
	if kept != 1 || db.Int(slots) != 0 {
		t.Error("deleting a connector should leave its slot, and drop should remove it")
	}
}
