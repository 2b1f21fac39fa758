package engine

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRefsAreParsedStrictly(t *testing.T) {
	for _, good := range []string{"a", "a-1@0", strings.Repeat("x", 63)} {
		require.Equal(t, good, must(ParseRef(good)).String())
	}
	for _, bad := range []string{"", "a@", "@c", "A", "-a", "a-", "a_b", "a@b@c", "a\n", strings.Repeat("x", 64)} {
		require.ErrorIs(t, second(ParseRef(bad)), ErrInvalid, "%q", bad)
	}
}

func TestASecondEngineIsRefused(t *testing.T) {
	dir := t.TempDir()
	e := must(Open(dir, Options{}))
	require.ErrorIs(t, second(Open(dir, Options{})), ErrBusy)
	require.NoError(t, e.Close())
	require.NoError(t, must(Open(dir, Options{})).Close())
}

func TestBranchesOutliveEveryAncestor(t *testing.T) {
	f := newFixture(t)
	put(f.create("g0"), "file", "inherited")
	for i := range 5 {
		parent := Ref{Disk: fmt.Sprint("g", i)}
		must(f.Branch(t.Context(), parent, fmt.Sprint("g", i+1)))
		require.NoError(t, f.store.Commit())
		require.NoError(t, f.Remove(t.Context(), parent, RemoveOptions{Force: true}))
	}
	f.crash()
	require.Equal(t, "inherited", get(f.files("g5"), "file"))
	require.Empty(t, f.damage())
	require.Zero(t, must(f.Disk(t.Context(), "g5")).Origin)
}

func TestManyBranchesAreMadeAllOrNone(t *testing.T) {
	f := newFixture(t)
	f.create("a")
	f.create("taken")
	require.ErrorIs(t, second(f.Branch(t.Context(), Ref{Disk: "a"}, "b", "taken")), ErrExists)
	require.ErrorIs(t, second(f.Branch(t.Context(), Ref{Disk: "a"}, "b", "b")), ErrInvalid)
	require.Len(t, must(f.Disks(t.Context())), 2)
	require.Empty(t, must(f.Checkpoints(t.Context(), "a")))
}

func TestTheCatalogIsBoundedByMemory(t *testing.T) {
	f := newFixture(t)
	f.create("a")
	f.catalog.MaxEntries = 2
	f.checkpoint("a@fits")
	require.ErrorIs(t, second(f.Checkpoint(t.Context(), "a", CheckpointOptions{})), ErrTooLarge)
	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a", Checkpoint: "fits"}, RemoveOptions{}))
	f.catalog.MaxEntries = DefaultMemory / memoryPerEntry
}

func TestACheckpointHoldsAPrefixOfConcurrentWrites(t *testing.T) {
	f := newFixture(t)
	log := put(f.create("a"), "log", "")
	var returned atomic.Int64
	var writer sync.WaitGroup
	writer.Go(func() {
		for returned.Load() < 3000 && log.Write([]byte("x"), 0, WriteOptions{Append: true}) == nil {
			returned.Add(1)
		}
	})
	for i := range 30 {
		ref, atLeast := fmt.Sprint("a@c", i), returned.Load()
		f.checkpoint(ref)
		atMost := returned.Load() + 1
		require.NoError(t, f.store.Commit())
		got := get(f.files(ref), "log")
		require.Equal(t, strings.Repeat("x", len(got)), got)
		require.True(t, atLeast <= int64(len(got)) && int64(len(got)) <= atMost)
	}
	writer.Wait()
	require.Empty(t, f.damage())
}

func TestRollbackSavesThePresentAndExpiresWhatChanged(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	kept, changed := put(s, "kept", "same"), put(s, "changed", "old")
	require.ErrorContains(
		t,
		second(f.Rollback(t.Context(), Ref{Disk: "a"}, RollbackOptions{})),
		"no checkpoint marked good",
	)
	must(f.Checkpoint(t.Context(), "a", CheckpointOptions{Name: "good", Good: true}))
	must(changed.WriteAt([]byte("new"), 0))
	added := must(put(s, "added", "").Stat())
	f.checkpoint("a@later")

	done := must(f.Rollback(t.Context(), Ref{Disk: "a"}, RollbackOptions{}))
	require.Equal(t, "good", done.To.Ref.Checkpoint)
	require.Equal(t, "same", must(readAll(kept)))
	require.ErrorIs(t, second(readAll(changed)), ErrStale)
	require.ErrorIs(t, changed.Sync(), ErrStale)
	require.Equal(t, "old", get(s, "changed"))
	f.crash()
	require.Greater(t, must(put(f.files("a"), "next", "").Stat()).Ino, added.Ino)

	must(f.Rollback(t.Context(), done.Saved.Ref, RollbackOptions{}))
	require.Equal(t, "new", get(f.files("a"), "changed"))
}

func TestABlockDiskWithAWriterIsProtected(t *testing.T) {
	f := newFixture(t)
	disk := f.createBlock("b", 64<<40)
	f.checkpoint("b@empty")
	must(disk.WriteAt([]byte("end"), 64<<40-3))
	require.ErrorIs(t, second(disk.WriteAt([]byte("past"), 64<<40-3)), ErrNoSpace)
	require.ErrorIs(t, second(f.Rollback(t.Context(), Ref{Disk: "b", Checkpoint: "empty"}, RollbackOptions{})), ErrBusy)
	require.ErrorIs(t, second(f.Resize(t.Context(), "b", 1<<20, ResizeOptions{})), ErrWouldLose)
	require.ErrorIs(t, second(f.Resize(t.Context(), "b", 1<<20, ResizeOptions{Shrink: true})), ErrBusy)
	require.ErrorIs(t, f.Remove(t.Context(), Ref{Disk: "b"}, RemoveOptions{}), ErrBusy)
	require.ErrorIs(t, f.files("b").Unlink(Root, ImageName), ErrNotPermitted)

	must(f.Rollback(t.Context(), Ref{Disk: "b", Checkpoint: "empty"}, RollbackOptions{Force: true}))
	require.ErrorIs(t, second(disk.WriteAt([]byte("late"), 0)), ErrStale)
	require.ErrorIs(t, disk.Sync(), ErrStale)
}

func TestAFailedOrInterruptedImportLeavesNothing(t *testing.T) {
	f := newFixture(t)
	broken := errors.New("broken archive")
	_, err := f.Create(t.Context(), "a", CreateOptions{Fill: func(s *Files) error {
		put(s, "file", "half")
		require.Empty(t, must(f.Disks(t.Context())))
		return broken
	}})
	require.ErrorIs(t, err, broken)
	require.Zero(t, f.liveBytes())

	_, err = f.Create(t.Context(), "a", CreateOptions{Fill: func(s *Files) error {
		put(s, "file", "half")
		require.NoError(t, f.store.Commit())
		f.crash()
		return nil
	}})
	require.ErrorIs(t, err, ErrClosed)
	require.Zero(t, f.liveBytes())
}

func TestAFrozenSessionOutlivesItsDisk(t *testing.T) {
	f := newFixture(t)
	live := put(f.create("a"), "file", "before")
	frozen := must(f.OpenFiles(t.Context(), Ref{Disk: "a"}, OpenOptions{Frozen: true}))
	must(live.WriteAt([]byte("after!"), 0))
	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{Force: true, Purge: true}))
	require.ErrorIs(t, live.Sync(), ErrStale)
	require.Positive(t, f.liveBytes())
	require.Equal(t, "before", get(frozen, "file"))
	require.NoError(t, frozen.Close())
	require.Zero(t, f.liveBytes())
}

func TestAnExclusiveSessionIsTheOnlyWriter(t *testing.T) {
	f := newFixture(t)
	first, a := f.create("a"), Ref{Disk: "a"}
	require.ErrorIs(t, second(f.OpenFiles(t.Context(), a, OpenOptions{Exclusive: true})), ErrBusy)
	require.NoError(t, first.Close())
	must(f.OpenFiles(t.Context(), a, OpenOptions{Exclusive: true, Holder: "the build"}))
	require.ErrorContains(t, second(f.OpenFiles(t.Context(), a, OpenOptions{})), "in use by the build")
	reader := must(f.OpenFiles(t.Context(), a, OpenOptions{ReadOnly: true}))
	require.ErrorIs(t, second(reader.Make(Root, "x", Spec{})), ErrReadOnly)
}
