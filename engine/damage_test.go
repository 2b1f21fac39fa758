package engine

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store"
)

// rewrite passes each file of a directory to change, which edits it in place.
func (f *fixture) rewrite(dir string, change func(name string, content []byte)) {
	for _, name := range must(f.mem.List(dir)) {
		if must(f.mem.Stat(dir + "/" + name)).IsDir() {
			continue
		}
		file := must(f.mem.OpenReadWrite(dir+"/"+name, vfs.WriteCategoryUnspecified))
		content := must(io.ReadAll(file))
		change(name, content)
		must(file.WriteAt(content, 0))
		require.NoError(f.t, file.Close())
	}
}

// flipNeedle damages the last place in each segment where "needle" appears.
func (f *fixture) flipNeedle() {
	f.rewrite("data/journal", func(_ string, content []byte) {
		if at := bytes.LastIndex(content, []byte("needle")); at >= 0 {
			content[at] ^= 1
		}
	})
}

func TestAFlippedBitFailsItsReadAndCheckNamesTheFile(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	must(s.Make(Root, "dir", Spec{Mode: syscall.S_IFDIR}))
	hit := put(s, "dir/hit", strings.Repeat("x", 20_000)+"needle"+strings.Repeat("x", 20_000))
	put(s, "spared", "fine")
	f.checkpoint("a@c")
	f.flipNeedle()

	require.ErrorIs(t, second(readAll(hit)), ErrDamaged)
	must(hit.ReadAt(make([]byte, 10_000), 0))
	require.Equal(t, "fine", get(s, "spared"))
	damage := f.damage()
	require.Len(t, damage, 2)
	for i, ref := range []Ref{{Disk: "a"}, {Disk: "a", Checkpoint: "c"}} {
		require.Equal(t, ref, damage[i].Ref)
		require.Equal(t, "dir/hit", damage[i].Path)
		require.True(
			t,
			damage[i].Offset <= 20_000 && 20_000 < damage[i].Offset+damage[i].Length && damage[i].Length <= 4096,
		)
	}

	require.NoError(t, s.Unlink(must(s.Resolve("dir")).Ino, "hit"))
	require.NoError(t, hit.Close())
	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a", Checkpoint: "c"}, RemoveOptions{Purge: true}))
	require.Empty(t, f.damage())
}

func TestDamagedDataInTheReplayedTailCostsOnlyThatData(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	put(s, "hit", "needle")
	require.NoError(t, put(s, "later", "fine").Sync())
	f.halt(100)
	f.flipNeedle()
	f.start()
	require.Equal(t, "fine", get(f.files("a"), "later"))
	require.Equal(t, "hit", f.damage()[0].Path)
}

func TestADamagedOpIsRefusedUntilSalvaged(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	put(s, "earlier", "fine")
	put(s, "needle", "")
	require.NoError(t, put(s, "later", "dropped").Sync())
	f.halt(100)
	f.flipNeedle()
	for range 2 {
		_, err := Open("data", f.options())
		require.ErrorIs(t, err, ErrDamaged)
		require.ErrorContains(t, err, "drop the last 5 changes")
	}

	opts := f.options()
	opts.Salvage = true
	f.Engine = must(Open("data", opts))
	f.crash()
	require.Equal(t, EndedCrash, f.report("a").LastSession.Ended)
	require.Equal(t, "fine", get(f.files("a"), "earlier"))
	require.Len(t, must(f.files("a").ReadDir(Root, 0, 10)), 1)
	require.Empty(t, f.damage())
}

func TestADamagedNodeSparesOtherDisksAndCanBeRemoved(t *testing.T) {
	f := newFixture(t)
	require.NoError(t, put(f.create("a"), "needle", "lost").Close())
	put(f.create("b"), "file", "fine")
	f.restart()
	f.flipNeedle()
	require.ErrorIs(t, second(f.files("a").Resolve("needle")), ErrDamaged)
	require.Equal(t, "fine", get(f.files("b"), "file"))
	require.Equal(t, Ref{Disk: "a"}, f.damage()[0].Ref)

	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{Force: true, Purge: true}))
	require.Contains(t, f.damage()[0].Problem, "move data/index aside")
	require.NoError(t, f.Close())
	require.NoError(t, f.mem.RemoveAll("data/index"))
	f.start()
	require.Empty(t, f.damage())
}

func TestADamagedIndexIsRebuilt(t *testing.T) {
	for _, kind := range []string{".sst", "MANIFEST", "OPTIONS"} {
		f := newFixture(t)
		put(f.create("a"), "file", "fine")
		f.checkpoint("a@c")
		require.NoError(t, f.Close())
		f.rewrite("data/index", func(name string, content []byte) {
			for i := 10; i < len(content) && strings.Contains(name, kind); i += 50 {
				content[i] ^= 1
			}
		})
		f.start()
		require.Equal(t, "fine", get(f.files("a@c"), "file"), kind)
		require.Empty(t, f.damage())
	}
}

func TestANewerOrMissingStoreIsRefusedByName(t *testing.T) {
	f := newFixture(t)
	f.create("a")
	require.NoError(t, f.Close())
	setVersion := func(from, to int) {
		f.rewrite("data", func(_ string, content []byte) {
			copy(
				content,
				bytes.Replace(content, fmt.Appendf(nil, `"version":%d`, from), fmt.Appendf(nil, `"version":%d`, to), 1),
			)
		})
	}
	setVersion(1, 3)
	require.ErrorContains(t, second(Open("data", f.options())), "data/store.json has format version 3")
	setVersion(3, 1)
	require.NoError(t, f.mem.Rename("data/journal", "elsewhere"))
	require.ErrorContains(t, second(Open("data", f.options())), "the journal ends before")
}

// forgetfulFile does what Linux does after a failed fsync: it still reads back what was written,
// but never stores it unless it is written again.
type forgetfulFile struct {
	vfs.File // the page cache
	platter  *[]byte
	dirty    *[][2]int64
	failing  *atomic.Bool
}

func (f forgetfulFile) WriteAt(p []byte, offset int64) (int, error) {
	*f.dirty = append(*f.dirty, [2]int64{offset, offset + int64(len(p))})
	return f.File.WriteAt(p, offset)
}

func (f forgetfulFile) SyncData() error {
	defer func() { *f.dirty = nil }()
	if f.failing.Swap(false) {
		return syscall.EIO
	}
	for _, span := range *f.dirty {
		must(f.ReadAt((*f.platter)[span[0]:span[1]], span[0]))
	}
	return nil
}

func TestARestartDoesNotTrustWhatAFailedSyncLeftInTheCache(t *testing.T) {
	const segmentSize = 4 << 20
	var failing atomic.Bool
	var dirty [][2]int64
	platter := make([]byte, segmentSize)
	f := &fixture{t: t, mem: smallHost(vfs.NewMem()), link: &link{memoryBucket: newMemoryBucket()}}
	start := func() {
		opts := simulated(
			hookFS{f.mem, func(file vfs.File) vfs.File { return forgetfulFile{file, &platter, &dirty, &failing} }},
			f.link,
		)
		opts.segmentSize = segmentSize
		f.Engine = must(Open("data", opts))
	}
	start()
	file := put(f.create("a"), "file", "at risk")
	failing.Store(true)
	require.ErrorIs(t, file.Sync(), ErrFailed)
	require.ErrorIs(t, file.Sync(), ErrFailed)
	require.ErrorIs(t, f.Close(), ErrFailed)

	start()
	require.Equal(t, "at risk", get(f.files("a"), "file"))
	require.NoError(t, f.Close())
	f.rewrite("data/journal", func(_ string, content []byte) { copy(content, platter) })
	start()
	require.Equal(t, "at risk", get(f.files("a"), "file"))
	require.NoError(t, f.Close())
}

// Whichever byte is hit, the store is refused, or each file is right or says that it is damaged.
func TestNoFlippedBitInTheJournalGoesUnnoticed(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	put(s, "committed", "first")
	require.NoError(t, f.store.Commit())
	require.NoError(t, put(s, "synced", "second").Sync())
	f.checkpoint("a@c")
	end := f.store.Position().Byte
	f.halt(100)
	sound := f.mem

	for at := range end {
		if testing.Short() && at%31 != 0 {
			continue
		}
		f.mem = smallHost(sound.CrashClone(vfs.CrashCloneCfg{}))
		f.rewrite("data/journal", func(name string, content []byte) {
			if name == "0000000000000000.seg" {
				content[at] ^= 1 << (at % 8)
			}
		})
		e, err := Open("data", f.options())
		if errors.Is(err, ErrDamaged) {
			continue
		}
		require.NoError(t, err)
		files := must(e.OpenFiles(t.Context(), Ref{Disk: "a", Checkpoint: "c"}, OpenOptions{}))
		for name, want := range map[string]string{"committed": "first", "synced": "second"} {
			got, err := readWhole(files, must(files.Resolve(name)))
			require.True(
				t,
				errors.Is(err, ErrDamaged) || err == nil && got == want,
				"byte %d: %s is %q, %v",
				at,
				name,
				got,
				err,
			)
		}
		require.NoError(t, e.Close())
	}
}

func TestARebuildStepsOverADamagedCommit(t *testing.T) {
	f := newFixture(t)
	f.create("a")
	names := []string{"needle"}
	for i := range 4 * store.EntriesPerCommit { // so that most commits are partial
		names = append(names, fmt.Sprint("b", i))
	}
	must(f.Branch(t.Context(), Ref{Disk: "a"}, names...))
	require.NoError(t, f.store.Commit())
	f.rewrite("data/journal", func(_ string, content []byte) {
		copy(content, bytes.ReplaceAll(content, []byte("needle"), []byte("noodle")))
	})
	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "b0"}, RemoveOptions{}))
	require.NoError(t, f.store.Commit())
	put(f.files("needle"), "file", "later")
	require.NoError(t, f.Close())

	require.NoError(t, f.mem.RemoveAll("data/index"))
	f.start()
	require.Equal(t, "later", get(f.files("needle"), "file"))
	require.Len(t, must(f.Disks(t.Context())), len(names))
	require.Empty(t, f.damage())
}

func TestSalvageOfADamagedMapSparesOtherDisks(t *testing.T) {
	f := newFixture(t)
	a, b := f.create("a"), f.create("b")
	put(a, "needle", "")
	require.NoError(t, f.store.Commit())
	put(a, "later", "needs the damaged node")
	require.NoError(t, put(b, "file", "precious").Sync())
	f.halt(100)
	f.flipNeedle()
	require.ErrorContains(t, second(Open("data", f.options())), `the last changes to disk "a"`)

	opts := f.options()
	opts.Salvage = true
	f.Engine = must(Open("data", opts))
	f.crash()
	require.Equal(t, "precious", get(f.files("b"), "file"))
}
