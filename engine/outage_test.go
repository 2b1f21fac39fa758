package engine

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
)

// beforeOutage returns a server whose disk "a" has a file that is only in the bucket, one that is on the host too, and
// one that is only on the host.
func beforeOutage(t *testing.T, adjust ...func(*Options)) *fixture {
	f := newFixture(t, append([]func(*Options){remote}, adjust...)...)
	require.NoError(t, f.create("a").Close())
	synced(f, "cold", noise(1, 300_000))
	f.makeCold()
	synced(f, "flushed", "flushed")
	f.mustFlush()
	synced(f, "unflushed", "unflushed")
	return f
}

func (f *fixture) startInOutage() {
	f.link.fail(errUnplugged)
	f.start()
	requireAll(f, []string{"flushed", "unflushed"})
}

func TestAServerThatCrashedStartsAndTakesWritesWhileItsBucketIsDown(t *testing.T) {
	for name, key := range map[string]func(*Options){"no key": func(*Options) {}, "a key": withKeys("key", "")} {
		t.Run(name, func(t *testing.T) {
			f := beforeOutage(t, key)
			for _, name := range []string{"first", "second"} {
				f.halt(0)
				f.startInOutage()
				require.NoError(t, trySync(f.Engine, name, name))
				require.ErrorIs(t, f.Flush(t.Context()), ErrBucket)
			}
			f.store.DropCaches()
			s := f.files("a")
			require.ErrorIs(t, second(readWhole(s, must(s.Resolve("cold")))), ErrBucket)

			f.link.mend()
			f.gc()
			require.NoError(t, f.status().Fault)
			heir := f.beside(takeOver, key)
			requireAll(heir, []string{"flushed", "unflushed", "first", "second"})
			require.Empty(t, heir.damage())
		})
	}
}

func TestAnIndexIsRebuiltWhileTheBucketIsDown(t *testing.T) {
	f := beforeOutage(t)
	f.halt(0)
	require.NoError(t, f.mem.RemoveAll("data/index"))
	f.startInOutage()
	f.link.mend()
	require.Empty(t, f.damage())
}

func TestAServerThatStoppedCleanlyIsReadOnlyUntilItsBucketIsBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := beforeOutage(t, inBackground)
		require.NoError(t, f.Close())
		f.link.fail(errUnplugged)
		require.ErrorContains(t, f.startFailure(func(o *Options) { o.MustWrite = true }), "would be read-only")

		for range 2 {
			f.startInOutage()
			require.ErrorIs(t, trySync(f.Engine, "early", "early"), ErrReadOnly)
			require.ErrorContains(t, f.status().Fault, "read-only until the bucket is back")
			f.halt(0)
		}
		f.startInOutage()
		f.link.mend()
		time.Sleep(10 * time.Second)
		require.NoError(t, trySync(f.Engine, "late", "late"))
	})
}

func TestAStartInAnOutageFencesNoLaterOwner(t *testing.T) {
	for name, stop := range map[string]func(*fixture){
		"after a crash":      func(f *fixture) { f.halt(0) },
		"after a clean stop": func(f *fixture) { require.NoError(f.t, f.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			f := beforeOutage(t)
			stop(f)
			heir := f.beside(takeOver)
			synced(heir, "heir", "heir")
			heir.mustFlush()
			head := f.link.head()

			f.startInOutage()
			f.link.mend()
			require.ErrorIs(t, f.Flush(t.Context()), ErrFenced)
			require.ErrorIs(t, trySync(f.Engine, "late", "late"), ErrFenced)
			require.Equal(t, head, f.link.head())

			f.halt(0)
			f.link.fail(errUnplugged)
			require.ErrorIs(t, f.startFailure(), ErrBucket, "it knows that it has lost the store")
		})
	}
}

func TestAServerThatWasRefusedDoesNotStartInALaterOutage(t *testing.T) {
	f := beforeOutage(t)
	f.halt(0)
	f.beside(takeOver)
	require.ErrorIs(t, f.startFailure(), ErrFenced)
	f.link.fail(errUnplugged)
	require.ErrorIs(t, f.startFailure(), ErrBucket)
}

func TestASnapshotThatStartsInAnOutageOverwritesNothing(t *testing.T) {
	f := beforeOutage(t)
	snapshot := f.cloneTo(f.place.rebooted())
	synced(f, "newer", "newer")
	f.mustFlush()
	f.halt(0)
	head := f.link.head()

	snapshot.startInOutage()
	require.NoError(t, trySync(snapshot.Engine, "other", "other"))
	snapshot.link.mend()
	require.ErrorIs(t, snapshot.Flush(t.Context()), ErrFenced)
	require.Equal(t, head, f.link.head())
	requireAll(snapshot, []string{"other"})
}

func TestACloneThatStartsInAnOutageAsksItsOriginalBeforeItClaims(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := beforeOutage(t, inBackground)
		f.mustFlush()
		time.Sleep(time.Minute)
		clone := f.cloneTo(f.place.rebooted(), asking, inBackground)
		clone.startInOutage()
		clone.link.mend()
		time.Sleep(time.Minute)
		require.ErrorIs(t, trySync(clone.Engine, "clone", "clone"), ErrFenced)
		require.NoError(t, trySync(f.Engine, "original", "original"))
		f.mustFlush()
	})
}

func TestAfterARebootInAnOutageAServerStartsAtOnceAndClaimsLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := beforeOutage(t, asking, inBackground)
		f.halt(0)
		f.place = f.place.rebooted()
		f.link.fail(errUnplugged)
		require.Less(t, f.timeToStart(), time.Second)
		require.NoError(t, trySync(f.Engine, "new", "new"))
		f.link.mend()
		f.mustFlush()
		requireAll(f.beside(readOnly), []string{"new"})
	})
}

func TestSomeStartsStillNeedTheBucket(t *testing.T) {
	f := beforeOutage(t)
	running := f.cloneTo(f.place.copied())
	running.link.fail(errUnplugged)
	require.ErrorContains(t, running.startFailure(), "is a copy of a data directory")

	f.halt(0)
	f.link.fail(errUnplugged)
	require.ErrorIs(t, f.startFailure(func(o *Options) { o.BucketName = "another" }), ErrBucket)
	require.ErrorIs(t, f.startFailure(withKeys("new", "")), ErrBucket)
	require.ErrorIs(t, f.startFailure(salvage), ErrBucket)
	f.link.fail(backends.ErrDenied)
	require.ErrorIs(t, f.startFailure(), backends.ErrDenied)
}

func TestABackupThatBeganToCatchUpDoesNotGoBackToItsOldFlush(t *testing.T) {
	f := beforeOutage(t)
	f.mustFlush()
	backup := f.cloneTo(f.place.rebooted())
	synced(f, "newer", "newer")
	f.mustFlush()
	f.halt(0)

	backup.link.intercept(func(verb, key string, do func() error) error {
		if verb == "put" && key == "HEAD" {
			return errUnplugged
		}
		return do()
	})
	require.ErrorIs(t, backup.startFailure(), ErrBucket)
	require.NoError(t, backup.mem.RemoveAll("data/index"))
	backup.link.fail(errUnplugged)
	require.ErrorIs(t, backup.startFailure(), ErrBucket)
	backup.link.mend()
	backup.start()
	requireAll(backup, []string{"newer"})
}

func TestAServerStartsWhileItsBucketOnlyRefusesWrites(t *testing.T) {
	f := beforeOutage(t)
	f.halt(0)
	f.link.intercept(func(verb, _ string, do func() error) error {
		if verb == "put" {
			return errUnplugged
		}
		return do()
	})
	f.start()
	require.True(t, noise(1, 300_000) == contentOf(f, "a", "cold"))
	require.NoError(t, trySync(f.Engine, "new", "new"))
	f.link.mend()
	f.mustFlush()
}

func TestARollingRestartInAnOutageKeepsTheClusterUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "file")
		stop := keepSyncing(func() *Engine { _, e := c.leading(); return e })
		for range 2 {
			for _, n := range c.nodes {
				require.NoError(t, n.stop())
				require.NoError(t, n.start())
				c.awaitMembers("A B C")
				require.NoError(t, trySync(c.transferTo(n).Engine, time.Now().String(), "content"))
			}
		}
		for _, n := range c.nodes {
			n.losePower()
		}
		c.startAll()
		_, f := c.leader()
		names := stop()
		requireAll(f, names)

		c.bucketDown.Store(false)
		f.mustFlush()
		reader := newHost(t, c.bucket, remote, readOnly)
		reader.start()
		requireAll(reader, names)
	})
}

func TestAClusterThatWasReleasedIsReadOnlyUntilItsBucketIsBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "file")
		c.bucketDown.Store(false)
		for _, n := range c.nodes {
			require.NoError(t, n.stop())
		}
		c.bucketDown.Store(true)
		c.startAll()
		_, f := c.leader()
		requireAll(f, []string{"file"})
		require.ErrorIs(t, trySync(f.Engine, "early", "early"), ErrReadOnly)

		c.bucketDown.Store(false)
		time.Sleep(10 * time.Second)
		require.NoError(t, trySync(f.Engine, "late", "late"))
		c.bucketDown.Store(true)
		require.NoError(t, trySync(c.transferTo(c.followers()[0]).Engine, "later", "later"))
	})
}

func TestALinkedDiskIsReadButNotWrittenBackWhileTheStoreIsReadOnly(t *testing.T) {
	origin := newMemoryOrigin(map[string]string{"object": "content"})
	f := newLinked(t, origin, remote)
	require.NoError(t, put(f.s, "pending", "pending").Close())
	f.mustFlush()
	f.halt(0)
	f.place = f.place.copied()
	f.adjust = append(f.adjust, takeOver)
	f.link.fail(errUnplugged)
	f.start()
	require.Equal(t, "content", contentOf(f.fixture, "a", "object"))
	require.Error(t, f.WriteBack(t.Context(), "a"))
	require.NotContains(t, origin.contents(), "pending")
}
