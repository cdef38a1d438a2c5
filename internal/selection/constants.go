package selection

// A definition may quote a private value, as in WHERE email = 'ann@example.com'. One that names its table is left out.
// A view of a view does not, and a function cannot be left out, since triggers and columns need it. So in those, a
// constant that is set beside a private column becomes NULL, which matches no masked value either.

import (
	"slices"

	"lockstep/internal/change"
	"lockstep/internal/sqltext"
)

// columnNames says what the tables' columns are called.
type columnNames struct {
	private map[string][]string // the tables in which a column of that name is masked or left out
	clear   map[string]bool     // some table has one that arrives as it is
}

func namesOf(tables []*change.Table) *columnNames {
	n := &columnNames{map[string][]string{}, map[string]bool{}}
	for _, table := range tables {
		source := table.Source()
		if source.Kind == change.Materialized {
			continue
		}
		for _, c := range source.Columns {
			if inTheClear(table, table.Numbered(c.Number)) {
				n.clear[c.Name] = true
			} else {
				n.private[c.Name] = append(n.private[c.Name], source.Name)
			}
		}
	}
	return n
}

// withoutPrivateConstants returns a statement that makes a view or a routine.
func (n *columnNames) withoutPrivateConstants(s sqltext.Statement) string {
	edits := n.privateConstants(s)
	for i, token := range s.Tokens {
		if token.Kind != sqltext.String || !s.At(i-1).Is("as") || token.Depth > 0 {
			continue
		}
		body, requote := token.Unquote()
		if edited := sqltext.Rewrite(body, n.privateConstants); edited != body {
			edits = append(edits, sqltext.Replacement{Of: s.Token(i), With: requote(edited)})
		}
	}
	return s.Edit(edits...)
}

func (n *columnNames) privateConstants(s sqltext.Statement) (edits []sqltext.Replacement) {
	// A name may be of any table's column. It counts if the statement names its table, or no other table has one.
	private := func(i int) bool {
		tables := n.private[s.At(i).Value]
		return s.At(i).IsName() && len(tables) > 0 && (!n.clear[s.At(i).Value] || s.Mentions(tables...))
	}
	for i, token := range s.Tokens {
		if token.Kind == sqltext.String && token.Value != "''" && !s.At(i-1).Is("as") && slices.ContainsFunc(operandsBeside(s, i), private) {
			edits = append(edits, sqltext.Replacement{Of: s.Token(i), With: "NULL"})
		}
	}
	return edits
}

// operandsBeside returns the places of the names that a constant is compared with or assigned to.
func operandsBeside(s sqltext.Statement, constant int) (places []int) {
	// Back over the list that it may be in, then the operator, then the brackets and casts that close the operand.
	i := constant - 1
	for s.At(i).Is("(", "[", "array", "any", "all") || s.At(i).Depth > 0 && inListOfConstants(s, i) {
		i--
	}
	if compares(s.At(i)) || s.At(i).Is("in", "like", "ilike") || s.At(i).Is("from") && s.At(i-1).Is("distinct") {
		for compares(s.At(i)) || s.At(i).Is("in", "like", "ilike", "from", "distinct", "not", "is", ")", ":") || isCast(s, i) {
			i--
		}
		places = append(places, i)
	}
	for i = constant + 1; s.At(i).Is(":") || isCast(s, i); {
		i++
	}
	if compares(s.At(i)) {
		for compares(s.At(i)) || s.At(i).Is("(", ".") || s.At(i).IsName() && s.At(i+1).Is("(", ".") {
			i++
		}
		places = append(places, i)
	}
	return places
}

func inListOfConstants(s sqltext.Statement, i int) bool {
	return s.At(i).Kind == sqltext.String || s.At(i).Is(",", ":") || isCast(s, i) || s.At(i).Is(")") && isCast(s, i-1)
}

// isCast reports whether a token is part of the type's name in a cast.
func isCast(s sqltext.Statement, i int) bool {
	return s.At(i).IsName() && s.At(i-1).Is(":") && s.At(i-2).Is(":") || s.At(i).Is("varying") ||
		s.At(i-1).Is(".") && isCast(s, i-2) || s.At(i).Is(".") && isCast(s, i-1)
}

func compares(token sqltext.Token) bool { return token.Is("=", "<", ">", "!", "~") }
