package postgres

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"lockstep/internal/change"
	"lockstep/internal/config"
	"lockstep/internal/pg"
	"lockstep/internal/schema"
	"lockstep/internal/sqltext"
)

// translation works out what a target must run to end up as the source did. Mostly that is the user's own statement.
// Where running it again could give another result, what the source recorded takes its place.
type translation struct {
	*entry
	command   *change.Command
	statement sqltext.Statement // empty if it could not be found
	changes   []change.TableChange
	outside   bool // the command concerned a table that is not the pipeline's
	selection config.Selection
}

var (
	// Replication set-up belongs to one server, and large objects are synced at the cutover.
	notReplayed = regexp.MustCompile(`^(CREATE|ALTER|DROP) SUBSCRIPTION$`)
	dropByName  = regexp.MustCompile(`^DROP (TABLE|INDEX|VIEW|MATERIALIZED VIEW|SEQUENCE)$`)
)

// translate fills in the command's statements. It reports false if that needs a text which was not found.
func (t *translation) translate() bool {
	s, tag := t.statement, t.command.Tag
	switch {
	case notReplayed.MatchString(tag), len(t.Commands) > 0 && strings.EqualFold(t.Commands[0].Type, "large object"),
		strings.HasSuffix(tag, "PUBLICATION") && strings.HasPrefix(s.Skip("drop", "publication", "if").At(2).Value, "lockstep"):
	case t.outside && len(t.changes) == 0 && !strings.HasSuffix(tag, "SCHEMA") && !strings.HasSuffix(tag, "EXTENSION") &&
		(!strings.HasPrefix(tag, "DROP") || dropByName.MatchString(tag)):
	case tag == "CREATE TABLE AS" || tag == "SELECT INTO" || tag == "CREATE TABLE" && s.Mentions("like") && s.Mentions(t.Temporary...):
		t.createFromShape()
	case len(s.Tokens) == 0:
		return false
	case dropByName.MatchString(tag):
		t.drop()
	case t.Index != nil && s.Has("index", "concurrently"):
		t.command.Index = t.Index
	case tag == "CREATE TABLE":
		t.run(s.Edit(t.bound(s)...))
	case tag == "ALTER TABLE":
		t.alterTable()
	case tag == "GRANT" || tag == "REVOKE":
		t.grant()
	default:
		t.run(s.String())
	}
	return true
}

func (t *translation) run(statement string) {
	t.command.Statements = append(t.command.Statements, sqltext.MapRoles(statement, t.selection.Roles))
}

// createFromShape is for a table whose statement must not be run again: its query has sent its rows in the stream,
// or it was modelled on a temporary table.
func (t *translation) createFromShape() {
	for _, c := range t.changes {
		if c.Before != nil {
			continue
		}
		columns := make([]string, len(c.After.Columns))
		for i, column := range c.After.Columns {
			columns[i] = schema.ColumnSQL(column)
		}
		sql := "CREATE TABLE "
		if c.After.Unlogged {
			sql = "CREATE UNLOGGED TABLE "
		}
		sql += c.After.Quoted() + " (" + strings.Join(columns, ", ") + ")"
		options := make([]string, len(t.Options))
		for i, option := range t.Options {
			name, value, _ := strings.Cut(option, "=")
			options[i] = change.Quote(name) + " = " + pg.Literal(value)
		}
		if len(options) > 0 {
			sql += " WITH (" + strings.Join(options, ", ") + ")"
		}
		t.command.Statements = append(append(t.command.Statements, sql), t.Completion...)
	}
}

// drop names what was really dropped, which leaves out temporary objects in the same list. IF EXISTS allows for what
// never reached the target, such as the invalid index that a failed concurrent build leaves.
func (t *translation) drop() {
	var names []string
	for _, d := range t.Dropped {
		ours := d.Type != "table" || slices.ContainsFunc(t.changes, func(c change.TableChange) bool { return c.Before != nil && c.Before.ID == d.ID })
		if d.Original && !d.Temporary && ours {
			names = append(names, d.Identity)
		}
	}
	if len(names) == 0 {
		return
	}
	sql := t.command.Tag + " IF EXISTS " + strings.Join(names, ", ")
	if t.statement.At(len(t.statement.Tokens) - 1).Is("cascade") {
		sql += " CASCADE"
	}
	t.run(sql)
}

// grant leaves out temporary tables, which the event trigger cannot see in a GRANT.
func (t *translation) grant() {
	s := t.statement
	objects := s.From(s.Find("on") + 1).Skip("table").Skip("sequence")
	objects = objects.Until(max(objects.Find("to"), objects.Find("from"), 0))
	var kept []string
	for _, object := range objects.List() {
		if !object.Starts("pg_temp") && !(len(object.Tokens) == 1 && object.Mentions(t.Temporary...)) {
			kept = append(kept, object.String())
		}
	}
	if len(kept) > 0 {
		t.run(s.Edit(sqltext.Replacement{Of: objects, With: strings.Join(kept, ", ")}))
	}
}

// bound puts the recorded bound of a new partition in the place of its expressions, which may use the clock.
func (t *translation) bound(s sqltext.Statement) []sqltext.Replacement {
	start := s.Find("for", "values")
	i := slices.IndexFunc(t.changes, func(c change.TableChange) bool {
		return c.After != nil && c.After.Bound != "" && (c.Before == nil || c.Before.Bound == "")
	})
	if start < 0 || i < 0 {
		return nil
	}
	end := s.Close(start+3) + 1
	if s.At(start + 2).Is("from") {
		end = s.Close(end+1) + 1
	}
	return []sqltext.Replacement{{Of: s.Until(end).From(start), With: t.changes[i].After.Bound}}
}

func (t *translation) alterTable() {
	s := t.statement
	_, actions := s.From(2).Skip("if", "exists").Skip("only").Name()
	head := s.Until(len(s.Tokens) - len(actions.Tokens))
	edits := t.bound(s)
	var defaults []string
	unsteady := false
	for _, action := range actions.Skip("*").List() {
		switch last := len(action.Tokens) - 1; {
		case action.Starts("detach", "partition") && action.At(last).Is("concurrently", "finalize") && last > 2:
			edits = append(edits, sqltext.Replacement{Of: action.From(last)}) // it cannot run in a transaction
		case action.Starts("add"):
			column := t.added(action.From(1).Skip("column").Skip("if", "not", "exists").At(0).Value)
			expression := defaultOf(action)
			if column != nil && column.Missing != nil && !plainConstant(expression) {
				// The old rows all took one value, perhaps the time of day.
				edits = append(edits, sqltext.Replacement{Of: expression, With: schema.MissingSQL(*column)})
				defaults = append(defaults, schema.SetDefaultSQL(*column))
			}
			unsteady = unsteady || column != nil && column.Generated == "" &&
				(t.unsteady(expression) || column.Identity != "" || strings.Contains(column.Default, "nextval(") ||
					!column.BuiltIn() && len(expression.Tokens) == 0) // a domain may have a default of its own
		case action.Starts("alter") && action.Has("type") && action.Has("using"):
			unsteady = unsteady || t.unsteady(action.From(action.Find("using")))
		}
	}
	t.run(s.Edit(edits...))
	if len(defaults) > 0 {
		t.run(fmt.Sprintf("%s %s", head, strings.Join(defaults, ", ")))
	}
	for i, c := range t.changes {
		if c.Before != nil && c.After != nil && slices.Contains(t.Rewritten, c.After.ID) {
			t.changes[i].Rewritten = unsteady || parsesTime(c.Before, c.After)
		}
	}
}

// added returns the column with this name if the command added it, from a table that has rows if there is one.
func (t *translation) added(name string) (found *change.Column) {
	for _, c := range t.changes {
		if c.Before == nil || c.After == nil {
			continue
		}
		if column := c.After.Column(name); column != nil && c.Before.Numbered(column.Number) == nil && (found == nil || found.Missing == nil) {
			found = column
		}
	}
	return found
}

// defaultOf returns the expression after DEFAULT in a column's definition, if any.
func defaultOf(column sqltext.Statement) sqltext.Statement {
	start := column.Find("default")
	if start < 0 || column.At(start-1).Is("by", "set", "compression", "storage") {
		return sqltext.Statement{}
	}
	expression, cases := column.From(start+1), 0
	for i, token := range expression.Tokens {
		switch {
		case token.Is("case"):
			cases++
		case token.Is("end"):
			cases--
		case i > 0 && cases == 0 && token.Depth == 0 && !expression.At(i-1).Is("is", ".") &&
			token.Is("not", "null", "check", "unique", "primary", "references", "constraint", "collate", "generated"):
			return expression.Until(i)
		}
	}
	return expression
}

func plainConstant(expression sqltext.Statement) bool {
	first := expression.At(0)
	return len(expression.Tokens) == 0 || len(expression.Tokens) == 1 && (first.Kind == sqltext.Number || first.Is("true", "false"))
}

var clockLiteral = regexp.MustCompile(`(?i)\b(now|today|tomorrow|yesterday)\b`)

// unsteady reports whether an expression could give the target's rows other values than it gave the source's.
func (t *translation) unsteady(expression sqltext.Statement) bool {
	for i, token := range expression.Tokens {
		switch {
		case token.IsName() && expression.At(i+1).Is("(") && slices.Contains(t.Unsteady, token.Value),
			token.Kind == sqltext.String && clockLiteral.MatchString(token.Value),
			token.Kind == sqltext.Word && strings.HasPrefix(token.Value, "current_"),
			token.Is("localtime", "localtimestamp", "user", "session_user", "system_user", "ctid", "xmin", "xmax", "cmin", "cmax", "tableoid", "regclass"):
			return true
		}
	}
	return false
}

// parsesTime reports whether a column went from text to a date or time, where a value may have been the word "now".
func parsesTime(before, after *change.Table) bool {
	return slices.ContainsFunc(after.Columns, func(c change.Column) bool {
		was := before.Numbered(c.Number)
		return was != nil && (was.Type == "text" || strings.HasPrefix(was.Type, "character")) &&
			(c.Type == "date" || strings.HasPrefix(c.Type, "time"))
	})
}
