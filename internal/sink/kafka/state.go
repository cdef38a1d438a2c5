package kafka

// A pipeline's entries are the records of a compacted topic with one partition.

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

// follower reads the topic, and after the first time only what is new.
type follower struct {
	client  *kgo.Client
	next    int64
	entries map[string][]byte
}

func (f *follower) close() {
	if f.client != nil {
		f.client.Close()
	}
	*f = follower{}
}

// Read implements event.Output.
func (o *Output) Read(ctx context.Context) (map[string][]byte, error) {
	return o.read(ctx, o.admin.ListCommittedOffsets)
}

func (o *Output) read(ctx context.Context, list func(context.Context, ...string) (kadm.ListedOffsets, error)) (_ map[string][]byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	f := &o.follower
	defer func() {
		if err = o.Explain(err); err != nil {
			f.close()
		}
	}()
	if exists, err := o.exists(ctx, o.stateTopic); !exists {
		f.close()
		return nil, err
	}
	offsets, err := list(ctx, o.stateTopic)
	end, listed := offsets.Lookup(o.stateTopic, 0)
	if err = errors.Join(err, end.Err); err != nil {
		return nil, err
	}
	if !listed {
		return nil, kerr.UnknownTopicOrPartition
	}
	if f.client == nil || end.Offset < f.next {
		f.close()
		f.entries = map[string][]byte{}
		// The last record is a transaction's marker, so those are needed to know where the end is.
		f.client, err = o.NewClient(kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.KeepControlRecords(), kgo.FetchMaxWait(time.Second),
			kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{o.stateTopic: {0: kgo.NewOffset().AtStart()}}))
	}
	for err == nil && f.next < end.Offset {
		fetches := f.client.PollFetches(ctx)
		for _, r := range fetches.Records() {
			if f.next = r.Offset + 1; r.Attrs.IsControl() {
				continue
			}
			if f.entries[string(r.Key)] = r.Value; r.Value == nil {
				delete(f.entries, string(r.Key))
			}
		}
		err = fetches.Err()
	}
	return maps.Clone(f.entries), err
}

// exists asks the broker, and not the client's cache.
func (o *Output) exists(ctx context.Context, topic string) (bool, error) {
	_, err := o.settingOf(ctx, topic, "cleanup.policy")
	if errors.Is(err, kerr.UnknownTopicOrPartition) {
		return false, nil
	}
	return err == nil, err
}

func (o *Output) createStateTopic(ctx context.Context) error {
	policy, err := o.settingOf(ctx, o.stateTopic, "cleanup.policy")
	if err == nil && policy != "compact" {
		return o.stop("the topic "+o.stateTopic+" is not compacted, so the position would expire", "set its cleanup.policy to compact")
	}
	if !errors.Is(err, kerr.UnknownTopicOrPartition) {
		return err
	}
	// Small segments keep the part that is not yet compacted short. Some services do not allow them.
	settings := map[string]*string{"cleanup.policy": new("compact"), "segment.bytes": new("4194304")}
	if err = o.create(ctx, o.stateTopic, 1, settings); errors.Is(err, kerr.PolicyViolation) || errors.Is(err, kerr.InvalidConfig) {
		delete(settings, "segment.bytes")
		err = o.create(ctx, o.stateTopic, 1, settings)
	}
	return err
}

// Drop implements event.Output.
func (o *Output) Drop(ctx context.Context) error {
	o.closeProducer()
	_, err := o.admin.DeleteTopic(ctx, o.stateTopic)
	if errors.Is(err, kerr.UnknownTopicOrPartition) {
		return nil
	}
	return o.Explain(err)
}
