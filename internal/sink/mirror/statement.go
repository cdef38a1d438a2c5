package mirror

import (
	"fmt"
	"slices"
	"strings"

	"lockstep/internal/change"
	"lockstep/internal/sink/event"
)

// In every statement t is the table, and s the rows that were sent.

func list(columns []int, separator string, item func(int) string) string {
	items := make([]string, len(columns))
	for n, i := range columns {
		items[n] = item(i)
	}
	return strings.Join(items, separator)
}

func names(t *event.Table, columns []int) string {
	return list(columns, ", ", func(i int) string { return change.Quote(t.Columns[i].Name) })
}

func insertInto(name change.Name, t *event.Table, columns []int) string {
	if len(columns) == 0 {
		return "INSERT INTO " + name.Quoted()
	}
	return "INSERT INTO " + name.Quoted() + " (" + names(t, columns) + ") OVERRIDING SYSTEM VALUE"
}

func (t *table) quoted(i int) string { return change.Quote(t.Columns[i].Name) }

func sentValue(i int) string { return fmt.Sprint("s.v", i) }

// sent returns the subquery s. unnest in a select list streams its rows, and leaves composite values whole.
func (t *table) sent(columns []int) string {
	if len(columns) == 0 {
		return "generate_series(1, $1) s"
	}
	return "(SELECT " + list(columns, ", ", func(i int) string {
		return fmt.Sprintf("unnest($%d)::%s AS v%d", 1+slices.Index(columns, i), t.there[i].Base, i)
	}) + ") s"
}

func (t *table) upsert(columns []int) string {
	sql := insertInto(t.name, t.Table, columns) + " SELECT " + list(columns, ", ", sentValue) + " FROM " + t.sent(columns)
	if len(t.Key) == 0 {
		return sql
	}
	sql += " ON CONFLICT (" + names(t.Table, t.Key) + ") DO "
	values := slices.DeleteFunc(slices.Clone(columns), func(i int) bool { return slices.Contains(t.Key, i) })
	if len(values) == 0 {
		return sql + "NOTHING"
	}
	return sql + "UPDATE SET " + list(values, ", ", func(i int) string { return t.quoted(i) + " = excluded." + t.quoted(i) })
}

// delete compares rows with no key as text, which is exact and suits types that have no equality. One pass finds as
// many of each row as are to go.
func (t *table) delete() string {
	if len(t.Key) > 0 {
		return fmt.Sprintf("DELETE FROM ONLY %s t USING %s WHERE %s", t.name.Quoted(), t.sent(t.Key),
			list(t.Key, " AND ", func(i int) string { return "t." + t.quoted(i) + " " + t.there[i].Equals + " " + sentValue(i) }))
	}
	return fmt.Sprintf(`DELETE FROM ONLY %[1]s WHERE ctid = ANY (ARRAY(SELECT place FROM (
			SELECT t.ctid AS place, gone.copies, row_number() OVER (PARTITION BY gone.image) AS nth FROM ONLY %[1]s t
			JOIN (SELECT ROW(%s)::text COLLATE "C" AS image, count(*) AS copies FROM %s GROUP BY 1) gone ON ROW(%s)::text COLLATE "C" = gone.image
		) found WHERE nth <= copies))`, t.name.Quoted(), list(t.writes, ", ", func(i int) string { return sentValue(i) + "::" + t.there[i].Type }), t.sent(t.writes),
		list(t.writes, ", ", func(i int) string { return "t." + t.quoted(i) }))
}
