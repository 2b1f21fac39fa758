package readahead

import (
	"testing"

	"github.com/stretchr/testify/require"
)

var policy = Policy{MinBytes: 300, MinReads: 2, Growth: 4, MaxWindow: 2000}

func pending(d *Detector) [2]int64 {
	from, to := d.Pending()
	return [2]int64{from, to}
}

// sequential returns a Detector that has seen the first 300 bytes read in order.
func sequential(t *testing.T) *Detector {
	d := &Detector{}
	require.False(t, d.Observe(0, 100, policy))
	require.False(t, d.Observe(200, 100, policy))
	require.True(t, d.Observe(100, 100, policy), "a queue may reorder reads")
	return d
}

func TestTheWindowGrowsWithTheStreakUpToItsLimit(t *testing.T) {
	d := sequential(t)
	require.Equal(t, [2]int64{300, 1500}, pending(d))
	d.Requested(300, 1500)
	require.False(t, d.Due())
	d.Observe(300, 300, policy)
	require.Equal(t, [2]int64{1500, 2600}, pending(d))
	require.True(t, d.Due())
}

func TestOneLargeReadIsNotAStreak(t *testing.T) {
	require.False(t, new(Detector).Observe(0, 1<<20, policy))
}

// A worker runs for as long as read-ahead is due, so it would otherwise spin until the file was closed.
func TestNothingIsDueAfterAJump(t *testing.T) {
	d := sequential(t)
	require.False(t, d.Observe(1<<30, 100, policy))
	require.False(t, d.Due())
}

func TestARequestFromBeforeAJumpDoesNotSkipTheNewWindow(t *testing.T) {
	d := &Detector{}
	for _, start := range []int64{1 << 30, 0} {
		d.Observe(start, 200, policy)
		d.Observe(start+200, 200, policy)
	}
	d.Requested(1<<30, 1<<31)
	require.Equal(t, [2]int64{400, 2000}, pending(d))
}
