package linkfs_test

import (
	"errors"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// newLinked returns a file system whose root shows the top folder of a bucket.
func newLinked(t *testing.T) *fstest.FS {
	fs := fstest.New(t)
	fs.MustEdit(func(txn *filesys.Txn) error {
		linkfs.SetSource(txn, vfs.Root, &record.Source{Object: &record.Plain{}})
		return nil
	})
	fs.Queues, fs.Rules.Linked = true, true
	return fs
}

// found describes an object of ten bytes, or a folder.
func found(key, tag string) linkfs.Found {
	return linkfs.Found{Plain: &record.Plain{Key: key, Tag: tag, Size: 10, Traits: &record.Traits{Mode: 0o644}}}
}

// maintain runs an edit that is not a user's change, and so queues nothing for write-back.
func maintain(fs *fstest.FS, operate func(*filesys.Txn) error) {
	fs.MustEdit(func(txn *filesys.Txn) error {
		txn.Queues = false
		return operate(txn)
	})
}

func inRoot(fs *fstest.FS, change func(*linkfs.Importer) error) {
	maintain(fs, func(txn *filesys.Txn) error { return change(fstest.Must(linkfs.NewImporter(txn, vfs.Root, ""))) })
}

func add(fs *fstest.FS, f linkfs.Found) (hidden string) {
	inRoot(fs, func(im *linkfs.Importer) (err error) {
		hidden, err = im.Add(f, true)
		im.Finish(false)
		return err
	})
	return hidden
}

func tagOf(fs *fstest.FS, name string) string {
	return fstest.Must(linkfs.Source(fs.View(), fs.Stat(name).Ino)).GetObject().GetTag()
}

// askOnce is a Freshness for which no answer ever gets old.
type askOnce struct{}

func (askOnce) Due(_ vfs.Ino, _ string, answered bool) bool { return !answered }
func (askOnce) IsRecent(vfs.Ino) bool                       { return true }
func (askOnce) Reading(vfs.Ino)                             {}

func guarded(fs *fstest.FS) filesys.View {
	v := fs.View()
	v.Guard = linkfs.Guard{Freshness: askOnce{}}
	return v
}

func TestANameIsMissingOnlyOnceTheBucketHasBeenAsked(t *testing.T) {
	fs := newLinked(t)
	_, err := guarded(fs).Lookup(vfs.Root, "name")
	require.Equal(t, filesys.NotImported{Need: filesys.NeedName, Ino: vfs.Root, Name: "name"}, err)
	_, err = guarded(fs).ReadDir(vfs.Root, 0, 1)
	require.Equal(t, filesys.NotImported{Need: filesys.NeedListing, Ino: vfs.Root}, err)

	inRoot(fs, func(im *linkfs.Importer) error {
		im.Finish(true)
		return nil
	})
	_, err = guarded(fs).Lookup(vfs.Root, "name")
	require.ErrorIs(t, err, errs.ErrNotFound)
}

func TestADirectoryThatWasNeverListedCannotBeRemoved(t *testing.T) {
	fs := newLinked(t)
	add(fs, found("dir/", ""))
	err := fs.Edit(func(txn *filesys.Txn) error {
		txn.View = guarded(fs)
		return txn.Remove(vfs.Root, "dir", true)
	})
	require.Equal(t, filesys.NotImported{Need: filesys.NeedListing, Ino: fs.Stat("dir").Ino}, err)
}

func TestARemovedFileDoesNotComeBackAndWriteBackStillFindsItsKey(t *testing.T) {
	fs := newLinked(t)
	add(fs, found("k", "v1"))
	ino := fs.Stat("k").Ino
	require.NoError(t, fs.Remove("k"))

	add(fs, found("k", "v1"))
	require.Zero(t, fs.Stat(".").Size)
	require.Equal(t, ino, fstest.Must(linkfs.Queued(fs.View(), 0, 10))[0].Ino)
	state := fstest.Must(linkfs.StateOf(fs.View(), ino))
	require.Equal(t, []string{"k"}, state.Keys)
	require.False(t, state.Wants("k"))
	require.NoError(t, fs.Audit())
}

func TestAChangeInTheBucketNeverReplacesALocalChange(t *testing.T) {
	fs := newLinked(t)
	for _, key := range []string{"clean", "open", "written"} {
		add(fs, found(key, "v1"))
	}
	fs.Open[fs.Stat("open").Ino] = true
	require.NoError(t, fs.WriteAt(fs.Stat("written").Ino, []byte("x"), 0))

	for key, want := range map[string]string{"clean": "v2", "open": "v1", "written": "v1"} {
		add(fs, found(key, "v2"))
		require.Equal(t, want, tagOf(fs, key), key)
		inRoot(fs, func(im *linkfs.Importer) error { return im.Remove(key) })
		_, err := fs.Lookup(key)
		require.Equal(t, key == "clean", errors.Is(err, errs.ErrNotFound), key)
	}
	require.NoError(t, fs.Audit())
}

func TestAFolderHidesAnObjectOfTheSameNameInEitherOrder(t *testing.T) {
	for _, keys := range [][2]string{{"name", "name/"}, {"name/", "name"}} {
		fs := newLinked(t)
		require.Empty(t, add(fs, found(keys[0], "v1")))
		require.Equal(t, "name", add(fs, found(keys[1], "v1")))
		require.Equal(t, fs.Stat("name").Ino, fstest.Must(linkfs.InodeAt(fs.View(), "name/")))
		require.Zero(t, fstest.Must(linkfs.InodeAt(fs.View(), "name")))
	}
}

func TestAProvisionalFileIsNotShownUntilItsMetadataIsRead(t *testing.T) {
	fs, object := newLinked(t), found("k", "v1")
	object.Provisional = true
	add(fs, object)
	ino := fs.Stat("k").Ino
	_, err := guarded(fs).Stat(ino)
	require.Equal(t, filesys.NotImported{Need: filesys.NeedAttrs, Ino: ino}, err)

	object.Provisional, object.Target = false, "elsewhere"
	maintain(fs, func(txn *filesys.Txn) error { return linkfs.CompleteAttrs(txn, ino, object) })
	target := fstest.Must(guarded(fs).Readlink(ino))
	require.Equal(t, "elsewhere", string(fstest.Must(target.Read(fs.Data))))
	require.EqualValues(t, syscall.S_IFLNK, fstest.Must(fs.View().Entry(vfs.Root, "k")).Type)
	require.NoError(t, fs.Audit())
}

func TestCopyInKeepsTheBytesThatWereWrittenMeanwhile(t *testing.T) {
	fs := newLinked(t)
	add(fs, found("k", "v1"))
	ino := fs.Stat("k").Ino
	require.NoError(t, fs.WriteAt(ino, []byte("XY"), 4))
	require.NoError(t, linkfs.RequireLocal(fs.View(), ino, 4, 6))
	missing := filesys.NotImported{Need: filesys.NeedBytes, Ino: ino, From: 6, To: 10}
	require.Equal(t, missing, linkfs.RequireLocal(fs.View(), ino, 4, 10))

	maintain(fs, func(txn *filesys.Txn) error { return linkfs.CopyIn(txn, ino, 0, []byte("0123456789")) })
	require.NoError(t, linkfs.RequireLocal(fs.View(), ino, 0, 10))
	require.Equal(t, "0123XY6789", fs.Text(ino))
	require.NoError(t, fs.Audit())
}

func TestAConflictIsOpenUntilItsFileIsRenamed(t *testing.T) {
	fs := newLinked(t)
	ours := fs.WriteFile("k.conflict", "ours")
	maintain(fs, func(txn *filesys.Txn) error { return linkfs.AddConflict(txn, "k", ours, "k.conflict") })
	open, _, err := linkfs.Conflicts(fs.View(), fs.Now.AddDate(1, 0, 0))
	require.NoError(t, err)
	require.Equal(t, []linkfs.Conflict{{Key: "k", KeptAs: "k.conflict", Time: fs.Now}}, open)

	require.NoError(t, fs.Rename("k.conflict", "k"))
	open, resolved, err := linkfs.Conflicts(fs.View(), fs.Now)
	require.NoError(t, err)
	require.Empty(t, open)
	require.Equal(t, []string{"k"}, resolved)
}

func TestChangedInListsEachKeyOrSubfolderOnce(t *testing.T) {
	history := fstest.New(t)
	for _, key := range []string{"dir/a", "dir/a", "dir/sub/x", "dir/sub/y", "dir/z", "other"} {
		history.MustEdit(func(txn *filesys.Txn) error {
			linkfs.SetBefore(txn, linkfs.Before{Key: key, Tick: linkfs.Tick(txn)})
			return nil
		})
	}
	all := fstest.Must(linkfs.ChangedIn(history.View(), "dir/", "", 9))
	require.Equal(t, []string{"dir/a", "dir/sub/", "dir/z"}, all)
	require.Equal(t, []string{"dir/z"}, fstest.Must(linkfs.ChangedIn(history.View(), "dir/", "dir/sub/", 9)))
}
