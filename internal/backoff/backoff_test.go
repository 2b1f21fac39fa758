package backoff

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func take(b *Backoff, n int) (delays []time.Duration) {
	for range n {
		delays = append(delays, b.Next())
	}
	return delays
}

func TestDelaysDoubleUpToTheMaximum(t *testing.T) {
	b := &Backoff{First: 10, Max: 50}
	require.Equal(t, []time.Duration{10, 20, 40, 50, 50}, take(b, 5))
	b.Reset()
	require.Equal(t, []time.Duration{10}, take(b, 1))
	b.AtLeast(5)
	require.Equal(t, []time.Duration{20}, take(b, 1))
	b.AtLeast(45)
	require.Equal(t, []time.Duration{45, 50}, take(b, 2))
}

func TestJitterOnlyLengthensADelayAndDoesNotAccumulate(t *testing.T) {
	delays := take(&Backoff{First: time.Second, Max: time.Second, Jitter: true}, 100)
	for _, delay := range delays {
		require.GreaterOrEqual(t, delay, time.Second)
		require.Less(t, delay, 2*time.Second)
	}
}

func TestWaitEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 90*time.Second)
		defer cancel()
		b := Backoff{First: time.Minute, Max: time.Hour}
		require.NoError(t, b.Wait(ctx))
		require.ErrorIs(t, b.Wait(ctx), context.DeadlineExceeded)
	})
}

func TestBrieflyRetriesOnlyTransientErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		busy, broken := errors.New("busy"), errors.New("broken")
		run := func(busyAttempts int, then error) (attempts int, err error) {
			err = Briefly(func() error {
				attempts++
				if attempts <= busyAttempts {
					return busy
				}
				return then
			}, func(err error) bool { return errors.Is(err, busy) })
			return attempts, err
		}
		attempts, err := run(3, nil)
		require.NoError(t, err)
		require.Equal(t, 4, attempts)
		attempts, err = run(1, broken)
		require.ErrorIs(t, err, broken)
		require.Equal(t, 2, attempts)
		_, err = run(1000, nil)
		require.ErrorIs(t, err, busy)
	})
}
