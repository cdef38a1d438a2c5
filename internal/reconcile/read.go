package reconcile

// Every reader of a table's rows on the source comes through here, so that none can miss its filter or its masks.

import (
	"bytes"
	"context"
	"io"

	"lockstep/internal/change"
	"lockstep/internal/mask"
	"lockstep/internal/pg"
)

// From returns the FROM and WHERE clauses for those of a table's replicated rows that meet a condition.
func From(table *change.Table, where string) string {
	if table.Filter != "" {
		where += " AND (" + table.Filter + "\n)"
	}
	if table.Filtered() {
		where += " AND (" + table.View.Filter.Where + ")"
	}
	return " FROM ONLY " + table.Source().Quoted() + " WHERE " + where
}

// Scan calls each with some columns, in text form, of the rows that meet a condition, as they are to arrive. NULL is nil.
// The values are valid until it returns.
func Scan(ctx context.Context, conn *pg.Conn, table *change.Table, columns []change.Column, where string, each func([][]byte) error) error {
	return scan(ctx, conn, table, columns, "SELECT "+pg.ColumnList(columns)+From(table, where), each)
}

// scan is Scan for a query that starts with the columns, and may select more.
func scan(ctx context.Context, conn *pg.Conn, table *change.Table, columns []change.Column, query string, each func([][]byte) error) error {
	masks, err := mask.NewRow(table, columns)
	if err != nil {
		return err
	}
	rows := conn.PgConn().ExecParams(ctx, query, nil, nil, nil, nil)
	for err == nil && rows.NextRow() {
		err = each(masks.Text(rows.Values()))
	}
	if _, closeErr := rows.Close(); err == nil {
		err = closeErr
	}
	return err
}

// masking masks rows in COPY's text format, of which the server sends one to a message.
type masking struct {
	to          io.Writer
	masks       *mask.Row
	plain, line []byte
	masked      []byte
}

// The characters that COPY escapes, and the letters that stand for them.
const copySpecials, copyLetters = "\\\b\f\n\r\t\v", `\bfnrtv`

func (m *masking) Write(row []byte) (int, error) {
	m.line = m.line[:0]
	rest := bytes.TrimSuffix(row, []byte{'\n'})
	for _, masker := range m.masks.Maskers {
		var field []byte
		switch field, rest, _ = bytes.Cut(rest, []byte{'\t'}); {
		case masker == nil || string(field) == `\N`:
			m.line = append(m.line, field...)
		case masker.Nulls():
			m.line = append(m.line, `\N`...)
		default:
			m.plain = unescape(m.plain[:0], field)
			m.masked = masker.Text(m.masked[:0], m.plain)
			m.line = escape(m.line, m.masked)
		}
		m.line = append(m.line, '\t')
	}
	m.line[len(m.line)-1] = '\n'
	_, err := m.to.Write(m.line)
	return len(row), err
}

func unescape(out, field []byte) []byte {
	for {
		before, after, found := bytes.Cut(field, []byte{'\\'})
		if out = append(out, before...); !found {
			return out
		}
		out, field = append(out, copySpecials[bytes.IndexByte([]byte(copyLetters), after[0])]), after[1:]
	}
}

func escape(out, value []byte) []byte {
	for {
		i := bytes.IndexAny(value, copySpecials)
		if i < 0 {
			return append(out, value...)
		}
		out, value = append(append(out, value[:i]...), '\\', copyLetters[bytes.IndexByte([]byte(copySpecials), value[i])]), value[i+1:]
	}
}
