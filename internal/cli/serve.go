package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"lockstep/internal/config"
	"lockstep/internal/connect"
	"lockstep/internal/durable"
	"lockstep/internal/feed"
	"lockstep/internal/pair"
	"lockstep/internal/relay"
	"lockstep/internal/server"
	"lockstep/internal/sink/kafka"
)

func serveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run many pipelines, with Kafka Connect's REST API",
		Long: `Runs the pipelines that the file lists under "pipelines:", and the Debezium connectors that are posted to its REST API.
The API and the dashboard are at --listen, by default 127.0.0.1:8083.`,
		Example: `  lockstep serve -c pipelines.yaml
  lockstep serve --kafka kafka://broker:9092 &
  curl -H 'Content-Type: application/json' -d @connector.json localhost:8083/connectors`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			settings, pipelines, err := config.LoadAll(cmd.Flags())
			if err != nil {
				return err
			}
			return serveAll(cmd.Context(), settings, pipelines)
		},
	}
	cmd.Flags().SortFlags = false
	config.AddFlags(cmd.Flags(), slices.Concat([]string{"config", "kafka", "property", "state-dir"}, serving)...)
	return cmd
}

func serveAll(ctx context.Context, settings config.Config, pipelines []config.Config) error {
	if settings.Kafka != "" {
		if cluster, err := kafka.Parse(settings.Kafka); err != nil || cluster.Prefix != "" || !strings.HasPrefix(settings.Kafka, "kafka://") {
			return errors.Join(errors.New("--kafka must be like kafka://host:9092, with no prefix"), err)
		}
	}
	w := &wall{views: map[*tile]server.View{}}
	worker := &connect.Worker{Kafka: settings.Kafka, Defaults: settings.Properties, Dir: cmp.Or(settings.StateDir, durable.Dir())}
	worker.Watch = func(f *feed.Feed) func() { return w.watch(ctx, &pair.Pair{Config: f.Config}) }
	runs, pairs := map[string]func(context.Context) error{}, []*pair.Pair{}
	for _, one := range pipelines {
		one.Properties = propertiesOf(one, settings.Properties)
		p, err := pipelineOf("run", one)
		if err == nil && runs[one.Name] != nil {
			err = errors.New("another pipeline has this name")
		}
		if err != nil {
			return fmt.Errorf("the pipeline %s: %w", one.Name, err)
		}
		d := driverOf(p)
		if f, ok := d.(*feed.Feed); ok {
			f.Patient = true
		}
		if r, ok := d.(*relay.Relay); ok {
			r.Patient = true
		}
		runs[one.Name], pairs = func(ctx context.Context) error { return d.Run(ctx, false) }, append(pairs, p)
	}
	settings.Listen = cmp.Or(settings.Listen, ":8083")
	started := make(chan struct{})
	api := worker.Handler(started)
	var err error
	if w.board, err = server.StartWithAPI(settings.Serving, api); err != nil {
		return err
	}
	defer w.board.Close()
	if err := worker.Start(ctx, runs); err != nil {
		return err
	}
	defer worker.Close()
	close(started)
	for _, p := range pairs {
		defer w.watch(ctx, p)()
	}
	<-ctx.Done()
	return nil
}

// propertiesOf leaves out the shared properties that are not meant for a pipeline: all of them, unless it sends Debezium's messages.
func propertiesOf(pipeline config.Config, shared map[string]string) map[string]string {
	messages, own := sendsMessages(pipeline), maps.Clone(pipeline.Properties)
	maps.DeleteFunc(own, func(name, value string) bool {
		inherited, found := shared[name]
		return found && inherited == value && (!messages || connect.OnlyForConnectors(name))
	})
	return own
}

func sendsMessages(pipeline config.Config) bool {
	if !strings.HasPrefix(pipeline.Target, "kafka://") {
		return strings.HasPrefix(pipeline.Target, "stdout:")
	}
	cluster, err := kafka.Parse(pipeline.Target)
	return err == nil && !cluster.Lossless
}

// wall shows many pipelines on one board.
type wall struct {
	board     *server.Board
	mu        sync.Mutex
	views     map[*tile]server.View
	pipelines int64
}

// tile is one pipeline's part of a wall.
type tile struct{ *wall }

// watch does not wait for the first look, which a server that is down would hold up.
func (w *wall) watch(ctx context.Context, p *pair.Pair) (stop func()) {
	stops := make(chan func(), 1)
	go func() { stops <- supply(ctx, p, &tile{w}) }()
	w.count(1)
	return func() { w.count(-1); go func() { (<-stops)() }() }
}

// count gives each pipeline the memory that it would have in a process of its own.
func (w *wall) count(more int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.pipelines += more; os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(max(w.pipelines, 1) * memoryLimit)
	}
}

func (t *tile) Wanted() bool          { return true }
func (t *tile) Show(view server.View) { t.update(func() { t.views[t] = view }) }
func (t *tile) Close()                { t.update(func() { delete(t.views, t) }) }

func (w *wall) update(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
	all := server.View{Title: "serve", Ready: true}
	views := slices.SortedFunc(maps.Values(w.views), func(a, b server.View) int { return strings.Compare(a.Title, b.Title) })
	for _, view := range slices.CompactFunc(views, func(a, b server.View) bool { return a.Title == b.Title }) {
		all.Ready, all.Recopies = all.Ready && view.Ready, all.Recopies+view.Recopies
		all.Streams, all.Findings = append(all.Streams, view.Streams...), append(all.Findings, view.Findings...)
		all.SchemaChanges = append(all.SchemaChanges, view.SchemaChanges...)
		for _, table := range view.Tables {
			table.Name = view.Title + ": " + table.Name
			all.Tables = append(all.Tables, table)
		}
	}
	w.board.Show(all)
}
