package debezium

import (
	"bytes"
	"cmp"
	"crypto/md5"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
)

// A parser reads PostgreSQL's text form.
type parser func(*arena, []byte) (value, error)

// mapping is how one type is written.
type mapping struct {
	*schema
	parse parser
	// blank is the text that stands in for a default which calls a function. Types without it have no defaults.
	blank  string
	filler value // for a NOT NULL column of which nothing is known, if not the blank or the kind's zero
}

func asIs(_ *arena, in []byte) (value, error) { return raw(in), nil }

func textual(name, blank string) mapping {
	m := mapping{schema: plain(kindString), parse: asIs, blank: blank, filler: text("")}
	if name != "" {
		m.schema = named(kindString, "io.debezium.data."+name)
	}
	return m
}

// empty is the blank of a type whose blank is no text.
const empty = "''"

func whole(k kind) mapping { return mapping{schema: plain(k), parse: parseInteger, blank: "0"} }

// mapType returns false for a type that Debezium does not know.
func (o *Options) mapType(catalog *Catalog, id uint32, modifier int32) (mapping, bool) {
	t := catalog.Types[id]
	switch {
	case t.Base != 0:
		return o.mapType(catalog, t.Base, max(modifier, t.Modifier))
	case t.Enum:
		m := textual("Enum", empty)
		m.parameters = [][2]string{{"allowed", strings.Join(t.Labels, ",")}}
		return m, true
	case t.Element != 0:
		return o.array(catalog, t.Element, modifier)
	}
	precision := 6 // of a time
	if modifier >= 0 {
		precision = int(modifier)
	}
	switch t.Name {
	case "bit", "varbit":
		if modifier != 1 {
			length := [2]string{"length", strconv.Itoa(int(modifier) & math.MaxInt32)}
			return mapping{schema: named(kindBytes, "io.debezium.data.Bits", length), parse: parseBits, blank: "0"}, true
		}
		fallthrough
	case "bool":
		return mapping{schema: plain(kindBoolean), blank: "f", parse: func(_ *arena, in []byte) (value, error) {
			return boolean(len(in) > 0 && (in[0] == 't' || in[0] == '1')), nil
		}}, true
	case "int2":
		return whole(kindInt16), true
	case "int4":
		return whole(kindInt32), true
	case "int8", "oid":
		return whole(kindInt64), true
	case "float4":
		return mapping{schema: plain(kindFloat), parse: parseFloat(32), blank: "0"}, true
	case "float8":
		return mapping{schema: plain(kindDouble), parse: parseFloat(64), blank: "0"}, true
	case "numeric":
		packed := max(modifier-4, 0) // the scale is in eleven signed bits
		return o.numeric(int(packed>>16), int(packed&0x7ff^0x400-0x400)), true
	case "money":
		return o.money(), true
	case "text", "varchar", "bpchar":
		return textual("", empty), true
	case "char", "name", "citext", "inet", "cidr", "macaddr", "macaddr8", "int4range", "int8range", "numrange", "daterange", "tsrange", "tstzrange":
		return textual("", ""), true
	case "json", "jsonb":
		return textual("Json", "{}"), true
	case "uuid":
		return textual("Uuid", "00000000-0000-0000-0000-000000000000"), true
	case "xml":
		return textual("Xml", empty), true
	case "ltree":
		return textual("Ltree", ""), true
	case "tsvector":
		return textual("Tsvector", ""), true
	case "bytea":
		return o.binary(func(in []byte) ([]byte, error) { return hex.AppendDecode(nil, bytes.TrimPrefix(in, []byte(`\x`))) }), true
	case "hstore":
		return o.hstore(), true
	case "date":
		return o.date(), true
	case "time":
		return o.timeOfDay(precision), true
	case "timestamp":
		return o.timestamp(precision), true
	case "timestamptz":
		return zonedTimestamp(precision), true
	case "timetz":
		return zonedTime(), true
	case "interval":
		return o.interval(), true
	case "point":
		return point(), true
	}
	return mapping{}, false
}

// unknown maps any other type to the bytes of its text.
func (o *Options) unknown() mapping {
	return o.binary(func(in []byte) ([]byte, error) { return in, nil })
}

func (o *Options) binary(decode func([]byte) ([]byte, error)) mapping {
	encode := map[string]func(out, data []byte) []byte{
		"hex": hex.AppendEncode, "base64": base64.StdEncoding.AppendEncode, "base64-url-safe": base64.URLEncoding.AppendEncode,
	}[o.binaries]
	m := mapping{schema: plain(kindBytes), parse: func(a *arena, in []byte) (value, error) {
		data, err := decode(in)
		if encode != nil {
			return a.keep(encode(a.bytes, data)), err
		}
		return raw(data), err
	}}
	if encode != nil {
		m.kind = kindString
	}
	return m
}

func point() mapping {
	s := structOf("io.debezium.data.geometry.Point", 1,
		field{"x", plain(kindDouble)}, field{"y", plain(kindDouble)}, field{"wkb", optional(kindBytes)}, field{"srid", optional(kindInt32)})
	s.doc = "Geometry (POINT)"
	return mapping{schema: s, parse: func(a *arena, in []byte) (value, error) {
		left, right, _ := bytes.Cut(bytes.Trim(in, "()"), []byte(","))
		x, errX := parseFloat(64)(a, left)
		y, errY := parseFloat(64)(a, right)
		wkb := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64([]byte{1, 1, 0, 0, 0}, uint64(x.number)), uint64(y.number))
		return list(x, y, raw(wkb), value{}), errors.Join(errX, errY)
	}}
}

// item cuts the first value off a list, as arrays and hstores write them: in quotes, or up to a comma.
func item(in []byte) (v value, rest []byte) {
	if in[0] != '"' {
		end := bytes.IndexByte(in, ',')
		if end < 0 {
			end = len(in)
		}
		return value{set: string(in[:end]) != "NULL", bytes: in[:end]}, in[end:]
	}
	v = text("")
	for in = in[1:]; len(in) > 1 && in[0] != '"'; in = in[1:] {
		if in[0] == '\\' {
			in = in[1:]
		}
		v.bytes = append(v.bytes, in[0])
	}
	return v, in[min(1, len(in)):]
}

func (o *Options) hstore() mapping {
	pairs := &schema{kind: kindMap, items: optional(kindString)}
	parse := func(_ *arena, in []byte) (value, error) {
		v := list()
		for len(in) > 0 {
			var next value
			next, in = item(in)
			v.items, in = append(v.items, next), bytes.TrimLeft(in, "=>, ")
		}
		return list(inJavaOrder(v.items)...), nil
	}
	if o.hstores == "map" {
		return mapping{schema: pairs, parse: parse}
	}
	return mapping{schema: named(kindString, "io.debezium.data.Json"), filler: text("{}"), parse: func(a *arena, in []byte) (value, error) {
		v, err := parse(a, in)
		return a.keep(jsonConverter{}.value(a.bytes, pairs, &v)), err
	}}
}

// unlisted are the types whose arrays Debezium leaves out, whatever include.unknown.datatypes says.
var unlisted = []string{"money", "interval", "xml", "point", "bit", "varbit", "tsvector", "name"}

// includes reports whether a column of a type that Debezium does not know is sent.
func (o *Options) includes(catalog *Catalog, id uint32) bool {
	return o.includeUnknown && (o.native || !slices.Contains(unlisted, catalog.Types[catalog.Types[id].Element].Name))
}

// inJavaOrder sorts keys and values as a HashMap would list them.
func inJavaOrder(items []value) []value {
	buckets := uint32(16)
	for int(buckets)*3/4 < len(items)/2 {
		buckets *= 2
	}
	bucket := func(pair []value) (hash uint32) {
		for _, unit := range utf16.Encode(bytes.Runes(pair[0].bytes)) {
			hash = 31*hash + uint32(unit)
		}
		return (hash ^ hash>>16) % buckets
	}
	return slices.Concat(slices.SortedStableFunc(slices.Chunk(items, 2), func(a, b []value) int { return cmp.Compare(bucket(a), bucket(b)) })...)
}

var errDimensions = errors.New("an array must have one dimension and start at 1")

func (o *Options) array(catalog *Catalog, element uint32, modifier int32) (mapping, bool) {
	t := catalog.Types[element]
	of, known := o.mapType(catalog, element, modifier)
	strange := !o.native && (!known || t.Base != 0) // Debezium does not look through a domain here
	if strange {
		of, known = o.unknown(), o.includeUnknown
	}
	if !known || slices.Contains(unlisted, t.Name) {
		return mapping{}, false
	}
	of.optional = o.native || !t.Enum && !strange
	return mapping{schema: arrayOf(of.schema), parse: func(a *arena, in []byte) (v value, err error) {
		if len(in) < 2 || in[0] != '{' || in[1] == '{' {
			return v, errDimensions
		}
		v = list()
		for in = in[1 : len(in)-1]; len(in) > 0 && err == nil; in = in[min(1, len(in)):] {
			var next value
			if next, in = item(in); next.set {
				next, err = of.parse(a, next.bytes)
			} else if !of.optional {
				err = errors.New("an array of this type cannot hold NULL")
			}
			v.items = append(v.items, next)
		}
		return v, err
	}}, true
}

// zero returns what Debezium writes in a NOT NULL column of which it knows nothing.
func (m mapping) zero() value {
	if m.filler.set {
		return m.filler
	}
	if m.blank != "" {
		v, _ := m.parse(&arena{}, []byte(m.blank))
		return v
	}
	v := list()
	for _, f := range m.fields {
		v.items = append(v.items, value{set: !f.optional})
	}
	return v
}

// unavailable returns the mark of a large value that PostgreSQL left out of an update.
func (o *Options) unavailable(s *schema, typeName string) value {
	mark := text(o.placeholder)
	switch {
	case s.kind == kindMap:
		return list(mark, mark)
	case typeName == "hstore":
		return raw(fmt.Appendf(nil, "{%s:%[1]s}", appendQuoted(nil, mark.bytes)))
	case s.kind == kindString || s.kind == kindBytes && s.name != decimalName:
		return mark
	case s.kind != kindArray:
		return value{}
	case s.items.name == "io.debezium.data.Uuid":
		sum := md5.Sum(mark.bytes)
		return list(text(uuid(sum[:], 3)))
	case s.items.kind == kindString:
		return list(mark)
	case (s.items.kind == kindInt32 || s.items.kind == kindInt64) && s.items.name == "":
		v := list()
		for _, b := range mark.bytes {
			v.items = append(v.items, integer(int64(b)))
		}
		return v
	}
	return value{}
}

func uuid(id []byte, version byte) string {
	id[6], id[8] = id[6]&0x0f|version<<4, id[8]&0x3f|0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
}
