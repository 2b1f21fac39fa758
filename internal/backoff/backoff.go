// Package backoff spaces out the attempts of something that is retried, with delays that double.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// Backoff is the sequence of delays of one retry loop. It is not safe for concurrent use.
type Backoff struct {
	// First is the first delay, and Max is where the doubling stops.
	First, Max time.Duration
	// Jitter lengthens each delay by a random amount of up to its own length, so that many callers spread out.
	Jitter bool

	next time.Duration
}

// Next returns the delay before the next attempt.
func (b *Backoff) Next() time.Duration {
	delay := max(b.next, b.First)
	b.next = min(2*delay, b.Max)
	if b.Jitter {
		delay += rand.N(delay)
	}
	return delay
}

// AtLeast makes the next delay no shorter than the given one. Later delays double from there.
func (b *Backoff) AtLeast(delay time.Duration) { b.next = max(b.next, delay) }

// Reset makes the next delay First again.
func (b *Backoff) Reset() { b.next = 0 }

// Wait sleeps for the next delay. It returns ctx's error if ctx has ended by then.
func (b *Backoff) Wait(ctx context.Context) error { return Sleep(ctx, b.Next()) }

// Sleep waits until the delay has passed or ctx ends, and returns ctx's error.
func Sleep(ctx context.Context, delay time.Duration) error {
	select {
	case <-time.After(delay):
	case <-ctx.Done():
	}
	return ctx.Err()
}

// briefly is how long Briefly sleeps in all before it gives up.
const briefly = 300 * time.Millisecond

// Briefly repeats an attempt for about a third of a second, while it fails with an error that isTransient accepts.
// It suits a resource that looks busy for a moment after its last user has left. It returns the last attempt's error.
func Briefly(attempt func() error, isTransient func(error) bool) error {
	delays := Backoff{First: time.Millisecond, Max: 64 * time.Millisecond}
	var slept time.Duration
	for {
		err := attempt()
		if err == nil || !isTransient(err) || slept >= briefly {
			return err
		}
		delay := delays.Next()
		time.Sleep(delay)
		slept += delay
	}
}
