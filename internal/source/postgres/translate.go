package postgres

import (
	"fmt"
	"maps"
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
	dropByName  = regexp.MustCompile(`^DROP (TABLE|INDEX|VIEW|MATERIALIZED VIEW|SEQUENCE|FUNCTION|PROCEDURE)$`) // as in the trigger lockstep_start
)

// translate fills in the command's statements. It reports false if that needs a text which was not found.
func (t *translation) translate() bool {
	s, tag := t.statement, t.command.Tag
	switch {
	case notReplayed.MatchString(tag), len(t.Commands) > 0 && strings.EqualFold(t.Commands[0].Type, "large object"),
		strings.HasSuffix(tag, "PUBLICATION") && strings.HasPrefix(s.Skip("drop", "publication", "if").At(2).Value, "lockstep"):
	case t.outside && len(t.changes) == 0 && !strings.HasSuffix(tag, "SCHEMA") && !strings.HasSuffix(tag, "EXTENSION") &&
		!strings.HasPrefix(tag, "DROP"):
	case tag == "CREATE TABLE AS" || tag == "SELECT INTO" || tag == "CREATE TABLE" && s.Mentions("like") && s.Mentions(t.Temporary...):
		t.createFromShape()
	case tag == "REINDEX": // the target lacks the index if it was invalid until now
		if len(t.changes) > 0 {
			t.command.Index = t.Index
		}
	case len(s.Tokens) == 0:
		return false
	case dropByName.MatchString(tag):
		t.drop()
	case t.Index != nil && s.Has("index", "concurrently"):
		t.command.Index = t.Index
	case t.Index != nil && s.Has("index", "on"): // an invalid index may have had the first choice of name
		t.run(s.Edit(sqltext.Replacement{Of: s.Token(s.Find("index", "on")), With: "INDEX " + change.Quote(t.Index.Name.Name)}))
	case tag == "CREATE TABLE":
		t.run(s.Edit(t.bound(s)...))
		t.freezeDefaults()
	case tag == "ALTER TABLE":
		t.alterTable()
		t.freezeDefaults()
		t.addChecks()
	case t.Routine != "" && s.Has("from", "current"):
		t.run(s.String())
		t.afterwards(t.Routine)
	case tag == "GRANT" || tag == "REVOKE":
		t.grant()
	default:
		t.run(s.String())
	}
	return true
}

func (t *translation) run(statement string) {
	roles := map[string]string{"session_user": t.selection.Role(t.Session)} // on the target that would be Lockstep's
	maps.Copy(roles, t.selection.Roles)
	t.command.Statements = append(t.command.Statements, sqltext.MapRoles(statement, roles))
}

func (t *translation) afterwards(statement string) {
	t.command.Afterwards = append(t.command.Afterwards, statement)
}

// freezeDefaults covers a default such as 'now', which became a constant when the source parsed it.
func (t *translation) freezeDefaults() {
	if !slices.ContainsFunc(t.statement.Tokens, readsClock) {
		return
	}
	t.restoreDefaults(func(c change.Column) bool { return c.Default != "" && t.statement.Mentions(c.Name) })
}

// restoreDefaults gives the chosen columns the defaults that the source recorded.
func (t *translation) restoreDefaults(chosen func(change.Column) bool) {
	for _, c := range t.changes {
		for i := 0; c.After != nil && i < len(c.After.Columns); i++ {
			if column := c.After.Columns[i]; column.Generated == "" && chosen(column) {
				if strings.Contains(column.Default, "pg_temp") { // it ends with the session
					column.Default = ""
				}
				t.afterwards("ALTER TABLE ONLY " + c.After.Quoted() + " " + schema.SetDefaultSQL(column))
			}
		}
	}
}

// addChecks covers the constraint that a partition is left with when it is detached concurrently.
func (t *translation) addChecks() {
	for _, check := range t.Checks {
		t.afterwards("DO " + pg.Literal(fmt.Sprintf(
			"BEGIN ALTER TABLE %s ADD CONSTRAINT %s %s; EXCEPTION WHEN duplicate_object OR undefined_table THEN NULL; END",
			check.Table.Quoted(), change.Quote(check.Name), check.Definition)))
	}
}

// createFromShape is for a table whose statement must not be run again: its query has sent its rows in the stream,
// or it was modelled on a temporary table.
func (t *translation) createFromShape() {
	maps.DeleteFunc(t.command.Settings, func(name, _ string) bool { return !strings.HasPrefix(name, "default_table") }) // space, and access method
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
			options[i] = strings.Replace(change.Quote(name), ".", `"."`, 1) + " = " + pg.Literal(value)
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
		ours := d.Type != "table" && d.Type != "materialized view" || slices.ContainsFunc(t.changes, func(c change.TableChange) bool { return c.Before != nil && c.Before.ID == d.ID })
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

// grant leaves out temporary tables, which the event trigger cannot see in a GRANT. The others get a statement each, since
// some may not be on the target.
func (t *translation) grant() {
	s := t.statement
	objects := s.From(s.Find("on") + 1).Skip("table").Skip("sequence")
	objects = objects.Until(max(objects.Find("to"), objects.Find("from"), 0))
	var kept []string
	for _, object := range objects.List() {
		temporary := object.Starts("pg_temp") || len(object.Tokens) == 1 && object.Mentions(t.Temporary...)
		if !temporary {
			kept = append(kept, object.String())
		}
	}
	if objects.At(0).Is("all", "schema", "function", "procedure", "routine", "domain", "type", "language", "foreign") && objects.At(1).IsName() {
		t.run(s.String())
		return
	}
	for _, object := range kept {
		t.run(s.Edit(sqltext.Replacement{Of: objects, With: object}))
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
	edits := t.bound(s)
	for _, action := range actions.Skip("*").List() {
		switch last := len(action.Tokens) - 1; {
		case action.Starts("detach", "partition") && action.At(last).Is("concurrently", "finalize") && last > 2:
			edits = append(edits, sqltext.Replacement{Of: action.From(last)}) // it cannot run in a transaction
		case action.Starts("add"):
			column := t.added(action.From(1).Skip("column").Skip("if", "not", "exists").At(0).Value)
			if column == nil || column.Generated != "" || action.At(1).Is("constraint", "check", "unique", "primary", "foreign") {
				continue
			}
			expression := defaultOf(action)
			if column.Missing != nil && !plainConstant(expression) { // the old rows all took one value, perhaps the time of day
				edit := sqltext.Replacement{Of: expression, With: schema.MissingSQL(*column)}
				if len(expression.Tokens) == 0 { // from its domain
					edit = sqltext.Replacement{Of: action, With: action.String() + " DEFAULT " + edit.With}
				}
				edits = append(edits, edit)
				t.restoreDefaults(func(c change.Column) bool { return c.Name == column.Name })
				continue
			}
			edits = t.withoutTemporary(edits, expression)
			if len(expression.Tokens) == 0 {
				expression = sqltext.Parse(t.Defaults[column.TypeID])
			}
			t.command.Unsteady = t.command.Unsteady || t.unsteady(expression) || column.Identity != "" || strings.Contains(column.Default, "nextval(")
		case action.Starts("alter") && action.Has("type") && action.Has("using"):
			expression := action.From(action.Find("using") + 1)
			edits = t.withoutTemporary(edits, expression)
			t.command.Unsteady = t.command.Unsteady || t.unsteady(expression)
		}
	}
	t.run(s.Edit(edits...))
}

// withoutTemporary replaces an expression that calls a temporary function. The table is then copied again.
func (t *translation) withoutTemporary(edits []sqltext.Replacement, expression sqltext.Statement) []sqltext.Replacement {
	if !expression.Mentions("pg_temp") {
		return edits
	}
	t.command.Unsteady = true
	return append(edits, sqltext.Replacement{Of: expression, With: "NULL"})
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
	return len(expression.Tokens) == 1 && (first.Kind == sqltext.Number || first.Is("true", "false") ||
		first.Kind == sqltext.String && !readsClock(first))
}

var clockLiteral = regexp.MustCompile(`(?i)\b(now|today|tomorrow|yesterday)\b`)

func readsClock(token sqltext.Token) bool {
	return token.Kind == sqltext.String && clockLiteral.MatchString(token.Value)
}

// unsteady reports whether an expression could give the target's rows other values than it gave the source's.
func (t *translation) unsteady(expression sqltext.Statement) bool {
	for i, token := range expression.Tokens {
		switch {
		case token.IsName() && expression.At(i+1).Is("(") && slices.Contains(t.Unsteady, token.Value),
			readsClock(token),
			token.Is("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"),
			token.Is("current_catalog", "current_schema", "current_role", "current_user", "user", "session_user", "system_user", "ctid", "xmin", "xmax", "cmin", "cmax", "tableoid", "regclass"):
			return true
		}
	}
	return false
}
