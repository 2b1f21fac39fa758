package transfer

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDataSizeCountsWhatAnImportWouldStoreAndRewinds(t *testing.T) {
	content := append(make([]byte, 3*holeSize), bytes.Repeat([]byte("x"), holeSize)...)
	var compressed bytes.Buffer
	zipper := gzip.NewWriter(&compressed)
	archive := tar.NewWriter(zipper)
	for _, name := range []string{"replaced", "other", "replaced"} {
		require.NoError(t, archive.WriteHeader(&tar.Header{Name: name, Size: int64(len(content))}))
		_, err := archive.Write(content)
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	require.NoError(t, zipper.Close())
	dir, archivePath := t.TempDir(), filepath.Join(t.TempDir(), "files.tgz")
	require.NoError(t, os.WriteFile(archivePath, compressed.Bytes(), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "image"), content, 0o600))
	require.NoError(t, os.Link(filepath.Join(dir, "image"), filepath.Join(dir, "link")))

	for path, want := range map[string]int64{
		archivePath: 2 * holeSize, dir: holeSize, filepath.Join(dir, "image"): holeSize,
	} {
		f, err := os.Open(path)
		require.NoError(t, err)
		for limit, want := range map[int64]int64{1 << 30: want, 1: holeSize} {
			size, err := DataSize(f, false, limit)
			require.NoError(t, err)
			require.Equal(t, want, size, path)
		}
		require.NoError(t, readAll(f))
	}
}

func TestDataSizeLeavesAPipeUnread(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	require.NoError(t, tar.NewWriter(w).Close())
	require.NoError(t, w.Close())
	size, err := DataSize(r, false, 1)
	require.NoError(t, err)
	require.Zero(t, size)
	unread, err := r.Read(make([]byte, 4*tarBlockSize))
	require.NoError(t, err)
	require.Equal(t, 2*tarBlockSize, unread)
	require.NoError(t, r.Close())
}
