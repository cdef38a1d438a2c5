package event

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"time"

	"lockstep/internal/change"
	"lockstep/internal/mask"
	"lockstep/internal/pg"
)

// appendValue adds a value in text form to a row.
func appendValue(row, content []byte) []byte {
	if content == nil {
		return append(row, 'n')
	}
	return append(binary.BigEndian.AppendUint32(append(row, 't'), uint32(len(content))), content...)
}

// complete returns an update's new row with the values that PostgreSQL left out: from the old row, or else as the
// source has them now. If the row or the column has gone since, they stay out, and the stream will soon say why.
func (s *Sink) complete(ctx context.Context, c *change.Change) (change.Row, error) {
	if s.values = c.New.Values(s.values); !slices.ContainsFunc(s.values, change.Value.Unchanged) {
		return c.New, nil
	}
	var old []change.Value
	if c.Old != nil {
		old = c.Old.Values(nil)
	}
	var missing []int
	for i, f := range c.Layout.Fields {
		if s.values[i].Unchanged() && old != nil && (f.Identity || c.Layout.Full) {
			s.values[i] = old[i]
		} else if s.values[i].Unchanged() {
			missing = append(missing, i)
		}
	}
	var err error
	if missing != nil {
		err = s.fetch(ctx, c.Layout, missing)
	}
	return change.NewRow(s.values), err
}

// fetch fills in some of s.values.
func (s *Sink) fetch(ctx context.Context, layout *change.Layout, missing []int) error {
	var columns, conditions, asText []string
	var key [][]byte
	for i, f := range layout.Fields {
		if name := change.Quote(f.Name); f.Identity {
			key = append(key, s.values[i].Bytes())
			conditions, asText = append(conditions, fmt.Sprintf("%s = $%d", name, len(key))), append(asText, fmt.Sprintf("%s::text = $%d", name, len(key)))
		} else if slices.Contains(missing, i) {
			columns = append(columns, name)
		}
	}
	if err := s.awaitVisible(ctx); err != nil || len(key) == 0 || len(columns) < len(missing) {
		return err
	}
	from := " FROM ONLY "
	if layout.Table.Kind == change.Partitioned {
		from = " FROM "
	}
	query := "SELECT " + strings.Join(columns, ", ") + from + layout.Table.Source().Quoted() + " WHERE "
	result := s.conn.PgConn().ExecParams(ctx, query+strings.Join(conditions, " AND "), key, nil, nil, nil).Read()
	if pg.Is(result.Err, pg.UndefinedFunction, "22") { // an extension's operator is not on the search path, or the key has a new type
		result = s.conn.PgConn().ExecParams(ctx, query+strings.Join(asText, " AND "), key, nil, nil, nil).Read()
	}
	if pg.Is(result.Err, pg.UndefinedColumn) && len(missing) > 1 { // the others are still wanted
		if err := s.fetch(ctx, layout, missing[:1]); err != nil {
			return err
		}
		return s.fetch(ctx, layout, missing[1:])
	}
	if pg.Is(result.Err, pg.UndefinedTable, pg.UndefinedColumn, pg.UnknownSchema) {
		return nil
	}
	if len(result.Rows) != 1 {
		return result.Err
	}
	for n, i := range missing {
		value, today := result.Rows[0][n:n+1], result.FieldDescriptions[n]
		if table := layout.Table; table.View != nil {
			column := table.Column(layout.Fields[i].Name)
			if today.TableOID != table.ID || today.TableAttributeNumber != uint16(column.Number) { // the name may now be a private one's
				continue
			}
			masks, err := mask.NewRow(table, []change.Column{*column})
			if err != nil {
				return err
			}
			value = masks.Text(value)
		}
		if sameType(layout.Fields[i], today.DataTypeOID) {
			s.values[i] = appendValue(nil, value[0])
		}
	}
	return result.Err
}

// sameType reports whether a value of today's type can stand in a field. A query's result shows no domains.
func sameType(f change.Field, today uint32) bool {
	const text, varchar = 25, 1043
	return f.TypeID == today || f.TypeID >= 10000 || (f.TypeID == text || f.TypeID == varchar) && (today == text || today == varchar)
}

// awaitVisible returns once a query can see the batch's transactions. A commit is in the stream a moment before that,
// or with a synchronous standby for as long as that takes.
func (s *Sink) awaitVisible(ctx context.Context) error {
	if err := s.connect(ctx); err != nil || s.unseen == nil {
		return err
	}
	ids := make([]int64, len(s.unseen))
	for i, t := range s.unseen {
		ids[i] = int64(t.ID)
	}
	for s.unseen = nil; ; {
		running, err := pg.Value[bool](ctx, s.conn, `SELECT EXISTS (SELECT FROM pg_locks
			WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock' AND granted AND transactionid::text::bigint = ANY ($1))`, ids)
		if !running {
			return err
		}
		if err := pg.Sleep(ctx, time.Millisecond); err != nil {
			return err
		}
	}
}
