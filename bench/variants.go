package main

import (
	"slices"
	"time"
)

// A variant is Lockstep set up in another way. A workload that has some times them beside the first, and no peer.
type variant struct {
	name    contender
	flags   []string // of run
	env     []string
	proxied bool          // with TLS, on both ends
	delay   time.Duration // each way
	differs bool          // its target is not meant to end equal to the source
}

var distances = []variant{
	{name: "near", proxied: true},
	{name: "20 ms away", proxied: true, delay: roundTrip / 2},
}

// variant returns the zero value for a contender that is none.
func (w workload) variant(who contender) (v variant) {
	if i := slices.IndexFunc(w.variants, func(v variant) bool { return v.name == who }); i >= 0 {
		v = w.variants[i]
	}
	return v
}

// contenders returns a workload's variants, or else some peers and Lockstep.
func (l *lab) contenders(w workload, peers ...contender) (all []contender) {
	for _, v := range w.variants {
		all = append(all, v.name)
	}
	if all != nil {
		return all
	}
	if l.pglogical && (w.headline || w.verify) {
		peers = append(peers, pglogical)
	}
	return append(peers, lockstep)
}
