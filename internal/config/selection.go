package config

import (
	"maps"
	"slices"
)

// A Selection says which objects a pipeline takes, and who owns them on the
// target. The zero value takes everything. It is stored with the pipeline.
type Selection struct {
	Tables           []string          `json:"tables,omitempty"`
	ExcludeTables    []string          `json:"exclude_tables,omitempty"`
	Sequences        []string          `json:"sequences,omitempty"`
	ExcludeSequences []string          `json:"exclude_sequences,omitempty"`
	Roles            map[string]string `json:"roles,omitempty"`
}

// IsZero reports whether there are no patterns and no mapped roles.
func (s Selection) IsZero() bool { return s.Equal(Selection{}) }

// Equal reports whether both have the same patterns, in any order, and roles.
func (s Selection) Equal(other Selection) bool {
	return sameSet(s.Tables, other.Tables) && sameSet(s.ExcludeTables, other.ExcludeTables) &&
		sameSet(s.Sequences, other.Sequences) && sameSet(s.ExcludeSequences, other.ExcludeSequences) &&
		maps.Equal(s.Roles, other.Roles)
}

// AllTables reports whether there are no table patterns of either kind.
func (s Selection) AllTables() bool { return len(s.Tables) == 0 && len(s.ExcludeTables) == 0 }

// Table reports whether a table is selected. An exclusion wins.
func (s Selection) Table(schema, name string) bool {
	return selected(s.Tables, s.ExcludeTables, schema, name)
}

// ExcludesTable reports whether a table matches a pattern of exclusion.
func (s Selection) ExcludesTable(schema, name string) bool {
	return matchAny(s.ExcludeTables, schema, name)
}

// Sequence reports whether a sequence is selected. Table patterns have no say.
func (s Selection) Sequence(schema, name string) bool {
	return selected(s.Sequences, s.ExcludeSequences, schema, name)
}

// Role returns the target's name for a role of the source.
func (s Selection) Role(name string) string {
	if mapped, ok := s.Roles[name]; ok {
		return mapped
	}
	return name
}

func selected(include, exclude []string, schema, name string) bool {
	return (len(include) == 0 || matchAny(include, schema, name)) && !matchAny(exclude, schema, name)
}

func matchAny(patterns []string, schema, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return Match(pattern, schema, name) })
}

func sameSet(a, b []string) bool {
	set := func(items []string) []string { return slices.Compact(slices.Sorted(slices.Values(items))) }
	return slices.Equal(set(a), set(b))
}
