package cache

import (
	"slices"
	"strings"
	"testing"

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
	c := Open(fsys, "cache", 2*spaceFor(5000))
	c.Put("a", piece)
	c.Put("b", piece)
	require.True(t, c.ReadAt("a", make([]byte, 10), 4990))
	c.Put("c", piece)
	require.Equal(t, "ac", filesOf(t, fsys))
	require.Equal(t, 2*spaceFor(5000), c.Used())

	c.Put("huge", make([]byte, 100_000))
	require.Equal(t, "ac", filesOf(t, fsys), "a piece that cannot fit evicts nothing")
}

func TestARestartCountsTheFilesThatItFindsAgainstItsLimit(t *testing.T) {
	fsys := vfs.NewMem()
	c := Open(fsys, "cache", 1<<20)
	for _, name := range []string{"a", "b", "c"} {
		c.Put(name, piece)
	}
	c.Close()
	c.Put("d", piece)
	require.Equal(t, "abc", filesOf(t, fsys), "a closed cache neither stores nor evicts")

	c = Open(fsys, "cache", 2*spaceFor(5000))
	c.Close()
	require.Len(t, filesOf(t, fsys), 2)
	require.Equal(t, 2*spaceFor(5000), c.Used())
}

func TestAReadThatAFileCannotFillMisses(t *testing.T) {
	c := Open(vfs.Default, t.TempDir(), 1<<20)
	c.Put("a", piece)
	require.True(t, c.ReadAt("a", make([]byte, 5000), 0))
	require.False(t, c.ReadAt("a", make([]byte, 5000), 1))
	c.Drop("a")
	require.False(t, c.ReadAt("a", make([]byte, 1), 0))
	require.Zero(t, c.Used())
}
