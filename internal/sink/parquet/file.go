package parquet

import (
	"encoding/json"
	"fmt"
	"io"
	"net/url"
	"os"
	"regexp"
	"slices"

	"github.com/parquet-go/parquet-go"

	"lockstep/internal/change"
	"lockstep/internal/pgtext"
	"lockstep/internal/sink/event"
)

const (
	// marker is the operation of a row that says which copy is the table.
	marker event.Op = 't'
	// A row group is in memory until it ends, and so are a page of each column's values, which share pageBytes.
	groupBytes = 8 << 20
	pageBytes  = 4 << 20
)

// Lockstep's own columns follow the table's, in this order.
const (
	opColumn = iota
	lsnColumn
	seqColumn
	copyColumn
	timeColumn
	missingColumn
	boundsColumn
)

var (
	ownNames = []string{"_op", "_lsn", "_seq", "_copy", "_time", "_missing", "_bounds"}
	ownNodes = []parquet.Node{
		parquet.String(), parquet.Int(64), parquet.Int(64), parquet.Int(64), parquet.Timestamp(parquet.Microsecond),
		listOf(parquet.String()), parquet.Optional(parquet.JSON()),
	}
	// A table's column with such a name gets one more underscore.
	likeOwn = regexp.MustCompile(`(?i)^_+(op|lsn|seq|copy|time|missing|bounds)$`)
)

func listOf(node parquet.Node) parquet.Node {
	return parquet.Optional(parquet.List(parquet.Optional(node)))
}

// ordered is a group whose fields keep their order.
type ordered struct {
	parquet.Group
	names []string
}

func (o ordered) Fields() []parquet.Field {
	sorted, fields := o.Group.Fields(), make([]parquet.Field, len(o.names))
	names := slices.Sorted(slices.Values(o.names))
	for i, name := range o.names {
		at, _ := slices.BinarySearch(names, name)
		fields[i] = sorted[at]
	}
	return fields
}

// file is a Parquet file of one copy of a table, while it is built.
type file struct {
	table     *event.Table
	first     change.LSN
	temporary *os.File
	writer    *parquet.Writer
	flushed   int64 // the size of the row groups that have ended

	names   []string
	parsers []parser
	columns [][]parquet.Value // a batch
	arena   []byte            // the bytes of its values that are not in the rows
	values  []change.Value
	items   [][]byte
}

func (t *Target) newFile(table *event.Table) (_ *file, err error) {
	f, group := &file{table: table}, parquet.Group{}
	options := []parquet.WriterOption{
		parquet.Compression(t.codec), parquet.DataPageVersion(1), parquet.DataPageStatistics(false),
		parquet.DefaultEncodingFor(parquet.ByteArray, &parquet.Plain), parquet.DefaultEncodingFor(parquet.Int32, &parquet.DeltaBinaryPacked),
		parquet.DefaultEncodingFor(parquet.Int64, &parquet.DeltaBinaryPacked),
		parquet.PageBufferSize(int(min(pageBytes/int64(len(table.Columns)+len(ownNames)), 256<<10, t.size/16))),
		parquet.KeyValueMetadata("lockstep.format", fmt.Sprint(format)),
	}
	for _, c := range table.Columns {
		name, form := c.Name, c.Form
		if likeOwn.MatchString(name) {
			name = "_" + name
		}
		// Unlike jsonb, json holds texts such as "\ud800", for which a reader would refuse the whole file.
		if t.asText[fullName(table, c)] || c.Base == "json" {
			form.Kind = event.Text
		}
		node, parse := typeOf(form)
		if group[name] = parquet.Optional(node); c.Array {
			group[name] = listOf(node)
		}
		// Statistics hold the least and the greatest value whole, however large.
		if node.Type().Kind() == parquet.ByteArray && !slices.Contains(table.Key, len(f.names)) {
			options = append(options, parquet.SkipPageBounds(name), parquet.SkipPageBounds(name, "list", "element"))
		}
		f.names, f.parsers = append(f.names, name), append(f.parsers, parse)
	}
	for i, name := range ownNames {
		f.names, group[name] = append(f.names, name), ownNodes[i]
	}
	if f.temporary, err = temporary(); err != nil {
		return nil, err
	}
	f.columns = make([][]parquet.Value, len(f.names))
	f.writer = parquet.NewWriter(f.temporary, append(options, parquet.NewSchema("row", ordered{group, f.names}))...)
	return f, nil
}

func fullName(t *event.Table, c event.Column) string {
	return t.Schema + "." + t.Name.Name + "." + c.Name
}

func (f *file) size() int64 { return f.writer.Size() }

// add encodes a batch of the records, and returns the rest.
func (f *file) add(records []byte) (rest []byte, err error) {
	for rest = records; len(rest) > 0 && len(records)-len(rest) < 2*batchBytes; {
		var r record
		r, rest = cutRecord(rest)
		if err := f.addRow(r); err != nil {
			return nil, err
		}
	}
	for i, column := range f.writer.ColumnWriters() {
		if _, err := column.WriteRowValues(f.columns[i]); err != nil {
			return nil, err
		}
		f.columns[i] = f.columns[i][:0]
	}
	if f.arena = f.arena[:0]; f.size()-f.flushed >= groupBytes {
		err = scratchError(f.writer.Flush())
		f.flushed = f.size()
	}
	return rest, err
}

// The definition levels of a value, in a column that may be NULL or in a list that may hold NULL.
const (
	present     = 1
	emptyList   = 1
	nullItem    = 2
	presentItem = 3
)

func (f *file) push(column int, v parquet.Value, repeated, defined int) {
	f.columns[column] = append(f.columns[column], v.Level(repeated, defined, column))
}

// plain adds a value whose levels are zero: a required one, or a NULL. Setting levels is slow.
func (f *file) plain(column int, v parquet.Value) { f.columns[column] = append(f.columns[column], v) }

func (f *file) addRow(r record) (err error) {
	if f.first == 0 {
		f.first = change.LSN(r.lsn)
	}
	f.values = r.row.Values(f.values)
	own, missing := len(f.parsers), 0
	var bounds map[string]string
	for i, in := range f.values {
		var v parquet.Value
		switch {
		case in.Unchanged():
			f.push(own+missingColumn, parquet.ByteArrayValue([]byte(f.names[i])), min(missing, 1), presentItem)
			missing++
			fallthrough
		case in.Null():
			f.plain(i, v)
		case f.table.Columns[i].Array:
			var shape string
			if shape, err = f.addArray(i, in.Bytes()); shape != "" {
				if bounds == nil {
					bounds = map[string]string{}
				}
				bounds[f.names[i]] = shape
			}
		default:
			v, err = f.parsers[i](&f.arena, in.Bytes())
			f.push(i, v, 0, present)
		}
		if err != nil {
			return f.refuse(r, f.table.Columns[i], err)
		}
	}
	f.plain(own+opColumn, parquet.ByteArrayValue(letters[r.op-'a':][:1]))
	f.plain(own+lsnColumn, parquet.Int64Value(r.lsn))
	f.plain(own+seqColumn, parquet.Int64Value(r.seq))
	f.plain(own+copyColumn, parquet.Int64Value(f.table.Copy))
	f.plain(own+timeColumn, parquet.Int64Value(r.micros))
	if missing == 0 {
		f.plain(own+missingColumn, parquet.Value{})
	}
	if bounds == nil {
		f.plain(own+boundsColumn, parquet.Value{})
		return nil
	}
	content, err := json.Marshal(bounds)
	f.push(own+boundsColumn, parquet.ByteArrayValue(content), 0, present)
	return err
}

var letters = []byte("abcdefghijklmnopqrstuvwxyz")

// addArray adds all of an array's elements as one list. It returns its bounds, unless they are a list's.
func (f *file) addArray(column int, in []byte) (bounds string, err error) {
	if f.items, bounds = pgtext.Elements(f.items, in); len(f.items) == 0 {
		f.push(column, parquet.Value{}, 0, emptyList)
	}
	for n, item := range f.items {
		v, level := parquet.Value{}, nullItem
		if item != nil {
			if v, err = f.parsers[column](&f.arena, item); err != nil {
				return "", err
			}
			level = presentItem
		}
		f.push(column, v, min(n, 1), level)
	}
	return bounds, nil
}

func (f *file) refuse(r record, c event.Column, cause error) error {
	e := event.Event{Op: r.op, Table: f.table, Row: r.row, Place: event.Place{LSN: change.LSN(r.lsn)}}
	return e.Stop(fmt.Sprintf("cannot write the column %s: %v", c.Name, cause),
		"add text="+url.QueryEscape(fullName(f.table, c))+" to the options in the target's URL, which writes that column as strings, and run again")
}

// finish leaves the temporary file ready to be read.
func (f *file) finish() error {
	err := f.writer.Close()
	if err == nil {
		_, err = f.temporary.Seek(0, io.SeekStart)
	}
	return scratchError(err)
}

func (f *file) discard() { f.temporary.Close() }
