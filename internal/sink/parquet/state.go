package parquet

// A commit has four steps: its files are staged out of sight; the state is swapped for one that lists them, which is
// the commit; they are moved into sight; and the state is swapped again, to say so. Whoever claims the lane next takes
// the last two again, and removes any other staged file.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"lockstep/internal/change"
	"lockstep/internal/sink/event"
)

const (
	format    = 1
	stateFile = "state.json"
	// requests is how many files are encoded, sent or moved at once.
	requests = 8
)

// state is a lane's one object that changes.
type state struct {
	Format  int           `json:"format"`
	Epoch   int64         `json:"epoch"` // rises with each claim, and starts the names of staged files
	Entries event.Entries `json:"entries"`
	Next    *commit       `json:"next,omitempty"`
}

type commit struct {
	Entries map[string][]byte `json:"entries"`
	Files   map[string]string `json:"files"` // where each staged file goes
}

// Label implements event.Store.
func (o *Output) Label() string { return o.label }

// Identity implements event.Store.
func (o *Output) Identity(context.Context) (string, error) { return o.label + "/" + o.home, nil }

func (o *Output) load(ctx context.Context, key, known string) (*state, string, error) {
	content, version, err := o.bucket.get(ctx, key, known)
	if err != nil || version == known && known != "" {
		return nil, version, err
	}
	s := &state{Format: format, Entries: event.Entries{}}
	if version != "" && (json.Unmarshal(content, s) != nil || s.Format != format || s.Entries == nil) {
		return nil, "", &change.Stop{Cause: fmt.Sprintf("%s in %s is not a state in format %d", key, o.label, format), Remedy: "upgrade Lockstep, or restore the file"}
	}
	return s, version, nil
}

// Read implements event.Store.
func (o *Output) Read(ctx context.Context) (map[string][]byte, error) {
	s, version, err := o.load(ctx, o.lane+stateFile, o.seenVersion)
	if err != nil {
		return nil, err
	}
	if s != nil {
		o.seen, o.seenVersion = s.Entries.Map(), version
	}
	return maps.Clone(o.seen), nil
}

// Claim implements event.Store.
func (o *Output) Claim(ctx context.Context) (_ map[string][]byte, err error) {
	o.Close()
	if o.state, o.version, err = o.load(ctx, o.lane+stateFile, ""); err != nil {
		return nil, err
	}
	o.state.Epoch = max(o.state.Epoch+1, time.Now().UnixMicro())
	if err := o.save(ctx); err != nil {
		return nil, err
	}
	if err := o.publish(ctx); err != nil {
		return nil, err
	}
	staged, err := o.bucket.list(ctx, o.lane+"staged/", 0)
	if err != nil {
		return nil, err
	}
	return o.state.Entries.Map(), each(ctx, staged, func(ctx context.Context, key string) error {
		if key >= o.stagedPrefix() { // a successor's, if this process has been asleep
			return nil
		}
		return o.bucket.remove(ctx, key)
	})
}

func (o *Output) stagedPrefix() string { return fmt.Sprintf("%sstaged/%016d-", o.lane, o.state.Epoch) }

func (o *Output) save(ctx context.Context) error {
	content, err := json.Marshal(o.state)
	if err != nil {
		return err
	}
	version, err := o.bucket.swap(ctx, o.lane+stateFile, content, o.version)
	if err == nil {
		o.version = version
	}
	return err
}

// record commits entries with the files that have been staged.
func (o *Output) record(ctx context.Context, entries map[string][]byte, files map[string]string) error {
	if o.state.Next = (&commit{Entries: entries, Files: files}); len(files) > 0 {
		if err := o.save(ctx); err != nil {
			return err
		}
	}
	return o.publish(ctx)
}

func (o *Output) publish(ctx context.Context) error {
	next := o.state.Next
	if next == nil {
		return nil
	}
	err := each(ctx, slices.Collect(maps.Keys(next.Files)), func(ctx context.Context, key string) error {
		err := o.bucket.move(ctx, key, next.Files[key])
		if errors.Is(err, errGone) {
			return &change.Stop{Cause: fmt.Sprintf("%s in %s was removed before it could become %s", key, o.label, next.Files[key]),
				Remedy: "restore it; or lockstep drop, and run again, which copies every table anew"}
		}
		return err
	})
	if err != nil {
		return err
	}
	o.state.Entries, o.state.Next = o.state.Entries.With(next.Entries), nil
	return o.save(ctx)
}

// Drop implements event.Store. A commit that was half in sight is finished, if that can be done.
func (o *Output) Drop(ctx context.Context) error {
	if _, err := o.Claim(ctx); err != nil && (o.state == nil || o.state.Next == nil) {
		return err
	}
	keys, err := o.bucket.list(ctx, o.lane, 0)
	if err != nil {
		return err
	}
	return each(ctx, keys, o.bucket.remove)
}

// Check implements event.Checker. Two pipelines may share a prefix, but each would hide the other's rows of one table.
func (o *Output) Check(ctx context.Context, tables []*event.Table, fresh bool) (stops []change.Stop, err error) {
	if !fresh {
		return nil, nil
	}
	keys, err := o.bucket.list(ctx, ownFolder+"/", 0)
	if err != nil {
		return nil, err
	}
	taken := map[change.Name]string{}
	for _, key := range keys {
		if !strings.HasSuffix(key, "/0/"+stateFile) || strings.HasPrefix(key, o.home+"/") {
			continue
		}
		s, _, err := o.load(ctx, key, "")
		if err != nil {
			return nil, err
		}
		if other, err := event.ParseState(s.Entries.Map()); err == nil {
			for _, t := range other.Shapes() {
				taken[t.FullName()] = path.Base(path.Dir(path.Dir(key)))
			}
		}
	}
	for _, t := range tables {
		if taken[t.Name] != "" {
			stops = append(stops, change.Stop{Table: t.String(), Cause: "the pipeline " + taken[t.Name] + " writes to its folder", Remedy: "give each pipeline its own prefix, or its own tables"})
		}
	}
	return stops, nil
}

// each does work on some items at once.
func each[T any](ctx context.Context, items []T, work func(context.Context, T) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(requests)
	for _, item := range items {
		group.Go(func() error {
			if err := context.Cause(ctx); err != nil {
				return err
			}
			return work(ctx, item)
		})
	}
	return group.Wait()
}
