package filesys_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

func failure[T any](_ T, err error) error { return err }

func TestFlagsProtectAFileAndADirectory(t *testing.T) {
	base := fstest.New(t)
	base.Mkdir("dir")
	dir, file, other := base.Stat("dir").Ino, base.WriteFile("file", "text"), base.WriteFile("other", "text")
	base.WriteFile("dir/inner", "")

	type change func(*fstest.FS) error
	edit := func(operate func(*filesys.Txn) error) change {
		return func(fs *fstest.FS) error { return fs.Edit(operate) }
	}
	setAttr := func(c vfs.AttrChange) change {
		return edit(func(t *filesys.Txn) error { return failure(t.SetAttr(file, c)) })
	}
	content := func(operate func(filesys.Content) error) change {
		return edit(func(t *filesys.Txn) error {
			c, err := t.EditFile(file, false)
			if err != nil {
				return err
			}
			return operate(c)
		})
	}
	rename := func(from, to string) change { return func(fs *fstest.FS) error { return fs.Rename(from, to) } }
	growth := map[string]change{
		"append":   func(fs *fstest.FS) error { return fs.WriteAt(file, []byte("more"), 4) },
		"allocate": content(func(c filesys.Content) error { return failure(c.Allocate(0, 9, false)) }),
		"touch":    setAttr(vfs.AttrChange{Modified: new(time.Now()), Touch: true}),
		"make":     edit(func(t *filesys.Txn) error { return failure(t.Make(dir, "new", vfs.Spec{})) }),
		"link in":  edit(func(t *filesys.Txn) error { return failure(t.Link(other, dir, "new")) }),
		"move in":  rename("other", "dir/new"),
	}
	changes := map[string]change{
		"overwrite":      func(fs *fstest.FS) error { return fs.WriteAt(file, []byte("more"), 3) },
		"punch":          content(func(c filesys.Content) error { return c.Punch(0, 1) }),
		"zero":           content(func(c filesys.Content) error { return failure(c.Allocate(0, 1, true)) }),
		"copy":           content(func(c filesys.Content) error { return failure(c.Copy(0, other, 0, 1)) }),
		"truncate":       setAttr(vfs.AttrChange{Size: new(int64(0))}),
		"chmod":          setAttr(vfs.AttrChange{Mode: new(uint32(0))}),
		"chown":          setAttr(vfs.AttrChange{UID: new(uint32(9))}),
		"backdate":       setAttr(vfs.AttrChange{Modified: new(time.Unix(1, 0))}),
		"setxattr":       func(fs *fstest.FS) error { return fs.SetXattr("file", "user.a", nil) },
		"link":           edit(func(t *filesys.Txn) error { return failure(t.Link(file, vfs.Root, "new")) }),
		"remove":         func(fs *fstest.FS) error { return fs.Remove("file") },
		"remove inside":  func(fs *fstest.FS) error { return fs.Remove("dir/inner") },
		"rename":         rename("file", "new"),
		"replace":        rename("other", "file"),
		"move out":       rename("dir/inner", "new"),
		"replace inside": rename("other", "dir/inner"),
	}
	with := func(flags ...vfs.Flags) *fstest.FS {
		fs := base.Branch()
		for _, f := range flags {
			require.NoError(t, fs.SetXattr("file", vfs.FlagsXattr, f.Encode()))
			require.NoError(t, fs.SetXattr("dir", vfs.FlagsXattr, f.Encode()))
		}
		require.NoError(t, fs.Audit())
		return fs
	}
	for name, grow := range growth {
		require.ErrorIs(t, grow(with(vfs.FlagImmutable)), vfs.ErrProtected, name)
		require.NoError(t, grow(with(vfs.FlagAppendOnly)), name)
	}
	for name, change := range changes {
		require.ErrorIs(t, change(with(vfs.FlagImmutable)), vfs.ErrProtected, name)
		require.ErrorIs(t, change(with(vfs.FlagAppendOnly)), vfs.ErrProtected, name)
		require.NoError(t, change(with(vfs.FlagImmutable, 0)), name)
	}
	require.ErrorIs(t, base.SetXattr("file", vfs.FlagsXattr, vfs.Flags(1).Encode()), errs.ErrInvalid)
}
