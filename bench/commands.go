package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"text/tabwriter"

	"github.com/jackc/pgx/v5"

	"lockstep/bench/shapes"
)

// commandWorkloads time every command, on databases of few tables and of many.
func commandWorkloads(n func(int) int) (all []workload) {
	one := shapes.Tables(1)
	one.Name = "one-table"
	for _, shape := range []shapes.Shape{one, shapes.Tables(n(10_000)), shapes.Partitions(n(2000))} {
		all = append(all, workload{name: "wide/commands-" + shape.Name, measure: (*lab).commands, setup: shape.Setup})
	}
	return append(all, workload{name: "wide/commands-open-transaction", measure: (*lab).commands, setup: one.Setup,
		changes: fmt.Sprintf("INSERT INTO small1 SELECT g, 0, md5(g::text) FROM generate_series(101, %d) g", 100+n(1_000_000))})
}

// A tour takes a pipeline through its whole life, and stops at its first error.
type tour struct {
	*lab
	pipeline
	stops []contender
	err   error
}

// commands keeps the workload's changes, if it has any, uncommitted during the commands that need not wait for them.
func (l *lab) commands(ctx context.Context, w workload, r *result) error {
	var t *tour
	for range l.runs {
		source, err := l.load(ctx, l.source, w.setup)
		if err != nil {
			return err
		}
		target, err := l.clone(ctx, l.target, "template0")
		if err != nil {
			return err
		}
		t = &tour{lab: l, pipeline: l.pipeline(lockstep, source, target, r)}
		if err := errors.Join(t.take(ctx, w.changes), t.err); err != nil {
			return err
		}
		if err := l.drop(ctx, source, target); err != nil {
			return err
		}
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "\n%s\tat most %s\n", w.name, r.peakMemory)
	for _, stop := range t.stops {
		fmt.Fprintf(table, "%s\t%s\n", stop, short(r.times.median(stop)))
	}
	return table.Flush()
}

func (t *tour) take(ctx context.Context, uncommitted string) error {
	t.visit(ctx, "check", "check")
	t.visit(ctx, "first run", "run --until caught-up")
	writer, err := pgx.Connect(ctx, t.pipeline.source.url())
	if err != nil {
		return err
	}
	defer writer.Close(ctx)
	if _, err := writer.Exec(ctx, "BEGIN; "+uncommitted); err != nil {
		return err
	}
	t.visit(ctx, "restart", "run --until caught-up")

	running, stop := context.WithCancel(ctx)
	ended := make(chan error, 1)
	beside := t.pipeline
	beside.result = &result{}
	go func() { ended <- beside.call(running, "run") }()
	t.visit(ctx, "wait, as run starts", "wait")
	for _, command := range []string{"wait", "status", "sequences --sync", "doctor", "slots", "cutover --reverse --dry-run"} {
		t.visit(ctx, contender(command), command)
	}
	_, err = writer.Exec(ctx, "COMMIT")
	t.visit(ctx, "wait, after the commit", "wait")
	t.visit(ctx, "verify", "verify")
	t.visit(ctx, "resync", "resync --yes")
	t.visit(ctx, "cutover --reverse", "cutover --reverse --yes")
	t.visit(ctx, "rollback", "rollback --yes")
	stop()
	err = errors.Join(err, <-ended)
	t.visit(ctx, "drop", "drop --yes")
	return err
}

func (t *tour) visit(ctx context.Context, name contender, line string) {
	if t.err != nil {
		return
	}
	words := strings.Fields(line)
	took, err := t.timed(ctx, func() error {
		if line == "doctor" || line == "slots" { // which take no pipeline
			return exec.CommandContext(ctx, t.pipeline.binary, line, t.pipeline.source.url()).Run()
		}
		return t.call(ctx, words[0], words[1:]...)
	})
	t.stops, t.err = append(t.stops, name), err
	t.result.add(name, took)
}
