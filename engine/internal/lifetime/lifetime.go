// Package lifetime ends a group of goroutines and calls together, and waits for them.
package lifetime

import (
	"context"
	"sync"
	"time"
)

// Lifetime is a context that ends when its owner closes. It is safe for concurrent use.
type Lifetime struct {
	context.Context

	mu      sync.RWMutex // keeps a call from beginning while the lifetime ends
	cancel  context.CancelCauseFunc
	running sync.WaitGroup
}

// New returns a Lifetime that has begun.
func New() *Lifetime {
	l := &Lifetime{}
	l.Context, l.cancel = context.WithCancelCause(context.Background())
	return l
}

// End cancels the context. Only the first reason is kept.
func (l *Lifetime) End(reason error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cancel(reason)
}

// Wait returns once every goroutine and every call has returned. It must follow End.
func (l *Lifetime) Wait() { l.running.Wait() }

// Go runs background work, which must return soon after the lifetime ends.
func (l *Lifetime) Go(work func()) { l.running.Go(work) }

// Check returns why the lifetime has ended, or else why ctx has. It is nil while both go on.
func (l *Lifetime) Check(ctx context.Context) error {
	if l.Err() != nil {
		return context.Cause(l)
	}
	return ctx.Err()
}

// BeginCall returns a context that ends with ctx or with the lifetime. Wait does not return until done has been called.
func (l *Lifetime) BeginCall(ctx context.Context) (_ context.Context, done func(), err error) {
	l.mu.RLock()
	defer l.mu.RUnlock()
	if err := l.Check(ctx); err != nil {
		return nil, nil, err
	}
	l.running.Add(1)
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(l.Context, cancel)
	return ctx, func() {
		stop()
		cancel()
		l.running.Done()
	}, nil
}

// Run runs work as one call, unless the lifetime has ended.
func (l *Lifetime) Run(work func() error) error {
	_, done, err := l.BeginCall(context.Background())
	if err != nil {
		return err
	}
	defer done()
	return work()
}

// Await waits for a tick or a signal, either of which may be nil. It returns false once the lifetime has ended.
func (l *Lifetime) Await(tick <-chan time.Time, signal <-chan struct{}) bool {
	select {
	case <-tick:
	case <-signal:
	case <-l.Done():
		return false
	}
	return true
}

// Cause is context.Cause for a context that is rarely done. It takes no lock while the context goes on.
func Cause(ctx context.Context) error {
	if ctx.Err() == nil {
		return nil
	}
	return context.Cause(ctx)
}

// Wake sends on a signal's channel, which must have room for one value, unless a signal is already waiting there.
func Wake(signal chan struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}
