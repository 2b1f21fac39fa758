package transfer

import (
	"archive/tar"
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// program returns a command, or skips the test if the machine lacks it.
func program(t *testing.T, name string, args ...string) *exec.Cmd {
	if _, err := exec.LookPath(name); err != nil {
		t.Skip(name + " is not installed")
	}
	return exec.Command(name, args...)
}

// readAll identifies a file and reads it to its end.
func readAll(f *os.File) error {
	defer f.Close()
	input, err := Identify(f, false)
	if err != nil {
		return err
	}
	return input.Source(func(*coppicev1.Piece) error { return nil })
}

func readFile(t *testing.T, path string, content []byte) error {
	require.NoError(t, os.WriteFile(path, content, 0o600))
	f, err := os.Open(path)
	require.NoError(t, err)
	return readAll(f)
}

func readPipe(t *testing.T, content []byte) error {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	_, err = w.Write(content) // It fits in the pipe's buffer.
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return readAll(r)
}

func fourFiles(t *testing.T) []byte {
	return archive(t, tar.Header{Name: "a", Size: 5}, tar.Header{Name: "b", Size: 512},
		tar.Header{Name: strings.Repeat("c", 200)}, tar.Header{Name: "d", Size: 700})
}

func TestAPlainArchiveCutAnywhereIsRefused(t *testing.T) {
	whole, dir := fourFiles(t), t.TempDir()
	require.NoError(t, readPipe(t, whole))
	for edge := 0; edge < len(whole); edge += tarBlockSize {
		for _, cut := range []int{edge + 2, edge + 5, edge + 300, edge + tarBlockSize - 1, max(edge, 2)} {
			require.ErrorContains(t, readFile(t, filepath.Join(dir, "x.tar"), whole[:cut]), "cut short", cut)
			require.ErrorContains(t, readFile(t, filepath.Join(dir, "download"), whole[:cut]), "cut short", cut)
			require.ErrorContains(t, readPipe(t, whole[:cut]), "cut short", cut)
		}
	}
}

func TestACompressedArchiveCutAnywhereIsRefused(t *testing.T) {
	endings := map[string]string{"gzip": ".tgz", "zstd": ".tar.zst", "xz": ".tar.xz", "bzip2": ".tar.bz2"}
	for compressor, ending := range endings {
		t.Run(compressor, func(t *testing.T) {
			compress := func(content []byte) []byte {
				cmd := program(t, compressor, "-1")
				cmd.Stdin = bytes.NewReader(content)
				compressed, err := cmd.Output()
				require.NoError(t, err)
				return compressed
			}
			whole, path := compress(fourFiles(t)), filepath.Join(t.TempDir(), "x"+ending)
			require.NoError(t, readFile(t, path, whole))
			for cut := range len(whole) {
				if inMiddle := cut > 16 && cut < len(whole)-32; inMiddle && cut%16 != 0 {
					continue
				}
				require.Error(t, readFile(t, path, whole[:cut]), "%d of %d bytes", cut, len(whole))
				require.Error(t, readPipe(t, whole[:cut]), "%d of %d bytes", cut, len(whole))
			}
			require.ErrorContains(t, readPipe(t, compress(fourFiles(t)[:2*tarBlockSize])), "cut short")
		})
	}
}

func TestAnArchiveThatIsCutShortLeavesNoDisk(t *testing.T) {
	e := newEngine(t)
	_, _, err := importInto(t, e, FromTar(bytes.NewReader(fourFiles(t)[:600])))
	require.ErrorContains(t, err, "cut short")
	disks, err := e.Disks(t.Context())
	require.NoError(t, err)
	require.Empty(t, disks)
}

func TestAnImageShorterThanItsFileSystemOrPartitionTableIsRefused(t *testing.T) {
	const size = 4 << 20
	for what, maker := range map[string]string{"file system": "mkfs.ext4", "partition table": "sfdisk"} {
		t.Run(what, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "disk.img")
			require.NoError(t, os.WriteFile(path, make([]byte, size), 0o600))
			cmd := program(t, maker, "-q", path)
			cmd.Stdin = strings.NewReader("label: gpt\n,\n")
			require.NoError(t, cmd.Run())
			whole, err := os.ReadFile(path)
			require.NoError(t, err)
			require.NoError(t, readFile(t, path, whole))
			require.ErrorContains(t, readFile(t, path, whole[:size-512]), "its "+what+" needs 4194304")
		})
	}
}

func TestAFileThatShrinksWhileItIsImportedIsRefused(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "log")
	require.NoError(t, os.WriteFile(path, []byte("content"), 0o600))
	// The root's entry is sent after the file has been measured, and before it is read.
	err := FromFolder(dir)(func(*coppicev1.Piece) error { return os.Truncate(path, 0) })
	require.ErrorContains(t, err, "shrank while it was being read")
}
