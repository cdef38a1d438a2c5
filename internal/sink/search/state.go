package search

// Only one document can be written atomically, and a thousand tables' entries are too many to write at every commit.
// So a lane has two. The head is what a commit writes: the entries that have changed since the base. When those have
// grown many, the base is brought up to date.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"sync"
	"time"

	"lockstep/internal/change"
	"lockstep/internal/pg"
	"lockstep/internal/sink/event"
	"lockstep/internal/sink/web"
)

const (
	format    = 1
	headBytes = 16 << 10
	// trust is how long a lane writes documents without looking whether it has been taken over. It is less than a lease
	// or Kafka takes to give up on a process, so one that wakes from such a freeze looks first.
	trust = 2 * time.Second
)

type record struct {
	Format  int           `json:"format"`
	Serial  int64         `json:"serial"` // rises with each commit
	Entries event.Entries `json:"entries"`
	// These are the head's.
	Base    int64       `json:"base,omitempty"` // its serial
	Ledger  *web.Ledger `json:"ledger,omitempty"`
	Deletes []deletion  `json:"deletes,omitempty"` // that the ledger counts as done, and that may not be
}

// revision is what lets a document be replaced only by the one who last read or wrote it.
type revision struct {
	Seq  int64 `json:"_seq_no"`
	Term int64 `json:"_primary_term"` // zero if there is no document
}

type stored struct {
	revision
	record `json:"_source"`
}

type state struct {
	*Target
	index string
	lane  int

	head, base stored // of the claim
	cached     stored // the base that Read last saw
	mu         sync.Mutex
	confirmed  time.Time
}

func (s *state) path(name string) string {
	return fmt.Sprintf("/%s/_doc/%s-%d", inPath(s.index), name, s.lane)
}

func (s *state) get(ctx context.Context, name string) (stored, error) {
	doc := stored{record: record{Format: format, Entries: event.Entries{}, Ledger: web.NewLedger()}}
	err := s.call(ctx, http.MethodGet, s.path(name), nil, into(&doc))
	if hasStatus(err, http.StatusNotFound) {
		return doc, nil
	}
	if err == nil && doc.Format != format {
		err = &change.Stop{Cause: fmt.Sprintf("the index %s is not in format %d", s.index, format), Remedy: "upgrade Lockstep"}
	}
	return doc, err
}

var errTakenOver = fmt.Errorf("another process has taken the pipeline over: %w", pg.ErrRetry)

func (s *state) put(ctx context.Context, name string, doc *stored) error {
	condition := fmt.Sprintf("?if_seq_no=%d&if_primary_term=%d", doc.Seq, doc.Term)
	if doc.Term == 0 {
		condition = "?op_type=create"
	}
	started := time.Now()
	err := s.call(ctx, http.MethodPut, s.path(name)+condition, marshal(doc.record), into(&doc.revision))
	if hasStatus(err, http.StatusConflict) {
		return errTakenOver
	}
	if err == nil && doc == &s.head {
		s.confirmed = started
	}
	return err
}

// merge returns the entries of a commit. The base must have been read after the head, and so may be the later one.
func merge(head, base record) event.Entries {
	entries := maps.Clone(base.Entries)
	if head.Serial > base.Serial {
		maps.Copy(entries, head.Entries)
	}
	maps.DeleteFunc(entries, func(_ string, entry json.RawMessage) bool { return entry == nil || string(entry) == "null" })
	return entries
}

func (s *state) read(ctx context.Context) (map[string][]byte, error) {
	head, err := s.get(ctx, "head")
	if err != nil || head.Term == 0 {
		return nil, err
	}
	if head.Base != s.cached.Serial || s.cached.Entries == nil {
		base, err := s.get(ctx, "base")
		if err != nil {
			return nil, err
		}
		s.cached = base
	}
	return merge(head.record, s.cached.record).Map(), nil
}

// claim writes the head as it is, which no earlier writer can then replace.
func (s *state) claim(ctx context.Context) (_ map[string][]byte, err error) {
	if s.head, err = s.get(ctx, "head"); err != nil {
		return nil, err
	}
	if s.head.Term == 0 {
		s.head.Serial = time.Now().UnixMicro() // so that no reader takes the base of an earlier pipeline for this one's
		err = s.create(ctx, s.index, object{"mappings": object{"enabled": false}, "settings": object{"number_of_shards": 1, "auto_expand_replicas": "0-2"}})
	}
	if err == nil {
		err = s.put(ctx, "head", &s.head)
	}
	if err == nil {
		s.base, err = s.get(ctx, "base")
	}
	if err != nil {
		return nil, err
	}
	return merge(s.head.record, s.base.record).Map(), nil
}

func (s *state) commit(ctx context.Context, entries map[string][]byte) error {
	size := 0
	for key, entry := range s.head.Entries {
		if _, replaced := entries[key]; !replaced {
			size += len(key) + len(entry)
		}
	}
	if size > headBytes {
		if err := s.confirm(ctx, 0); err != nil { // or else a successor would find its base replaced
			return err
		}
		s.base.record = record{Format: format, Serial: s.head.Serial, Entries: merge(s.head.record, s.base.record)}
		if err := s.put(ctx, "base", &s.base); err != nil {
			return err
		}
		s.head.Entries = event.Entries{}
	}
	for key, entry := range entries {
		s.head.Entries[key] = entry // nil stays, to hide the base's
	}
	s.head.Serial, s.head.Base = s.head.Serial+1, s.base.Serial
	s.head.Ledger.Commit()
	return s.put(ctx, "head", &s.head)
}

// confirm fails if the lane has been taken over, unless it was known to be ours a moment ago. Several goroutines may
// call it at once.
func (s *state) confirm(ctx context.Context, moment time.Duration) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	// The wall clock too, since the other stands still while a machine sleeps.
	if max(now.Sub(s.confirmed), now.Round(0).Sub(s.confirmed)) < moment {
		return nil
	}
	head, err := s.get(ctx, "head")
	if err != nil {
		return err
	}
	if head.revision != s.head.revision {
		return errTakenOver
	}
	s.confirmed = now
	return nil
}

// drop removes the lane's documents, and with the last lane's the index.
func (s *state) drop(ctx context.Context) error {
	for _, name := range []string{"base", "head"} {
		if err := s.call(ctx, http.MethodDelete, s.path(name), nil, nil); err != nil && !hasStatus(err, http.StatusNotFound) {
			return err
		}
	}
	var left struct{ Count int }
	err := s.refresh(ctx, s.index)
	if err == nil {
		err = s.call(ctx, http.MethodGet, "/"+inPath(s.index)+"/_count", nil, into(&left))
	}
	if err == nil && left.Count == 0 {
		return s.remove(ctx, s.index)
	}
	if hasStatus(err, http.StatusNotFound) {
		return nil
	}
	return err
}

// create makes an index, unless it is there.
func (t *Target) create(ctx context.Context, index string, definition object) error {
	err := t.call(ctx, http.MethodPut, "/"+inPath(index), marshal(definition), nil)
	if r, refused := errors.AsType[*refusal](err); refused && r.Fault.Type == "resource_already_exists_exception" {
		return nil
	}
	return err
}
