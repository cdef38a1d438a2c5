package postgres

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"lockstep/internal/change"
	"lockstep/internal/pg"
)

// A batch ends at the first commit past the soft limits, and inside a transaction at twice those. Larger batches
// are no faster, and these keep the process's memory near 100 MB.
const (
	batchBytes   = 8 << 20
	batchChanges = 50_000
	// beat is the longest that Next waits.
	beat = 200 * time.Millisecond
)

// stream turns messages into batches. All of its work happens inside Next.
type stream struct {
	source  *Source
	request change.Request
	wire    *wire
	release func() // the spool
	// inputs are read before the wire, last first: the spool, and what scratch files have held back.
	inputs []*input
	run    frames // from the wire
	text   bool   // values are arriving as text
	timer  *time.Timer

	tables    map[uint32]*change.Table
	relations map[uint32]*relation
	recorder  recorder
	catalog   *pg.Conn // opened when first needed
	records   bool     // DDL arrives in the log

	inProgress map[uint32]*scratch // large transactions that have yet to commit
	filling    *scratch            // the one whose messages are arriving
	// early holds this transaction's rows for unknown tables. CREATE TABLE AS sends its rows before its DDL.
	early       *scratch
	earlyTables map[uint32]bool

	message  message
	open     bool // inside a transaction
	altered  bool // which has changed the schema
	current  change.Transaction
	position change.LSN
	batch    change.Batch
	bytes    int
	sealed   bool
}

type input struct {
	next  func() (frames, error)
	run   frames
	close func()
	end   change.LSN // if set, the input is a whole transaction that commits here
}

// Stream implements change.Source.
func (s *Source) Stream(ctx context.Context, request change.Request) (change.Stream, error) {
	st := &stream{
		source: s, request: request, position: request.From, timer: time.NewTimer(beat),
		tables: pg.ByID(request.Tables), relations: map[uint32]*relation{}, inProgress: map[uint32]*scratch{},
	}
	st.recorder = recorder{source: s, tables: st.tables}
	err := s.DB.Use(ctx, func(conn *pg.Conn) (err error) {
		st.records, err = Records(ctx, conn)
		return err
	})
	if err != nil {
		return nil, err
	}
	st.release = s.Spool.take()
	if err := st.connect(ctx); err != nil {
		st.Close()
		return nil, err
	}
	return st, nil
}

// connect opens whatever follows the position: a segment of the spool, or else the slot.
func (s *stream) connect(ctx context.Context) error {
	spooled, err := s.source.Spool.open(s.position)
	if err != nil {
		return err
	}
	s.request.From, s.text, s.sealed = s.position, s.request.Text || spooled != nil, true
	if spooled != nil {
		s.inputs = append(s.inputs, spooled)
		return nil
	}
	s.wire, err = s.source.dial(ctx, s.position, s.text)
	if err == nil {
		err = s.source.reaches(ctx, s.position)
	}
	return err
}

func (s *stream) Acknowledge(position change.LSN) {
	if s.wire != nil {
		s.wire.acknowledge(position)
	}
	s.source.Spool.discard(position)
}

func (s *stream) Close() {
	if s.wire != nil {
		s.wire.close()
	}
	for _, in := range s.inputs {
		in.close()
	}
	for _, file := range s.inProgress {
		file.close()
	}
	s.early.close()
	s.catalog.Close()
	s.release()
}

func (s *stream) Next(ctx context.Context) (*change.Batch, error) {
	clear(s.batch.Changes) // they keep their blocks alive
	s.batch = change.Batch{Changes: s.batch.Changes[:0], Transactions: s.batch.Transactions[:0], Text: s.text}
	if s.open {
		s.batch.Transactions = append(s.batch.Transactions, s.current)
	}
	s.bytes, s.sealed = 0, false
	s.timer.Reset(beat)
	for !s.sealed && !s.finished() {
		more, err := s.step(ctx)
		if err != nil {
			return nil, s.explain(err)
		}
		if more {
			continue
		}
		if !s.open && (len(s.batch.Changes) > 0 || s.batch.Awaited) {
			break
		}
		select {
		case <-s.wire.arrived:
		case <-s.timer.C:
			s.sealed = true
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	s.batch.End, s.batch.Partial = s.position, s.open
	return &s.batch, nil
}

func (s *stream) finished() bool { return s.request.Until != 0 && s.position >= s.request.Until }

func (s *stream) explain(err error) error {
	if pg.Is(err, pg.UndefinedFunction) && !s.text { // an array or a row of a type that has no binary form
		return change.ErrNeedText
	}
	return lostSlot(err)
}

// step handles one frame, and reports false if none has arrived.
func (s *stream) step(ctx context.Context) (bool, error) {
	if len(s.inputs) > 0 {
		return true, s.stepInput(ctx, s.inputs[len(s.inputs)-1])
	}
	if s.wire == nil {
		return true, s.connect(ctx)
	}
	if len(s.run) == 0 {
		var err error
		if s.run, err = s.wire.take(); s.run == nil {
			return false, err
		}
		// Count what will be passed over too, or a flood of it would keep Next from returning.
		s.sealed = !s.open && s.bytes >= batchBytes
	}
	tag, body := s.run.cut()
	return true, s.frame(ctx, tag, body)
}

func (s *stream) stepInput(ctx context.Context, in *input) (err error) {
	if len(in.run) > 0 {
		tag, body := in.run.cut()
		return s.frame(ctx, tag, body)
	}
	if in.run, err = in.next(); !errors.Is(err, io.EOF) {
		return err
	}
	in.close()
	s.inputs = s.inputs[:len(s.inputs)-1]
	if in.end != 0 {
		s.commit(in.end)
	}
	return nil
}

func (s *stream) frame(ctx context.Context, tag byte, body []byte) error {
	s.bytes += len(body)
	switch {
	case tag == framePlain:
		return s.handle(ctx, body)
	case tag == frameStreamed:
		body[4] = body[0] // over the subtransaction's ID
		return s.handle(ctx, body[4:])
	case tag != copyData:
		return endOf(tag, body)
	case len(body) == keepaliveSize && body[0] == keepalive:
		if !s.open { // every transaction that committed before this position has been sent
			s.advance(change.LSN(binary.BigEndian.Uint64(body[1:])))
			if sent := int64(binary.BigEndian.Uint64(body[9:])); len(s.batch.Transactions) == 0 && sent != 0 {
				s.batch.AsOf = timeOf(sent)
			}
		}
		return nil
	case len(body) <= walDataHeader || body[0] != walData:
		return fmt.Errorf("the source sent a malformed frame of %d bytes", len(body))
	}
	body = body[walDataHeader:]
	switch {
	case s.filling == nil || body[0] == tagStreamStop:
		return s.handle(ctx, body)
	case body[0] == tagOrigin || len(body) < 5:
		return nil
	default:
		return s.filling.add(frameStreamed, body)
	}
}

func (s *stream) handle(ctx context.Context, data []byte) (err error) {
	m := &s.message
	if err := m.decode(data); err != nil {
		return err
	}
	switch m.tag {
	case byte(change.Insert), byte(change.Update), byte(change.Delete):
		err = s.row(data)
	case tagBegin:
		s.begin()
	case tagCommit:
		s.commit(m.end)
	case tagRelation:
		s.relations[m.relation] = m.described
		err = s.noticeDrift(ctx, m.relation, m.described)
	case byte(change.Truncate):
		for _, id := range m.truncated {
			if layout := s.layout(id); layout != nil {
				s.add(change.Change{Op: change.Truncate, Layout: layout})
			}
		}
	case tagMessage:
		s.batch.Awaited = s.batch.Awaited || string(m.prefix) == markerPrefix
	case tagStreamStart:
		if s.inProgress[m.xid] == nil {
			s.inProgress[m.xid], err = newScratch(m.xid)
		}
		s.filling = s.inProgress[m.xid]
	case tagStreamStop:
		s.filling = nil
	case tagStreamAbort:
		if file := s.inProgress[m.xid]; file != nil && m.subXID != m.xid {
			return file.abort(m.subXID)
		}
		s.inProgress[m.xid].close()
		delete(s.inProgress, m.xid)
	case tagStreamCommit:
		file := s.inProgress[m.xid]
		if file == nil {
			return fmt.Errorf("the source committed transaction %d without having sent it", m.xid)
		}
		if s.begin(); s.open {
			delete(s.inProgress, m.xid)
			err = s.replay(file, m.end)
		}
	}
	return err
}

func (s *stream) replay(file *scratch, end change.LSN) error {
	reader, err := file.readFrom(0)
	s.inputs = append(s.inputs, &input{next: reader.next, close: file.close, end: end})
	return err
}

func (s *stream) begin() {
	m := &s.message
	if s.request.Until != 0 && m.commit >= s.request.Until {
		s.position = s.request.Until
		return
	}
	s.open, s.current = true, change.Transaction{ID: m.xid, Commit: m.commit, Time: timeOf(m.time)}
	s.batch.Transactions = append(s.batch.Transactions, s.current)
}

// repeated reports whether the sink already has the current transaction. Only a spool sends those.
func (s *stream) repeated() bool { return s.current.Commit < s.request.From }

func (s *stream) commit(end change.LSN) {
	s.open, s.batch.AsOf = false, s.current.Time
	s.advance(end)
	s.early.close()
	s.early, s.earlyTables = nil, nil
	s.recorder.queries = nil
	s.sealed = s.sealed || s.altered || s.bytes >= batchBytes || len(s.batch.Changes) >= batchChanges
	s.altered = false
}

func (s *stream) advance(position change.LSN) {
	if s.request.Until != 0 {
		position = min(position, s.request.Until)
	}
	s.position = max(s.position, position)
}

// layout returns nil for a table that is not the pipeline's.
func (s *stream) layout(id uint32) *change.Layout {
	r := s.relations[id]
	if r == nil {
		return nil
	}
	if r.layout == nil && s.tables[id] != nil {
		r.layout = &change.Layout{Table: s.tables[id], Fields: r.fields, Full: r.full}
	}
	return r.layout
}

func (s *stream) add(c change.Change) {
	if !s.repeated() {
		c.Transaction = int32(len(s.batch.Transactions) - 1)
		s.batch.Changes = append(s.batch.Changes, c)
	}
}

func (s *stream) row(data []byte) (err error) {
	m := &s.message
	r := s.relations[m.relation]
	if r == nil || !s.open || m.old != nil && m.old.Len() != len(r.fields) || m.new != nil && m.new.Len() != len(r.fields) {
		return fmt.Errorf("the source sent a row that does not fit its description of table %d", m.relation)
	}
	if r.layout != nil || s.layout(m.relation) != nil {
		s.add(change.Change{Op: change.Op(m.tag), Layout: r.layout, Old: m.old, New: m.new})
		s.sealed = s.sealed || s.bytes >= 2*batchBytes || len(s.batch.Changes) >= 2*batchChanges
		return nil
	}
	switch {
	case m.tag != byte(change.Insert) || s.repeated():
	case r.name == change.Name{Schema: "lockstep", Name: "log"}:
		return s.logged(m.new)
	case r.name.Schema != "lockstep" && s.records:
		if s.early == nil {
			if s.early, err = newScratch(0); err != nil {
				return err
			}
			s.earlyTables = map[uint32]bool{}
		}
		s.earlyTables[m.relation] = true
		return s.early.add(framePlain, data)
	}
	return nil
}

// logged handles a row of the DDL log, whose last column is the record.
func (s *stream) logged(row change.Row) error {
	values := row.Values(nil)
	var id int64
	if raw := values[0].Bytes(); s.text {
		_, _ = fmt.Sscan(string(raw), &id)
	} else {
		id = int64(binary.BigEndian.Uint64(raw))
	}
	e, err := parseEntry(id, values[3].Bytes())
	if err != nil {
		return err
	}
	s.recorder.remember(e)
	schemaChange := s.recorder.read(id, string(values[2].Bytes()), e)
	s.announce(schemaChange)
	for _, t := range schemaChange.Tables {
		if t.Before == nil && s.earlyTables[t.After.ID] {
			early := s.early
			s.early, s.earlyTables = nil, nil
			return s.replay(early, 0)
		}
	}
	return nil
}

// announce ends the batch with a schema change whose shapes are already in s.tables.
func (s *stream) announce(schemaChange *change.SchemaChange) {
	s.batch.Schema, s.sealed, s.altered = schemaChange, true, true
	for _, t := range schemaChange.Tables {
		if t.Before != nil && s.relations[t.Before.ID] != nil {
			s.relations[t.Before.ID].layout = nil
		}
	}
}
