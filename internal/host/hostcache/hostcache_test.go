package hostcache

import (
	"bytes"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/errs"
)

func TestACacheWithNoFolderNeedsNoClosing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // This fails if a goroutine is left.
		f := &fixture{t: t, Cache: must(Open(Options{Memory: 1 << 20}))}
		f.fill(0, 0, 100, MaxPiece)
		require.Equal(t, 15, f.hits(0, 85, 15, MaxPiece))
		require.Zero(t, f.hits(0, 0, 85, MaxPiece))
	})
}

func TestRangesThatNoPieceCouldHoldAreIgnored(t *testing.T) {
	f := newFixture(t, Options{}).open()
	s := f.space(0)
	for offset, n := range map[int64]int{-1: 10, 0: MaxPiece + 1, math.MaxInt64 - 5: 10} {
		s.Put(offset, make([]byte, n))
		require.False(t, s.Has(offset, 1))
		require.False(t, s.ReadAt(make([]byte, n), offset))
	}
	f.put(0, 0, 10)
	require.False(t, s.Has(0, 1<<32+1))
	require.False(t, s.Has(5, -1))
	require.True(t, s.Has(99, 0))
}

func TestAClosedCacheMisses(t *testing.T) {
	withCache(t, Options{}, func(t *testing.T, f *fixture) {
		f.fill(0, 0, 1, 10)
		require.NoError(t, f.Close())
		f.put(0, 10, 10)
		require.Zero(t, f.hits(0, 0, 2, 10))
	})
}

func TestOpenNamesWhatIsWrongWithItsOptions(t *testing.T) {
	_, err := Open(Options{Size: -1})
	require.ErrorIs(t, err, errs.ErrInvalid)

	file := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	_, err = Open(Options{Dir: file})
	require.ErrorContains(t, err, file+": not a directory")

	linked := t.TempDir()
	require.NoError(t, os.Symlink(t.TempDir(), filepath.Join(linked, folderName)))
	_, err = Open(Options{Dir: linked})
	require.ErrorContains(t, err, folderName)

	if os.Geteuid() == 0 {
		foreign := filepath.Join(t.TempDir(), folderName)
		require.NoError(t, os.Mkdir(foreign, 0o700))
		require.NoError(t, os.Chown(foreign, 1234, 1234))
		_, err = Open(Options{Dir: filepath.Dir(foreign)})
		require.ErrorContains(t, err, "belongs to another user")
	}
}

func TestTheFilesArePrivateAndHoldNoPlainText(t *testing.T) {
	f := newFixture(t, Options{Dir: filepath.Join(t.TempDir(), "new")}).open()
	key, text := []byte("a key that must stay in memory"), bytes.Repeat([]byte("plain text"), 100)
	f.Space(Scope{1}, key).Put(0, text)
	require.NoError(t, f.Close())
	require.EqualValues(t, 0o700, modeOf(f.opts.Dir))
	require.Len(t, f.files(), 2)
	for _, path := range f.files() {
		require.EqualValues(t, 0o600, modeOf(path))
		require.NotContains(t, string(must(os.ReadFile(path))), "plain text")
		require.NotContains(t, string(must(os.ReadFile(path))), string(key))
	}

	pieces := filepath.Join(f.opts.Dir, folderName)
	require.NoError(t, os.Chmod(pieces, 0o755))
	f.open()
	require.EqualValues(t, 0o700, modeOf(pieces))
}

func TestOnlyItsOwnScopeAndKeyReadAPiece(t *testing.T) {
	for key, scope := range map[string]Scope{"": {1}, "another": {1}, "key": {3}} {
		withCache(t, Options{}, func(t *testing.T, f *fixture) {
			f.put(1, 0, 100)
			for range 2 { // From memory, and then from disk.
				require.True(t, f.read(1, 0, 100))
				other := f.Space(scope, []byte(key))
				require.False(t, other.Has(0, 100))
				other.id = f.space(1).id // Not even a collision of ids may help.
				require.False(t, other.ReadAt(make([]byte, 100), 0))
				f.restart()
			}
		})
	}
}

func TestRestartsLeaveNoShortSegments(t *testing.T) {
	withCache(t, Options{}, func(t *testing.T, f *fixture) {
		for i := range 10 {
			f.put(0, int64(i*100), 100)
			f.put(0, 0, 100)
			f.restart()
		}
		require.Equal(t, 10, f.hits(0, 0, 10, 100))
		require.Len(t, f.files(), 2)
		require.Equal(t, 10*sealedSize(100), must(os.Stat(f.files()[0])).Size(), "a piece is written only once")
	})
}

func TestASuccessorWorksFromMemoryUntilItGetsTheFolder(t *testing.T) {
	withCache(t, Options{}, func(t *testing.T, old *fixture) {
		old.fill(0, 0, 5, 1000)
		successor := newFixture(t, old.opts).open()
		successor.fill(1, 0, 5, 1000)
		require.Equal(t, 5, successor.hits(1, 0, 5, 1000))
		require.Zero(t, successor.hits(0, 0, 5, 1000))

		old.put(0, 5000, 1000)
		require.NoError(t, old.Close())
		tick()
		require.Equal(t, 6, successor.hits(0, 0, 6, 1000))
		successor.restart()
		require.Equal(t, 5, successor.hits(1, 0, 5, 1000))
	})
}

func TestWhatIsReadOftenOutlastsAScan(t *testing.T) {
	const size, hot, scanned = 16 << 10, 32, 768 // The scan is three times the cache.
	// between is how many scanned pieces follow each hot one when it is put, and so share its segment.
	run := func(t *testing.T, f *fixture, between int) {
		for i := range hot {
			f.fill(0, i, 1, size)
			for range 6 {
				require.True(t, f.read(0, int64(i*size), size))
			}
			f.fill(2, i*between, between, size)
		}
		for i := range scanned {
			f.fill(1, i, 1, size)
			require.Equal(t, 4, f.hits(1, 4*i, 4, size/4))
		}
		require.Equal(t, hot, f.hits(0, 0, hot, size))
		require.Less(t, f.hits(1, 0, scanned/2, size), 4, "only those that share a hot segment may stay")

		f.fill(3, 0, 3*scanned, size)
		require.Zero(t, f.hits(0, 0, hot, size), "what is no longer read must go")
	}
	t.Run("in memory", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { run(t, newFixture(t, Options{Memory: 4 << 20}).open(), 0) })
	})
	for name, between := range map[string]int{"in hot segments": 0, "among cold pieces": 3} {
		t.Run(name, func(t *testing.T) {
			opts := Options{Size: 5 << 20, Memory: 512 << 10}
			withCache(t, opts, func(t *testing.T, f *fixture) { run(t, f, between) })
		})
	}
}

func TestACacheThatIsAllHotStillTakesNewPieces(t *testing.T) {
	withCache(t, Options{Size: 2 << 20, Memory: 256 << 10}, func(t *testing.T, f *fixture) {
		for i := range 100 {
			f.fill(0, i, 1, MaxPiece)
			for range 10 {
				f.read(0, int64(i*MaxPiece), MaxPiece)
			}
		}
		f.restart()
		require.Equal(t, 1, f.hits(0, 99, 1, MaxPiece))
		require.LessOrEqual(t, f.sizeOnDisk(), f.opts.Size)
	})
}

func TestSmallerLimitsApplyToWhatIsStored(t *testing.T) {
	withCache(t, Options{Size: 8 << 20}, func(t *testing.T, f *fixture) {
		f.fill(0, 0, 4000, 1000)
		f.opts.Size = 2 << 20
		f.restart()
		require.LessOrEqual(t, f.sizeOnDisk(), f.opts.Size)
		require.Equal(t, 1000, f.hits(0, 3000, 1000, 1000))

		f.opts.Memory = 2 * 500 * indexEntryCost
		f.restart()
		require.Equal(t, 500, f.hits(0, 0, 4000, 1000))
		require.Equal(t, 500, f.hits(0, 3500, 500, 1000))
	})
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // The second one empties the pools.
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestMemoryStaysWithinItsLimit(t *testing.T) {
	const limit = 8 << 20
	for name, shape := range map[string]struct{ count, size, capacity int }{
		"tiny pieces": {120_000, 10, 10}, "large pieces": {300, MaxPiece, MaxPiece}, "spare capacity": {3000, 10, 8192},
	} {
		t.Run(name, func(t *testing.T) {
			before := liveHeap()
			withCache(t, Options{Memory: limit}, func(t *testing.T, f *fixture) {
				s := f.space(0)
				for i := range shape.count {
					s.Put(int64(i*shape.size), make([]byte, shape.size, shape.capacity))
					if i%100 == 0 {
						synctest.Wait()
					}
				}
				tick()
				require.LessOrEqual(t, liveHeap()-before, int64(limit))
				require.True(t, s.Has(int64((shape.count-1)*shape.size), 1))
			})
		})
	}
}
