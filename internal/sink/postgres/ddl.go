package postgres

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"lockstep/internal/change"
	"lockstep/internal/pg"
	"lockstep/internal/schema"
	"lockstep/internal/sqltext"
	"lockstep/internal/store"
)

// replayedSettings are all that a command may bring with it.
var replayedSettings = []string{"search_path", "datestyle", "intervalstyle", "timezone", "standard_conforming_strings", "array_nulls",
	"xmloption", "bytea_output", "extra_float_digits", "transform_null_equals", "default_tablespace", "default_table_access_method",
	"default_text_search_config"}

// alteration is one schema change on its way into the target.
type alteration struct {
	*Sink
	*change.SchemaChange
	commit  change.LSN
	touched []*store.Member // those that it changes, with their old shapes
	passed  bool            // its statements were not run
}

// applySchema makes a schema change in the open transaction, and leaves that open.
func (s *Sink) applySchema(ctx context.Context, schemaChange *change.SchemaChange, commit change.LSN) error {
	a := &alteration{Sink: s, SchemaChange: schemaChange, commit: commit}
	for _, t := range a.Tables {
		if t.Before != nil && s.members[t.Before.ID] != nil {
			a.touched = append(a.touched, s.members[t.Before.ID])
		}
	}
	if a.needsIndexes() {
		if err := s.indexer.finish(ctx); err != nil {
			return err
		}
	}
	steps := []func(context.Context) error{s.begin, s.forgetTables, a.release, a.run, s.forgetTables, a.record}
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return a.explain(err)
		}
	}
	return nil
}

func (a *alteration) explain(err error) error {
	if pg.Transient(err) || pg.Code(err) == "" {
		return err
	}
	return a.stop(pg.Explain(err))
}

func (a *alteration) stop(cause string) *change.Stop {
	stop := &change.Stop{Position: a.commit, Cause: "cannot follow a schema change: " + cause,
		Remedy: "remove the cause on the target and run again; or make the change there yourself, then lockstep skip passes over it"}
	if a.Command != nil {
		stop.Statement, stop.Command = a.Command.Text, a.Command.ID
	}
	if len(a.touched) > 0 {
		stop.Table = a.touched[0].Table.String()
	}
	return stop
}

// needsIndexes reports whether the change has to wait for indexes that are still being built.
func (a *alteration) needsIndexes() bool {
	if slices.ContainsFunc(a.touched, func(m *store.Member) bool { return a.indexer.building(m.Table) }) {
		return a.Command == nil || a.Command.Index == nil
	}
	return a.Command != nil && len(a.Command.Statements) > 0 && (len(a.Tables) == 0 || sqltext.Parse(a.Command.Text).Mentions("references"))
}

// release puts back what is held on the tables, so that the command finds them as they are on the source.
func (a *alteration) release(ctx context.Context) error {
	if len(a.touched) == 0 || a.Command != nil && a.Command.Index != nil {
		return nil
	}
	return a.conn.Run(ctx, "SELECT lockstep.release(ARRAY(SELECT to_regclass(unnest($1::text[]))))", pg.QuotedNames(shapesOf(a.touched)))
}

func shapesOf(members []*store.Member) []*change.Table {
	tables := make([]*change.Table, len(members))
	for i, member := range members {
		tables[i] = member.Table
	}
	return tables
}

func (a *alteration) run(ctx context.Context) error {
	command := a.Command
	switch {
	case command == nil:
		return a.conform(ctx)
	case a.skipped[skip{Command: command.ID}]:
		a.passed = true
		return nil
	case command.Problem != "":
		return a.stop(command.Problem)
	case command.Index != nil:
		return a.indexer.add(ctx, build{command.ID, *command.Index})
	case len(command.Statements) == 0:
		return nil
	}
	if err := a.checkRoles(ctx); err != nil {
		return err
	}
	var rewritten []*store.Member
	for _, t := range a.Tables {
		if t.Rewritten && a.members[t.After.ID] != nil {
			rewritten = append(rewritten, a.members[t.After.ID])
		}
	}
	if err := a.discard(ctx, a.conn, "a rewrite gave it values that cannot be computed again", rewritten...); err != nil {
		return err
	}
	// A new enum label is usable in its own transaction only if no savepoint was involved.
	if strings.HasSuffix(command.Tag, " TYPE") && len(a.Tables) == 0 {
		return a.replay(ctx)
	}
	attempt := func() error { return a.conn.Atomically(ctx, func() error { return a.replay(ctx) }) }
	err := attempt()
	if err == nil || pg.Transient(err) {
		return err
	}
	if pg.Is(err, pg.UndefinedTable) && a.concernsOutsider() {
		slog.Warn("passed over a schema change that needs a table which is not replicated", "statement", command.Text)
		a.passed = true
		return nil
	}
	if mended, mendErr := a.mend(ctx, err); mendErr != nil {
		return mendErr
	} else if mended {
		return attempt()
	}
	return err
}

// concernsOutsider reports whether the selection can explain a missing table, and the pipeline's own tables lose nothing
// by it. A new table that is passed over is found again by Drift.
func (a *alteration) concernsOutsider() bool {
	return !a.Selection.AllTables() && !slices.ContainsFunc(a.Tables, func(t change.TableChange) bool {
		return t.Before != nil && (t.After == nil || !t.After.SameLayout(t.Before))
	})
}

// mend removes the causes of failure that lie in how the target is kept, and reports whether there was one.
func (a *alteration) mend(ctx context.Context, cause error) (bool, error) {
	outdated := func(m *store.Member) bool {
		return m.Table.Kind == change.Ordinary && (m.State != store.Ready || !m.Table.Published())
	}
	switch {
	case pg.Is(cause, pg.InvalidParameter) && len(a.Command.Sequences) > 0: // its margin is past the new limit
		for _, s := range a.Command.Sequences {
			if err := a.conn.Run(ctx, "SELECT setval(to_regclass($1), $2, $3)", s.Name.Quoted(), s.Value, s.Called); err != nil {
				return false, err
			}
		}
		return true, nil
	case pg.Is(cause, pg.InsufficientPrivilege): // grants on the database itself are not recorded
		return true, a.Source.Use(ctx, func(source *pg.Conn) error { return schema.CopyDatabaseRights(ctx, source, a.conn, a.Selection) })
	case pg.Is(cause, pg.ClassData, pg.ClassIntegrity) && slices.ContainsFunc(a.touched, outdated):
		return true, a.discard(ctx, a.conn, "", slices.DeleteFunc(slices.Clone(a.touched), func(m *store.Member) bool { return !outdated(m) })...)
	case pg.Is(cause, pg.ForeignKeyViolation) && len(a.memberList(outdated)) > 0:
		return true, a.discard(ctx, a.conn, referencesOutdated, a.touched...)
	}
	return false, nil
}

// Reasons for copying a table again.
const (
	referencesOutdated = "it gained a foreign key to a table that was not yet level"
	unpublished        = "its changes were not in the stream for a time"
)

// discard empties tables whose rows are of no more use, and marks them as needing a Load.
func (s *Sink) discard(ctx context.Context, conn *pg.Conn, reason string, members ...*store.Member) error {
	members = slices.DeleteFunc(slices.Clone(members), func(m *store.Member) bool { return m.Table.Kind != change.Ordinary })
	if len(members) == 0 {
		return nil
	}
	if err := s.invalidate(ctx, conn, reason, members...); err != nil {
		return err
	}
	return empty(ctx, conn, shapesOf(members)...)
}

// checkRoles creates the roles that the command needs, and makes sure that its author gains nothing by it.
func (a *alteration) checkRoles(ctx context.Context) error {
	author := a.Selection.Role(a.Command.Role)
	names := []string{a.Command.Role}
	for _, text := range a.Command.Statements {
		statement := sqltext.Parse(text)
		for _, i := range statement.RoleNames() {
			if name := statement.At(i); !name.Is("public", "current_user", "current_role", "session_user", "group") {
				names = append(names, name.Value)
			}
		}
	}
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	present, err := pg.Values[string](ctx, a.conn, "SELECT rolname FROM pg_roles WHERE rolname = ANY ($1::name[])", append(slices.Clone(names), author))
	if err != nil {
		return err
	}
	names = slices.DeleteFunc(names, func(name string) bool { return slices.Contains(present, a.Selection.Role(name)) })
	if len(names) > 0 {
		if err := a.createRoles(ctx, names); err != nil {
			return err
		}
	}
	if a.Command.Superuser {
		return nil
	}
	superuser, err := pg.Value[bool](ctx, a.conn, "SELECT rolsuper FROM pg_roles WHERE rolname = $1", author)
	if superuser && a.Command.Role != a.Source.User { // who can read both URLs anyway
		return a.stop(fmt.Sprintf("%s is a superuser on the target but not on the source, so nothing is run in that name", author))
	}
	return err
}

func (a *alteration) createRoles(ctx context.Context, names []string) error {
	return a.Source.Use(ctx, func(source *pg.Conn) error {
		roles, err := schema.MissingRoles(ctx, source, a.conn, a.Selection, names)
		if err != nil {
			return err
		}
		for _, name := range names { // since dropped from the source
			if !slices.ContainsFunc(roles, func(r schema.Role) bool { return r.Name == name }) {
				roles = append(roles, schema.Role{Name: name, Limit: -1})
			}
		}
		return schema.CreateRoles(ctx, a.conn, a.Selection, roles)
	})
}

// replay runs the command as its author.
func (a *alteration) replay(ctx context.Context) error {
	settings := maps.Clone(a.Command.Settings)
	maps.DeleteFunc(settings, func(name, _ string) bool { return !slices.Contains(replayedSettings, name) })
	author := a.Selection.Role(a.Command.Role)
	settings["search_path"] = strings.ReplaceAll(settings["search_path"], `"$user"`, change.Quote(a.Command.Role))
	settings["lockstep.own"] = "off" // if this target is another pipeline's source, the change goes on
	statements := slices.Clone(a.Command.Statements)
	for _, check := range a.Command.Checks {
		statements = append(statements, fmt.Sprintf("DO %s", pg.Literal(fmt.Sprintf(
			"BEGIN ALTER TABLE %s ADD CONSTRAINT %s %s; EXCEPTION WHEN duplicate_object OR undefined_table THEN NULL; END",
			check.Table.Quoted(), change.Quote(check.Name), check.Definition))))
	}
	return runAs(ctx, a.conn, author, settings, statements)
}

// runAs runs DDL with a role's privileges and no others.
func runAs(ctx context.Context, conn *pg.Conn, role string, settings pg.Settings, statements []string) error {
	all := pg.Settings{"enable_seqscan": "on", "enable_bitmapscan": "on", "plan_cache_mode": "auto", "check_function_bodies": "off", "row_security": "on"}
	maps.Copy(all, settings)
	for _, statement := range statements {
		if err := conn.Run(ctx, "SELECT lockstep.run_as($1, $2, $3, NULL)", role, statement, all); err != nil {
			return err
		}
	}
	return nil
}

// conform follows a change of which only the shapes are known. What cannot be done now is left to a Load.
func (a *alteration) conform(ctx context.Context) error {
	for i, t := range a.Tables {
		member := a.members[t.Before.ID]
		if member == nil {
			continue
		}
		reason := "its schema changed in a way that was not recorded"
		if !t.Rewritten && member.State == store.Ready {
			err := conformTable(ctx, a.conn, member.Table, t.After)
			if err == nil || pg.Transient(err) {
				return err
			}
			reason += ": " + pg.Explain(err)
		}
		a.Tables[i].After = member.Table
		if err := a.invalidate(ctx, a.conn, reason, member); err != nil {
			return err
		}
	}
	return nil
}

func conformTable(ctx context.Context, conn *pg.Conn, before, after *change.Table) error {
	statements := schema.Conform(before, after)
	if len(statements) == 0 {
		return nil
	}
	return conn.Atomically(ctx, func() error {
		owner, err := pg.Value[string](ctx, conn, "SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = $1::text::regclass", before.Quoted())
		if err == nil {
			err = runAs(ctx, conn, owner, nil, statements)
		}
		if err == nil {
			slog.Info("followed a schema change", "table", after, "statements", strings.Join(statements, "; "))
		}
		return err
	})
}

// record holds the target's tables against the recorded shapes, and stores those.
func (a *alteration) record(ctx context.Context) error {
	var afters []*change.Table
	for _, t := range a.Tables {
		if t.After != nil {
			afters = append(afters, t.After)
		}
	}
	targets, err := a.conn.Namesakes(ctx, afters)
	if err != nil {
		return err
	}
	behind := a.Behind()
	var members []*store.Member
	for _, t := range a.Tables {
		if t.After == nil || targets[t.After.FullName()] == nil && a.passed {
			if t.Before != nil {
				err = a.forget(ctx, a.conn, t.Before.ID)
			}
		} else if t.Before == nil || a.members[t.After.ID] != nil {
			var member *store.Member
			member, err = a.update(ctx, t, targets[t.After.FullName()], behind)
			members = append(members, member)
		}
		if err != nil {
			return err
		}
	}
	if err := store.SaveMembers(ctx, a.conn, a.ID, members...); err != nil {
		return err
	}
	a.countUnready()
	if a.Command == nil {
		return nil
	}
	if a.Command.Index == nil { // the table is locked if another index is being built on it
		if err := a.follow(ctx, a.conn, members); err != nil {
			return err
		}
	}
	if len(a.Command.Statements) > 0 && !a.passed {
		slog.Info("followed a schema change", "statement", abbreviate(a.Command.Text))
	}
	return a.remember(ctx, a.conn, a.Command)
}

func abbreviate(text string) string {
	if words := []rune(strings.Join(strings.Fields(text), " ")); len(words) > 200 {
		return string(words[:200]) + "..."
	} else {
		return string(words)
	}
}

func (a *alteration) update(ctx context.Context, t change.TableChange, target *change.Table, behind bool) (*store.Member, error) {
	if target == nil {
		return nil, a.stop("the target has no table " + t.After.String() + " afterwards")
	}
	member := a.members[t.After.ID]
	if member == nil {
		member = &store.Member{State: store.Ready}
		a.members[t.After.ID] = member
	}
	member.Table = t.After
	if a.Command == nil {
		return member, nil
	}
	if differences := schema.Columns(t.After, target, !member.Kept); len(differences) > 0 && !a.passed {
		return nil, a.stop(fmt.Sprintf("afterwards, %s is %s", differences[0].Object, differences[0].Problem))
	}
	switch {
	case t.After.Kind == change.Materialized && behind && a.Command.Tag != "ALTER MATERIALIZED VIEW": // filled from tables that were not level
		return member, a.invalidate(ctx, a.conn, "", member)
	case t.After.Kind != change.Ordinary:
	case t.Before == nil && !t.After.Published() && !t.After.Unlogged, a.stored == 0:
		return member, a.invalidate(ctx, a.conn, "", member)
	case t.Before != nil && t.After.Published() && t.After.Listing != t.Before.Listing:
		return member, a.invalidate(ctx, a.conn, unpublished, member)
	case t.Before != nil && !sameOldValues(t, target) && !a.passed:
		return member, a.invalidate(ctx, a.conn, "a new column gave its rows a value that cannot be computed again", member)
	}
	return member, nil
}

// sameOldValues reports whether the columns that were added gave existing rows the same value on both ends.
func sameOldValues(t change.TableChange, target *change.Table) bool {
	return !slices.ContainsFunc(t.After.Columns, func(c change.Column) bool {
		if t.Before.Numbered(c.Number) != nil || t.Before.File != t.After.File {
			return false
		}
		there := target.Column(c.Name).Missing
		return (c.Missing == nil) != (there == nil) || there != nil && *there != *c.Missing
	})
}

// follow guards tables and holds back what would act on their rows.
func (s *Sink) follow(ctx context.Context, conn *pg.Conn, members []*store.Member) error {
	members = slices.DeleteFunc(slices.Clone(members), func(m *store.Member) bool { return m.Table.Kind == change.Materialized })
	for some := range slices.Chunk(members, 200) { // outside a transaction, this bounds the locks
		ids := make([]uint32, len(some))
		for i, member := range some {
			ids[i] = member.Table.ID
		}
		err := conn.Run(ctx, "SELECT lockstep.follow($1, id, name::regclass) FROM unnest($2::oid[], $3::text[]) AS t(id, name)", s.ID, ids, pg.QuotedNames(shapesOf(some)))
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *Sink) forget(ctx context.Context, conn *pg.Conn, id uint32) error {
	delete(s.members, id)
	return conn.Run(ctx, `WITH chunks AS (DELETE FROM lockstep.chunk WHERE pipeline = $1 AND member = $2)
		DELETE FROM lockstep.member WHERE pipeline = $1 AND id = $2`, s.ID, id)
}

// remember records that commands have been dealt with.
func (s *Sink) remember(ctx context.Context, conn *pg.Conn, commands ...*change.Command) error {
	ids, texts := make([]int64, len(commands)), make([]string, len(commands))
	for i, command := range commands {
		ids[i], texts[i] = command.ID, abbreviate(command.Text)
	}
	return conn.Run(ctx, `INSERT INTO lockstep.history (pipeline, command, statement) SELECT $1, unnest($2::bigint[]), unnest($3::text[])
		ON CONFLICT DO NOTHING`, s.ID, ids, texts)
}
