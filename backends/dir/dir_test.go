package dir

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
)

type readerFunc func(p []byte, offset int64) (int, error)

func (f readerFunc) ReadAt(p []byte, offset int64) (int, error) { return f(p, offset) }

func TestAListingRemovesACrashsDraftAndSparesAWriters(t *testing.T) {
	folder := t.TempDir()
	abandoned := filepath.Join(folder, draftPrefix+"crashed")
	require.NoError(t, os.WriteFile(abandoned, []byte("half"), 0o600))
	b, err := Open(folder)
	require.NoError(t, err)
	listsMeanwhile := readerFunc(func(p []byte, _ int64) (int, error) {
		page, err := b.List(t.Context(), "", "", 10)
		require.Empty(t, page.Objects)
		return len(p), err
	})
	_, err = b.Put(t.Context(), "key", io.NewSectionReader(listsMeanwhile, 0, 1<<20), backends.Condition{})
	require.NoError(t, err)
	require.NoFileExists(t, abandoned)
}

func TestAnOriginNeitherFollowsNorReplacesASymbolicLink(t *testing.T) {
	folder := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(folder, "real"), 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(folder, "real/file"), nil, 0o644))
	for name, target := range map[string]string{"to-folder": "real", "to-file": "real/file", "dangling": "nothing"} {
		require.NoError(t, os.Symlink(target, filepath.Join(folder, name)))
	}
	b, err := Open(folder)
	require.NoError(t, err)
	for _, key := range []string{"to-folder/", "to-folder/file", "to-folder/new", "to-file", "dangling"} {
		_, err := b.Describe(t.Context(), key)
		require.ErrorIs(t, err, backends.ErrNotFound, key)
		_, err = b.Write(t.Context(), backends.Write{
			Key: key, Body: backends.Text(""), When: backends.Condition{Absent: true},
		})
		require.ErrorIs(t, err, backends.ErrRefused, key)
	}
}

func TestNothingIsStoredWhileTheFolderIsElsewhere(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "bucket")
	require.NoError(t, os.Mkdir(folder, 0o700))
	b, err := Open(folder)
	require.NoError(t, err)
	put := func() error {
		_, err := b.Put(t.Context(), "key", io.NewSectionReader(strings.NewReader("x"), 0, 1), backends.Condition{})
		return err
	}
	require.NoError(t, os.Rename(folder, folder+".old"))
	require.ErrorIs(t, put(), backends.ErrNoBucket)
	require.NoError(t, os.Mkdir(folder, 0o700))
	require.ErrorContains(t, put(), "moved or replaced")
	require.NoFileExists(t, folder+".old/key")

	require.NoError(t, os.Remove(folder))
	require.NoError(t, os.Rename(folder+".old", folder))
	require.NoError(t, put())
}
