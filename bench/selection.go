package main

import (
	"context"
	"fmt"
)

// selectionWorkloads time one filter and one mask. Every row passes the filter, so that it saves the target nothing.
func selectionWorkloads(n func(int) int) []workload {
	selecting := func(where, mask string) []variant {
		return []variant{{name: lockstep}, {name: "a filter and a mask", flags: []string{"--where", where, "--mask", mask},
			env: []string{"LOCKSTEP_MASK_KEY=a key for the benchmark"}, differs: true}}
	}
	return []workload{
		{name: "selection/inserts", measure: (*lab).backlogsApart, variants: selecting("orders: customer >= 0", "orders.note=hash"),
			setup: orders(0), changes: transactions(n(1000), insertOrders+"(i * 1000 - 999, i * 1000) g")},
		{name: "selection/random-updates", measure: (*lab).backlogsApart, variants: selecting("accounts: branch <> 0", "accounts.filler=hash"),
			setup: accounts(n(1_000_000)), changes: transactions(n(400_000), fmt.Sprintf(`a := 1 + floor(random() * %d);
				UPDATE accounts SET balance = balance + i WHERE id = a`, n(1_000_000)))},
	}
}

// backlogsApart gives each variant a source of its own, since a filter makes the source log old rows for all who read it.
func (l *lab) backlogsApart(ctx context.Context, w workload, r *result) error {
	template, err := l.load(ctx, l.source, w.setup)
	if err != nil {
		return err
	}
	for run := range l.runs {
		for _, who := range inTurn(run, l.contenders(w)...) {
			source, err := l.clone(ctx, l.source, template.name)
			if err == nil {
				err = l.backlogOnce(ctx, source, database{}, []contender{who}, r)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}
