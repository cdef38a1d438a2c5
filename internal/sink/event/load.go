package event

// A table is sent in ranges of pages, several at once, and each round of ranges is one commit. To go on under a later
// snapshot takes nothing special: a row that no change has touched is still on its page, and every change is sent.

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"lockstep/internal/change"
	"lockstep/internal/debezium"
	"lockstep/internal/pg"
	"lockstep/internal/reconcile"
)

const (
	chunkBytes = 2 << 20
	// A round is this many chunks for each worker, or as many small tables.
	roundChunks = 2
	roundTables = 200
	// turn is how long tables are sent before the stream has its turn, once the first snapshot is complete.
	turn = 2 * time.Second
)

// Begin has a sink with no position start from one. The tables are sent too, unless the settings say not to.
func (s *Sink) Begin(position change.LSN, tables []*change.Table) {
	s.State.Position, s.State.Previous, s.State.Split, s.State.Sent = position, 0, 0, 0
	for id := range s.State.Tables {
		delete(s.State.Tables, id)
		s.touch(id)
	}
	for _, table := range tables {
		s.Resend(table, "")
		s.State.Tables[table.ID].Behind = s.State.Tables[table.ID].Behind && (s.State.Copied || !s.State.Settings.NoCopy)
	}
	s.State.Copied = s.State.Copied || s.State.Unsent() == 0
}

// Load implements change.Sink.
func (s *Sink) Load(ctx context.Context, snapshot *change.Snapshot) error {
	s.claimed = false
	if s.State.Position == 0 {
		s.Begin(snapshot.Position, snapshot.Tables)
	}
	s.adopt(snapshot.Tables)
	if err := s.Save(ctx); err != nil || !s.Behind() {
		return err
	}
	s.claimed = false
	l := &loader{Sink: s, at: debezium.Place{LSN: snapshot.Position, Transaction: change.Transaction{Time: time.Now()}}}
	err := l.open(ctx, snapshot.Name)
	if l.reader != nil {
		defer l.reader.Close()
	}
	for started := time.Now(); err == nil && s.Behind() && (!s.State.Copied || time.Since(started) < turn); {
		err = l.round(ctx)
	}
	s.claimed = err == nil
	return err
}

// adopt takes the shapes of a snapshot at the sink's position.
func (s *Sink) adopt(tables []*change.Table) {
	present := pg.ByID(tables)
	for id, m := range s.State.Tables {
		if present[id] == nil {
			s.follow(change.TableChange{Before: m.Table})
		}
	}
	for _, table := range tables {
		m := s.State.Tables[table.ID]
		switch {
		case m == nil && s.Follows:
			s.Resend(table, "")
		case m == nil:
			s.follow(change.TableChange{After: table})
		case m.Table.Listing != table.Listing || !table.Matches(m.Table) || m.Table.File != table.File || m.Table.Owner != table.Owner:
			s.follow(change.TableChange{Before: m.Table, After: table, Rewritten: table.RewrittenSince(m.Table)})
		}
		if m = s.State.Tables[table.ID]; m.Behind && m.File != table.File {
			m.File, m.NextPage, m.Done = table.File, 0, 0
			s.touch(table.ID)
		}
	}
}

type loader struct {
	*Sink
	at       debezium.Place
	reader   *pg.Snapshot
	queue    []*source
	encoders chan *debezium.Encoder
	begun    bool // a row has been sent
}

// source is a table that is being read.
type source struct {
	*Member
	size   reconcile.Size
	layout *change.Layout
	query  string
}

type chunk struct {
	*source
	reconcile.Chunk
	opening string     // the mark of its first row
	last    change.Row // held back, since it may have to be marked as the last
	only    bool       // it is the first too
}

func (l *loader) open(ctx context.Context, snapshot string) error {
	catalog, err := l.catalog(ctx)
	if err != nil {
		return err
	}
	l.encoders = make(chan *debezium.Encoder, l.Workers)
	for range l.Workers {
		l.encoders <- l.Options.NewEncoder(catalog, l.Output.Send)
	}
	var tables []*change.Table
	for _, m := range l.State.Members() {
		if l.begun = l.begun || m.Done > 0 && !l.State.Copied; m.Behind {
			l.queue, tables = append(l.queue, l.sourceOf(m)), append(tables, m.Table)
		}
	}
	sizes, err := reconcile.Sizes(ctx, l.conn, tables)
	if err != nil {
		return err
	}
	for i, t := range l.queue {
		t.size, t.Bytes = sizes[i], sizes[i].Bytes
	}
	l.reader, err = l.Source.Import(ctx, snapshot)
	return err
}

func (l *loader) sourceOf(m *Member) *source {
	columns := slices.DeleteFunc(slices.Clone(m.Table.Columns), func(c change.Column) bool {
		return c.Generated == "v" || c.Generated != "" && !l.Generated
	})
	t := &source{Member: m, layout: &change.Layout{Table: m.Table}, query: "SELECT " + pg.ColumnList(columns) + " FROM ONLY " + m.Table.Quoted() + " WHERE "}
	for _, c := range columns {
		t.layout.Fields = append(t.layout.Fields, change.Field{Name: c.Name, TypeID: c.TypeID, Modifier: c.Modifier})
	}
	return t
}

// plan takes the next round's chunks off the queue.
func (l *loader) plan() (chunks []*chunk) {
	for bytes := int64(0); len(l.queue) > 0 && bytes < int64(l.Workers*roundChunks*chunkBytes) && len(chunks) < roundTables; {
		t := l.queue[0]
		perPage := max(t.size.Bytes/max(t.size.Pages, 1), 1)
		c := &chunk{source: t, Chunk: reconcile.Chunk{First: t.NextPage, End: t.NextPage + max(chunkBytes/perPage, 1)}}
		if c.First == 0 && t.size.Pages > 0 {
			if c.opening = "first_in_data_collection"; !l.begun {
				c.opening, l.begun = "first", true
			}
		}
		if t.NextPage, t.Done = c.End, min(c.End*perPage, t.Bytes); c.End >= t.size.Pages {
			c.End, t.Behind, l.queue = reconcile.Open, false, l.queue[1:]
		}
		l.touch(t.Table.ID)
		chunks, bytes = append(chunks, c), bytes+min(t.size.Bytes, chunkBytes)
	}
	return chunks
}

func (l *loader) round(ctx context.Context) error {
	chunks := l.plan()
	group, reading := errgroup.WithContext(ctx)
	group.SetLimit(l.Workers)
	for _, c := range chunks {
		group.Go(func() error { return l.read(reading, ctx, c) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	chunks = slices.DeleteFunc(chunks, func(c *chunk) bool { return c.last == nil })
	for i, c := range chunks {
		mark, err := l.closing(ctx, c, chunks[i+1:])
		if err == nil {
			encoder := <-l.encoders
			err = l.sendRow(ctx, encoder, c, c.last, mark)
			l.encoders <- encoder
		}
		if err != nil {
			return err
		}
	}
	l.State.Copied = l.State.Copied || len(l.queue) == 0
	return l.commit(ctx, nil)
}

func (l *loader) sendRow(ctx context.Context, encoder *debezium.Encoder, c *chunk, row change.Row, mark string) error {
	at := l.at
	at.Snapshot = mark
	return encoder.Change(ctx, &change.Change{Op: change.Insert, Layout: c.layout, New: row}, &at)
}

// read sends all of a chunk but its last row. The messages outlive the reading, so they have a context of their own.
func (l *loader) read(ctx, sending context.Context, c *chunk) error {
	encoder := <-l.encoders
	defer func() { l.encoders <- encoder }()
	return l.reader.ReadTable(ctx, c.Table, func(conn *pg.Conn) (err error) {
		if c.last != nil { // it has had to give way to DDL, and what it sent cannot be taken back by itself
			return change.ErrMoved
		}
		mark := "true"
		if c.opening != "" {
			mark = c.opening
		}
		rows := conn.PgConn().ExecParams(ctx, c.query+c.Where(), nil, nil, nil, nil)
		for err == nil && rows.NextRow() {
			if c.only = c.last == nil; !c.only {
				err, mark = l.sendRow(sending, encoder, c, c.last, mark), "true"
			}
			c.last = binary.BigEndian.AppendUint16(c.last[:0], uint16(len(rows.Values())))
			for _, content := range rows.Values() {
				c.last = appendValue(c.last, content)
			}
		}
		if _, closeErr := rows.Close(); err == nil {
			err = closeErr
		}
		return err
	})
}

// closing returns the mark of a chunk's last row, given the round's later chunks that have rows.
func (l *loader) closing(ctx context.Context, c *chunk, later []*chunk) (string, error) {
	more, err := len(later) > 0 && later[0].source == c.source, error(nil)
	if !more && c.Behind {
		more, err = l.hasRows(ctx, c.source)
	}
	switch {
	case more && c.only && c.opening != "":
		return c.opening, err
	case more || err != nil:
		return "true", err
	}
	more = len(later) > 0
	for i := 0; i < len(l.queue) && !more && err == nil; i++ {
		more, err = l.hasRows(ctx, l.queue[i])
	}
	if more && c.only && c.opening == "first" {
		return "first", err
	} else if more {
		return "last_in_data_collection", err
	}
	return "last", err
}

// hasRows reports whether any of a table's rows have yet to be read.
func (l *loader) hasRows(ctx context.Context, t *source) (found bool, err error) {
	err = l.reader.ReadTable(ctx, t.Table, func(conn *pg.Conn) (err error) {
		found, err = pg.Value[bool](ctx, conn, fmt.Sprintf("SELECT true FROM ONLY %s WHERE ctid >= '(%d,0)' UNION ALL SELECT false LIMIT 1", t.Table.Quoted(), t.NextPage))
		return err
	})
	return found, err
}
