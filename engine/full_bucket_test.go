package engine

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// quota makes a memoryBucket refuse a write that would not fit beside all that it holds, even the object that the write
// replaces. The bucket's lock guards it.
type quota struct {
	bytes int64 // zero is no limit
	// lag is how long a deleted object still counts, as it does until MinIO's next scan.
	lag     time.Duration
	deleted []backends.Object // Modified is the time of the delete
}

func (b *memoryBucket) usage() (total int64) {
	for _, o := range b.objects {
		total += o.Size
	}
	for _, o := range b.quota.deleted {
		if time.Since(o.Modified) < b.quota.lag {
			total += o.Size
		}
	}
	return total
}

// limit sets a quota that leaves so much room.
func (b *memoryBucket) limit(room int64, lag time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.quota = quota{}
	b.quota = quota{bytes: b.usage() + room, lag: lag}
}

const block = 32 << 10

// withFullBucket returns a server whose bucket has so little room, and no garbage. The disk "big" has 6 MiB, and "kept"
// has 1 MiB. Their data is mixed, so no pack is only big's.
func withFullBucket(t *testing.T, room int64, adjust ...func(*Options)) *fixture {
	f := newFixture(t, append(adjust, remote)...)
	big, kept := f.create("big"), f.create("kept")
	for i := range 32 {
		save(big, fmt.Sprint(i), noise(byte(100+i), 6*block))
		save(kept, fmt.Sprint(i), noise(byte(i), block))
	}
	require.NoError(t, big.Close())
	require.NoError(t, kept.Close())
	f.makeCold()
	f.gc()
	f.link.limit(room, 0)
	return f
}

// fallBehind replaces four of kept's files and adds a large one, which the bucket has no room for.
func (f *fixture) fallBehind() {
	kept := f.files("kept")
	for i := range 4 {
		save(kept, fmt.Sprint(8*i), "replaced")
	}
	save(kept, "new", noise(99, 2*mebibyte))
	require.NoError(f.t, kept.Close())
}

// requireKept checks that the disk "kept" is wholly from before fallBehind or wholly from after, and reports which.
func (f *fixture) requireKept() (caughtUp bool) {
	kept := must(f.OpenFiles(f.t.Context(), Ref{Disk: "kept"}, OpenOptions{ReadOnly: true}))
	defer kept.Close()
	caughtUp = second(kept.Resolve("new")) == nil
	require.True(f.t, !caughtUp || get(kept, "new") == noise(99, 2*mebibyte))
	for i := range 32 {
		want := noise(byte(i), block)
		if caughtUp && i%8 == 0 {
			want = "replaced"
		}
		require.True(f.t, get(kept, fmt.Sprint(i)) == want, "file %d", i)
	}
	return caughtUp
}

// restoreFrom takes over a copy of a bucket, and requires it to be sound.
func restoreFrom(t *testing.T, b *memoryBucket) *fixture {
	f := newHost(t, b.clone(), remote, takeOver)
	f.start()
	require.Empty(t, must(f.Check(t.Context(), CheckOptions{Deep: true})).Damage)
	return f
}

func (f *fixture) purge(ref string) {
	opts := RemoveOptions{Force: true, Purge: true, NoWait: true}
	require.NoError(f.t, f.Remove(f.t.Context(), must(ParseRef(ref)), opts))
}

func TestAFullBucketIsCleanedAndHoldsAWholeStoreAfterEachRequest(t *testing.T) {
	SkipBulkWork(t)
	f := withFullBucket(t, 0)
	f.fallBehind()
	require.ErrorIs(t, f.Flush(t.Context()), backends.ErrFull)
	require.ErrorContains(t, f.store.Fault(), "the bucket is full")
	f.purge("big")

	var mu sync.Mutex
	var moments []*memoryBucket
	f.link.intercept(func(verb, key string, do func() error) error {
		mu.Lock()
		defer mu.Unlock()
		err := do()
		if verb == "delete" && strings.HasPrefix(key, "packs/") || verb == "put" && key == "HEAD" {
			moments = append(moments, f.link.clone())
		}
		return err
	})
	require.Greater(t, must(f.GC(t.Context(), GCOptions{})).Deleted, int64(5*mebibyte))
	f.link.mend()
	require.NoError(t, f.store.Fault())
	require.Less(t, f.link.size("packs/"), int64(4*mebibyte))

	var caughtUp bool
	for _, moment := range moments {
		restored := restoreFrom(t, moment)
		now := restored.requireKept()
		require.True(t, now || !caughtUp, "the bucket went back in time")
		caughtUp = now
		require.NoError(t, restored.Close())
	}
	require.True(t, caughtUp)
}

func TestAFullBucketRecoversWhateverItsLastRoom(t *testing.T) {
	SkipBulkWork(t)
	for _, room := range []int64{1, 300, 1000, 70_000, 300_000, mebibyte} {
		f := withFullBucket(t, room)
		f.fallBehind()
		f.purge("big")
		f.gc()
		require.True(t, restoreFrom(t, f.link.memoryBucket).requireKept(), "with room for %d bytes", room)
	}
}

func TestAFullBucketRecoversFromAPowerCutAtAnyWrite(t *testing.T) {
	SkipBulkWork(t)
	f := withFullBucket(t, 0)
	f.fallBehind()
	f.purge("big")
	for cuts := 0; ; cuts++ {
		var mu sync.Mutex
		left := 1 + cuts
		f.link.intercept(func(verb, _ string, do func() error) error {
			mu.Lock()
			defer mu.Unlock()
			if left == 0 {
				return errUnplugged
			}
			if verb == "put" || verb == "delete" {
				left--
			}
			return do()
		})
		if second(f.GC(t.Context(), GCOptions{})) == nil {
			require.Greater(t, cuts, 5)
			break
		}
		require.Less(t, cuts, 60)
		if cuts%4 == 3 {
			f.halt(0)
			require.NoError(t, f.mem.RemoveAll("data/index"))
			f.start()
		} else {
			f.crash()
		}
		require.True(t, f.requireKept())
	}
	f.link.mend()
	require.Empty(t, f.damage())
	require.True(t, restoreFrom(t, f.link.memoryBucket).requireKept())
}

func TestDeletingFilesMakesRoomInAFullBucket(t *testing.T) {
	f := withFullBucket(t, 0)
	big := f.files("big")
	for i := range 30 {
		require.NoError(t, big.Unlink(Root, fmt.Sprint(i)))
	}
	require.ErrorIs(t, f.Flush(t.Context()), backends.ErrFull)
	require.NoError(t, f.store.Clean(t.Context()))
	require.Less(t, f.link.size(""), int64(3*mebibyte))
	f.fallBehind()
	f.mustFlush()
	require.True(t, restoreFrom(t, f.link.memoryBucket).requireKept())
}

func TestAPurgeThatWaitsForAFullBucketMakesRoomForItself(t *testing.T) {
	f := withFullBucket(t, 0)
	f.fallBehind()
	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "big"}, RemoveOptions{Purge: true}))
	require.True(t, restoreFrom(t, f.link.memoryBucket).requireKept())
}

func TestNewDataNeverTakesTheRoomThatCleaningNeeds(t *testing.T) {
	SkipBulkWork(t)
	f := withFullBucket(t, 200_000)
	big := f.files("big")
	for i := range 200 { // Each would fit in the reserve.
		save(big, fmt.Sprint("more-", i), noise(byte(i), 8000))
		if f.Flush(t.Context()) != nil {
			_ = f.store.Clean(t.Context())
		}
	}
	require.ErrorIs(t, f.Flush(t.Context()), backends.ErrFull)
	f.purge("big")
	require.NoError(t, f.store.Clean(t.Context()))
	require.Less(t, f.link.size(""), int64(2*mebibyte))
	require.False(t, restoreFrom(t, f.link.memoryBucket).requireKept())
}

func TestAFullBucketPurgesOnlyAsManyDeletedDisksAsItMust(t *testing.T) {
	var log purgeLog
	f := withFullBucket(t, 0, log.keep)
	f.create("later")
	f.delete("big")
	f.delete("later")
	f.fallBehind()
	require.Error(t, f.Flush(t.Context()))
	require.NoError(t, f.store.Clean(t.Context()))
	require.Contains(t, log.String(), `reason="the bucket is full"`)
	require.Equal(t, []string{"later"}, f.deleted(f.Access))
	require.True(t, restoreFrom(t, f.link.memoryBucket).requireKept())
}

func TestAFullBucketGivesUpPurgedCheckpointsButNotOneThatATryNeeds(t *testing.T) {
	f := withFullBucket(t, 100*mebibyte)
	f.checkpoint("big@first")
	big := f.files("big")
	for i := range 32 {
		require.NoError(t, big.Unlink(Root, fmt.Sprint(i)))
	}
	f.checkpoint("big@second")
	try, _, err := f.BeginTry(t.Context(), "big", TryOptions{})
	require.NoError(t, err)
	f.gc()
	f.link.limit(0, 0)
	must(f.EndTry(t.Context(), "big", try.ID, TryResult{Outcome: TryFailed}))
	save(f.files("kept"), "too-large", noise(1, 10*mebibyte))
	for _, c := range must(f.Checkpoints(t.Context(), "big")) {
		f.purge(c.Ref.String())
	}
	require.ErrorIs(t, second(f.GC(t.Context(), GCOptions{})), backends.ErrFull)
	require.Less(t, f.link.size("packs/"), int64(2*mebibyte))
	restored := restoreFrom(t, f.link.memoryBucket)
	require.False(t, exists(restored.Access, Ref{Disk: "big", Checkpoint: "first"}))
	require.Len(t, must(restored.Checkpoints(t.Context(), "big")), 2, "the try's, and the one that its rollback made")
	require.Empty(t, namesIn(restored.files("big"), "."))
}

func TestABackupFromBeforeAPurgeThatAFullBucketHasSeenIsNotTakenForWhole(t *testing.T) {
	f := withFullBucket(t, 0)
	unchanged := f.cloneTo(f.place)
	save(f.files("kept"), "too-large", noise(1, 10*mebibyte))
	require.NoError(t, f.store.SyncAll())
	changed := f.cloneTo(f.place)
	f.purge("big")
	require.ErrorIs(t, second(f.GC(t.Context(), GCOptions{})), backends.ErrFull)
	f.halt(0)

	require.ErrorContains(t, changed.startFailure(), "has diverged")
	unchanged.start()
	require.False(t, unchanged.hasDisk("big"))
	require.False(t, unchanged.requireKept())
	unchanged.mustFlush()
	require.Empty(t, unchanged.damage())
}

func TestServersStartAndTakeOverOnAFullBucket(t *testing.T) {
	f := withFullBucket(t, 0)
	f.crash()
	f.link.limit(0, 0)
	heir := f.beside(takeOver)
	heir.purge("big")
	heir.gc()
	require.Less(t, f.link.size(""), int64(2*mebibyte))
}

func TestAFullBucketThatNoticesDeletesLateRecoversByItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := withFullBucket(t, 0, inBackground)
		f.link.limit(0, time.Minute)
		f.fallBehind()
		f.create("spare")
		time.Sleep(time.Minute)
		f.purge("big")
		time.Sleep(30 * time.Minute)
		require.NoError(t, f.store.Fault())
		require.True(t, restoreFrom(t, f.link.memoryBucket).requireKept())
	})
}

func TestAFullBucketRecoversWhileTheLeaderKeepsChanging(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := startCluster(t)
		_, f := c.leader()
		save(f.create("big"), "file", noise(1, 6*mebibyte))
		f.gc()
		c.bucket.limit(0, 0)
		save(f.create("new"), "file", noise(2, 2*mebibyte))
		f.purge("big")
		for term := range 6 {
			f = c.transferTo(c.followers()[term%2])
			time.Sleep(store.FlushInterval / 2)
		}
		require.NoError(t, f.store.Fault())
		require.Empty(t, f.damage())
		require.True(t, get(restoreFrom(t, c.bucket).files("new"), "file") == noise(2, 2*mebibyte))
	})
}

func TestATenantsFullBucketGivesUpItsGarbageAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		own := &link{memoryBucket: newMemoryBucket()}
		f := newFixture(t, remote, inBackground, func(o *Options) {
			o.OpenBucket = func(TenantBucket) (OpenedBucket, error) { return OpenedBucket{Bucket: own}, nil }
		})
		must(f.CreateTenant(t.Context(), "acme", TenantOptions{BucketURL: new("its own")}))
		a := must(f.In("acme"))
		must(a.Create(t.Context(), "a", CreateOptions{}))
		s := f.filesAs(a, "a")
		for seed := range byte(2) {
			save(s, "file", noise(seed, mebibyte))
			time.Sleep(3 * store.FlushInterval)
		}
		require.Greater(t, own.size("packs/"), int64(2*mebibyte), "the first version waits out its grace")
		own.limit(0, 0)
		save(s, "more", noise(2, mebibyte/2))
		time.Sleep(time.Minute)
		require.NoError(t, a.Flush(t.Context()))
		require.Less(t, own.size("packs/"), int64(2*mebibyte))
	})
}
