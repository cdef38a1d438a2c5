package schema

import (
	"fmt"
	"slices"
	"strings"

	"lockstep/internal/change"
	"lockstep/internal/sqltext"
)

// Difference is one way in which the target's schema is not the source's.
type Difference struct {
	Object  string `json:"object"`
	Problem string `json:"problem"`
}

// Compare returns what the target lacks or has otherwise. What only the target has is its own business.
func Compare(source, target Plan) []Difference {
	theirs := map[Key][]*Entry{}
	for _, e := range target {
		theirs[e.Key] = append(theirs[e.Key], e)
	}
	var differences []Difference
	for _, e := range source {
		there := theirs[e.Key]
		problem := ""
		switch {
		case e.optional():
		case len(there) == 0:
			problem = "missing on the target"
		case !slices.ContainsFunc(there, e.sameAs):
			problem = "defined differently on the target"
		case slices.Contains(ownable, e.Kind) && e.Owner != there[0].Owner:
			problem = fmt.Sprintf("owned by %s on the source and by %s on the target", e.Owner, there[0].Owner)
		}
		if problem != "" {
			differences = append(differences, Difference{e.Key.String(), problem})
		}
	}
	return differences
}

func (e *Entry) sameAs(other *Entry) bool {
	if e.SQL == other.SQL {
		return true
	}
	theirs := outline(other)
	if e.Kind == "TABLE" { // it may have more columns, and in another order
		return !slices.ContainsFunc(outline(e), func(part string) bool { return !slices.Contains(theirs, part) })
	}
	return slices.Equal(outline(e), theirs)
}

// outline reduces SQL to what stays the same when a server has parsed it and printed it again. A round trip, and
// still more another version, moves brackets, casts, qualifiers and aliases about in expressions.
func outline(e *Entry) []string {
	var parts []string
	statements, _ := sqltext.Split(e.SQL, false)
	for _, s := range statements {
		if s.Has("cluster", "on") { // CopyClustering sees to it
			continue
		}
		open := s.Find("(")
		if e.Kind != "TABLE" || !s.Starts("create") || open < 0 {
			parts = append(parts, bare(s, e.Kind))
			continue
		}
		end := s.Close(open)
		parts = append(parts, bare(s.Until(open), e.Kind), bare(s.From(end), e.Kind))
		for _, item := range s.Until(end).From(open + 1).List() {
			parts = append(parts, bare(item, e.Kind))
		}
	}
	return slices.DeleteFunc(parts, func(part string) bool { return part == "" })
}

func bare(s sqltext.Statement, kind string) string {
	view := strings.HasSuffix(kind, "VIEW") || kind == "RULE" || kind == "POLICY" || kind == "FUNCTION" || kind == "PROCEDURE"
	if kind == "TABLE" && (s.Starts("not", "null") || s.Starts("constraint") && s.From(2).Starts("not", "null") || s.Has("set", "not", "null")) {
		return "" // 18 spells inherited NOT NULL in its own way; Columns compares them
	}
	var words []string
	for i := 0; i < len(s.Tokens); i++ {
		switch token := s.Tokens[i]; {
		case token.Is(":") && s.At(i+1).Is(":"):
			i += 1 + castLength(s.From(i+2))
		case token.Is("constraint") && s.From(i+2).Starts("not", "null"),
			view && token.IsName() && s.At(i+1).Is("."),
			view && token.Is("as") && s.At(i+1).Value == "?column?":
			i++
		case view && token.Is("as") && s.At(i+1).IsName() && s.At(i+2).Is(",", "from", ")", "union", "") && token.Depth > 0:
			i++
		case kind == "TABLE" && s.From(i).Starts("not", "null") && !s.At(i-1).Is("is"):
			i++
		case kind == "ACL" && token.Is("maintain", ","), token.Is("(", ")"):
		default:
			words = append(words, token.Value)
		}
	}
	// Before 17 there was no MAINTAIN, so this was ALL.
	return strings.Replace(strings.Join(words, " "), "select insert references delete trigger truncate update", "all", 1)
}

func castLength(s sqltext.Statement) int {
	name, _ := s.Name()
	length := len(name.Tokens)
	for {
		switch next := s.At(length); {
		case next.Is("varying", "precision", "with", "without", "time", "zone", "[", "]"):
			length++
		case next.Is("(") && s.At(length+1).Kind == sqltext.Number:
			length = s.Close(length) + 1
		default:
			return length
		}
	}
}

// Columns returns the source's columns that the target's table lacks, or, if exact is set, has otherwise.
func Columns(source, target *change.Table, exact bool) []Difference {
	var differences []Difference
	for _, c := range source.Columns {
		there := target.Column(c.Name)
		problem := ""
		switch {
		case there == nil:
			problem = "missing on the target"
		case exact && there.Type != c.Type:
			problem = fmt.Sprintf("%s on the source and %s on the target", c.Type, there.Type)
		case exact && there.NotNull != c.NotNull:
			problem = "NOT NULL on one end only"
		}
		if problem != "" {
			differences = append(differences, Difference{fmt.Sprintf("column %s of %s", change.Quote(c.Name), source), problem})
		}
	}
	return differences
}
