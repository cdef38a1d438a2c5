package relay

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"lockstep/internal/source/kafka"
)

// stuckAfter is how long a lane may take to end. One that takes longer may hold what the others need, so the process
// then ends, and its partitions move.
const stuckAfter = time.Minute

// share is the lanes that one membership of the group has been given.
type share struct {
	*consumer
	fail func(error)

	changing sync.Mutex
	ends     map[int32]func() // how to end each; nil once the membership is over
}

func (s *share) gain(ctx context.Context, partition int32) {
	s.changing.Lock()
	defer s.changing.Unlock()
	if s.ends == nil || s.ends[partition] != nil {
		return
	}
	slog.Info("taking a partition", "pipeline", s.Name, "partition", partition)
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan struct{})
	s.ends[partition] = func() { cancel(); s.await(partition, ended) }
	s.driving.Add(1)
	go func() {
		defer close(ended)
		defer s.driving.Add(-1)
		if err := s.persist(ctx, func() error { return s.drive(ctx, partition) }, passing); ctx.Err() == nil {
			s.fail(err)
		}
	}()
}

func (s *share) lose(partition int32) {
	s.changing.Lock()
	defer s.changing.Unlock()
	if end := s.ends[partition]; end != nil {
		delete(s.ends, partition)
		end()
	}
}

// giveUp ends every lane, and takes no more.
func (s *share) giveUp() {
	s.changing.Lock()
	defer s.changing.Unlock()
	var ending sync.WaitGroup
	for _, end := range s.ends {
		ending.Go(end)
	}
	ending.Wait()
	s.ends = nil
}

// await waits only so long for a lane to end, since the process cannot rejoin its group meanwhile. To go on is safe:
// whoever has the lane next shuts this one out of the target.
func (s *share) await(partition int32, ended <-chan struct{}) {
	defer s.offsets.Delete(partition)
	if within(kafka.SessionTimeout, ended) {
		return
	}
	slog.Warn("the work on a partition is slow to end; going on without it", "pipeline", s.Name, "partition", partition)
	go func() {
		if !within(stuckAfter, ended) {
			s.fail(fmt.Errorf("the work on partition %d is stuck; the same command resumes", partition))
		}
	}()
}

func within(limit time.Duration, done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	case <-time.After(limit):
		return false
	}
}
