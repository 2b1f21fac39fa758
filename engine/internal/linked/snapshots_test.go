package linked

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestATickIsNeededUntilItsLastSnapshotIsGone(t *testing.T) {
	var s Snapshots
	requireTicks := func(wantClock uint64, want ...uint64) {
		t.Helper()
		ticks, clock := s.Ticks()
		require.Equal(t, want, ticks)
		require.Equal(t, wantClock, clock)
	}
	requireTicks(1)
	s.Add(10, 7)
	s.Add(11, 3)
	s.Add(12, 7)
	requireTicks(7, 3, 7) // After a restart, only the snapshots tell how far the clock had got.

	s.SetClock(9)
	s.Remove(10)
	requireTicks(9, 3, 7)
	s.Remove(12)
	requireTicks(9, 3)
}
