package fleet

import (
	"context"
	"maps"
	"slices"
	"sync"
)

// lock is a mutex that may be held across calls to other clusters, so a wait for it ends with a context.
type lock chan struct{}

func newLock() lock { return make(lock, 1) }

func (l lock) acquire(ctx context.Context) error {
	select {
	case l <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (l lock) release() { <-l }

// signal wakes one loop. Signals that come while the loop is busy count as one.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// nameLocks has a lock for each name. The zero value is ready to use.
type nameLocks struct {
	mu   sync.Mutex
	held map[string]chan struct{} // each is closed at its release
}

func (l *nameLocks) acquire(ctx context.Context, name string) (release func(), err error) {
	for {
		released, acquired := l.try(name)
		if acquired {
			return func() {
				l.mu.Lock()
				defer l.mu.Unlock()
				delete(l.held, name)
				close(released)
			}, nil
		}
		select {
		case <-released:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (l *nameLocks) try(name string) (released chan struct{}, acquired bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.held[name] != nil {
		return l.held[name], false
	}
	if l.held == nil {
		l.held = map[string]chan struct{}{}
	}
	l.held[name] = make(chan struct{})
	return l.held[name], true
}

// locked lists the names whose locks are held.
func (l *nameLocks) locked() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.held))
}
