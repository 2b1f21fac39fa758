package linked

import (
	"context"
	"sync"
)

// locks is a set of mutexes, one for each key.
type locks[K comparable] struct {
	mu   sync.Mutex
	held map[K]chan struct{}
}

// take returns nil if it has taken the lock, and otherwise a channel that is closed when the lock is released.
func (ls *locks[K]) take(k K) <-chan struct{} {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if released := ls.held[k]; released != nil {
		return released
	}
	if ls.held == nil {
		ls.held = map[K]chan struct{}{}
	}
	ls.held[k] = make(chan struct{})
	return nil
}

func (ls *locks[K]) try(k K) bool { return ls.take(k) == nil }

func (ls *locks[K]) lock(ctx context.Context, k K) error {
	for released := ls.take(k); released != nil; released = ls.take(k) {
		select {
		case <-released:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

func (ls *locks[K]) unlock(k K) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	close(ls.held[k])
	delete(ls.held, k)
}
