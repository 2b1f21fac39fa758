package engine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

// punchingFS is a simulated file system that has holes. A power cut may undo any part of one that was not synced.
type punchingFS struct {
	vfs.FS
	punched func()
}

func (p punchingFS) PunchHole(f vfs.File, hole journal.Hole) error {
	p.punched()
	return second(f.WriteAt(make([]byte, hole.Len), hole.Offset))
}

func punching(o *Options) { o.fs = punchingFS{o.fs, func() {}} }

const (
	stripes   = 64
	stripe    = 32 << 10
	deadBytes = stripes / 4 * 3 * stripe
)

// stripedFile leaves the file of the disk "a" in segments that are a quarter live, and returns its content.
func (f *fixture) stripedFile() string {
	content := []byte(noise(1, stripes*stripe))
	file := put(f.create("a"), "file", string(content))
	f.makeCold()
	for at := 0; at < len(content); at += 4 * stripe {
		require.NoError(f.t, file.Punch(int64(at), 3*stripe))
		clear(content[at:][:3*stripe])
	}
	require.NoError(f.t, file.Close())
	f.mustFlush()
	return string(content)
}

func TestCleaningPunchesOutDeadRunsAndCopiesNothing(t *testing.T) {
	f := newFixture(t, punching)
	content := f.stripedFile()
	before := f.status()
	require.NoError(t, f.store.Clean(t.Context()))
	require.Less(t, f.link.size("packs/"), int64(2*stripe))
	require.Less(t, f.status().StoredBytes, before.StoredBytes-deadBytes*9/10)
	require.Less(t, f.status().DeadBytes, before.DeadBytes/4)
	require.Empty(t, f.segmentsWith(noise(1, stripes*stripe)[9*stripe:][:100]))

	stored := f.status().StoredBytes
	f.halt(0)
	require.NoError(t, f.mem.RemoveAll("data/index"))
	f.start()
	require.InEpsilon(t, stored, f.status().StoredBytes, 0.01)
	require.True(t, content == get(f.files("a"), "file"))
	require.Empty(t, f.damage())
}

func TestAFileSystemWithNoHolesHasItsSparseSegmentsPacked(t *testing.T) {
	f := newFixture(t)
	content := f.stripedFile()
	require.NoError(t, f.store.Clean(t.Context()))
	f.store.DropCaches()
	require.Less(t, f.journalBytes(), mebibyte/2)
	require.True(t, content == get(f.files("a"), "file"))
}

func TestPunchingSurvivesAPowerCutAtEachStep(t *testing.T) {
	type cut struct {
		disk   *vfs.MemFS
		folder *memoryBucket
	}
	var mu sync.Mutex
	var cuts []cut
	var armed bool
	f := newHost(t, newMemoryBucket())
	f.adjust = append(f.adjust, func(o *Options) {
		o.fs = errorfs.Wrap(o.fs, errorfs.InjectorFunc(func(op errorfs.Op) error {
			mu.Lock()
			defer mu.Unlock()
			if armed && strings.HasSuffix(op.Path, ".seg") && op.Kind.ReadOrWrite() == errorfs.OpIsWrite {
				disk := f.mem.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: len(cuts) % 3 * 50, RNG: testRand()})
				cuts = append(cuts, cut{disk, f.link.clone()})
			}
			return nil
		}))
	}, punching)
	f.start()
	content := f.stripedFile()
	arm := func(on bool) { mu.Lock(); armed = on; mu.Unlock() }
	arm(true)
	require.NoError(t, f.store.Clean(t.Context()))
	arm(false)

	require.Greater(t, len(cuts), 30)
	for i, c := range cuts {
		again := newHost(t, c.folder, punching)
		again.mem, again.place = smallHost(c.disk), f.place
		if i%2 == 0 {
			require.NoError(t, again.mem.RemoveAll("data/index"))
		}
		again.start()
		require.True(t, content == get(again.files("a"), "file"))
		require.Empty(t, again.damage())
		require.NoError(t, again.store.Clean(t.Context()))
		require.Less(t, again.status().StoredBytes, int64(mebibyte))
		require.NoError(t, again.Close())
	}
}

func TestAReadThatAPunchOvertakesStartsAgain(t *testing.T) {
	var overtake func()
	f := newFixture(t, func(o *Options) {
		o.fs = errorfs.Wrap(o.fs, errorfs.InjectorFunc(func(op errorfs.Op) error {
			if strings.HasSuffix(op.Path, ".seg") && op.Kind == errorfs.OpFileReadAt && overtake != nil {
				var other sync.WaitGroup
				work := overtake
				overtake = nil
				other.Go(work)
				other.Wait()
			}
			return nil
		}))
	}, punching)
	file := put(f.create("a"), "file", noise(1, mebibyte))
	f.makeCold()
	must(file.ReadAt(make([]byte, 1), 0)) // This loads the tree, which is read under a lock.
	overtake = func() {
		must(file.WriteAt([]byte(noise(2, 3*stripe)), 9*stripe))
		f.mustFlush()
		require.NoError(t, f.store.Clean(t.Context()))
		require.Empty(t, f.segmentsWith(noise(1, mebibyte)[10*stripe:][:100]))
	}
	got := make([]byte, 4096)
	must(file.ReadAt(got, 10*stripe))
	require.Nil(t, overtake)
	require.True(t, string(got) == noise(2, 3*stripe)[stripe:][:4096])
}

func TestAPunchedJournalStillRefillsALostFolder(t *testing.T) {
	f := newFixture(t, punching, func(o *Options) { o.CacheSize = 1 << 30 })
	content := []byte(noise(1, mebibyte))
	s := f.create("a")
	file := put(s, "file", "")
	for at := 0; at < len(content); at += stripe {
		must(file.WriteAt(content[at:][:stripe], int64(at)))
		save(f.create(fmt.Sprint("disk-", at)), "junk", "kept")
		save(s, "junk", noise(byte(at/stripe), stripe))
		f.mustFlush()
	}
	before := f.status().StoredBytes
	require.NoError(t, f.store.Clean(t.Context()))
	require.Less(t, f.status().StoredBytes, before*3/4)
	require.NoError(t, f.Close())
	for _, key := range f.keys() {
		f.link.remove(key)
	}
	f.adjust = append(f.adjust, salvage)
	f.start()
	require.True(t, string(content) == get(f.files("a"), "file"))
	require.Empty(t, f.damage())
}

// segmentSpace returns the host's space that the segments in a folder take.
func segmentSpace(dir string) (total int64) {
	for _, path := range must(filepath.Glob(dir + "/*.seg")) {
		total += must(os.Stat(path)).Sys().(*syscall.Stat_t).Blocks * 512
	}
	return total
}

func TestARealFileSystemGetsItsSpaceBackAndHardLinkedCopiesStayWhole(t *testing.T) {
	for _, linked := range []bool{false, true} {
		dir, copies := t.TempDir(), t.TempDir()
		probe := must(os.Create(copies + "/probe"))
		err := syscall.Fallocate(int(probe.Fd()), 3, 0, 4096)
		require.NoError(t, probe.Close())
		if errors.Is(err, errors.ErrUnsupported) {
			t.Skip("the temporary folder's file system has no holes")
		}
		f := &fixture{t: t, Engine: must(Open(dir, Options{segmentSize: 128 << 10, background: noBackground}))}
		content := f.stripedFile()
		originals := map[string][]byte{}
		for _, path := range must(filepath.Glob(dir + "/journal/*.seg"))[:stripes/4] {
			if name := filepath.Join(copies, filepath.Base(path)); linked {
				require.NoError(t, os.Link(path, name))
				originals[name] = must(os.ReadFile(path))
			}
		}
		before := segmentSpace(dir + "/journal")
		require.NoError(t, f.store.Clean(t.Context()))
		f.store.DropCaches()
		require.Less(t, segmentSpace(dir+"/journal"), before-deadBytes*9/10)
		require.Equal(t, !linked, f.store.Probe().Packs().ResidentBytes() > mebibyte/2)
		for name, original := range originals {
			require.True(t, string(original) == string(must(os.ReadFile(name))))
		}
		require.True(t, content == get(f.files("a"), "file"))
		require.Empty(t, f.damage())
		require.NoError(t, f.Close())
	}
}
