package store

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestThePacerLeavesTheDiskIdleForHalfOfTheTimeOnlyWhileItIsWanted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for wanted, want := range map[bool]time.Duration{true: 60 * time.Millisecond, false: 0} {
			p, began := newPacer(func() bool { return wanted }), time.Now()
			var writers sync.WaitGroup
			for range 30 {
				writers.Go(func() {
					_ = p.Pace(t.Context(), func() error {
						time.Sleep(time.Millisecond)
						return nil
					})
				})
			}
			writers.Wait()
			require.Equal(t, want, time.Since(began))
		}
	})
}

func TestTheBoundOnUnsyncedBytesFollowsTheDisksSpeed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, speed := range []int64{100 << 20, 1000 << 20} {
			var m syncMeter
			m.init()
			for range 100 {
				m.observe(speed/10, time.Second/10)
			}
			start, wait := m.limits()
			require.InEpsilon(t, float64(speed)*looseBudget.start.Seconds(), start, 0.01)
			require.InEpsilon(t, float64(speed)*looseBudget.wait.Seconds(), wait, 0.01)

			m.noteCallersSync()
			tightStart, tightWait := m.limits()
			require.Less(t, tightStart, start/4)
			require.Less(t, tightWait, wait/2)
			time.Sleep(syncingPeriod)
			require.False(t, m.callersAreSyncing())
		}
	})
}
