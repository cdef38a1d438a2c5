// Package kafka writes messages to Kafka exactly once: the pipeline's position is in the same transaction as they are,
// and a process that takes the transactional ID fences the one that had it.
package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"lockstep/internal/change"
	"lockstep/internal/debezium"
	"lockstep/internal/pg"
)

const (
	// transactionLimit is also how long a process that has died holds up read_committed consumers, if none takes over.
	transactionLimit = time.Minute
	patience         = 20 * time.Second
	bufferedBytes    = 16 << 20
	// overhead is enough for what a batch of one record adds to its key, value and headers.
	overhead = 128
	// largestRecord is what a broker's default socket.request.max.bytes allows.
	largestRecord = 99 << 20
)

// Output implements event.Output.
type Output struct {
	*Cluster
	stateTopic string // also the transactional ID
	admin      *kadm.Client
	follower   follower

	producer    *kgo.Client
	limits      sync.Map // of the topics that are known to exist: their largest record
	partitioner partitioner
	mu          sync.Mutex
	open        atomic.Bool
	failure     *atomic.Pointer[error] // the first record that this producer could not deliver
	promise     func(*kgo.Record, error)
}

// partitioner is the Java client's, but for topics whose messages are pinned.
type partitioner struct{ pinned sync.Map }

func (p *partitioner) ForTopic(topic string) kgo.TopicPartitioner {
	if _, pinned := p.pinned.Load(topic); pinned {
		return kgo.ManualPartitioner().ForTopic(topic)
	}
	return kgo.StickyKeyPartitioner(nil).ForTopic(topic)
}

// Open returns a pipeline's output. It does not connect.
func (c *Cluster) Open(name string) (*Output, error) {
	return c.open("lockstep-state." + c.Prefix + "." + name)
}

func (c *Cluster) open(stateTopic string) (*Output, error) {
	o := &Output{Cluster: c, stateTopic: stateTopic}
	client, err := o.NewClient()
	if err != nil {
		return nil, fmt.Errorf("the %s's URL must list brokers as host:port,host:port", c.role)
	}
	o.admin = kadm.NewClient(client)
	return o, nil
}

// NewClient returns a client of the cluster. It does not connect.
func (c *Cluster) NewClient(more ...kgo.Opt) (*kgo.Client, error) {
	pause := func(attempt int) time.Duration { return min(time.Duration(attempt)*20*time.Millisecond, time.Second) }
	return kgo.NewClient(slices.Concat(c.connection, []kgo.Opt{kgo.RetryBackoffFn(pause), kgo.MetadataMinAge(50 * time.Millisecond), kgo.RetryTimeout(5 * time.Second)}, more)...)
}

// Label implements event.Output.
func (o *Output) Label() string { return "kafka://" + o.Brokers + "/" + o.Prefix }

// Identity implements event.Output.
func (o *Output) Identity(ctx context.Context) (string, error) {
	metadata, err := o.admin.BrokerMetadata(ctx)
	return metadata.Cluster + "/" + o.stateTopic, o.Explain(err)
}

// Claim implements event.Output. Taking the ID settles the last owner's transaction, so only then is the end known.
func (o *Output) Claim(ctx context.Context) (_ map[string][]byte, err error) {
	o.closeProducer()
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := o.createStateTopic(limited); err != nil {
		return nil, o.Explain(err)
	}
	failure := new(atomic.Pointer[error])
	o.failure, o.promise = failure, func(r *kgo.Record, err error) {
		if err != nil {
			failure.CompareAndSwap(nil, new(fmt.Errorf("the topic %s: %w", r.Topic, err)))
		}
	}
	o.producer, err = o.NewClient(kgo.TransactionalID(o.stateTopic), kgo.TransactionTimeout(transactionLimit), kgo.ProducerBatchCompression(o.compression),
		kgo.RecordPartitioner(&o.partitioner), kgo.MaxBufferedRecords(50_000), kgo.ConcurrentTransactionsBackoff(time.Millisecond),
		kgo.UnknownTopicRetries(50), kgo.ProducerBatchMaxBytesFn(func(topic string) int32 {
			if limit, known := o.limits.Load(topic); known {
				return int32(limit.(int))
			}
			return 1_000_000
		}))
	if err == nil {
		_, _, err = o.producer.ProducerID(limited)
	}
	if err != nil {
		return nil, o.Explain(err)
	}
	defer o.follower.close()
	return o.read(ctx, o.admin.ListEndOffsets)
}

// closeProducer aborts what is open, if the broker is there to hear it, so that consumers need not wait for a time-out.
func (o *Output) closeProducer() {
	if o.producer == nil {
		return
	}
	if o.open.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		if o.producer.AbortBufferedRecords(ctx) == nil {
			_ = o.producer.EndTransaction(ctx, kgo.TryAbort)
		}
	}
	o.producer.Close()
	o.producer = nil
	o.open.Store(false)
	o.limits.Clear()
}

// Close implements event.Output.
func (o *Output) Close() {
	o.closeProducer()
	o.follower.close()
	o.admin.Close()
}

// Send implements event.Output.
func (o *Output) Send(ctx context.Context, m debezium.Message) error {
	limit, err := o.prepare(ctx, m.Topic)
	if err != nil {
		return o.Explain(err)
	}
	record := &kgo.Record{Topic: m.Topic, Key: m.Key, Value: m.Value, Timestamp: m.Time, Headers: make([]kgo.RecordHeader, len(m.Headers))}
	size := len(m.Key) + len(m.Value) + overhead
	for i, h := range m.Headers {
		record.Headers[i], size = kgo.RecordHeader(h), size+len(h.Key)+len(h.Value)+4
	}
	if size > limit {
		return o.stop(fmt.Sprintf("a record of %d bytes is over the limit of %d for the topic %s", size, limit, m.Topic),
			"raise the topic's max.message.bytes, or leave the large column out with --property column.exclude.list=schema.table.column; then run again")
	}
	if m.Pinned {
		o.partitioner.pinned.Store(m.Topic, true)
	}
	return o.produce(ctx, record)
}

func (o *Output) produce(ctx context.Context, record *kgo.Record) error {
	o.producer.Produce(ctx, record, o.promise)
	if o.producer.BufferedProduceBytes() > bufferedBytes {
		return o.drain(ctx, bufferedBytes/2)
	}
	return nil
}

// drain waits for the broker to take what is buffered. The client's own limit would refuse a record larger than itself.
func (o *Output) drain(ctx context.Context, bytes int64) error {
	for started := time.Now(); o.producer.BufferedProduceBytes() > bytes; {
		if time.Since(started) > patience {
			return o.Explain(context.DeadlineExceeded)
		}
		if err := pg.Sleep(ctx, time.Millisecond); err != nil {
			return err
		}
	}
	return nil
}

// prepare begins a transaction and creates the topic, if need be, and returns the largest record that it takes.
func (o *Output) prepare(ctx context.Context, topic string) (int, error) {
	if failure := o.failure.Load(); failure != nil {
		return 0, *failure
	}
	if limit, known := o.limits.Load(topic); known && o.open.Load() {
		return limit.(int), nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.open.Load() {
		if err := o.producer.BeginTransaction(); err != nil {
			return 0, err
		}
		o.open.Store(true)
	}
	if limit, known := o.limits.Load(topic); known {
		return limit.(int), nil
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	setting, err := o.settingOf(ctx, topic, "max.message.bytes")
	if errors.Is(err, kerr.UnknownTopicOrPartition) {
		if err = o.create(ctx, topic, o.partitions, o.topicConfig); err == nil {
			setting, err = o.settingOf(ctx, topic, "max.message.bytes")
		}
	}
	if err != nil {
		return 0, fmt.Errorf("the topic %s: %w", topic, err)
	}
	limit, _ := strconv.Atoi(setting)
	limit = min(max(cmp.Or(limit, 1<<20), 512), largestRecord)
	o.limits.Store(topic, limit)
	return limit, nil
}

func (o *Output) settingOf(ctx context.Context, topic, name string) (string, error) {
	described, err := o.admin.DescribeTopicConfigs(ctx, topic)
	if err != nil {
		return "", err
	}
	found, err := described.On(topic, nil)
	for _, setting := range found.Configs {
		if setting.Key == name {
			return setting.MaybeValue(), nil
		}
	}
	return "", cmp.Or(err, found.Err)
}

// create returns once a broker knows of the topic.
func (o *Output) create(ctx context.Context, topic string, partitions int32, settings map[string]*string) error {
	_, err := o.admin.CreateTopic(ctx, partitions, o.replicas, settings, topic)
	if errors.Is(err, kerr.TopicAlreadyExists) {
		err = nil
	}
	for exists := false; err == nil && !exists; {
		if exists, err = o.exists(ctx, topic); err == nil && !exists {
			err = pg.Sleep(ctx, 5*time.Millisecond)
		}
	}
	return err
}

// Commit implements event.Output.
func (o *Output) Commit(ctx context.Context, entries map[string][]byte) error {
	for key, entry := range entries {
		if err := o.Send(ctx, debezium.Message{Topic: o.stateTopic, Key: []byte(key), Value: entry}); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err := o.producer.Flush(ctx)
	if failure := o.failure.Load(); failure != nil {
		err = *failure
	}
	if err == nil {
		err = o.producer.EndTransaction(ctx, kgo.TryCommit)
		o.open.Store(false)
	}
	return o.Explain(err)
}

func (o *Output) stop(cause, remedy string) error { return &change.Stop{Cause: cause, Remedy: remedy} }

// Explain sorts errors into those that need a person and those that starting again may clear. That is always safe,
// since only the stored position says what was committed.
func (o *Output) Explain(err error) error {
	is := func(kinds ...error) bool {
		return slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
	}
	_, stopped := errors.AsType[*change.Stop](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	cause := fmt.Sprintf("Kafka at %s: %v", o.Brokers, err)
	switch {
	case err == nil || stopped || is(context.Canceled, pg.ErrRetry):
		return err
	case is(kerr.MessageTooLarge, kerr.RecordListTooLarge):
		return o.stop(cause, "raise the topic's max.message.bytes, then run again")
	case is(kerr.InvalidRecord, kerr.CorruptMessage):
		return o.stop(cause, "a compacted topic takes no record without a key: set its cleanup.policy to delete, give the table a key with "+
			"message.key.columns, or leave truncates out with skipped.operations=t")
	case untrusted, is(kerr.SaslAuthenticationFailed, kerr.UnsupportedSaslMechanism):
		return o.stop(cause, "check the user, the password, and sasl, tls and ca in the "+o.role+"'s URL")
	case o.role == "source" && !strings.HasPrefix(o.stateTopic, "lockstep-lane.") && is(kerr.TopicAuthorizationFailed, kerr.GroupAuthorizationFailed):
		return o.stop(cause, "allow Read and DescribeConfigs on the topics "+o.Prefix+" and "+o.stateTopic+", and Read and Delete on the groups whose names start with lockstep.")
	case is(kerr.TopicAuthorizationFailed, kerr.TransactionalIDAuthorizationFailed, kerr.ClusterAuthorizationFailed):
		return o.stop(cause, "allow Create, Describe, DescribeConfigs and Write on the topics, Read too on "+o.stateTopic+", and Write on the transactional ID of that name")
	case is(kerr.InvalidTopicException, kerr.InvalidReplicationFactor, kerr.InvalidPartitions, kerr.InvalidConfig, kerr.PolicyViolation):
		return o.stop(cause, "correct the topic's name, or partitions, replicas and topic.* in the target's URL; or create the topic by hand")
	case is(kerr.InvalidTransactionTimeout):
		return o.stop(cause, "raise the brokers' transaction.max.timeout.ms to 60000")
	}
	return fmt.Errorf("%s: %w", cause, pg.ErrRetry)
}
