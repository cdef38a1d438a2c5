package event

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"time"

	"lockstep/internal/change"
	"lockstep/internal/debezium"
	"lockstep/internal/pg"
)

// A source transaction is continued in the next commit after this many changes, or this long, which is well within the
// time that Kafka gives a transaction.
const (
	splitChanges = 250_000
	splitAfter   = 20 * time.Second
)

// Sink implements change.Sink.
type Sink struct {
	Output  Messenger
	Options *debezium.Options
	Source  pg.DB
	Workers int
	// Follows is set if the source tells of every new table and every rewrite, so that their rows can be sent.
	Follows bool
	// Generated is set if stored generated columns are in the stream.
	Generated bool
	State     *State

	claimed bool            // and nothing has been sent since the last commit
	dirty   map[uint32]bool // tables whose entries have changed
	stored  Progress
	behind  int
	encoder *debezium.Encoder
	conn    *pg.Conn // for the catalog and for large values

	at      debezium.Place
	seen    int64 // changes of the current transaction
	split   int64 // and how many of those were committed before
	altered []change.TableChange
	opened  time.Time // when the first message since the last commit was sent
	beaten  time.Time
}

// Resume implements change.Sink.
func (s *Sink) Resume(ctx context.Context) (change.State, error) {
	if !s.claimed {
		entries, err := s.Output.Claim(ctx)
		if err == nil {
			s.State, err = ParseState(entries)
		}
		if err != nil {
			return change.State{}, err
		}
		s.claimed, s.dirty, s.stored, s.behind, s.opened = true, map[uint32]bool{}, s.State.Progress, s.State.Unsent(), time.Time{}
	}
	s.encoder, s.at, s.seen, s.altered = nil, debezium.Place{Previous: s.State.Previous}, 0, nil
	return change.State{Position: s.State.Position, Tables: s.State.Shapes()}, nil
}

// Close ends its connection to the source.
func (s *Sink) Close() { s.conn.Close() }

// Behind implements change.Sink.
func (s *Sink) Behind() bool { return s.behind > 0 }

func (s *Sink) connect(ctx context.Context) (err error) {
	if s.conn == nil {
		s.conn, err = s.Source.Connect(ctx)
	}
	return err
}

func (s *Sink) catalog(ctx context.Context) (*debezium.Catalog, error) {
	if err := s.connect(ctx); err != nil {
		return nil, err
	}
	return debezium.ReadCatalog(ctx, s.conn)
}

func (s *Sink) send(ctx context.Context, m debezium.Message) error {
	if s.opened.IsZero() {
		s.opened = time.Now()
	}
	return s.Output.Send(ctx, m)
}

// Apply implements change.Sink. Unlike a table target it leaves out no change to a table that is behind.
func (s *Sink) Apply(ctx context.Context, batch *change.Batch) error {
	if !batch.Text && len(batch.Changes) > 0 {
		return change.ErrNeedText
	}
	s.claimed = false
	if s.encoder == nil {
		catalog, err := s.catalog(ctx)
		if err != nil {
			return err
		}
		s.encoder = s.Options.NewEncoder(catalog, s.send)
	}
	changes := batch.Changes
	for i, transaction := range batch.Transactions {
		if s.at.Commit != transaction.Commit || s.at.ID != transaction.ID {
			s.seen, s.split = 0, 0
			if transaction.Commit == s.State.Split {
				s.split = s.State.Sent
			}
		}
		s.at.Transaction = transaction
		for ; len(changes) > 0 && int(changes[0].Transaction) == i; changes = changes[1:] {
			if err := s.change(ctx, &changes[0]); err != nil {
				return err
			}
		}
		if i == len(batch.Transactions)-1 && batch.Schema != nil {
			if err := s.alter(ctx, batch.Schema); err != nil {
				return err
			}
		}
		if err := s.endTransaction(ctx); err != nil {
			return err
		}
	}
	if batch.Partial {
		return nil
	}
	return s.endBatch(ctx, batch)
}

func (s *Sink) change(ctx context.Context, c *change.Change) (err error) {
	if s.seen > s.split && (s.seen-s.split == splitChanges || s.seen%256 == 0 && s.overdue()) {
		s.State.Split, s.State.Sent, s.split = s.at.Commit, s.seen, s.seen
		if err := s.commit(ctx, nil); err != nil {
			return err
		}
	}
	s.seen++
	s.at.LSN, s.encoder.Muted = c.LSN, s.seen <= s.split
	if c.Op == change.Message {
		if s.at.ID == 0 {
			s.at.Previous = c.LSN
		}
		return s.encoder.Logical(ctx, c.Message, &s.at)
	}
	// An update may move a row from a page that has yet to be sent to one that has been, so it has to be complete.
	if c.Op == change.Update && !s.encoder.Muted && (s.Options.FetchToast || s.behind > 0 && s.unsent(c.Layout.Table.ID)) {
		if c.New, err = s.complete(ctx, c); err != nil {
			return err
		}
	}
	return s.encoder.Change(ctx, c, &s.at)
}

func (s *Sink) unsent(table uint32) bool {
	return s.State.Tables[table] != nil && s.State.Tables[table].Behind
}

func (s *Sink) overdue() bool { return !s.opened.IsZero() && time.Since(s.opened) > splitAfter }

// alter sends a schema change. The stored shapes follow only with the end of the transaction.
func (s *Sink) alter(ctx context.Context, schema *change.SchemaChange) error {
	catalog, err := s.catalog(ctx)
	if err != nil {
		return err
	}
	s.encoder.Refresh(catalog)
	s.at.LSN, s.encoder.Muted = s.at.Commit, s.split > 0 && s.seen <= s.split
	for _, c := range schema.Tables {
		s.altered = append(s.altered, c)
		if c.Before != nil && c.After != nil && !c.Rewritten && c.After.Matches(c.Before) {
			continue
		}
		if err := s.encoder.Altered(ctx, c, schema.Command, &s.at); err != nil {
			return err
		}
	}
	return nil
}

func (s *Sink) endTransaction(ctx context.Context) error {
	if s.at.End == 0 {
		return nil
	}
	s.encoder.Muted = false
	if err := s.encoder.Commit(ctx, &s.at); err != nil {
		return err
	}
	for _, c := range s.altered {
		s.follow(c)
	}
	s.altered, s.at.Previous = nil, s.at.End
	s.State.Position, s.State.Previous = s.at.End, s.at.End
	if s.State.Split <= s.at.Commit {
		s.State.Split, s.State.Sent = 0, 0
	}
	if s.overdue() {
		return s.commit(ctx, nil)
	}
	return nil
}

func (s *Sink) follow(c change.TableChange) {
	if c.After == nil {
		delete(s.State.Tables, c.Before.ID)
		s.touch(c.Before.ID)
		return
	}
	m := s.State.Tables[c.After.ID]
	switch {
	case m == nil:
		s.State.Tables[c.After.ID] = &Member{Table: c.After}
		s.touch(c.After.ID)
	case !s.Follows:
		m.Table = c.After
		s.touch(c.After.ID)
	case c.Rewritten:
		s.Resend(c.After, "the table was rewritten")
	case c.After.Listing != m.Table.Listing:
		s.Resend(c.After, "the table was out of the stream for a while")
	default:
		m.Table = c.After
		s.touch(c.After.ID)
	}
}

func (s *Sink) touch(table uint32) { s.dirty[table] = true }

// Resend has a table sent from its start. It counts from the next commit.
func (s *Sink) Resend(table *change.Table, reason string) {
	m := &Member{Table: table, Behind: table.Kind == change.Ordinary && table.Published() && s.Options.Takes(table.Schema, table.Name), Reason: reason}
	if m.Behind && reason != "" {
		slog.Info("sending a table again", "table", table, "because", reason)
		s.State.Recopies++
	}
	s.State.Tables[table.ID] = m
	s.touch(table.ID)
}

func (s *Sink) endBatch(ctx context.Context, batch *change.Batch) error {
	s.State.Position = batch.End
	if !batch.AsOf.IsZero() {
		s.State.AsOf = new(batch.AsOf)
	}
	if every := s.Options.Heartbeat; every > 0 && time.Since(s.beaten) >= every {
		s.beaten = time.Now()
		if err := s.encoder.Beat(ctx); err != nil {
			return err
		}
	}
	if !s.opened.IsZero() || batch.Awaited || len(s.dirty) > 0 {
		if err := s.commit(ctx, nil); err != nil {
			return err
		}
	}
	s.claimed = true
	return nil
}

// Flush implements change.Sink.
func (s *Sink) Flush(ctx context.Context) (change.LSN, error) {
	if s.State.Position == s.stored.Position {
		return s.stored.Position, nil
	}
	err := s.Save(ctx)
	return s.stored.Position, err
}

// Save commits the state as it is, with its settings.
func (s *Sink) Save(ctx context.Context) error {
	s.claimed, s.State.Settings.Format = false, format
	err := s.commit(ctx, map[string]any{settingsKey: s.State.Settings})
	s.claimed = err == nil
	return err
}

func (s *Sink) commit(ctx context.Context, more map[string]any) (err error) {
	entries := map[string][]byte{}
	for key, content := range more {
		entries[key], _ = json.Marshal(content)
	}
	entries[progressKey], _ = json.Marshal(s.State.Progress)
	for id := range s.dirty {
		key := fmt.Sprint(tablePrefix, id)
		if entries[key] = nil; s.State.Tables[id] != nil {
			entries[key], _ = json.Marshal(s.State.Tables[id])
		}
	}
	if err := s.Output.Commit(ctx, entries); err != nil {
		return err
	}
	if len(s.dirty) > 0 {
		s.behind = s.State.Unsent()
	}
	s.stored, s.opened = s.State.Progress, time.Time{}
	clear(s.dirty)
	return nil
}
