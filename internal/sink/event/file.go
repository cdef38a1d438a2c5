package event

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"lockstep/internal/durable"
)

// File keeps the entries on this machine, for a target that cannot hold them. It is most of a Store.
type File struct {
	Path    string // absolute
	entries Entries
}

// Identity implements Store.
func (f *File) Identity(context.Context) (string, error) { return f.Path, nil }

// Read implements Store.
func (f *File) Read(context.Context) (map[string][]byte, error) {
	content, err := os.ReadFile(f.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var stored Entries
	if err == nil {
		err = json.Unmarshal(content, &stored)
	}
	if err != nil {
		return nil, fmt.Errorf("reading the position in %s: %w", f.Path, err)
	}
	return stored.Map(), nil
}

// Claim implements Store.
func (f *File) Claim(ctx context.Context) (map[string][]byte, error) {
	entries, err := f.Read(ctx)
	f.entries = Entries{}.With(entries)
	return entries, errors.Join(err, os.MkdirAll(filepath.Dir(f.Path), 0o700))
}

// Commit implements Store.
func (f *File) Commit(_ context.Context, entries map[string][]byte) error {
	content, _ := json.Marshal(f.entries.With(entries))
	return durable.Write(f.Path, content)
}

// Drop implements Store.
func (f *File) Drop(context.Context) error { return os.RemoveAll(f.Path) }

// Entries are a Store's entries as one JSON object.
type Entries map[string]json.RawMessage

// With applies a commit's entries, and returns e.
func (e Entries) With(changed map[string][]byte) Entries {
	for key, entry := range changed {
		if e[key] = entry; entry == nil {
			delete(e, key)
		}
	}
	return e
}

// Map returns the entries as a Store does.
func (e Entries) Map() map[string][]byte {
	entries := make(map[string][]byte, len(e))
	for key, entry := range e {
		entries[key] = entry
	}
	return entries
}
