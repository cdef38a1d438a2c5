package debezium

import (
	"regexp"
	"slices"
	"strings"

	"lockstep/internal/change"
)

// A transform changes a record, or returns false to drop it.
type transform func(*record) (bool, error)

type step struct {
	name    string
	applies func(*record) bool
	apply   transform
}

func (o *Options) transform(r record) (record, bool, error) {
	r.headers = slices.Clip(r.headers) // a delete shares them with its tombstone
	for _, s := range o.transforms {
		if !s.applies(&r) {
			continue
		}
		if kept, err := s.apply(&r); err != nil {
			return r, false, &change.Stop{Cause: "the transform " + s.name + " failed: " + err.Error(), Remedy: "correct its properties, or limit it with a predicate"}
		} else if !kept {
			return r, false, nil
		}
	}
	return r, true, nil
}

func (o *Options) readTransforms(p *Properties) {
	const predicate = "org.apache.kafka.connect.transforms.predicates."
	predicates := map[string]func(*record) bool{"": func(*record) bool { return true }}
	for _, name := range p.List("predicates") {
		at := "predicates." + name + "."
		predicates[name] = func(r *record) bool { return !r.value.set }
		if p.Required(at + "type"); p.Choice(at+"type", predicate+"RecordIsTombstone", predicate+"TopicNameMatches") == predicate+"TopicNameMatches" {
			pattern := p.Pattern(at+"pattern", p.Required(at+"pattern"))
			predicates[name] = func(r *record) bool { return pattern.MatchString(r.topic) }
		}
	}
	for _, name := range p.List("transforms") {
		at := "transforms." + name + "."
		test, negate := predicates[p.Text(at+"predicate", "")], p.Flag(at+"negate", false)
		if test == nil {
			p.Refuse(at+"predicate", "is not listed in predicates")
		}
		s := step{name: name, applies: func(r *record) bool { return test(r) != negate }}
		switch p.Required(at + "type") {
		case "io.debezium.transforms.ExtractNewRecordState":
			s.apply = readUnwrap(p, at)
		case "org.apache.kafka.connect.transforms.RegexRouter":
			s.apply = regexRouter(p.Pattern(at+"regex", p.Required(at+"regex")), replacement(p.Required(at+"replacement")))
		case "io.debezium.transforms.ByLogicalTableRouter", "io.debezium.transforms.ToLogicalTopicRouter":
			s.apply = o.readLogicalRouter(p, at)
		case "io.debezium.transforms.outbox.EventRouter":
			s.apply = o.readOutbox(p, at)
		default:
			p.Refuse(at+"type", "can only be ExtractNewRecordState, RegexRouter, ByLogicalTableRouter or the outbox EventRouter, with its package")
		}
		o.transforms = append(o.transforms, s)
	}
}

func regexRouter(pattern *regexp.Regexp, template string) transform {
	return func(r *record) (bool, error) {
		r.topic = pattern.ReplaceAllString(r.topic, template)
		return true, nil
	}
}

func (d datum) isEnvelope() bool { return d.set && strings.HasSuffix(d.name, ".Envelope") }

// readLogicalRouter sends several tables to one topic, with the first topic's name in each key.
func (o *Options) readLogicalRouter(p *Properties, at string) transform {
	pattern, template := p.Pattern(at+"topic.regex", p.Required(at+"topic.regex")), replacement(p.Required(at+"topic.replacement"))
	unique, keyField := p.Flag(at+"key.enforce.uniqueness", true), p.Text(at+"key.field.name", "__dbz__physicalTableIdentifier")
	keyPattern, keyTemplate := p.Pattern(at+"key.field.regex", p.Text(at+"key.field.regex", "")), replacement(p.Text(at+"key.field.replacement", ""))
	names := &Options{avroSchemas: p.Choice(at+"schema.name.adjustment.mode", "none", "avro") == "avro"}
	p.Ignore(at + "logical.table.cache.size")
	return func(r *record) (bool, error) {
		if !pattern.MatchString(r.topic) {
			return true, nil
		}
		physical := r.topic
		if r.topic = pattern.ReplaceAllString(r.topic, template); r.value.set && !r.value.isEnvelope() {
			return true, nil
		}
		variant := [2]string{at, r.topic}
		if r.key.schema != nil {
			r.key.schema = r.key.derive(variant, func(s *schema) {
				if s.name = names.adjustSchema(r.topic + ".Key"); unique {
					s.fields = append(s.fields, field{keyField, plain(kindString)})
				}
			})
			r.key.value.items = append(slices.Clip(r.key.value.items), text(keyPattern.ReplaceAllString(physical, keyTemplate)))
		}
		if r.value.set {
			r.value.schema = r.value.derive(variant, func(s *schema) {
				row := s.fields[0].clone()
				s.name, row.name = names.adjustSchema(r.topic+".Envelope"), names.adjustSchema(r.topic+".Value")
				s.fields[0].schema, s.fields[1].schema = row, row
			})
		}
		return true, nil
	}
}

// addition is a part of the envelope that is copied to a field or a header.
type addition struct{ name, within, field string }

func readAdditions(p *Properties, name string) (additions []addition) {
	prefix := "__"
	if given, ok := p.given[name+".prefix"]; ok {
		prefix = given
	}
	p.Ignore(name + ".prefix")
	for _, item := range p.List(name) {
		path, alias, renamed := strings.Cut(item, ":")
		if !renamed {
			alias = strings.ReplaceAll(path, ".", "_")
		}
		a := addition{name: prefix + alias, field: path}
		if within, field, qualified := strings.Cut(path, "."); qualified {
			a.within, a.field = within, field
		} else if blockSchema().index(path) >= 0 {
			a.within = "transaction"
		} else if !slices.Contains([]string{"op", "ts_ms", "ts_us", "ts_ns"}, path) {
			a.within = "source"
		}
		if a.within != "" && (a.within != "source" || sourceSchema().index(a.field) < 0) && (a.within != "transaction" || blockSchema().index(a.field) < 0) {
			p.Refuse(name, "can only list op, ts_ms, ts_us, ts_ns and the fields of source and transaction")
		}
		additions = append(additions, a)
	}
	return additions
}

func (a addition) from(envelope datum) datum {
	if a.within != "" {
		envelope = envelope.member(a.within)
	}
	return envelope.member(a.field)
}

// readDeletes says what becomes of a delete (drop, none, rewrite or delete-to-tombstone) and of its tombstone, under the old properties or the new.
func readDeletes(p *Properties, at string) (deletes string, tombstones bool) {
	deletes, tombstones = p.Choice(at+"delete.handling.mode", "drop", "none", "rewrite"), !p.Flag(at+"drop.tombstones", true)
	mode := at + "delete.tombstone.handling.mode"
	if p.Text(mode, "") == "" && p.Text(at+"delete.handling.mode", "")+p.Text(at+"drop.tombstones", "") != "" {
		return deletes, tombstones
	}
	switch choice := p.Choice(mode, "tombstone", "drop", "rewrite", "rewrite-with-tombstone", "delete-to-tombstone"); choice {
	case "tombstone":
		return "none", false
	case "rewrite-with-tombstone":
		return "rewrite", true
	default:
		return choice, false
	}
}

// readUnwrap is ExtractNewRecordState, which replaces the envelope with the row.
func readUnwrap(p *Properties, at string) transform {
	deletes, tombstones := readDeletes(p, at)
	fields, headers := readAdditions(p, at+"add.fields"), readAdditions(p, at+"add.headers")
	keepNulls := !p.Flag(at+"replace.null.with.default", true)
	return func(r *record) (bool, error) {
		if !r.value.set {
			for _, a := range headers {
				h := Header{Key: a.name}
				if a.field == "op" {
					h.Value = []byte("d")
				}
				r.headers = append(r.headers, h)
			}
			return tombstones, nil
		}
		envelope := r.value
		if !envelope.isEnvelope() {
			return true, nil
		}
		row, op := envelope.member("after"), string(envelope.member("op").bytes)
		if op == "t" || op == "d" && deletes == "drop" {
			return false, nil
		}
		for _, a := range headers {
			r.headers = append(r.headers, headerOf(a.name, a.from(envelope)))
		}
		if op == "d" && deletes == "none" {
			r.value = row
			return true, nil
		}
		if op == "d" && deletes == "delete-to-tombstone" {
			r.value = datum{}
			return true, nil
		}
		if op == "d" {
			row = envelope.member("before")
		}
		r.value = datum{row.derive(at, func(s *schema) {
			if deletes == "rewrite" {
				s.fields = append(s.fields, field{"__deleted", optional(kindString)})
			}
			for _, a := range fields {
				s.fields = append(s.fields, field{a.name, a.from(envelope).orNull()})
			}
			s.optional = false
		}), list(slices.Clone(row.value.items)...)}
		items := &r.value.value.items
		for i, f := range row.fields {
			if !(*items)[i].set && !keepNulls {
				(*items)[i] = f.fallback
			}
		}
		if deletes == "rewrite" {
			*items = append(*items, text(map[bool]string{false: "false", true: "true"}[op == "d"]))
		}
		for _, a := range fields {
			*items = append(*items, a.from(envelope).value)
		}
		return true, nil
	}
}
