package store

import (
	"context"
	"errors"
	"time"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/replica"
)

// A node that starts from the bucket lacks the tenants' data that waits before the base of its log. It copies that from
// the other nodes, and may not lead until it has.

// copyBackoff is the pause after a copy that failed.
const copyBackoff = time.Second

// noteWaiting tells the group what the last flush left waiting, and reports whether this node is known to hold it all.
func (s *Store) noteWaiting() bool {
	held := s.Flushed()
	return s.group.SetWaiting(held.Position.Byte, held.WaitingSpans())
}

// copyWaitingData runs for as long as the node stands by. It copies whenever it is woken, and then wakes done.
func (s *Store) copyWaitingData(ctx context.Context, wanted, done chan struct{}) {
	for {
		select {
		case <-wanted:
		case <-ctx.Done():
			return
		}
		for !s.noteWaiting() && ctx.Err() == nil {
			if err := s.tryToCopyWaitingData(ctx); err != nil && ctx.Err() == nil {
				s.life.Await(time.After(copyBackoff), nil)
			}
		}
		lifetime.Wake(done)
	}
}

func (s *Store) tryToCopyWaitingData(ctx context.Context) error {
	tried := s.Flushed()
	err := s.group.CopyWaiting(ctx, replica.RequireAll)
	if err == nil {
		return nil
	}
	// The other nodes may have let go of data that has died since that flush, or has reached its bucket.
	if err := s.packs.Follow(ctx, s.admitToFollow); err != nil {
		return err
	}
	latest := s.Flushed()
	if latest.Mark != tried.Mark || len(latest.Waiting) != len(tried.Waiting) {
		return nil
	}
	if errors.Is(err, replica.ErrNoSoundCopy) { // Waiting longer would only keep every node from leading.
		s.opts.Log.Error("some data that waits for a tenant's bucket is damaged on every node, and check names it")
		return s.group.CopyWaiting(ctx, replica.SkipLost)
	}
	return err
}
