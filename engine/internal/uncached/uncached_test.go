package uncached

import (
	"bytes"
	"io"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
)

func TestUncachedAndOrdinaryCallsSeeTheSameBytes(t *testing.T) {
	for dir, fs := range map[string]vfs.FS{t.TempDir(): vfs.Default, "": vfs.NewMem()} {
		f, err := fs.OpenReadWrite(fs.PathJoin(dir, "file"), vfs.WriteCategoryUnspecified)
		require.NoError(t, err)
		bulk := bytes.Repeat([]byte("0123456789"), 100_000)
		n, err := WriteAt(f, bulk, 3)
		require.NoError(t, err)
		require.Equal(t, len(bulk), n)
		require.NoError(t, f.SyncData())
		_, err = f.WriteAt([]byte("head!"), 0)
		require.NoError(t, err)

		got := make([]byte, 2*len(bulk))
		n, err = ReadAt(f, got, 1)
		require.ErrorIs(t, err, io.EOF)
		require.True(t, bytes.Equal(append([]byte("ead!"), bulk[2:]...), got[:n]))
		require.NoError(t, f.Close())
	}
}
