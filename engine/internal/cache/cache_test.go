package cache

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
)

var piece = make([]byte, 5000)

func filesOf(t *testing.T, fsys vfs.FS) string {
	names, err := fsys.List("cache")
	require.NoError(t, err)
	slices.Sort(names)
	return strings.Join(names, "")
}

func TestThePieceThatWasReadLongestAgoIsDeletedFirst(t *testing.T) {
	fsys := vfs.NewMem()
	c := Open(fsys, "cache", 2*spaceFor(5000), nil)
	c.Put("a", piece, Plaintext)
	c.Put("b", piece, Plaintext)
	require.True(t, c.ReadAt("a", make([]byte, 10), 4990, Plaintext))
	c.Put("c", piece, Plaintext)
	require.Equal(t, "ac", filesOf(t, fsys))
	require.Equal(t, 2*spaceFor(5000), c.Used())

	c.Put("huge", make([]byte, 100_000), Plaintext)
	require.Equal(t, "ac", filesOf(t, fsys), "a piece that cannot fit evicts nothing")
}

func TestARestartCountsTheFilesThatItFindsAgainstItsLimit(t *testing.T) {
	fsys := vfs.NewMem()
	c := Open(fsys, "cache", 1<<20, nil)
	for _, name := range []string{"a", "b", "c"} {
		c.Put(name, piece, Plaintext)
	}
	c.Close()
	c.Put("d", piece, Plaintext)
	require.Equal(t, "abc", filesOf(t, fsys), "a closed cache neither stores nor evicts")

	c = Open(fsys, "cache", 2*spaceFor(5000), nil)
	c.Close()
	require.Len(t, filesOf(t, fsys), 2)
	require.Equal(t, 2*spaceFor(5000), c.Used())
}

func TestAReadThatAFileCannotFillMisses(t *testing.T) {
	c := Open(vfs.Default, t.TempDir(), 1<<20, nil)
	c.Put("a", piece, Plaintext)
	require.True(t, c.ReadAt("a", make([]byte, 5000), 0, Plaintext))
	require.False(t, c.ReadAt("a", make([]byte, 5000), 1, Plaintext))
	c.Drop("a")
	require.False(t, c.ReadAt("a", make([]byte, 1), 0, Plaintext))
	require.Zero(t, c.Used())
}

// readAll reads numbered pieces, and puts each that is missing. It returns how many were.
func readAll(c *Cache, prefix string, count int) (misses int) {
	buf := make([]byte, len(piece))
	for i := range count {
		if name := fmt.Sprint(prefix, i); !c.ReadAt(name, buf, 0, Plaintext) {
			misses++
			c.Put(name, piece, Plaintext)
			c.ReadAt(name, buf, 0, Plaintext)
		}
	}
	return misses
}

func TestAScanLeavesWhatIsReadRepeatedly(t *testing.T) {
	c := Open(vfs.NewMem(), "cache", 100*spaceFor(5000), nil)
	require.Equal(t, 50, readAll(c, "hot", 50)+readAll(c, "hot", 50)+readAll(c, "hot", 50))
	for range 5 {
		require.Equal(t, 400, readAll(c, "scan", 400))
		require.Zero(t, readAll(c, "hot", 50))
	}
	require.Equal(t, 100*spaceFor(5000), c.Used())
}

func TestANewWorkingSetReplacesOneThatIsNoLongerRead(t *testing.T) {
	c := Open(vfs.NewMem(), "cache", 100*spaceFor(5000), nil)
	require.Equal(t, 100, readAll(c, "old", 100)+readAll(c, "old", 100))
	require.Zero(t, readAll(c, "old", 100), "a working set may fill the whole cache")
	for range hotFills + 4 {
		readAll(c, "new", 90)
	}
	require.Zero(t, readAll(c, "new", 90))

	c.SetLimit(0)
	require.Zero(t, c.Used())
}

// slowFS makes each new file wait until a channel is closed.
type slowFS struct {
	vfs.FS
	ready chan struct{}
}

func (s *slowFS) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	<-s.ready
	return s.FS.Create(name, category)
}

func TestManyPutsAtOnceLeaveWhatIsReadRepeatedly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fsys := &slowFS{vfs.NewMem(), make(chan struct{})}
		close(fsys.ready)
		c := Open(fsys, "cache", 100*spaceFor(5000), nil)
		for range 3 {
			readAll(c, "hot", 50)
		}
		fsys.ready = make(chan struct{})
		var puts sync.WaitGroup
		for i := range 400 { // As each put ends, the next begins.
			puts.Go(func() { c.Put(fmt.Sprint("scan", i), piece, Plaintext) })
			synctest.Wait()
			if i >= 100 {
				fsys.ready <- struct{}{}
				synctest.Wait()
			}
		}
		close(fsys.ready)
		puts.Wait()
		require.Zero(t, readAll(c, "hot", 50))
	})
}

func TestAPieceThatNeedsTheWholeCacheEvictsHotOnesToo(t *testing.T) {
	c := Open(vfs.NewMem(), "cache", 10*spaceFor(5000), nil)
	for range 3 {
		readAll(c, "hot", 5)
	}
	c.Put("large", make([]byte, 80_000), Plaintext)
	require.True(t, c.Has("large"))
	require.Equal(t, spaceFor(80_000), c.Used())
}
