package engine

import (
	"path/filepath"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
)

func TestTheDefaultCacheSuitsTheHostsDisk(t *testing.T) {
	const gib = 1 << 30
	for _, c := range []struct{ disk, memory, given, want int64 }{
		{disk: 200 * gib, want: 50 * gib},
		{disk: 2 * gib, want: gib},
		{disk: 8000 * gib, want: 128 * gib},
		{disk: 8000 * gib, memory: 16 * gib, want: 2000 * gib},
		{disk: 200 * gib, given: MinCacheSize, want: MinCacheSize},
		{disk: 0, want: DefaultCacheSize},
	} {
		mem := vfs.NewMem()
		mem.TestingSetDiskUsage(vfs.DiskUsage{TotalBytes: uint64(c.disk)})
		opts := Options{fs: mem, Memory: c.memory, CacheSize: c.given}
		require.NoError(t, opts.fillDefaults("data"))
		require.Equal(t, c.want, opts.CacheSize, "%+v", c)
	}
}

func TestADataDirectoryThatDoesNotExistYetGetsTheCacheOfItsParent(t *testing.T) {
	parent, opts := t.TempDir(), Options{fs: vfs.Default, Memory: DefaultMemory}
	require.Equal(t, opts.defaultCacheSize(parent), opts.defaultCacheSize(filepath.Join(parent, "new", "data")))
}
