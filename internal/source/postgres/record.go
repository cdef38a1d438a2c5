package postgres

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"lockstep/internal/change"
	"lockstep/internal/pg"
	"lockstep/internal/sqltext"
)

// recordFormat is the version of a record in lockstep.log.
const recordFormat = 1

// entry is what the event trigger wrote about one command; see lockstep.on_end.
type entry struct {
	Version   int
	Key       int64 // identifies the query string, which comes with only the first of its commands
	Query     *string
	Bodies    []string // of the SQL function that ran the command, and of its namesakes
	Nested    bool     // Query is a call stack
	Ordinal   int      // which of the string's DDL commands this is, from 1
	Role      string
	Superuser bool
	Settings  map[string]string
	Problem   string

	Commands []subcommand
	Dropped  []dropped
	Tables   []pg.Shape

	Rewritten  []uint32
	Unsteady   []string // functions in the query that could give another answer on the target
	Temporary  []string // the session's temporary relations
	Options    []string
	Completion []string // what a table needs besides its columns
	Index      *change.Index
	Sequences  []change.SequenceValue
	Checks     []change.Check
}

type subcommand struct {
	Tag, Type string
	ID        uint32
}

// creates reports whether the command made this table.
func (e *entry) creates(table uint32) bool {
	return slices.ContainsFunc(e.Commands, func(c subcommand) bool {
		return c.ID == table && (strings.HasPrefix(c.Tag, "CREATE") || c.Tag == "SELECT INTO")
	})
}

type dropped struct {
	Type, Identity      string
	ID                  uint32
	Original, Temporary bool
	Names               []string
}

// recorder reads the log, and keeps the pipeline's tables up to date with it.
type recorder struct {
	source  *Source
	tables  map[uint32]*change.Table
	queries map[int64][]sqltext.Statement // by key: the statements that could be the command
}

func parseEntry(id int64, body []byte) (*entry, error) {
	var e entry
	if err := json.Unmarshal(body, &e); err != nil || e.Version != recordFormat {
		return nil, &change.Stop{Cause: fmt.Sprintf("row %d of lockstep.log on the source is not in format %d", id, recordFormat),
			Remedy: "upgrade Lockstep"}
	}
	return &e, nil
}

// remember keeps an entry's query for the commands that follow it.
func (r *recorder) remember(e *entry) {
	if e.Query != nil {
		if r.queries == nil {
			r.queries = map[int64][]sqltext.Statement{}
		}
		r.queries[e.Key] = candidates(e)
	}
}

func (r *recorder) read(id int64, tag string, e *entry) *change.SchemaChange {
	command := &change.Command{ID: id, Tag: tag, Role: e.Role, Superuser: e.Superuser, Settings: e.Settings,
		Sequences: e.Sequences, Checks: e.Checks, Problem: e.Problem}
	t := translation{entry: e, command: command, selection: r.source.Selection}
	t.changes, t.outside = r.follow(e)
	statement, err := r.statement(e, tag)
	if command.Text = sqltext.Redact(statement.String()); command.Text == "" {
		command.Text = tag
	}
	if command.Problem == "" {
		t.statement = statement
		if !t.translate() && err != nil {
			command.Problem = err.Error()
		}
	}
	return &change.SchemaChange{Tables: t.changes, Command: command}
}

// follow returns what the command did to the pipeline's tables, and whether it concerned any other table.
func (r *recorder) follow(e *entry) (changes []change.TableChange, outside bool) {
	for _, d := range e.Dropped {
		if d.Temporary || d.Type != "table" && d.Type != "materialized view" {
			continue
		}
		if before := r.tables[d.ID]; before != nil {
			changes = append(changes, change.TableChange{Before: before})
			delete(r.tables, d.ID)
		} else {
			outside = true
		}
	}
	for _, shape := range e.Tables {
		after := shape.In(r.source.Publication())
		before := r.tables[after.ID]
		// A table that no recorded command made is left to Drift, which finds it with its rows and indexes.
		if before == nil && !(e.creates(after.ID) && r.source.Selects(after)) {
			outside = true
			continue
		}
		changes = append(changes, change.TableChange{Before: before, After: after})
		r.tables[after.ID] = after
	}
	return changes, outside
}

// statement finds the command's own text.
func (r *recorder) statement(e *entry, tag string) (sqltext.Statement, error) {
	if statements := r.queries[e.Key]; len(statements) > 0 && e.Ordinal > 0 {
		// A routine may run the same string again and again.
		statement := statements[(e.Ordinal-1)%len(statements)]
		words := strings.Fields(strings.ToLower(tag))
		if statement.Starts(words[0]) && (len(statements) == 1 || len(words) == 1 || statement.Mentions(words[1], "routine", "language", "owned") ||
			statement.Has("rename")) {
			return statement, nil
		}
	}
	return sqltext.Statement{}, errors.New("its text could not be found in what the source recorded")
}

var (
	sqlFunctionFrame = regexp.MustCompile(`^SQL function ".*?" statement (\d+)`)
	endOfStatement   = regexp.MustCompile(`"(\n(PL/|SQL function "|SQL statement ")|$)`)
)

// candidates returns the statements of the recorded query that fire an event trigger.
func candidates(e *entry) []sqltext.Statement {
	backslashes := e.Settings["standard_conforming_strings"] == "off"
	var statements []sqltext.Statement
	if stack, ok := strings.CutPrefix(*e.Query, `SQL statement "`); !e.Nested {
		statements, _ = sqltext.Split(*e.Query, backslashes)
	} else if ok {
		// The stack does not escape the statement, so it ends at the first likely place that leaves no quote open.
		for _, end := range endOfStatement.FindAllStringIndex(stack, -1) {
			if found, whole := sqltext.Split(stack[:end[0]], backslashes); whole {
				statements = found
				break
			}
		}
	} else if frame := sqlFunctionFrame.FindStringSubmatch(*e.Query); frame != nil {
		number, _ := strconv.Atoi(frame[1])
		for _, body := range e.Bodies {
			if found, _ := sqltext.Split(body, backslashes); number > 0 && number <= len(found) && firesTrigger(found[number-1]) {
				statements = append(statements, found[number-1])
			}
		}
		if len(statements) > 1 { // overloaded, and no telling which
			return nil
		}
	}
	return slices.DeleteFunc(statements, func(s sqltext.Statement) bool { return !firesTrigger(s) })
}

// firesTrigger reports whether lockstep.on_end counts a statement. Objects that the whole server shares fire nothing.
func firesTrigger(s sqltext.Statement) bool {
	shared := func(object sqltext.Statement) bool {
		return object.At(0).Is("role", "group", "database", "tablespace", "system") || object.Starts("event", "trigger") ||
			object.Starts("user") && !object.Starts("user", "mapping")
	}
	on := s.Find("on")
	switch first := s.At(0); {
	case first.Is("create", "alter", "drop"):
		return !shared(s.From(1))
	case first.Is("comment", "security"):
		return !shared(s.From(on + 1))
	case first.Is("grant", "revoke"):
		return on >= 0 && !(s.At(on+1).Is("database", "tablespace", "parameter") && !s.At(on+2).Is("to", "from", ",", "."))
	default:
		return first.Is("refresh", "import")
	}
}

// missed returns the logged commands that a sink has not seen. Commands on one object wait for each other's locks, so
// their IDs are in a workable order.
func (s *Source) missed(ctx context.Context, conn *pg.Conn, state change.State) ([]*change.SchemaChange, error) {
	type logged struct {
		ID        int64
		Tag, Body string
		Seen      bool
	}
	rows, err := pg.Rows[logged](ctx, conn, "SELECT id, tag, body, id IN (SELECT unnest($1::bigint[])) FROM lockstep.log ORDER BY id", state.Commands)
	if err != nil {
		return nil, err
	}
	r := recorder{source: s, tables: pg.ByID(state.Tables)}
	var changes []*change.SchemaChange
	for _, row := range rows {
		e, err := parseEntry(row.ID, []byte(row.Body))
		if err != nil {
			return nil, err
		}
		if r.remember(e); !row.Seen {
			changes = append(changes, r.read(row.ID, row.Tag, e))
		}
	}
	return changes, nil
}

// Prune removes old records from the log. They are kept that long so that DDL can be replayed after a slot is lost.
func Prune(ctx context.Context, conn *pg.Conn) error {
	return conn.Run(ctx, "DELETE FROM lockstep.log WHERE at < now() - interval '30 days'")
}
