package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"lockstep/internal/config"
	"lockstep/internal/health"
	"lockstep/internal/pg"
	"lockstep/internal/server"
)

const diagnoseEvery = 2 * time.Second

func parseURLs(urls []string) ([]pg.DB, error) {
	dbs := make([]pg.DB, len(urls))
	for i, url := range urls {
		var err error
		if dbs[i], err = pg.Parse("server", url); err != nil {
			return nil, err
		}
	}
	return dbs, nil
}

func doctorCommand() *cobra.Command {
	var asJSON, watch bool
	options := health.Defaults
	cmd := &cobra.Command{
		Use:   "doctor URL [URL]",
		Short: "Diagnose any logical replication on these servers",
		Long: `Diagnoses logical replication on a publisher, a subscriber or both, whoever runs it: built-in subscriptions, pglogical,
Debezium, PowerSync or Lockstep. It changes nothing, and needs only pg_monitor. It exits 1 on any finding above a note.`,
		Example: "  lockstep doctor postgres://monitor@old-db/shop postgres://monitor@new-db/shop\n  lockstep doctor postgres://monitor@old-db/shop --watch --listen :8080",
		Args:    cobra.RangeArgs(1, 2),
		RunE: func(cmd *cobra.Command, urls []string) error {
			settings, err := config.Load(cmd.Flags())
			if err != nil {
				return err
			}
			dbs, err := parseURLs(urls)
			if err != nil {
				return err
			}
			options.MaxRowSize = int64(settings.MaxRowSize)
			if watch {
				return watchServers(cmd.Context(), settings, dbs, options, asJSON)
			}
			if cmd.Flags().Changed("listen") || cmd.Flags().Changed("alert-webhook") {
				return errors.New("--listen and --alert-webhook need --watch")
			}
			diagnosis, err := health.Diagnose(cmd.Context(), dbs, options)
			if err != nil {
				return err
			}
			return answer(diagnosis.Healthy(), printDiagnosis(diagnosis, asJSON))
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	flags.BoolVar(&watch, "watch", false, "keep diagnosing")
	flags.DurationVar(&options.StalledAfter, "stalled-after", options.StalledAfter, "report a slot that stands still, or a prepared transaction, after `DURATION`")
	flags.DurationVar(&options.TransactionAfter, "transaction-after", options.TransactionAfter, "report an open transaction after `DURATION`")
	config.AddFlags(flags, append([]string{"max-row-size", "config"}, serving...)...)
	return cmd
}

func watchServers(ctx context.Context, settings config.Config, dbs []pg.DB, options health.Options, asJSON bool) error {
	board, err := server.Start(settings.Serving)
	if err != nil {
		return err
	}
	defer board.Close()
	var last string
	for ctx.Err() == nil {
		diagnosis, err := health.Diagnose(ctx, dbs, options)
		if ctx.Err() != nil {
			break
		}
		board.Show(server.DiagnosisView(diagnosis, err))
		switch {
		case err != nil:
			screen.print(err.Error())
		case screen.live && !asJSON:
			_, height := screen.size()
			lines := diagnosisLines(diagnosis)
			screen.draw(lines[:min(len(lines), height-2)])
		case asJSON || summary(diagnosis) != last: // in a log, only what is new
			last = summary(diagnosis)
			if err := printDiagnosis(diagnosis, asJSON); err != nil {
				return err
			}
		}
		_ = pg.Sleep(ctx, diagnoseEvery)
	}
	return nil
}

func summary(d *health.Diagnosis) string {
	text := "findings:"
	for _, f := range d.Findings {
		text += " " + f.Kind + " " + f.Subject
	}
	return text
}

func printDiagnosis(d *health.Diagnosis, asJSON bool) error {
	if asJSON {
		return printJSON(d)
	}
	for _, line := range diagnosisLines(d) {
		fmt.Println(plain(line))
	}
	return nil
}

func slotsCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:     "slots URL",
		Short:   "List replication slots, or drop one",
		Example: "  lockstep slots postgres://app@db/shop\n  lockstep slots drop postgres://app@db/shop old_slot",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, urls []string) error {
			db, err := pg.Parse("server", urls[0])
			if err != nil {
				return err
			}
			s, err := health.Slots(cmd.Context(), db)
			if err != nil {
				return err
			}
			if asJSON {
				return printJSON(s.Slots)
			}
			return printSlots(s)
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	cmd.AddCommand(dropSlotsCommand())
	return cmd
}

func printSlots(s *health.Server) error {
	out := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(out, "SLOT\tDATABASE\tOWNER\tSTATE\tRETAINED WAL\tBUDGET LEFT")
	for _, slot := range s.Slots {
		state := slot.State()
		if slot.InactiveSince != nil && state == "inactive" {
			state += " for " + s.Now.Sub(*slot.InactiveSince).Round(time.Second).String()
		}
		_, _ = fmt.Fprintf(out, "%s\t%s\t%s\t%s\t%s\t%s\n", slot.Name, plain(slot.Database), slot.Owner, state, config.Bytes(slot.Retained), budgetLeft(slot))
	}
	return out.Flush()
}

func budgetLeft(slot health.Slot) string {
	switch {
	case slot.Lost():
		return "none"
	case slot.SafeBytes == nil:
		return "no limit"
	}
	return config.Bytes(max(*slot.SafeBytes, 0)).String()
}

func dropSlotsCommand() *cobra.Command {
	var inactiveFor time.Duration
	cmd := &cobra.Command{
		Use:     "drop URL [NAME]",
		Short:   "Drop a slot, or all that have been inactive for a time",
		Long:    "Drops a slot, after saying what its consumer will lose. It refuses one that is in use, and a standby's.",
		Example: "  lockstep slots drop postgres://app@db/shop old_slot\n  lockstep slots drop postgres://app@db/shop --inactive-for 24h",
		Args:    cobra.RangeArgs(1, 2),
	}
	cmd.Flags().DurationVar(&inactiveFor, "inactive-for", 0, "drop every slot that has been inactive for `DURATION`")
	confirm := asks(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 2 && strings.ContainsAny(args[1], ":=") { // a slot's name has neither, so it came first
			args[0], args[1] = args[1], args[0]
		}
		if (len(args) == 2) == (inactiveFor > 0) {
			return errors.New("give the server's URL, and either a slot's name or --inactive-for")
		}
		db, err := pg.Parse("server", args[0])
		if err != nil {
			return err
		}
		s, err := health.Slots(cmd.Context(), db)
		if err != nil {
			return err
		}
		slots := s.InactiveFor(inactiveFor)
		if len(args) == 2 {
			slots = make([]health.Slot, 1)
			if slots[0], err = s.Droppable(args[1]); err != nil {
				return err
			}
		}
		if len(slots) == 0 {
			fmt.Printf("No slot that can be dropped is known to have been inactive for %s.\n", inactiveFor)
			return nil
		}
		var plan []string
		for _, slot := range slots {
			plan = append(plan, fmt.Sprintf("Drop the slot %s (owner: %s), which retains %s of WAL. %s", slot.Name, slot.Owner, config.Bytes(slot.Retained), slot.Loss()))
		}
		err = confirm(plan)
		for i := 0; i < len(slots) && err == nil; i++ {
			if err = health.Drop(cmd.Context(), db, slots[i]); err == nil {
				fmt.Printf("Dropped %s. The next checkpoint frees its WAL.\n", slots[i].Name)
			}
		}
		return err
	}
	return cmd
}
