package engine

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends/dir"
)

// startFailure returns why a host that has not started does not.
func (f *fixture) startFailure(adjust ...func(*Options)) error {
	opts := f.options()
	for _, adjust := range adjust {
		adjust(&opts)
	}
	e, err := Open("data", opts)
	if err == nil {
		_ = e.Close()
	}
	return err
}

// timeToStart needs a fake clock.
func (f *fixture) timeToStart() time.Duration {
	began := time.Now()
	f.start()
	return time.Since(began)
}

func TestACopyOfARunningServersDirectoryIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, inBackground)
		require.NoError(t, f.create("a").Close())
		synced(f, "before", "x")
		require.ErrorContains(t, f.cloneTo(f.place.copied(), asking).startFailure(), "is a copy of a data directory")

		clone := f.cloneTo(f.place.rebooted(), asking)
		require.ErrorContains(t, clone.startFailure(), "is running on the bucket, and this one would fence it")
		require.ErrorContains(
			t,
			clone.startFailure(takeOver),
			"is running on",
			"--take-over may stay on a command line",
		)
		synced(f, "after", "x")
		f.mustFlush()
		require.Empty(t, f.link.list("QUESTION"))
	})
}

func TestACopyIsToldFromItsOriginalOnARealFileSystem(t *testing.T) {
	home := t.TempDir()
	data, copied := filepath.Join(home, "data"), filepath.Join(home, "copy")
	opts := Options{Bucket: must(dir.Open(t.TempDir())), background: noBackground, TakeOverWait: time.Hour}
	require.NoError(t, must(Open(data, opts)).Close()) // With no background work, it does not release the store.
	require.NoError(t, exec.Command("cp", "-a", data, copied).Run())
	require.ErrorContains(t, second(Open(copied, opts)), "is a copy of a data directory")

	require.NoError(t, os.Rename(data, data+"-renamed"))
	require.NoError(t, must(Open(data+"-renamed", opts)).Close())
}

func TestOnlyARebootOrASilentOwnerMakesAStartWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, inBackground, asking)
		require.NoError(t, f.create("a").Close())
		f.halt(0)
		require.Zero(t, f.timeToStart(), "after a crash")

		synced(f, "file", "content")
		f.halt(0)
		f.place = f.place.rebooted()
		require.InDelta(t, DefaultTakeOverWait, f.timeToStart(), float64(time.Second), "after a power cut")
		require.Equal(t, "content", contentOf(f, "a", "file"))

		require.NoError(t, f.Close())
		f.place = f.place.rebooted()
		require.Zero(t, f.timeToStart(), "after a stop and a reboot")

		require.NoError(t, f.Close())
		moved := f.cloneTo(f.place.copied(), inBackground, asking)
		require.Zero(t, moved.timeToStart(), "after a stop and a move")
		require.NoError(t, moved.Close())
		require.ErrorContains(t, f.startFailure(), "has taken over")

		heir := newHost(t, f.link.memoryBucket, remote, inBackground, asking, takeOver)
		require.Zero(t, heir.timeToStart(), "to take over a store that was stopped")
		heir.halt(0)
		next := newHost(t, f.link.memoryBucket, remote, asking, takeOver)
		require.InDelta(
			t,
			DefaultTakeOverWait,
			next.timeToStart(),
			float64(time.Second),
			"to take over from a dead server",
		)
		require.Equal(t, "content", contentOf(next, "a", "file"))
	})
}

func TestABackupThatIsMerelyBehindCatchesUpFromTheBucket(t *testing.T) {
	for name, where := range map[string]place{"a snapshot": place{}.rebooted(), "a copy": place{}.copied()} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, remote)
			require.NoError(t, f.create("a").Close())
			synced(f, "old", "old")
			backup := f.cloneTo(where, takeOver)
			for range 3 {
				f.crash()
			}
			synced(f, "new", noise(1, 300_000))
			f.gc()
			lastEpoch := f.store.Position().Epoch
			f.halt(0)

			reader := backup.cloneTo(where, readOnly)
			reader.start()
			require.ErrorIs(t, second(reader.files("a").Resolve("new")), ErrNotFound, "it shows the backup itself")

			backup.start()
			require.Greater(t, backup.store.Position().Epoch, lastEpoch, "addresses must stay unique")
			synced(backup, "later", noise(2, 900_000))
			backup.gc()
			backup.crash()
			for _, g := range []*fixture{backup, f.beside(readOnly)} {
				require.Equal(t, "old", contentOf(g, "a", "old"))
				require.Equal(t, noise(1, 300_000), contentOf(g, "a", "new"))
				require.Equal(t, noise(2, 900_000), contentOf(g, "a", "later"))
				require.Empty(t, g.damage())
			}
		})
	}
}

func TestADirectoryThatHasDivergedStopsAndCanBeExported(t *testing.T) {
	for name, size := range map[string]int{"shorter than the bucket": 10, "longer than the bucket": 900_000} {
		t.Run(name, func(t *testing.T) {
			original := newFixture(t, remote)
			require.NoError(t, original.create("a").Close())
			original.mustFlush()
			snapshot := original.cloneTo(original.place.rebooted())
			synced(original, "mine", noise(1, size))
			original.halt(0)
			snapshot.start()
			synced(snapshot, "theirs", noise(2, 100_000))
			snapshot.mustFlush()
			snapshot.halt(0)

			head := original.link.head()
			for _, again := range []*fixture{original, original.cloneTo(original.place.copied(), takeOver)} {
				err := again.startFailure()
				require.ErrorIs(t, err, ErrFenced)
				require.ErrorContains(t, err, "has diverged from the bucket")
				require.ErrorContains(t, err, "start it with --read-only")
			}
			require.Equal(t, head, original.link.head())
			original.adjust = append(original.adjust, readOnly)
			original.start()
			require.Equal(t, noise(1, size), contentOf(original, "a", "mine"))
		})
	}
}

func TestACloneOfARunningProcessIsFencedAndKeepsItsWrites(t *testing.T) {
	f := newFixture(t, remote)
	require.NoError(t, f.create("a").Close())
	synced(f, "mine", "content")
	// The clone has flushed under this very token.
	twin := f.store.NewBucketView()
	require.NoError(t, twin.Load(t.Context()))
	head, _ := twin.Head()
	twin.Keep(head.Claim)
	require.NoError(t, twin.RenewSpareHead(t.Context()))

	require.ErrorIs(t, f.Flush(t.Context()), ErrFenced)
	f.halt(0)
	require.ErrorContains(t, f.startFailure(), "pass --read-only to copy out")
}

func TestAServerOnAnOldCopyOfItsBucketLeavesATenantsNewerBucketAlone(t *testing.T) {
	for name, bucketName := range map[string]string{
		"put back in its place": "the bucket", "somewhere else": "the copy",
	} {
		t.Run(name, func(t *testing.T) {
			var w world
			f := newFixture(t, remote, w.reachable)
			acme := f.housed("acme", "first")
			require.NoError(t, acme.Flush(t.Context()))
			old := f.link.clone()
			for _, content := range []string{"second", "third"} {
				put(f.filesAs(acme, "a"), "file", content)
				require.NoError(t, acme.Flush(t.Context()))
			}
			head := w.link("acme").head()

			stale := newHost(t, old, remote, w.reachable, takeOver, func(o *Options) { o.BucketName = bucketName })
			stale.start()
			tenant := must(stale.In("acme"))
			must(tenant.Create(t.Context(), "b", CreateOptions{}))
			require.ErrorContains(t, tenant.Flush(t.Context()), "the server's bucket must be an old copy")
			_, _ = stale.GC(t.Context(), GCOptions{})
			require.Equal(t, head, w.link("acme").head())
		})
	}
}

func TestAJournalThatHasLostItsFilesIsNotTakenForABackup(t *testing.T) {
	for name, kept := range map[string]int{"all of them": 0, "the last ones": 1} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, remote)
			put(f.create("a"), "flushed", noise(1, 300_000))
			f.mustFlush()
			synced(f, "unflushed", "content")
			require.NoError(t, f.Close())
			for _, segment := range slices.Sorted(slices.Values(must(f.mem.List("data/journal"))))[kept:] {
				require.NoError(t, f.mem.Remove("data/journal/"+segment))
			}
			require.ErrorContains(t, f.startFailure(), "data/journal has lost files")
			f.adjust = append(f.adjust, salvage)
			f.start()
			require.Equal(t, noise(1, 300_000), contentOf(f, "a", "flushed"))
		})
	}
}

func TestACopyOfAServerWithNoBucketLeavesItsTenantsBucketsAlone(t *testing.T) {
	var w world
	f := newFixture(t, w.reachable, inBackground)
	require.NoError(t, f.housed("acme", "first").Flush(t.Context()))
	copyOf := func() *fixture {
		other := newHost(t, f.link.clone(), w.reachable)
		other.mem, other.place = cloneFS(f.mem), f.place.copied()
		return other
	}
	require.ErrorContains(t, copyOf().startFailure(), `the bucket of tenant "acme" lacks`)
	require.NoError(t, copyOf().startFailure(takeOver))

	require.NoError(t, f.Close())
	backup := copyOf()
	f.start()
	acme := must(f.In("acme"))
	put(f.filesAs(acme, "a"), "file", "second")
	require.NoError(t, acme.Flush(t.Context()))
	head := w.link("acme").head()
	backup.start()
	acme = must(backup.In("acme"))
	put(backup.filesAs(acme, "a"), "file", "third")
	require.ErrorContains(t, acme.Flush(t.Context()), "must be an old copy")
	require.Equal(t, head, w.link("acme").head())
}

func TestABackupCopiedOverItsDataDirectoryIsRefused(t *testing.T) {
	home := t.TempDir()
	data, backup := filepath.Join(home, "data"), filepath.Join(home, "backup")
	copyOver := func(from, to string) { require.NoError(t, exec.Command("cp", "-a", from+"/.", to).Run()) }
	run := func(dir string, opts Options) { require.NoError(t, must(Open(dir, opts)).Close()) }
	run(data, Options{})
	copyOver(data, backup)
	run(data, Options{})
	copyOver(backup, data)
	require.ErrorContains(t, second(Open(data, Options{})), "restore the backup into an empty directory")
	run(data, Options{Salvage: true})
	run(data, Options{})

	copyOver(data, backup) // A newer backup may replace an older one in this way.
	run(backup, Options{})
}

func TestAnOldCopyOfTheBucketIsRefusedUnderAnotherName(t *testing.T) {
	f := newFixture(t, remote)
	require.NoError(t, f.create("a").Close())
	f.mustFlush()
	old := f.link.clone()
	synced(f, "later", "x")
	f.mustFlush()
	f.halt(0)
	in := func(b *memoryBucket) func(*Options) {
		return func(o *Options) { o.Bucket, o.BucketName = &link{memoryBucket: b}, "the copy" }
	}
	before := old.head()
	require.ErrorContains(
		t,
		f.startFailure(in(old)),
		"the copy is an old copy of this data directory's bucket, the bucket",
	)
	require.Equal(t, before, old.head())
	require.NoError(t, f.cloneTo(f.place, in(f.link.clone())).startFailure(), "a whole copy is a move")
	require.NoError(t, f.startFailure(in(old), salvage))
}
