package search

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"

	"lockstep/internal/change"
	"lockstep/internal/sink/event"
)

// index is what the cluster says of one.
type index struct {
	Aliases  map[string]map[string]json.RawMessage
	Mappings struct {
		Meta struct {
			Pipeline string `json:"lockstep_pipeline"`
		} `json:"_meta"`
		Properties map[string]struct{ Type string }
	}
}

// indexes returns by name the indexes that names, aliases and patterns stand for.
func (t *Target) indexes(ctx context.Context, names ...string) (found map[string]index, err error) {
	err = t.call(ctx, http.MethodGet, "/"+inPath(names...)+"?ignore_unavailable=true&expand_wildcards=all", nil, into(&found))
	return found, err
}

func (t *Target) remove(ctx context.Context, index string) error {
	return t.call(ctx, http.MethodDelete, "/"+inPath(index)+"?ignore_unavailable=true", nil, nil)
}

// owns reports whether an index is a copy of this pipeline's table. A delete that was sent to an index which had been
// removed makes one with no mappings.
func (o *output) owns(table change.Name, name string, i index) bool {
	return strings.HasPrefix(name, o.stem(table)) && (i.Mappings.Meta.Pipeline == o.pipeline || i.Mappings.Meta.Pipeline == "")
}

// obstacle returns a Stop if someone else has the table's name.
func (o *output) obstacle(table change.Name, indexes map[string]index) *change.Stop {
	alias, stem := o.alias(table), o.stem(table)
	for name, i := range indexes {
		if _, aliased := i.Aliases[alias]; (aliased || name == alias || strings.HasPrefix(name, stem)) && !o.owns(table, name, i) {
			return &change.Stop{Table: table.String(), Cause: "the name " + alias + " is taken by the index " + name + ", which is not this pipeline's",
				Remedy: "give another prefix in the target's URL, or delete that index"}
		}
	}
	return nil
}

// Check implements event.Checker.
func (o *output) Check(ctx context.Context, tables []*event.Table, _ bool) (stops []change.Stop, err error) {
	indexes, err := o.indexes(ctx, o.prefix+".*", "lockstep."+o.prefix+".*")
	for _, table := range tables {
		if stop := o.obstacle(table.Name, indexes); stop != nil {
			stops = append(stops, *stop)
		}
	}
	return stops, err
}

func (o *output) define(ctx context.Context, e event.TableEvent) error {
	if e.Op == event.Alter {
		return about(e.Table, o.alter(ctx, e))
	}
	return about(e.Table, o.replace(ctx, e))
}

// about names the table in an error that needs a person.
func about(table *event.Table, err error) error {
	if stop, ok := errors.AsType[*change.Stop](err); ok && stop.Table == "" {
		stop.Table = table.String()
	}
	return err
}

// replace does what a table event means for the table's copies: one may begin, one may be shown, and the others go.
func (o *output) replace(ctx context.Context, e event.TableEvent) error {
	table, alias, filling := e.Table, o.alias(e.Table.Name), e.Op == event.Begin && e.Table.Filling
	indexes, err := o.indexes(ctx, alias, o.stem(table.Name)+"*")
	if err == nil { // after the listing, so that none of what may be removed is a successor's
		err = o.state.confirm(ctx, 0)
	}
	if err != nil {
		return err
	}
	if stop := o.obstacle(table.Name, indexes); stop != nil && e.Op != event.Drop {
		return stop
	}
	if e.Op != event.Drop {
		delete(indexes, o.indexOf(table))
	}
	var shown []string
	for name, i := range indexes {
		_, visible := i.Aliases[alias]
		switch {
		case !o.owns(table.Name, name, i):
		case visible && e.Op != event.Drop:
			shown = append(shown, name)
		case filling && e.Before != nil && name == o.indexOf(e.Before): // which is written again if this is not committed
		default:
			if err := o.remove(ctx, name); err != nil {
				return err
			}
		}
	}
	switch e.Op {
	case event.Drop:
		return nil
	case event.End:
		err = o.refresh(ctx, o.indexOf(table))
	default:
		err = o.begin(ctx, table)
	}
	if err != nil || filling {
		return err
	}
	return o.show(ctx, table, shown, indexes)
}

// begin creates an index with no fields, so that those which a user's template gives it come first.
func (o *output) begin(ctx context.Context, table *event.Table) error {
	err := o.create(ctx, o.indexOf(table), object{"aliases": object{o.inlet(table): object{}}, "mappings": object{"_meta": object{"lockstep_pipeline": o.pipeline}}})
	if err != nil {
		return err
	}
	return o.addFields(ctx, table)
}

// show moves the table's alias, and any that users have added, to a copy, and in the same step removes the old ones.
func (o *output) show(ctx context.Context, table *event.Table, old []string, indexes map[string]index) error {
	aliases := map[string]map[string]json.RawMessage{o.alias(table.Name): {}}
	var actions []object
	for _, name := range old {
		maps.Copy(aliases, indexes[name].Aliases)
		delete(aliases, name+inletSuffix)
		actions = append(actions, object{"remove_index": object{"index": name}})
	}
	for alias, options := range aliases {
		add := object{"index": o.indexOf(table), "alias": alias}
		for name, option := range options {
			add[name] = option
		}
		actions = append(actions, object{"add": add})
	}
	return o.call(ctx, http.MethodPost, "/_aliases", marshal(object{"actions": actions}), nil)
}

func (o *output) alter(ctx context.Context, e event.TableEvent) error {
	err := o.addFields(ctx, e.Table)
	if err != nil || len(e.Table.Retired) == 0 || e.Before != nil && slices.Equal(e.Before.Retired, e.Table.Retired) {
		return err
	}
	return o.purge(ctx, e.Table)
}

// fields returns the types of the fields that a copy's index has.
func (t *Target) fields(ctx context.Context, table *event.Table) (map[string]struct{ Type string }, error) {
	var found map[string]index
	err := t.call(ctx, http.MethodGet, "/"+inPath(t.indexOf(table))+"/_mapping", nil, into(&found))
	return found[t.indexOf(table)].Mappings.Properties, err
}

// addFields maps the columns that have no field yet.
func (t *Target) addFields(ctx context.Context, table *event.Table) error {
	present, err := t.fields(ctx, table)
	if err != nil {
		return err
	}
	path, missing := "/"+inPath(t.indexOf(table)), object{}
	for _, c := range table.Columns {
		missing[field(c.Name)] = mapping(c)
	}
	if len(table.Key) == 0 {
		missing[rowField] = object{"type": "keyword", "doc_values": false}
	}
	for name := range present {
		delete(missing, name)
	}
	if len(missing) == 0 {
		return nil
	}
	add := func() error {
		return t.call(ctx, http.MethodPut, path+"/_mapping", marshal(object{"properties": missing}), nil)
	}
	if err = add(); err == nil || !strings.Contains(err.Error(), "Limit of total fields") {
		return err
	}
	// A table has up to 1,600 columns, and text takes two fields.
	if err := t.call(ctx, http.MethodPut, path+"/_settings", marshal(object{"index.mapping.total_fields.limit": 4200}), nil); err != nil {
		return err
	}
	return add()
}

var numeric = map[event.Kind]string{
	event.Int16: "short", event.Int32: "integer", event.Int64: "long", event.Float32: "float", event.Float64: "double", event.Decimal: "double",
}

// mapping takes every value of a column. One that the field cannot index, such as NaN, is still kept in the document.
func mapping(c event.Column) object {
	switch {
	case numeric[c.Kind] != "":
		return object{"type": numeric[c.Kind], "ignore_malformed": true}
	case c.Kind == event.Date || c.Kind == event.Timestamp || c.Kind == event.TimestampTZ:
		return object{"type": "date", "ignore_malformed": true}
	case c.Kind == event.Bool && !c.Array: // which cannot ignore an array that is given as text
		return object{"type": "boolean"}
	case c.Kind == event.Bytes:
		return object{"type": "binary"}
	case c.Kind == event.JSON || slices.Contains([]string{"text", "varchar", "bpchar", "citext", "name", "xml"}, c.Base):
		return object{"type": "text", "fields": object{"keyword": object{"type": "keyword", "ignore_above": 256}}}
	}
	return object{"type": "keyword", "ignore_above": 8191} // a term has at most 32,766 bytes
}
