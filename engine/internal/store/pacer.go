package store

import (
	"context"
	"time"
)

// Work that nobody needs soon pauses after each step, for a multiple of the time that the step took.
const (
	idlePause = 1
	busyPause = 32
	// maxBusyPause keeps one slow step from stopping the work for long.
	maxBusyPause = 2 * time.Second
)

// RunWhenIdle runs one short step of work that can wait, and then pauses. The pause is long if the store was in use.
func (s *Store) RunWhenIdle(ctx context.Context, step func()) {
	activity, began := s.activity.Load(), time.Now()
	step()
	took := time.Since(began)
	sleep(ctx, idlePause*took)
	if s.activity.Load() != activity {
		sleep(ctx, min(busyPause*took, maxBusyPause))
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
