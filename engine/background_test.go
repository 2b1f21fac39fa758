package engine

import (
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/volume"
)

func TestWritesThatNobodySyncsAreDurableWithinASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, inBackground)
		put(f.create("a"), "file", "unsynced")
		time.Sleep(time.Second)
		f.crash()
		require.Equal(t, "unsynced", get(f.files("a"), "file"))
	})
}

func TestAnIdleEngineWritesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, inBackground)
		put(f.create("a"), "file", "content")
		time.Sleep(2 * store.CommitInterval)
		before := f.store.Position()
		require.Equal(t, before.Ops, f.store.Probe().Index().Applied().GetPosition().GetOps())
		time.Sleep(time.Minute)
		require.Equal(t, before, f.store.Position())
	})
}

func TestWritersWaitWhileCommitsAreBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		file := put(f.create("a"), "file", "")
		f.store.Probe().StallWriters()
		written := make(chan error, 1)
		go func() { written <- second(file.WriteAt([]byte("x"), 0)) }()
		synctest.Wait()
		require.Empty(t, written)
		require.NoError(t, f.store.Commit())
		require.NoError(t, <-written)
	})
}

// stuckCache takes no invalidation until it is closed.
type stuckCache chan struct{}

func (c stuckCache) InvalidateInode(Ino)        { <-c }
func (c stuckCache) InvalidateName(Ino, string) { <-c }

func TestAStuckCacheDelaysOthersOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		s, cache := f.create("a"), make(stuckCache)
		defer close(cache)
		f.checkpoint("a@empty")
		must(f.OpenFiles(t.Context(), Ref{Disk: "a"}, OpenOptions{Cache: cache}))
		began := time.Now()
		for i := range volume.NoticesBeforeSlowing {
			must(s.Make(Root, fmt.Sprint(i), Spec{}))
		}
		require.NoError(t, s.Sync())
		must(f.Rollback(t.Context(), Ref{Disk: "a", Checkpoint: "empty"}, RollbackOptions{}))
		require.Equal(t, CacheLease, time.Since(began))
	})
}

func TestTheEngineRestsAfterEachSpellOfWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var rests atomic.Int32
		f := newFixture(t, inBackground, func(o *Options) { o.OnIdle = func() { rests.Add(1) } })
		for i, work := range []func(){
			func() { f.create("a") }, func() { f.damage() }, func() { must(f.files("a").Stat(Root)) },
		} {
			work()
			time.Sleep(time.Minute)
			require.EqualValues(t, i+1, rests.Load())
		}
	})
}
