package search

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"lockstep/internal/change"
	"lockstep/internal/sink/event"
)

func TestParse(t *testing.T) {
	for url, want := range map[string]string{
		"elasticsearch+https://me:hidden@host:9200/shop/":    "https://host:9200 shop",
		"opensearch+http://[::1]/under/here/shop?interval=0": "http://[::1]/under/here shop",
		"opensearch://me:hidden@host/shop":                   "opensearch+https://",
		"opensearch+https://me:12/hidden@host/shop":          "percent-encoded",
		"opensearch+https://me:hidden#@host/shop":            "percent-encoded",
		"opensearch+https://a,b/shop":                        "one host",
		"opensearch+https://host:9200":                       "a prefix",
		"opensearch+https://host/Shop":                       "lower-case",
		"opensearch+https://host/lockstep":                   "not lockstep itself",
		"opensearch+https://host/shop?password=hidden":       "the options",
	} {
		target, err := Parse(url)
		var got string
		if err == nil {
			got = target.root + " " + target.prefix + " " + target.label
		} else {
			got = err.Error()
		}
		if !strings.Contains(got, want) || strings.Contains(got, "hidden") {
			t.Errorf("%s gives %q, want %q", url, got, want)
		}
	}
}

// A process that has not heard from the cluster for a while looks whether it still has the lane before it writes.
func TestStaleWriterIsFenced(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			t.Errorf("%s %s", r.Method, r.URL)
		}
		_, _ = io.WriteString(w, `{"_seq_no":8,"_primary_term":1,"_source":{"format":1}}`)
	}))
	defer server.Close()
	target, err := Parse("opensearch+" + server.URL + "/shop")
	if err != nil {
		t.Fatal(err)
	}
	opened, _ := target.Open("default", 0)
	o := opened.(*output)
	o.state.head.revision, o.state.confirmed = revision{Seq: 7, Term: 1}, time.Now().Add(-trust)
	if err := o.send(t.Context(), []action{{address: address{"index", "1"}, document: []byte("{}")}}, 1); !errors.Is(err, errTakenOver) {
		t.Errorf("got %v", err)
	}
}

// Any name and any key is one that the server takes, and two that differ stay apart.
func FuzzNames(f *testing.F) {
	f.Add("User", "user")
	f.Add("a.b", "a~2eb")
	f.Add(`a\`, ",")
	f.Add("_id", "%5Fid")
	f.Add(strings.Repeat("É", 300), strings.Repeat("É", 301))
	f.Fuzz(func(t *testing.T, a, b string) {
		if a == b || a == "" || b == "" || !utf8.ValidString(a) || !utf8.ValidString(b) {
			return
		}
		target, one, other := &Target{prefix: strings.Repeat("p", 40)}, change.Name{Schema: a, Name: b}, change.Name{Schema: b, Name: a}
		inlet := target.inlet(&event.Table{Name: one, Copy: 1 << 53})
		if len(inlet) > 255 || inlet != strings.ToLower(inlet) || strings.ContainsAny(inlet+target.alias(one), `\/*?"<>| ,#:`) {
			t.Errorf("%s is no name for an index", inlet)
		}
		if target.alias(one) == target.alias(other) || target.stem(one) == target.stem(other) || field(a) == field(b) {
			t.Errorf("%q and %q have become alike", a, b)
		}
		id := func(x, y string) string {
			return documentID([]int{0, 1}, []change.Value{change.Value("t...." + x), change.Value("t...." + y)})
		}
		if len(id(a, b)) > longestID || id(a, b) == id(b, a) || id(a+","+b, a) == id(a, b+","+a) {
			t.Errorf("%q and %q give the id %s", a, b, id(a, b))
		}
	})
}
