// Package stdout prints messages as lines of JSON. A pipe cannot hold a position, so that is kept in a file, and is
// written after the lines: a crash repeats some, and loses none.
package stdout

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"lockstep/internal/debezium"
	"lockstep/internal/durable"
)

// Output implements event.Output.
type Output struct {
	Prefix string

	file    string
	entries map[string]json.RawMessage
	mu      sync.Mutex
	out     *bufio.Writer
}

// New reads a URL like stdout:prefix?state=file. The key tells this pipeline's file from others.
func New(target, key string) (*Output, error) {
	prefix, query, _ := strings.Cut(strings.TrimLeft(strings.TrimPrefix(target, "stdout:"), "/"), "?")
	values, err := url.ParseQuery(query)
	file := values.Get("state")
	if values.Del("state"); err != nil || len(values) > 0 {
		return nil, errors.New("the target must be like stdout: or stdout:prefix?state=FILE")
	}
	if file == "" {
		file = filepath.Join(durable.Dir(), url.PathEscape(key+"/"+prefix)+".json")
	}
	file, err = filepath.Abs(file)
	return &Output{Prefix: cmp.Or(prefix, "lockstep"), file: file, out: bufio.NewWriterSize(os.Stdout, 256<<10)}, err
}

// Label implements event.Output.
func (o *Output) Label() string { return "stdout:" + o.Prefix }

// Identity implements event.Output.
func (o *Output) Identity(context.Context) (string, error) { return o.file, nil }

// Read implements event.Output.
func (o *Output) Read(context.Context) (map[string][]byte, error) {
	content, err := os.ReadFile(o.file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var stored map[string]json.RawMessage
	if err == nil {
		err = json.Unmarshal(content, &stored)
	}
	if err != nil {
		return nil, fmt.Errorf("reading the position in %s: %w", o.file, err)
	}
	entries := map[string][]byte{}
	for key, entry := range stored {
		entries[key] = entry
	}
	return entries, nil
}

// Claim implements event.Output.
func (o *Output) Claim(ctx context.Context) (map[string][]byte, error) {
	entries, err := o.Read(ctx)
	o.entries = map[string]json.RawMessage{}
	for key, entry := range entries {
		o.entries[key] = entry
	}
	return entries, errors.Join(err, os.MkdirAll(filepath.Dir(o.file), 0o700))
}

// Send implements event.Output.
func (o *Output) Send(_ context.Context, m debezium.Message) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	headers := map[string]*string{}
	for _, h := range m.Headers {
		if headers[h.Key] = nil; h.Value != nil {
			headers[h.Key] = new(string(h.Value))
		}
	}
	topic, _ := json.Marshal(m.Topic)
	named, _ := json.Marshal(headers)
	line := fmt.Appendf(nil, `{"topic":%s,"key":%s,"value":%s,"headers":%s}`+"\n", topic, orNull(m.Key), orNull(m.Value), named)
	if len(line) > o.out.Available() { // so that a kill leaves no half line
		if err := o.out.Flush(); err != nil {
			return err
		}
	}
	_, err := o.out.Write(line)
	return err
}

func orNull(content []byte) []byte {
	if content == nil {
		return []byte("null")
	}
	return content
}

// Commit implements event.Output.
func (o *Output) Commit(_ context.Context, entries map[string][]byte) error {
	if err := o.out.Flush(); err != nil {
		return err
	}
	for key, entry := range entries {
		if o.entries[key] = entry; entry == nil {
			delete(o.entries, key)
		}
	}
	content, _ := json.Marshal(o.entries)
	return durable.Write(o.file, content)
}

// Drop implements event.Output.
func (o *Output) Drop(context.Context) error { return os.RemoveAll(o.file) }

// Close implements event.Output.
func (o *Output) Close() {}
