package debezium

import (
	"fmt"
	"slices"
	"strings"

	"lockstep/internal/change"
)

// largeTypes are the structs that PostgreSQL may store out of line.
var largeTypes = []string{"geometry", "geography", "path", "polygon", "sparsevec"}

// Losses says what these options will lose of some tables.
func (o *Options) Losses(catalog *Catalog, tables []*change.Table) (losses []string) {
	if o.skipped['t'] {
		losses = append(losses, "TRUNCATE is not sent; set skipped.operations=none")
	}
	var omitted, decimals, defaulted, arrays, unmarked []string
	for _, t := range tables {
		for _, c := range t.Columns {
			name := t.Schema + "." + t.Name + "." + c.Name
			m, known := o.mapType(catalog, c.TypeID, c.Modifier)
			switch {
			case !o.Takes(t.Schema, t.Name):
				continue
			case !o.columns.takes(name) || !known && o.includes(catalog, c.TypeID):
			case !known:
				omitted = append(omitted, name)
			case !c.NotNull && o.replacesNull && !o.native && m.defaultOf(c.Default).set:
				defaulted = append(defaulted, name)
			}
			if !known || o.lossless() || !o.columns.takes(name) {
				continue
			}
			if strings.HasPrefix(c.Type, "numeric") && o.decimals == "precise" {
				decimals = append(decimals, name)
			}
			if m.kind == kindArray && m.name == "" {
				arrays = append(arrays, name)
			}
			typeName := catalog.Types[c.TypeID].Name
			if large := m.kind == kindArray || slices.Contains(largeTypes, typeName); large && !o.FetchToast && !o.unavailable(m.schema, typeName).set {
				unmarked = append(unmarked, name)
			}
		}
	}
	for i, columns := range [][]string{omitted, decimals, defaulted, arrays, unmarked} {
		if len(columns) > 10 {
			columns = append(columns[:10], fmt.Sprintf("and %d more", len(columns)-10))
		}
		if len(columns) > 0 {
			losses = append(losses, fmt.Sprintf([]string{
				"columns of unknown types are left out (%s); set include.unknown.datatypes=true",
				"NaN and infinity are sent as null (%s); set decimal.handling.mode=string",
				"NULL is sent as the column's default (%s); set value.converter.replace.null.with.default=false",
				"arrays of several dimensions are sent as null (%s); set event.converting.failure.handling.mode=text or fail",
				"large values that an update did not change are sent as null (%s); set lockstep.toast=fetch",
			}[i], strings.Join(columns, ", ")))
		}
	}
	return losses
}
