// Kafka times Lockstep beside Debezium, each with its default settings, on the same source and the same broker.
// Run it with `make bench`.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"text/tabwriter"
	"time"

	"lockstep/internal/config"
	"lockstep/internal/kafkalab"
	"lockstep/internal/pgbin"
	"lockstep/internal/scratch"
)

func main() {
	rows := flag.Int("rows", 500_000, "in the snapshot, and again in the backlog")
	binary := flag.String("lockstep", "bin/lockstep", "the `binary` to time")
	compression := flag.String("compression", "", "have both compress with this `codec`; by default only Lockstep does")
	flag.Parse()
	log.SetFlags(log.Ltime)
	if err := run(*binary, *compression, *rows); err != nil {
		log.Fatal(err)
	}
}

// A contender can be started, stopped and started again.
type contender struct {
	start, stop func() error
	finish      func() *os.ProcessState
}

func run(binary, compression string, rows int) error {
	ctx, cancel := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer cancel()
	classPath, err := kafkalab.ClassPath(".")
	if err != nil {
		return err
	}
	bindir, err := pgbin.Find("initdb", 14)
	if err != nil {
		return err
	}
	source, err := scratch.Start(ctx, bindir, map[string]string{"shared_buffers": "1GB", "max_wal_size": "16GB", "checkpoint_timeout": "1h", "autovacuum": "off"})
	if err != nil {
		return err
	}
	defer source.Close()
	// The heaps are those of Kafka's own scripts.
	broker, err := kafkalab.StartBroker(ctx, kafkalab.Java{ClassPath: classPath, Options: []string{"-Xms1G", "-Xmx1G", "-XX:+UseG1GC"}})
	if err != nil {
		return err
	}
	defer broker.Close()
	l := lab{source: source, broker: broker.Address, rows: rows}
	ours, err := l.measure(ctx, "lockstep", l.lockstep(ctx, binary, compression))
	if err != nil {
		return err
	}
	connect, err := kafkalab.StartConnect(ctx, kafkalab.Java{ClassPath: classPath, Options: []string{"-Xms256M", "-Xmx2G", "-XX:+UseG1GC"}}, broker.Address)
	if err != nil {
		return err
	}
	defer connect.Close()
	theirs, err := l.measure(ctx, "debezium", l.debezium(ctx, connect, compression))
	if err != nil {
		return err
	}
	fmt.Printf("\nPostgreSQL %d and one Kafka broker on %s/%s, %d cores, %d rows, JSON with schemas, one run\n\n", source.Major(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), rows)
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "to Kafka\tlockstep\tDebezium\tratio")
	fmt.Fprintf(table, "snapshot, rows a second\t%.0f\t%.0f\t%.2f\n", ours.snapshot, theirs.snapshot, ours.snapshot/theirs.snapshot)
	fmt.Fprintf(table, "backlog, changes a second\t%.0f\t%.0f\t%.2f\n", ours.stream, theirs.stream, ours.stream/theirs.stream)
	fmt.Fprintf(table, "median latency\t%s\t%s\t%.2f\n", ours.latency.Round(100*time.Microsecond), theirs.latency.Round(100*time.Microsecond), float64(ours.latency)/float64(theirs.latency))
	fmt.Fprintf(table, "peak memory\t%s\t%s\t%.2f\n", ours.memory, theirs.memory, float64(ours.memory)/float64(theirs.memory))
	return table.Flush()
}

func (l lab) lockstep(ctx context.Context, binary, compression string) contender {
	target := "kafka://" + l.broker + "/lockstep"
	if compression != "" {
		target += "?compression=" + compression
	}
	var cmd *exec.Cmd
	var largest *os.ProcessState
	stop := func() error {
		err := errors.Join(cmd.Process.Signal(syscall.SIGTERM), cmd.Wait())
		if largest == nil || peakMemory(cmd.ProcessState) > peakMemory(largest) {
			largest = cmd.ProcessState
		}
		return err
	}
	return contender{stop: stop, finish: func() *os.ProcessState { _ = stop(); return largest }, start: func() error {
		cmd = exec.CommandContext(ctx, binary, "run", "--source", l.source.URL("lockstep"), "--target", target)
		cmd.Stderr = os.Stderr
		return cmd.Start()
	}}
}

func (l lab) debezium(ctx context.Context, connect *kafkalab.Server, compression string) contender {
	settings := kafkalab.Connector(l.source, "debezium", "debezium")
	if compression != "" {
		settings["producer.override.compression.type"] = compression
	}
	call := func(action string, body any) error {
		_, err := connect.Call(ctx, http.MethodPut, "/connectors/debezium/"+action, body)
		return err
	}
	created := false
	return contender{finish: connect.Kill, stop: func() error { return call("stop", nil) }, start: func() error {
		if created {
			return call("resume", nil)
		}
		created = true
		return call("config", settings)
	}}
}

// peakMemory is the largest resident size, which Linux counts in kilobytes.
func peakMemory(state *os.ProcessState) config.Bytes {
	unit := map[bool]int64{true: 1, false: 1024}[runtime.GOOS == "darwin"]
	return config.Bytes(state.SysUsage().(*syscall.Rusage).Maxrss * unit)
}
