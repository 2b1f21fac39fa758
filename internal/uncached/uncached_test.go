package uncached

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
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

func TestADirectWriteTakesAnyLength(t *testing.T) {
	content := bytes.Repeat([]byte("0123456789"), 200_001)
	for dir, fs := range map[string]vfs.FS{t.TempDir(): vfs.Default, "": vfs.NewMem()} {
		for _, part := range [][]byte{content[:5], content[:1<<20], content, content[1:]} {
			f, err := fs.Create(fs.PathJoin(dir, "file"), vfs.WriteCategoryUnspecified)
			require.NoError(t, err)
			n, err := WriteDirect(f, part, 0)
			require.NoError(t, err)
			require.Equal(t, len(part), n)
			got := make([]byte, len(part)+1)
			n, _ = f.ReadAt(got, 0)
			require.True(t, bytes.Equal(part, got[:n]))
			require.NoError(t, f.Close())
		}
	}
}

func TestADirectReadTakesAnyRange(t *testing.T) {
	name, content := filepath.Join(t.TempDir(), "file"), bytes.Repeat([]byte("0123456789"), 300_001)
	require.NoError(t, os.WriteFile(name, content, 0o600))
	f, err := os.Open(name)
	require.NoError(t, err)
	defer f.Close()
	for _, offset := range []int{0, 1, 4095, 4096, len(content) - 5, len(content)} {
		for _, size := range []int{0, 5, 4096, 1 << 20, len(content)} {
			got, want := make([]byte, size), content[offset:min(offset+size, len(content))]
			n, err := ReadDirect(f, got, int64(offset))
			require.True(t, bytes.Equal(want, got[:n]), "%d bytes at %d", size, offset)
			require.Equal(t, map[bool]error{true: io.EOF}[n < size], err)
		}
	}
}
