package engine

import (
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/filesys"
)

const mebibyte = 1 << 20

func TestSharedDataIsCountedOnceAndDiesWithItsLastUser(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	original := put(s, "original", strings.Repeat("x", mebibyte))
	require.EqualValues(t, mebibyte, must(put(s, "copy", "").CopyFrom(original, 0, 0, 2*mebibyte)))
	must(f.Branch(t.Context(), Ref{Disk: "a"}, "b"))
	require.InDelta(t, mebibyte, f.liveBytes(), 1000)

	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{Force: true, Purge: true}))
	require.NoError(t, f.files("b").Unlink(Root, "original"))
	require.NoError(t, put(f.files("b"), "copy", "").Punch(4096, mebibyte))
	require.InDelta(t, 4096, f.liveBytes(), 1000)
}

func TestALargeDeleteDrainsAcrossRestarts(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	for i := range 9000 {
		must(s.Make(Root, fmt.Sprintf("%0250d", i), Spec{Mode: syscall.S_IFLNK, Target: strings.Repeat("t", 500)}))
	}
	before := f.liveBytes()
	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{Force: true, Purge: true}))
	require.NoError(t, f.store.Commit())
	left := must(f.Status(t.Context())).LiveBytes
	require.True(t, 0 < left && left < before, "one commit does a bounded share: %d of %d", left, before)
	f.crash()
	require.Zero(t, f.liveBytes())
}

func TestAnOpenUnlinkedFileWorksAndGoesAfterACrash(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	file := put(s, "file", strings.Repeat("x", mebibyte))
	require.NoError(t, s.Unlink(Root, "file"))
	must(file.WriteAt([]byte("y"), 0))
	require.Zero(t, must(file.Stat()).Links)
	require.Greater(t, f.liveBytes(), int64(mebibyte))
	require.Equal(t, "yx", must(readAll(file))[:2])
	f.crash()
	require.Less(t, f.liveBytes(), int64(1000))
}

func TestSmallAppendsAreCoalesced(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	log, line := put(s, "log", ""), strings.Repeat("x", 99)+"\n"
	for range 3277 { // just past ten chunks
		require.NoError(t, log.Write([]byte(line), 0, WriteOptions{Append: true}))
	}
	ino, extents := must(log.Stat()).Ino, 0
	require.NoError(t, s.session.ReadTree(func(v filesys.View) error {
		return v.Extents(ino, 0, MaxDiskSize, func(filesys.Extent) bool { extents++; return true })
	}))
	require.Equal(t, 11, extents)
	require.Equal(t, strings.Repeat(line, 3277), get(s, "log"))
}

func TestAFilesDiskKeepsToItsSize(t *testing.T) {
	f := newFixture(t)
	file := put(f.create("a"), "file", strings.Repeat("x", 1000))
	require.ErrorIs(t, second(f.Resize(t.Context(), "a", 999, ResizeOptions{})), ErrInvalid)
	must(f.Resize(t.Context(), "a", 1500, ResizeOptions{}))
	before := f.store.Position()
	require.ErrorIs(t, second(file.WriteAt(make([]byte, 501), 1000)), ErrNoSpace)
	require.Equal(t, before, f.store.Position(), "a refused write takes no space")
	must(file.WriteAt(make([]byte, 1500), 0))
}

// fullFile is on a host disk that allocates nothing more.
type fullFile struct {
	vfs.File
	full *atomic.Bool
}

func (f fullFile) Preallocate(offset, n int64) error {
	if f.full.Load() {
		return syscall.ENOSPC
	}
	return f.File.Preallocate(offset, n)
}

func TestAFullHostRefusesWritesButNotDeletes(t *testing.T) {
	f := newFixture(t)
	var full atomic.Bool
	f.wrap = func(file vfs.File) vfs.File { return fullFile{file, &full} }
	f.restart()
	s := f.create("a")
	file := put(s, "kept", "synced")
	put(s, "junk", "junk")
	f.checkpoint("a@c")

	full.Store(true)
	var err error
	for err == nil {
		_, err = file.WriteAt(make([]byte, 10_000), 6)
	}
	require.ErrorIs(t, err, ErrNoSpace)
	for err = nil; err == nil; { // changes that free nothing must not use up what deletes need
		_, err = file.SetAttr(AttrChange{Size: new(int64(mebibyte))})
	}
	require.ErrorIs(t, err, ErrNoSpace)
	require.NoError(t, s.Unlink(Root, "junk"))
	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a", Checkpoint: "c"}, RemoveOptions{}))
	require.NoError(t, s.Sync())
	require.Empty(t, f.damage())

	full.Store(false)
	must(file.WriteAt(make([]byte, 10_000), 6))
	f.crash()
	require.Equal(t, "synced", get(f.files("a"), "kept")[:6])
	require.ErrorIs(t, second(f.files("a").Resolve("junk")), ErrNotFound)
}
