package store

import (
	"context"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine/internal/lockorder"
)

// jobLock lets one long job run at a time, such as a flush. It is a ranked mutex that a caller can stop waiting for.
type jobLock[R lockorder.Rank] struct{ held *semaphore.Weighted }

func newJobLock[R lockorder.Rank]() jobLock[R] { return jobLock[R]{semaphore.NewWeighted(1)} }

// Lock fails if ctx ends before the lock is free.
func (l jobLock[R]) Lock(ctx context.Context) error {
	lockorder.Acquire[R]()
	if err := l.held.Acquire(ctx, 1); err != nil {
		lockorder.Release[R]()
		return err
	}
	return nil
}

// TryLock takes the lock only if it is free, and reports whether it did.
func (l jobLock[R]) TryLock() bool {
	if !l.held.TryAcquire(1) {
		return false
	}
	lockorder.Acquire[R]()
	return true
}

// Unlock must be called by the goroutine that took the lock.
func (l jobLock[R]) Unlock() {
	l.held.Release(1)
	lockorder.Release[R]()
}
