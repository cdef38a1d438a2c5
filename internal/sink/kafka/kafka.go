// Package kafka writes messages to Kafka exactly once: the pipeline's position is in the same transaction as they are,
// and a process that takes the transactional ID fences the one that had it.
package kafka

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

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
)

// Output implements event.Messenger.
type Output struct {
	*Cluster
	stateTopic string // also the transactional ID
	admin      *kadm.Client
	follower   follower

	producer    *kgo.Client
	partitioner partitioner
	begin       func() error
	open        bool                   // a transaction has begun
	failure     *atomic.Pointer[error] // the first record that this producer could not deliver
	promise     func(*kgo.Record, error)

	mu      sync.Mutex
	waiting waitingRoom
	limits  sync.Map // see limit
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

// Label implements event.Store.
func (o *Output) Label() string { return "kafka://" + o.Brokers + "/" + o.Prefix }

// Identity implements event.Store.
func (o *Output) Identity(ctx context.Context) (string, error) {
	metadata, err := o.admin.BrokerMetadata(ctx)
	return metadata.Cluster + "/" + o.stateTopic, o.Explain(err)
}

// Claim implements event.Store. Taking the ID settles the last owner's transaction, so only then is the end known.
func (o *Output) Claim(ctx context.Context) (_ map[string][]byte, err error) {
	o.closeProducer()
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := o.createStateTopic(limited); err != nil {
		return nil, o.Explain(err)
	}
	o.begin = o.beginning()
	failure := new(atomic.Pointer[error])
	o.failure, o.promise = failure, func(r *kgo.Record, err error) {
		if err != nil {
			failure.CompareAndSwap(nil, new(fmt.Errorf("the topic %s: %w", r.Topic, err)))
		}
	}
	o.producer, err = o.NewClient(kgo.TransactionalID(o.stateTopic), kgo.TransactionTimeout(transactionLimit), kgo.ProducerBatchCompression(o.compression),
		kgo.RecordPartitioner(&o.partitioner), kgo.MaxBufferedRecords(50_000), kgo.ConcurrentTransactionsBackoff(time.Millisecond),
		kgo.UnknownTopicRetries(50), kgo.ProducerBatchMaxBytesFn(func(topic string) int32 {
			return int32(cmp.Or(o.limit(topic), 1_000_000))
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

// beginning returns what begins the next transaction, at the first call.
func (o *Output) beginning() func() error {
	return sync.OnceValue(func() error {
		o.open = true
		return o.producer.BeginTransaction()
	})
}

// closeProducer aborts what is open, if the broker is there to hear it, so that consumers need not wait for a time-out.
func (o *Output) closeProducer() {
	if o.producer == nil {
		return
	}
	if o.open {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		if o.producer.AbortBufferedRecords(ctx) == nil {
			_ = o.producer.EndTransaction(ctx, kgo.TryAbort)
		}
	}
	o.producer.Close()
	o.producer, o.open, o.waiting = nil, false, waitingRoom{}
	o.limits.Clear()
}

// Close implements event.Store.
func (o *Output) Close() {
	o.closeProducer()
	o.follower.close()
	o.admin.Close()
}

// Send implements event.Messenger.
func (o *Output) Send(ctx context.Context, m debezium.Message) error {
	record := &kgo.Record{Topic: m.Topic, Key: m.Key, Value: m.Value, Timestamp: m.Time, Headers: make([]kgo.RecordHeader, len(m.Headers))}
	for i, h := range m.Headers {
		record.Headers[i] = kgo.RecordHeader(h)
	}
	if m.Pinned {
		o.partitioner.pinned.Store(m.Topic, true)
	}
	o.mu.Lock()
	limit := o.limit(m.Topic)
	if limit == 0 {
		defer o.mu.Unlock()
		if full := o.waiting.add(record, m.Origin()); full {
			return o.admit(ctx)
		}
		return nil
	}
	if o.mu.Unlock(); sizeOf(record) > limit {
		return o.tooLarge(record, m.Origin())
	}
	return o.produce(ctx, record)
}

// sizeOf is that of a batch with only this record, before compression.
func sizeOf(record *kgo.Record) int {
	size := len(record.Key) + len(record.Value) + overhead
	for _, h := range record.Headers {
		size += len(h.Key) + len(h.Value) + 4
	}
	return size
}

func (o *Output) produce(ctx context.Context, record *kgo.Record) error {
	if failure := o.failure.Load(); failure != nil {
		return o.Explain(*failure)
	}
	if err := o.begin(); err != nil {
		return o.Explain(err)
	}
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

// Commit implements event.Store.
func (o *Output) Commit(ctx context.Context, entries map[string][]byte) error {
	for key, entry := range entries {
		if err := o.Send(ctx, debezium.Message{Topic: o.stateTopic, Key: []byte(key), Value: entry, Pinned: true}); err != nil {
			return err
		}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if err := o.admit(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err := o.producer.Flush(ctx)
	if failure := o.failure.Load(); failure != nil {
		err = *failure
	}
	if err == nil {
		err = o.producer.EndTransaction(ctx, kgo.TryCommit)
		o.open, o.begin = false, o.beginning()
	}
	return o.Explain(err)
}
