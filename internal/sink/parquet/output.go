package parquet

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"sync"

	"lockstep/internal/sink/event"
)

// Output implements event.Output.
type Output struct {
	*Target
	home, lane string // the pipeline's folder, and the lane's with a slash

	seen        map[string][]byte // by Read
	seenVersion string
	state       *state // once claimed
	version     string

	writers []*writer
	defined []event.TableEvent
	mu      sync.Mutex
	staged  map[string]string
}

// Pace implements event.Output.
func (o *Output) Pace() event.Pace { return event.Pace{Rows: o.interval, Idle: o.interval} }

// Writer implements event.Output.
func (o *Output) Writer() event.Writer {
	w := &writer{Output: o, tables: map[*event.Table]*backlog{}}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.writers = append(o.writers, w)
	return w
}

// Full implements event.Output. Rows that wait on disk are not compressed yet, so more of them make a file.
func (o *Output) Full() bool {
	var spilled int64
	for _, w := range o.writers {
		spilled += w.spilled
	}
	return len(o.staged) > 0 || spilled >= 8*o.size
}

// Define implements event.Output.
func (o *Output) Define(_ context.Context, e *event.TableEvent) error {
	if e.Op != event.Begin || !e.Table.Filling {
		o.defined = append(o.defined, *e)
	}
	return nil
}

// announce writes the file for a table event. A marker says which copy is the table from now on. The first copy needs
// none, so the files of a table that has had no other hold nothing but rows. A file with no rows shows the columns.
func (o *Output) announce(ctx context.Context, e event.TableEvent) error {
	t, marked := *e.Table, e.Op != event.Alter
	switch e.Op {
	case event.Drop:
		t.Copy, t.Columns, t.Key = t.Copy+1, nil, nil // which has no rows, or is a later table's
	case event.Begin, event.End:
		first, err := o.bucket.list(ctx, folderOf(&t), 1)
		if err != nil || len(first) > 0 && strings.HasPrefix(first[0], copyPrefix(&t)) {
			return err
		}
		marked = len(first) > 0
	}
	f, err := o.newFile(&t)
	if err != nil {
		return err
	}
	defer f.discard()
	if f.first = e.LSN; marked {
		if _, err := f.add(appendRecord(nil, marker, e.Place, nulls(len(t.Columns)))); err != nil {
			return err
		}
	}
	return o.stage(ctx, f)
}

func copyPrefix(t *event.Table) string { return fmt.Sprintf("%s%016d-", folderOf(t), t.Copy) }

// stage ends a file, and adds it to the next commit.
func (o *Output) stage(ctx context.Context, f *file) error {
	if err := f.finish(); err != nil {
		return err
	}
	id := strings.ToLower(rand.Text()[:12])
	if err := o.bucket.put(ctx, o.stagedPrefix()+id, f.temporary); err != nil {
		return err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.staged == nil {
		o.staged = map[string]string{}
	}
	o.staged[o.stagedPrefix()+id] = fmt.Sprintf("%s%016X-%s.parquet", copyPrefix(f.table), uint64(f.first), id)
	return nil
}

// Commit implements event.Store.
func (o *Output) Commit(ctx context.Context, entries map[string][]byte) error {
	var open, waiting []*backlog
	for _, w := range o.writers {
		for _, b := range w.tables {
			if b.slot {
				open = append(open, b)
			} else {
				waiting = append(waiting, b)
			}
		}
	}
	// The open files go first, so that their memory is free for the others.
	err := each(ctx, append(open, waiting...), func(ctx context.Context, b *backlog) error { return b.finish(ctx) })
	if err == nil {
		err = each(ctx, o.defined, o.announce)
	}
	if err == nil {
		err = o.record(ctx, entries, o.staged)
	}
	o.reset()
	return err
}

func (o *Output) reset() {
	for _, w := range o.writers {
		w.reset()
	}
	o.defined, o.staged = nil, nil
}

// Close implements event.Store.
func (o *Output) Close() {
	o.reset()
	o.writers = nil
}
