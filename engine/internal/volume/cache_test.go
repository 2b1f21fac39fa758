package volume

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// silentClient is a Remote that was last heard from at a time.
type silentClient struct {
	Remote
	heard time.Time
}

func (c silentClient) Silence() time.Duration { return time.Since(c.heard) }

func newTestFeed(t *testing.T, remote Remote) *CacheFeed {
	ended, end := context.WithCancelCause(t.Context())
	return NewRemoteFeed(ended, end, remote)
}

func TestARemoteCacheThatIsFarBehindDropsEverything(t *testing.T) {
	f := newTestFeed(t, silentClient{})
	for ino := range vfs.Ino(3 * NoticesBeforeSlowing) {
		f.add(vfs.Notice{Ino: ino + 1})
	}
	queued, _ := f.take()
	require.Equal(t, map[vfs.Notice]struct{}{dropEverything: {}}, queued)
}

func TestALocalCacheThatIsFarBehindLosesItsSession(t *testing.T) {
	f := newTestFeed(t, nil)
	for ino := range vfs.Ino(maxNotices + 1) {
		f.add(vfs.Notice{Ino: ino + 1})
	}
	require.ErrorIs(t, context.Cause(f.ended), errs.ErrStale)
}

func TestAWriterWaitsForASilentClientOnlyUntilItsCacheHasExpired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		f := newTestFeed(t, silentClient{heard: began.Add(-vfs.CacheLease / 4)})
		f.add(vfs.Notice{Ino: 5})
		f.await(0)
		require.Equal(t, vfs.CacheLease*3/4, time.Since(began))
	})
}

func TestDeliveringABatchAlsoCountsForOneThatWasLostWithAConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		f := newTestFeed(t, silentClient{heard: began})
		f.add(vfs.Notice{Ino: 5})
		f.take()
		go func() {
			time.Sleep(time.Millisecond)
			f.startOver()
			_, delivered := f.take()
			delivered()
		}()
		f.await(0)
		require.Equal(t, time.Millisecond, time.Since(began))
	})
}
