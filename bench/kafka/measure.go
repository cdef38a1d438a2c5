package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"lockstep/internal/config"
	"lockstep/internal/pg"
	"lockstep/internal/scratch"
)

type lab struct {
	source *scratch.Server
	broker string
	rows   int
}

type result struct {
	snapshot, stream float64 // a second
	latency          time.Duration
	memory           config.Bytes
}

const (
	insertSQL = "INSERT INTO orders SELECT g, g % 9973, now(), g % 100000 / 100.0, 'new', md5(g::text) FROM generate_series"
	pings     = 1000
	pingEvery = 10 * time.Millisecond
)

// measure uses a database and a prefix of the contender's name.
func (l lab) measure(ctx context.Context, name string, who contender) (r result, err error) {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Minute)
	defer cancel()
	if err := l.source.CreateDatabase(ctx, name); err != nil {
		return r, err
	}
	conn, err := pgx.Connect(ctx, l.source.URL(name))
	if err != nil {
		return r, err
	}
	defer conn.Close(ctx)
	sql := func(script string) error { _, err := conn.Exec(ctx, script); return err }
	// Both read tables in the order of their names, so the last row of pings comes after all else.
	err = errors.Join(sql(`CREATE TABLE orders (id bigint PRIMARY KEY, customer int NOT NULL, placed_at timestamptz, total numeric(12, 2), status text, note text);
		CREATE TABLE pings (id int PRIMARY KEY); INSERT INTO pings VALUES (-2);`+insertSQL+fmt.Sprintf("(1, %d) g", l.rows)), sql("VACUUM FREEZE"), sql("CHECKPOINT"))
	if err != nil {
		return r, err
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(l.broker), kgo.ConsumeTopics(name+".public.pings"), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	if err != nil {
		return r, err
	}
	defer client.Close()
	if _, err := kadm.NewClient(client).CreateTopics(ctx, 3, 1, nil, name+".public.orders", name+".public.pings"); err != nil {
		return r, err
	}
	if err := who.start(); err != nil {
		return r, err
	}
	defer func() { r.memory = peakMemory(who.finish()) }()
	if r.snapshot, err = l.rate(ctx, client, name, 0); err != nil {
		return r, err
	}
	if r.latency, err = latency(ctx, client, sql); err != nil {
		return r, err
	}
	err = who.stop()
	for active := true; active && err == nil; err = errors.Join(err, pg.Sleep(ctx, 200*time.Millisecond)) {
		err = conn.QueryRow(ctx, "SELECT bool_or(active) FROM pg_replication_slots").Scan(&active)
	}
	for first := l.rows + 1; first <= 2*l.rows && err == nil; first += 100 {
		err = sql(fmt.Sprintf("SET LOCAL synchronous_commit = off; %s(%d, %d) g", insertSQL, first, min(first+99, 2*l.rows)))
	}
	before, errEnd := written(ctx, client, name)
	if err = errors.Join(err, errEnd, sql("INSERT INTO pings VALUES (-1)"), sql("CHECKPOINT"), who.start()); err == nil {
		r.stream, err = l.rate(ctx, client, name, before)
	}
	log.Printf("%s has been measured", name)
	return r, err
}

// written counts the records of orders, and the markers of transactions.
func written(ctx context.Context, client *kgo.Client, name string) (count int64, err error) {
	ends, err := kadm.NewClient(client).ListEndOffsets(ctx, name+".public.orders")
	ends.Each(func(end kadm.ListedOffset) { count += max(end.Offset, 0) })
	return count, err
}

// rate is timed from the first record, so that a slow start does not count, until the next ping can be read.
func (l lab) rate(ctx context.Context, client *kgo.Client, name string, before int64) (_ float64, err error) {
	for count := before; count == before && err == nil; time.Sleep(5 * time.Millisecond) {
		count, err = written(ctx, client, name)
	}
	started := time.Now()
	for pinged := false; !pinged && err == nil; {
		fetches := client.PollFetches(ctx)
		pinged, err = slices.ContainsFunc(fetches.Records(), func(r *kgo.Record) bool { return idOf(r) < 0 }), fetches.Err()
	}
	took := time.Since(started)
	count, errEnd := written(ctx, client, name)
	if err = errors.Join(err, errEnd); err == nil && count-before < int64(l.rows)*99/100 { // the partitions do not arrive together
		err = fmt.Errorf("%s wrote only %d of %d rows", name, count-before, l.rows)
	}
	return float64(l.rows) / took.Seconds(), err
}

func idOf(r *kgo.Record) int {
	var key struct{ Payload struct{ ID int } }
	_ = json.Unmarshal(r.Key, &key)
	return key.Payload.ID
}

// latency is from just before a commit until a read_committed consumer has the record.
func latency(ctx context.Context, client *kgo.Client, sql func(string) error) (time.Duration, error) {
	if err := pg.Sleep(ctx, 3*time.Second); err != nil { // for the stream to start
		return 0, err
	}
	var sent, received [pings]time.Time
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		for i := 0; i < pings && err == nil; i++ {
			time.Sleep(pingEvery)
			sent[i] = time.Now()
			err = sql(fmt.Sprintf("INSERT INTO pings VALUES (%d)", i))
		}
		return err
	})
	group.Go(func() (err error) {
		for count := 0; count < pings && err == nil; {
			fetches := client.PollFetches(ctx)
			now := time.Now()
			fetches.EachRecord(func(r *kgo.Record) { received[idOf(r)] = now; count++ })
			err = fetches.Err()
		}
		return err
	})
	err := group.Wait()
	delays := make([]time.Duration, pings)
	for i := range delays {
		delays[i] = received[i].Sub(sent[i])
	}
	slices.Sort(delays)
	return delays[pings/2], err
}
