package pair

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"lockstep/internal/change"
	"lockstep/internal/pg"
	"lockstep/internal/reconcile"
	"lockstep/internal/schema"
	sink "lockstep/internal/sink/postgres"
	"lockstep/internal/store"
)

const (
	rowsShown = 100
	// verifyRounds bounds how often DDL may send a verify back to the start of a table.
	verifyRounds = 8
)

// VerifyOptions say what to verify.
type VerifyOptions struct {
	Tables   []string // patterns; all if there are none
	Repair   bool
	Progress func(done, total int64)

	schemaOnly bool
}

// Verification is the outcome of a Verify.
type Verification struct {
	Equal       bool                `json:"equal"`
	Position    change.LSN          `json:"position,omitempty"`
	Tables      int                 `json:"tables_compared"`
	Rows        int64               `json:"rows_compared"`
	Schema      []schema.Difference `json:"schema_differences"`
	Differences []TableDifference   `json:"row_differences"`
	Repaired    []TableDifference   `json:"repaired,omitempty"`
	Notes       []string            `json:"notes,omitempty"`
}

// TableDifference is a table whose rows differ.
type TableDifference struct {
	Table   string          `json:"table"`
	Count   int             `json:"count"`
	AtLeast bool            `json:"at_least,omitempty"` // there are more than could be counted
	Rows    []reconcile.Row `json:"rows"`               // the first of them

	id uint32
}

// Verify compares the two ends at one position, while both stay live.
func (p *Pair) Verify(ctx context.Context, options VerifyOptions) (*Verification, error) {
	l, err := p.existing(ctx)
	if err != nil {
		return nil, err
	}
	defer l.close()
	return l.verifyShared(ctx, options)
}

func (l *link) verify(ctx context.Context, options VerifyOptions) (*Verification, error) {
	if options.Repair && l.finished() {
		return nil, errFinished
	}
	if err := l.keyed(); err != nil {
		return nil, err
	}
	if err := l.caughtUp(ctx); err != nil {
		return nil, err
	}
	if !l.follower().Copied {
		return nil, errNotCopied
	}
	members, err := l.members(ctx)
	if err != nil {
		return nil, err
	}
	options.Tables = l.narrowing(options.Tables)
	chosen, err := matching(options.Tables, store.TablesOf(members))
	if err != nil {
		return nil, err
	}
	l.consent = options.Repair
	v := &verifier{link: l, VerifyOptions: options}
	result, err := v.compare(ctx, chosen, true)
	if err != nil {
		return nil, err
	}
	if found := result.Differences; options.Repair && len(found) > 0 {
		differs := func(t *change.Table) bool {
			return slices.ContainsFunc(found, func(d TableDifference) bool { return d.id == t.ID })
		}
		v.repair = differs
		again, err := v.compare(ctx, differs, false)
		if err != nil {
			return nil, err
		}
		result.Repaired, result.Differences = found, again.Differences
	}
	result.Equal = len(result.Schema)+len(result.Differences) == 0
	if !result.Equal {
		return result, store.Update(ctx, l.to.conn, l.id(), "verified_at = NULL, differed_at = now()")
	}
	if len(options.Tables) == 0 && !options.schemaOnly {
		return result, store.Update(ctx, l.to.conn, l.id(), "verified_at = now(), differed_at = NULL, unguarded = false")
	}
	return result, nil
}

var errNotCopied = &change.Stop{Cause: "the first copy is not complete", Remedy: "lockstep run completes it"}

type verifier struct {
	*link
	VerifyOptions
	repair func(*change.Table) bool // the tables to reconcile on the way to the next position
}

// view is both ends at one position.
type view struct {
	*change.Snapshot
	source, target *pg.Snapshot
	members        []store.Member
	holds          []store.Hold
}

func (v *view) close() {
	for _, snapshot := range []*pg.Snapshot{v.source, v.target} {
		if snapshot != nil {
			snapshot.Close()
		}
	}
	if v.Snapshot != nil {
		v.Close()
	}
}

// align stops the stream at a snapshot of the source for just long enough to take one of the target.
func (v *verifier) align(ctx context.Context, at *view) (err error) {
	if v.finished() {
		at.Snapshot, err = v.stream().Still(ctx)
	} else {
		var e *engine
		if e, ctx, err = v.takeOver(ctx, true); err != nil {
			return err
		}
		defer e.close()
		at.Snapshot, err = v.drive(ctx, e)
	}
	if err != nil {
		return err
	}
	if at.target, err = v.to.db.Export(ctx); err != nil {
		return err
	}
	if at.members, err = v.members(ctx); err != nil {
		return err
	}
	if v.finished() {
		if at.Tables, err = v.selector(v.selection(v.from)).Tables(ctx, at.Tables, store.TablesOf(at.members)); err != nil {
			return err
		}
	}
	if at.holds, err = store.Holds(ctx, v.to.conn); err != nil {
		return err
	}
	at.source, err = v.from.db.Import(ctx, at.Name)
	return err
}

func (v *verifier) drive(ctx context.Context, e *engine) (*change.Snapshot, error) {
	err := e.invalidate(ctx, "", polled)
	for err == nil {
		if v.repair != nil {
			if err := e.invalidate(ctx, "verify found rows that differ", v.repair); err != nil {
				return nil, err
			}
			v.repair = nil
		}
		var snapshot *change.Snapshot
		snapshot, err = e.Align(ctx)
		stop, _ := errors.AsType[*change.Stop](err)
		if stop == nil || stop.TableID == 0 || !v.Repair {
			if stop != nil {
				e.noteTrouble(stop)
			}
			return snapshot, err
		}
		v.repair, err = func(t *change.Table) bool { return t.ID == stop.TableID }, nil
	}
	return nil, err
}

// compare goes round again, at a later position, for whatever DDL got in the way of.
func (v *verifier) compare(ctx context.Context, chosen func(*change.Table) bool, withSchema bool) (*Verification, error) {
	result := &Verification{Schema: []schema.Difference{}, Differences: []TableDifference{}}
	if v.finished() {
		result.Notes = append(result.Notes, "the pipeline has been cut over, so whatever was written to the target since then differs")
	}
	left := chosen
	for range verifyRounds {
		var at view
		var moved map[uint32]bool
		err := v.align(ctx, &at)
		if err == nil && withSchema {
			withSchema, err = v.compareSchemas(ctx, &at, chosen, result)
		}
		if err == nil && !v.schemaOnly {
			result.Position = at.Position
			moved, err = v.compareRows(ctx, &at, left, result)
		}
		at.close()
		if err != nil || len(moved) == 0 && !withSchema {
			return result, err
		}
		slog.Info("the schema changed during the comparison; looking again", "tables", len(moved))
		left = func(t *change.Table) bool { return moved[t.ID] }
	}
	return nil, errors.New("the schema keeps changing during the comparison; try again when migrations are over")
}

// compareSchemas reports true if it has to be done again.
func (v *verifier) compareSchemas(ctx context.Context, at *view, chosen func(*change.Table) bool, result *Verification) (bool, error) {
	want, have, err := sink.Plans(ctx, at.source, at.target, at.Tables, v.selection(v.from))
	if errors.Is(err, pg.ErrRetry) {
		slog.Info("the schema could not be read this time", "because", err)
		return true, nil
	} else if err != nil {
		return false, err
	}
	kept, picked := schema.Set{}, schema.Set{}
	var tables []*change.Table
	for _, m := range at.members {
		kept[schema.TableKey(m.Table)], picked[schema.TableKey(m.Table)] = m.Kept, chosen(m.Table)
		if chosen(m.Table) {
			tables = append(tables, m.Table)
		}
	}
	if len(v.Tables) > 0 {
		theirs := want.Belongings(func(e *schema.Entry) bool { return picked[e.Key] })
		want = want.Where(func(e *schema.Entry) bool { return theirs[e.Key] })
	}
	ignored := schema.Set{} // what is held is different on purpose
	for _, hold := range at.holds {
		key := schema.Key{Kind: hold.Kind, Schema: hold.Schema, Name: hold.Table + " " + hold.Name}
		if hold.Kind == "ROW SECURITY" {
			key = schema.Key{Kind: "TABLE", Schema: hold.Schema, Name: hold.Table}
		}
		ignored[key] = true
	}
	for _, e := range want {
		ignored[e.Key] = ignored[e.Key] || e.Kind == "COMMENT" && slices.ContainsFunc(e.Needs, func(k schema.Key) bool { return k.Kind == "FK CONSTRAINT" && ignored[k] })
	}
	// A table that was there before is used as it is, and the target may add to any. Neither should come as a surprise.
	asItIs := want.Belongings(func(e *schema.Entry) bool { return kept[e.Key] && e.Kind == "TABLE" })
	differences := schema.Compare(want.Without(ignored).Without(asItIs), have)
	var notes []string
	for _, d := range schema.Compare(want.Without(ignored).Where(func(e *schema.Entry) bool { return asItIs[e.Key] }), have) {
		notes = append(notes, fmt.Sprintf("%s is %s, whose own table is used as it is", d.Object, d.Problem))
	}
	attached := have.Belongings(func(e *schema.Entry) bool { return picked[e.Key] })
	for _, e := range have.Without(want.Keys()).Where(func(e *schema.Entry) bool { return attached[e.Key] }) {
		notes = append(notes, fmt.Sprintf("%s is only on the target", e.Key))
	}
	var targets map[change.Name]*change.Table
	err = at.target.Read(ctx, func(conn *pg.Conn) error {
		all, err := conn.Tables(ctx, "")
		targets = pg.ByName(all)
		return err
	})
	if err != nil {
		return false, err
	}
	current := pg.ByID(at.Tables)
	for _, table := range tables {
		key, now := schema.TableKey(table), current[table.ID]
		switch there := targets[table.FullName()]; {
		case now == nil, now.Kind == change.Materialized && v.selection(v.from).Hides():
		case there == nil && (ignored[key] || asItIs[key] || table.Extension):
			differences = append(differences, schema.Difference{Object: key.String(), Problem: "missing on the target"})
		case there != nil:
			differences = append(differences, schema.Columns(now, there, !kept[key])...)
		}
	}
	if len(differences) > 0 {
		if altered, err := at.Altered(ctx); altered || err != nil {
			return true, err
		}
	}
	result.Schema, result.Notes = append(result.Schema, differences...), append(result.Notes, notes...)
	return false, nil
}

// compareRows returns the tables that have to be compared again.
func (v *verifier) compareRows(ctx context.Context, at *view, chosen func(*change.Table) bool, result *Verification) (map[uint32]bool, error) {
	var tables []*change.Table
	for _, table := range at.Tables {
		if table.Kind == change.Ordinary && chosen(table) && table.Unlogged && !v.finished() {
			result.Notes = append(result.Notes, fmt.Sprintf("%s is unlogged, so it is not compared; a cutover brings it level", table))
		} else if table.Kind == change.Ordinary && chosen(table) && (table.Skips(change.Insert) || table.Skips(change.Update)) {
			result.Notes = append(result.Notes, fmt.Sprintf("%s takes no inserts or no updates, so its rows are not compared", table))
		} else if table.Kind == change.Ordinary && chosen(table) {
			tables = append(tables, table)
		}
	}
	pairs, err := reconcile.Pairs(ctx, at.target, tables)
	if err != nil {
		return nil, err
	}
	moved := map[uint32]bool{}
	at.source.AsOwners, at.target.AsOwners = v.from.end != nil, true
	comparison := reconcile.Comparison{Source: at.source, Target: at.target, Workers: v.Workers, Progress: v.Progress}
	err = comparison.Run(ctx, pairs, func(d reconcile.Difference) (err error) {
		difference := TableDifference{Table: d.Source.String(), AtLeast: d.Incomplete, id: d.Source.ID}
		unsent := false
		if !d.Moved && !d.Equal() {
			difference.Rows, difference.Count, err = comparison.Explain(ctx, d, rowsShown)
			if err == nil {
				unsent, err = v.onlyUnsent(ctx, at, comparison, d)
			}
			if err == nil {
				d.Moved, err = at.typesMoved(ctx)
			}
		}
		switch {
		case d.Moved || errors.Is(err, change.ErrMoved):
			moved[d.Source.ID] = true
			return nil
		case !d.Equal() && !unsent:
			result.Differences = append(result.Differences, difference)
		}
		result.Tables, result.Rows = result.Tables+1, result.Rows+d.Rows
		return err
	})
	return moved, err
}

func (v *view) typesMoved(ctx context.Context) (bool, error) {
	if moved, err := v.source.TypesMoved(ctx); moved || err != nil {
		return moved, err
	}
	return v.target.TypesMoved(ctx)
}
