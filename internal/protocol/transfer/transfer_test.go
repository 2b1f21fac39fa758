package transfer

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

func newEngine(t *testing.T) *engine.Engine {
	e, err := engine.Open(t.TempDir(), engine.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = e.Close() })
	return e
}

// importInto makes the disk "a".
func importInto(t *testing.T, e *engine.Engine, source Source) (files *engine.Files, report Report, err error) {
	fill := func(f *engine.Files) (err error) {
		report, err = ToDisk(f, source)
		return err
	}
	if _, err := e.Create(t.Context(), "a", engine.CreateOptions{Fill: fill}); err != nil {
		return nil, report, err
	}
	files, err = e.OpenFiles(t.Context(), engine.Ref{Disk: "a"}, engine.OpenOptions{})
	return files, report, err
}

func toDisk(t *testing.T, source Source) (*engine.Files, error) {
	files, _, err := importInto(t, newEngine(t), source)
	return files, err
}

// describe returns a line for each entry and each piece of data.
func describe(t *testing.T, source Source) (lines []string) {
	require.NoError(t, source(func(p *coppicev1.Piece) error {
		if e := p.GetEntry(); e != nil {
			lines = append(lines, fmt.Sprintf("%q %o %d %v %q %q %v",
				e.GetPath(), e.GetMode(), e.GetSize(), e.GetModified().AsTime(), e.GetTarget(), e.GetLinkTo(),
				e.GetXattrs()))
		}
		if len(p.GetData()) > 0 {
			lines = append(lines, fmt.Sprint(p.GetOffset(), len(p.GetData()), crc32.ChecksumIEEE(p.GetData())))
		}
		return nil
	}))
	return lines
}

func TestAFolderSurvivesEveryForm(t *testing.T) {
	dir := t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	sparse := append(make([]byte, 1<<20), "tail"...)
	for _, err := range []error{
		os.MkdirAll(at("a/empty"), 0o750),
		os.WriteFile(at("a/\xff\n"+strings.Repeat("é", 100)), []byte("odd"), 0o400),
		os.WriteFile(at("sparse"), sparse, 0o755),
		os.Truncate(at("sparse"), 3<<20),
		os.Link(at("sparse"), at("twin")),
		os.Symlink("/nowhere", at("link")),
		syscall.Mkfifo(at("fifo"), 0o640),
		os.Chtimes(at("a"), time.Time{}, time.Unix(1e9, 123456789)),
	} {
		require.NoError(t, err)
	}
	want := describe(t, FromFolder(dir))
	files, err := toDisk(t, FromFolder(dir))
	require.NoError(t, err)
	usage, err := files.Usage()
	require.NoError(t, err)
	require.Less(t, usage.Used, int64(8<<10))

	for _, name := range []string{"folder", "x.tar", "x.tgz", "x.tar.zst"} {
		path := filepath.Join(t.TempDir(), name)
		require.NoError(t, Save(path, engine.KindFiles, FromDisk(files), func(err error) { t.Error(err) }))
		f, err := os.Open(path)
		require.NoError(t, err)
		input, err := Identify(f, false)
		require.NoError(t, err)
		again, err := toDisk(t, input.Source)
		require.NoError(t, err)
		require.Equal(t, want, describe(t, FromDisk(again)), name)
		require.NoError(t, f.Close())
	}
}

func archive(t *testing.T, headers ...tar.Header) []byte {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, h := range headers {
		require.NoError(t, w.WriteHeader(&h))
		_, err := w.Write(bytes.Repeat([]byte("x"), int(h.Size)))
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return b.Bytes()
}

func TestBadArchivesAreRefusedByName(t *testing.T) {
	for message, content := range map[string][]byte{
		`"../evil" leads outside`:      archive(t, tar.Header{Name: "../evil"}),
		`"a/../../evil" leads outside`: archive(t, tar.Header{Name: "a/../../evil"}),
		`"/etc/evil" leads outside`:    archive(t, tar.Header{Name: "/etc/evil"}),
		`"../host" leads outside`:      archive(t, tar.Header{Name: "h", Typeflag: tar.TypeLink, Linkname: "../host"}),
		`through the symbolic link "l"`: archive(t,
			tar.Header{Name: "l", Typeflag: tar.TypeSymlink, Linkname: "/etc"}, tar.Header{Name: "l/evil"}),
		"does not come before it": archive(t,
			tar.Header{Name: "h", Typeflag: tar.TypeLink, Linkname: "later"}),
		"longer than the limit of 255":       archive(t, tar.Header{Name: strings.Repeat("n", 256)}),
		"cut short":                          archive(t, tar.Header{Name: "f", Size: 5000})[:2000],
		"a raw image must not be compressed": append(make([]byte, 1024), "a superblock"...),
		"archives are concatenated":          bytes.Repeat(archive(t, tar.Header{Name: "f", Size: 1}), 2),
		"not one tar archive":                bytes.Repeat([]byte("junk"), 500),
	} {
		_, err := toDisk(t, FromTar(bytes.NewReader(content)))
		require.ErrorContains(t, err, message)
	}
}

func TestLaterEntriesReplaceEarlierOnesAndParentsAreImplied(t *testing.T) {
	files, err := toDisk(t, FromTar(bytes.NewReader(archive(t,
		tar.Header{Name: "./a/b/f", Size: 9}, tar.Header{Name: "a/b/f", Size: 2}, tar.Header{
			Name: "a/", Typeflag: tar.TypeDir, Mode: 0o700,
		},
		tar.Header{Name: "a/b/f", Typeflag: tar.TypeLink, Linkname: "./a/b/f"}))))
	require.NoError(t, err)
	file, err := files.Resolve("a/b/f")
	require.NoError(t, err)
	require.EqualValues(t, 2, file.Size)
	dir, err := files.Resolve("a")
	require.NoError(t, err)
	require.EqualValues(t, syscall.S_IFDIR|0o700, dir.Mode)
}

func TestAnExportKeepsAPrivateFolderPrivateAndRefusesMisleadingNames(t *testing.T) {
	files, err := toDisk(t, FromTar(bytes.NewReader(archive(t, tar.Header{Name: "file"}))))
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, os.Chmod(dir, 0o700))
	require.NoError(t, Save(dir, engine.KindFiles, FromDisk(files), nil))
	info, err := os.Stat(dir)
	require.NoError(t, err)
	require.EqualValues(t, 0o700, info.Mode().Perm())

	require.ErrorContains(t, Save(dir+"/x.tar.xz", engine.KindFiles, nil, nil), "ends in .xz")
	require.ErrorContains(t, Save(dir+"/x.tgz", engine.KindBlock, nil, nil), "raw image")
}

func TestImagesThatAreNotRawAreRefused(t *testing.T) {
	var compressed bytes.Buffer
	w := gzip.NewWriter(&compressed)
	_, err := w.Write(bytes.Repeat([]byte("raw image"), 1000))
	require.NoError(t, errors.Join(err, w.Close()))
	for message, content := range map[string]string{
		"qcow2": "QFI\xfb\x00", "VMDK": "KDMV\x01", "must not be compressed": compressed.String(),
	} {
		path := filepath.Join(t.TempDir(), "image")
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		f, err := os.Open(path)
		require.NoError(t, err)
		input, err := Identify(f, true)
		if err == nil {
			err = input.Source(func(*coppicev1.Piece) error { return nil })
		}
		require.ErrorContains(t, err, message)
		require.NoError(t, f.Close())
	}
}

func TestAnExportDoesNotMakeAnothersProgramRunAsTheExporter(t *testing.T) {
	program := &coppicev1.Entry{Mode: syscall.S_IFREG | 0o6755, Uid: 1000, Gid: 100}
	require.EqualValues(t, 0o6755, exportedMode(program, 0, 0))
	require.EqualValues(t, 0o6755, exportedMode(program, 1000, 100))
	require.EqualValues(t, 0o2755, exportedMode(program, 1001, 100))
	require.EqualValues(t, 0o755, exportedMode(program, 1001, 101))
}
