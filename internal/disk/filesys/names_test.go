package filesys_test

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

func TestImpossibleNamesAreRefused(t *testing.T) {
	fs := fstest.New(t)
	fs.WriteFile("taken", "")
	for name, want := range map[string]error{
		"": errs.ErrInvalid, ".": errs.ErrInvalid, "..": errs.ErrInvalid,
		"a/b": errs.ErrInvalid, "a\x00": errs.ErrInvalid,
		"taken": errs.ErrExists, strings.Repeat("n", filesys.MaxName+1): errs.ErrNameTooLong,
	} {
		err := fs.Edit(func(txn *filesys.Txn) error {
			_, err := txn.Make(vfs.Root, name, vfs.Spec{})
			return err
		})
		require.ErrorIs(t, err, want, "%q", name)
	}
}

func TestADirectoryCountsItsEntriesAndSubdirectories(t *testing.T) {
	fs := fstest.New(t)
	fs.Mkdir("d", "d/sub", "other")
	fs.WriteFile("d/file", "")
	require.EqualValues(t, 2, fs.Stat("d").Size)
	require.EqualValues(t, 3, fs.Stat("d").Links)

	require.NoError(t, fs.Rename("d/sub", "other/sub"))
	require.EqualValues(t, 2, fs.Stat("d").Links)
	require.EqualValues(t, 3, fs.Stat("other").Links)
	require.ErrorIs(t, fs.Remove("d"), errs.ErrNotEmpty)
	require.NoError(t, fs.Audit())
}

func TestRenameRefusesWhatPOSIXDoes(t *testing.T) {
	fs := fstest.New(t)
	fs.Mkdir("dir", "dir/sub", "empty")
	fs.WriteFile("file", "")
	require.ErrorIs(t, fs.Rename("dir", "dir/sub/dir"), errs.ErrInvalid)
	require.ErrorIs(t, fs.Rename("file", "empty"), errs.ErrIsDir)
	require.ErrorIs(t, fs.Rename("empty", "file"), errs.ErrNotDir)
	require.ErrorIs(t, fs.Rename("empty", "dir"), errs.ErrNotEmpty)
	require.ErrorIs(t, fs.Rename("missing", "file"), errs.ErrNotFound)
	require.NoError(t, fs.Rename("dir", "empty"))
	require.Equal(t, "empty/sub", fstest.Must(fs.View().Path(fs.Stat("empty/sub").Ino)))
	require.NoError(t, fs.Audit())
}

func TestAListingSeesEachOldNameOnceWhileTheDirectoryChanges(t *testing.T) {
	fs := fstest.New(t)
	for _, name := range []string{"a", "b", "c"} {
		fs.WriteFile(name, "")
	}
	var seen []string
	for after := vfs.Cookie(0); ; {
		entries := fstest.Must(fs.View().ReadDir(vfs.Root, after, 1))
		if len(entries) == 0 {
			break
		}
		name := entries[0].Name
		seen, after = append(seen, name), entries[0].Cookie
		fs.WriteFile(name+".copy", "")
		require.NoError(t, fs.Rename(name, name+".old"))
	}
	require.Equal(t, []string{"c", "b", "a"}, seen)
}

func TestAFileLastsUntilItsLastNameAndItsLastUserAreGone(t *testing.T) {
	fs := fstest.New(t)
	ino := fs.WriteFile("first", "text")
	fs.MustEdit(func(txn *filesys.Txn) error {
		_, err := txn.Link(ino, vfs.Root, "second")
		return err
	})
	require.Len(t, fstest.Must(fs.View().Dentries(ino)), 2)
	require.NoError(t, fs.Remove("first"))

	fs.Open[ino] = true
	require.NoError(t, fs.Remove("second"))
	reap := func(txn *filesys.Txn) error { return txn.Reap(ino) }
	fs.MustEdit(reap)
	require.Equal(t, "text", fs.Text(ino))
	require.NoError(t, fs.Audit())

	fs.Open[ino] = false
	fs.MustEdit(reap)
	require.False(t, fstest.Must(fs.View().Has(ino)))
	require.Zero(t, fs.Tree.Mapped())
	require.NoError(t, fs.Audit())
}

func TestDirectoriesCannotBeMadeOrMovedPastTheLimitOfDepth(t *testing.T) {
	fs := fstest.New(t)
	fs.Mkdir("pair", "pair/below")
	dirs := []vfs.Ino{vfs.Root}
	deepen := func(txn *filesys.Txn) error {
		attr, err := txn.Make(dirs[len(dirs)-1], "d", vfs.Spec{Mode: syscall.S_IFDIR})
		dirs = append(dirs, attr.Ino)
		return err
	}
	for range filesys.MaxDepth {
		fs.MustEdit(deepen)
	}
	require.ErrorIs(t, fs.Edit(deepen), filesys.ErrTooDeep)

	moveTo := func(depth int) error {
		return fs.Edit(func(txn *filesys.Txn) error {
			return txn.Rename(vfs.Root, "pair", dirs[depth], "pair", vfs.RenameNoReplace)
		})
	}
	require.ErrorIs(t, moveTo(filesys.MaxDepth-1), filesys.ErrTooDeep)
	require.NoError(t, moveTo(filesys.MaxDepth-2))
}

func TestTheAuditNoticesAnyMissingItemOfANameOrAnExtent(t *testing.T) {
	sound := fstest.New(t)
	ino := sound.WriteFile("file", "text")
	require.NoError(t, sound.Audit())
	for kind, owner := range map[fskey.Kind]vfs.Ino{
		fskey.Name: vfs.Root, fskey.Listing: vfs.Root, fskey.Parent: ino, fskey.Inode: ino, fskey.Extent: ino,
	} {
		fs := sound.Branch()
		fs.MustEdit(func(txn *filesys.Txn) error {
			txn.Batch.DeleteRange(fskey.New(owner, kind), fskey.End(owner, kind))
			return nil
		})
		require.ErrorIs(t, fs.Audit(), errs.ErrDamaged, "kind %d", kind)
	}
}

func TestARenameCanLeaveAWhiteout(t *testing.T) {
	fs := fstest.New(t)
	fs.WriteFile("a", "text")
	fs.WriteFile("taken", "")
	rename := func(to string, mode vfs.RenameMode) error {
		return fs.Edit(func(txn *filesys.Txn) error { return txn.Rename(vfs.Root, "a", vfs.Root, to, mode) })
	}
	require.ErrorIs(t, rename("taken", vfs.RenameWhiteoutNoReplace), errs.ErrExists)
	require.NoError(t, rename("b", vfs.RenameWhiteout))
	require.Equal(t, "text", fs.ReadFile("b"))
	require.EqualValues(t, syscall.S_IFCHR, fs.Stat("a").Mode)
	require.Zero(t, fs.Stat("a").Device)
	require.NoError(t, rename("taken", vfs.RenameWhiteout))
	require.EqualValues(t, 3, fs.Stat(".").Size)
	require.NoError(t, fs.Audit())
}
