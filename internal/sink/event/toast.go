package event

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"lockstep/internal/change"
	"lockstep/internal/pg"
)

// appendValue adds a value in text form to a row.
func appendValue(row, content []byte) []byte {
	if content == nil {
		return append(row, 'n')
	}
	return append(binary.BigEndian.AppendUint32(append(row, 't'), uint32(len(content))), content...)
}

// complete returns an update's new row with the values that PostgreSQL left out, as the source has them now. If the
// row or the column has gone since, they stay out, and the stream will soon say why.
func (s *Sink) complete(ctx context.Context, c *change.Change) (change.Row, error) {
	values := c.New.Values(nil)
	if c.Layout.Full || !slices.ContainsFunc(values, change.Value.Unchanged) {
		return c.New, nil
	}
	var missing []int
	var columns, conditions, asText []string
	var key [][]byte
	for i, f := range c.Layout.Fields {
		if f.Identity && values[i].Unchanged() && c.Old != nil {
			values[i] = c.Old.Values(nil)[i]
		}
		if name := change.Quote(f.Name); f.Identity {
			key = append(key, values[i].Bytes())
			conditions, asText = append(conditions, fmt.Sprintf("%s = $%d", name, len(key))), append(asText, fmt.Sprintf("%s::text = $%d", name, len(key)))
		} else if values[i].Unchanged() {
			missing, columns = append(missing, i), append(columns, name)
		}
	}
	if err := s.connect(ctx); err != nil || len(key) == 0 {
		return c.New, err
	}
	query := "SELECT " + strings.Join(columns, ", ") + " FROM ONLY " + c.Layout.Table.Quoted() + " WHERE "
	result := s.conn.PgConn().ExecParams(ctx, query+strings.Join(conditions, " AND "), key, nil, nil, nil).Read()
	if pg.Is(result.Err, pg.UndefinedFunction) { // an extension's operator is not on the search path
		result = s.conn.PgConn().ExecParams(ctx, query+strings.Join(asText, " AND "), key, nil, nil, nil).Read()
	}
	if pg.Is(result.Err, pg.UndefinedTable, pg.UndefinedColumn, pg.UnknownSchema) {
		return c.New, nil
	}
	for n, i := range missing {
		if len(result.Rows) == 1 && result.FieldDescriptions[n].TypeModifier == c.Layout.Fields[i].Modifier {
			values[i] = appendValue(nil, result.Rows[0][n])
		}
	}
	return change.NewRow(values), result.Err
}
