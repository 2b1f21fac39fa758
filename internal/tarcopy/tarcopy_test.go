package tarcopy

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAnArchiveCannotWriteOutsideItsTarget(t *testing.T) {
	top := tar.Header{Name: ".", Typeflag: tar.TypeDir, Mode: 0o755}
	file := func(name string) tar.Header { return tar.Header{Name: name, Typeflag: tar.TypeReg} }
	for name, headers := range map[string][]tar.Header{
		"another name":   {file("sibling")},
		"a parent":       {top, file("../sibling")},
		"through a link": {top, {Name: "up", Typeflag: tar.TypeSymlink, Linkname: ".."}, file("up/sibling")},
		"a link on top":  {{Name: ".", Typeflag: tar.TypeSymlink, Linkname: "."}, file("sibling")},
		"a hard link":    {top, {Name: "same", Typeflag: tar.TypeLink, Linkname: "../sibling"}},
	} {
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for _, header := range headers {
			require.NoError(t, w.WriteHeader(&header))
		}
		require.NoError(t, w.Close())
		dir := t.TempDir()
		require.Error(t, Unpack(&archive, filepath.Join(dir, "target"), nil), name)
		require.NoFileExists(t, filepath.Join(dir, "sibling"), name)
	}
}

func TestAnArchiveThatIsCutOffLeavesTheOldFile(t *testing.T) {
	source, dir := filepath.Join(t.TempDir(), "source"), t.TempDir()
	target := filepath.Join(dir, "target")
	require.NoError(t, os.WriteFile(source, make([]byte, 1<<20), 0o644))
	require.NoError(t, os.WriteFile(target, []byte("old"), 0o644))
	var archive bytes.Buffer
	require.NoError(t, Pack(&archive, source))
	archive.Truncate(1 << 19)

	require.Error(t, Unpack(&archive, target, nil))
	content, _ := os.ReadFile(target)
	require.Equal(t, "old", string(content))
	entries, _ := os.ReadDir(dir)
	require.Len(t, entries, 1)
}

func TestACopyKeepsHardLinksAndNeverReplacesAPipe(t *testing.T) {
	dir := t.TempDir()
	source, target, same, pipe := dir+"/source", dir+"/target", dir+"/same", dir+"/pipe"
	require.NoError(t, os.WriteFile(source, []byte("new"), 0o644))
	require.NoError(t, os.WriteFile(target, []byte("old and long"), 0o644))
	require.NoError(t, os.Link(target, same))
	require.NoError(t, syscall.Mkfifo(pipe, 0o644))
	var archive bytes.Buffer
	require.NoError(t, Pack(&archive, source))

	require.ErrorContains(t, Unpack(bytes.NewReader(archive.Bytes()), pipe, nil), "a pipe")
	require.NoError(t, Unpack(&archive, target, nil))
	content, _ := os.ReadFile(same)
	require.Equal(t, "new", string(content))
}
