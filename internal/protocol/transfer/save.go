package transfer

import (
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	"github.com/klauspost/compress/zstd"

	"github.com/coppicefs/coppice/engine"
)

type nopCloser struct{ io.Writer }

func (nopCloser) Close() error { return nil }

func gzipWriter(w io.Writer) (io.WriteCloser, error) { return gzip.NewWriter(w), nil }

// compressors maps each file name ending that means a tar archive to its compressor.
var compressors = map[string]func(io.Writer) (io.WriteCloser, error){
	".tar":     func(w io.Writer) (io.WriteCloser, error) { return nopCloser{w}, nil },
	".tar.gz":  gzipWriter,
	".tgz":     gzipWriter,
	".tar.zst": func(w io.Writer) (io.WriteCloser, error) { return zstd.NewWriter(w) },
}

// Save writes a source to a new path: as a raw image, a tar archive or a folder, by the disk's kind
// and the path's ending. What the form cannot hold is passed to skipped.
func Save(path string, kind engine.Kind, source Source, skipped func(error)) error {
	for ending, compress := range compressors {
		if !strings.HasSuffix(strings.ToLower(path), ending) {
			continue
		}
		if kind == engine.KindBlock {
			return fmt.Errorf("a block disk becomes a raw image, so its name must not end in %s", ending)
		}
		return saveFile(path, func(f *os.File) error {
			buffered := bufio.NewWriterSize(f, pieceSize)
			w, err := compress(buffered)
			if err != nil {
				return err
			}
			if err := ToTar(w, source, skipped); err != nil {
				return err
			}
			if err := w.Close(); err != nil {
				return err
			}
			return buffered.Flush()
		})
	}
	unsupported := []string{".gz", ".xz", ".bz2", ".zst", ".zip", ".qcow2"}
	if ending := strings.ToLower(filepath.Ext(path)); slices.Contains(unsupported, ending) {
		return fmt.Errorf(
			"a name that ends in %s promises a form that cannot be written; see the help for those that can", ending)
	}
	if kind == engine.KindBlock {
		return saveFile(path, func(f *os.File) error { return ToImage(f, source) })
	}
	return saveFolder(path, source, skipped)
}

// saveFile makes the file appear whole and durable, or not at all.
func saveFile(path string, write func(*os.File) error) error {
	if _, err := os.Lstat(path); err == nil {
		return fmt.Errorf("%s already exists; remove it, or choose another path", path)
	}
	if _, err := os.Stat(filepath.Dir(path)); err != nil {
		return err
	}
	f, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o666))
	if err != nil {
		return err
	}
	defer func() { _ = f.Cleanup() }()
	if err := write(f.File); err != nil {
		return err
	}
	return f.CloseAtomicallyReplace()
}

func saveFolder(path string, source Source, skipped func(error)) error {
	entries, err := os.ReadDir(path)
	isNew := errors.Is(err, fs.ErrNotExist)
	if len(entries) > 0 {
		return fmt.Errorf("%s is not empty; choose a new or empty folder", path)
	}
	if err != nil && !isNew {
		return err
	}
	if err := os.MkdirAll(path, 0o777); err != nil {
		return err
	}
	if err := ToFolder(path, isNew, source, skipped); err != nil {
		return fmt.Errorf("%w; what is in %s is incomplete", err, path)
	}
	return nil
}
