// Package cli is Lockstep's command line: flags, prompts and rendering.
package cli

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"regexp"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"lockstep/internal/config"
	"lockstep/internal/pair"
	"lockstep/internal/sequence"
)

var version = "dev" // set by the Makefile

// The exit statuses.
const (
	exitYes      = 0
	exitNo       = 1
	exitNoAnswer = 2
)

// errNo is the answer no, when the output has already said why.
var errNo = errors.New("no")

// refusal is the answer no, with its reason.
type refusal struct{ error }

// memoryLimit makes the collector work harder near the 256 MB that Lockstep promises. A row that is larger still goes
// through.
const memoryLimit = 180 << 20

// Main runs a command and returns its exit status.
func Main(args []string) int {
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(memoryLimit)
	}
	slog.SetDefault(newLogger())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	root := rootCommand()
	root.SetArgs(args)
	err := root.ExecuteContext(ctx)
	screen.clear()
	if err == nil {
		return exitYes
	}
	if errors.Is(err, errNo) {
		return exitNo
	}
	fmt.Fprintln(os.Stderr, "lockstep:", hideSecrets(err.Error()))
	if _, refused := errors.AsType[refusal](err); refused || pair.Refusal(err) {
		return exitNo
	}
	return exitNoAnswer
}

var secret = regexp.MustCompile(`(://[^:/@\s]*:)\S*@|(password\s*=\s*)\S+`)

// hideSecrets covers a URL that was given in the wrong place, which the flag parser would repeat.
func hideSecrets(text string) string {
	return secret.ReplaceAllStringFunc(text, func(match string) string {
		parts := secret.FindStringSubmatch(match)
		if parts[1] != "" {
			return parts[1] + "***@"
		}
		return parts[2] + "***"
	})
}

func rootCommand() *cobra.Command {
	cobra.EnableCommandSorting = false
	root := &cobra.Command{
		Use:   "lockstep",
		Short: "Keep a PostgreSQL database in step with another, or with Kafka, files and more",
		Long: `Lockstep keeps a PostgreSQL database in step with another PostgreSQL, Kafka, Parquet files, Snowflake, a search index
or a webhook, by logical replication. It copies, streams and follows schema changes, and can filter and mask on the way.
Between two PostgreSQL databases it also syncs sequences, settles conflicts, proves that the copy is right, and cuts over.

Exit status: 0 done, or yes; 1 no; 2 bad usage, or no answer could be had.`,
		Example: `  lockstep demo
  export LOCKSTEP_SOURCE=postgres://app@old-db/shop LOCKSTEP_TARGET=postgres://app@new-db/shop
  lockstep check
  lockstep run`,
		Version:       version,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	root.AddCommand(demoCommand(), checkCommand(), runCommand(), waitCommand(), statusCommand(), verifyCommand(), sequencesCommand(),
		switchCommand(false), switchCommand(true), resyncCommand(), skipCommand(), dropCommand(), doctorCommand(), slotsCommand(), serveCommand(), schemaCommand(), manualCommand())
	return root
}

// onPair makes cmd a command on a pipeline, with flags for its two ends and for the settings that are named.
func onPair(cmd *cobra.Command, run func(context.Context, *pair.Pair) error, settings ...string) *cobra.Command {
	cmd.Flags().SortFlags = false
	config.AddFlags(cmd.Flags(), append([]string{"source", "target", "config", "name", "primary"}, settings...)...)
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) > 0 {
			return fmt.Errorf("%s takes no arguments; give the databases with --source and --target, and quote patterns such as 'sales.*'", cmd.Name())
		}
		return nil
	}
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		settings, err := config.Load(cmd.Flags())
		if err != nil {
			return err
		}
		if settings.Subscription != "" && cmd.Flags().Lookup("subscription") == nil {
			return fmt.Errorf("%s cannot act on a built-in subscription, which the file or LOCKSTEP_SUBSCRIPTION names", cmd.Name())
		}
		p, err := pipelineOf(cmd.Name(), settings)
		if err != nil {
			return err
		}
		return run(cmd.Context(), p)
	}
	return cmd
}

// replication is what some commands can act on: a pipeline, or a built-in subscription.
type replication interface {
	Wait(context.Context) error
	Verify(context.Context, pair.VerifyOptions) (*pair.Verification, error)
	Sequences(ctx context.Context, sync bool) ([]sequence.Pair, error)
	Switch(context.Context, pair.SwitchOptions, pair.Confirm) (*pair.Switched, error)
	Drop(ctx context.Context, unfence bool, confirm pair.Confirm) ([]string, error)
}

func subject(p *pair.Pair) replication {
	if p.Subscription != "" {
		return p.BuiltIn()
	}
	return p
}

// monitor reads a status again and again.
type monitor interface {
	Status(context.Context) (pair.Status, error)
	Close()
}

func monitorOf(p *pair.Pair) monitor {
	if r := relayOf(p); r != nil {
		return r.Monitor()
	}
	if f := feedOf(p); f != nil {
		return f.Monitor()
	}
	if p.Subscription != "" {
		return p.BuiltIn()
	}
	return p.Monitor()
}

// asks gives cmd the --yes flag, and returns how it confirms a plan.
func asks(cmd *cobra.Command) pair.Confirm {
	yes := cmd.Flags().BoolP("yes", "y", false, "do not ask first")
	return func(plan []string) error {
		fmt.Fprintln(os.Stderr, strings.Join(plan, "\n"))
		if *yes {
			return nil
		}
		if !term.IsTerminal(int(os.Stdin.Fd())) {
			return errors.New("there is no terminal to ask on; give --yes to go ahead")
		}
		fmt.Fprint(os.Stderr, "Go ahead? [y/N] ")
		answers := make(chan string, 1)
		go func() {
			answer, _ := bufio.NewReader(os.Stdin).ReadString('\n')
			answers <- strings.ToLower(strings.TrimSpace(answer))
		}()
		select {
		case answer := <-answers:
			if answer == "y" || answer == "yes" {
				return nil
			}
		case <-cmd.Context().Done():
		}
		return refusal{errors.New("nothing has been changed")}
	}
}

func printJSON[T any](value T) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}
