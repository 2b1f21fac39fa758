package transfer

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/pkg/xattr"
	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/vfs"
)

// ToImage writes a block disk into an empty file, with holes.
func ToImage(image *os.File, source Source) error { return receive(source, imageWriter{image}) }

type imageWriter struct{ file *os.File }

func (w imageWriter) start(_ string, e *coppicev1.Entry) error { return w.file.Truncate(e.GetSize()) }
func (w imageWriter) finish(string, *coppicev1.Entry) error    { return nil }

func (w imageWriter) write(offset int64, data []byte) error {
	_, err := w.file.WriteAt(data, offset)
	return err
}

// ToFolder writes a source into an empty directory, and makes it durable. Owners are kept only by
// root. The directory takes the attributes of the disk's root only if it is new. Device nodes and xattrs
// that the host refuses are passed to skipped. A file whose ACL it refuses gets a mode with which nobody gains access.
func ToFolder(dir string, isNew bool, source Source, skipped func(error)) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	top, err := root.Open(".")
	if err != nil {
		return err
	}
	defer top.Close()

	w := &folderWriter{root: root, skipped: skipped}
	w.parents = cursor[*os.Root]{
		root:  root,
		enter: func(parent *os.Root, name, _ string) (*os.Root, error) { return parent.OpenRoot(name) },
		leave: func(dir *os.Root) { _ = dir.Close() }, // Nothing was written through it.
	}
	defer w.parents.rewind(0)
	if err := receive(source, w); err != nil {
		return err
	}
	for _, e := range slices.Backward(w.dirs) {
		if string(e.GetPath()) == "." && !isNew {
			continue
		}
		if err := w.setAttrs(string(e.GetPath()), e); err != nil {
			return err
		}
	}
	return unix.Syncfs(int(top.Fd()))
}

type folderWriter struct {
	imageWriter // the last entry, if it is a regular file
	root        *os.Root
	parents     cursor[*os.Root]
	skipped     func(error)
	dirs        []*coppicev1.Entry // their modes and times are set last
	skippedLast bool               // the last entry was skipped
}

func (w *folderWriter) start(name string, e *coppicev1.Entry) (err error) {
	w.skippedLast = false
	if len(filepath.Join(w.root.Name(), name)) >= unix.PathMax {
		return fmt.Errorf("a path in a folder must be under %d bytes; export to a tar archive instead", unix.PathMax)
	}
	parent, err := w.parents.seek(path.Dir(name))
	if err != nil {
		return err
	}
	base := path.Base(name)
	switch {
	case e.GetLinkTo() != nil:
		return w.root.Link(string(e.GetLinkTo()), name)
	case fileType(e) == syscall.S_IFDIR:
		w.dirs = append(w.dirs, e)
		return parent.MkdirAll(base, 0o700)
	case fileType(e) == syscall.S_IFLNK:
		return parent.Symlink(string(e.GetTarget()), base)
	case fileType(e) != syscall.S_IFREG:
		return w.makeNode(parent, name, e)
	}
	if w.file, err = parent.OpenFile(base, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		return err
	}
	return w.imageWriter.start(name, e)
}

func (w *folderWriter) makeNode(parent *os.Root, name string, e *coppicev1.Entry) error {
	dir, err := parent.Open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	err = unix.Mknodat(int(dir.Fd()), path.Base(name), fileType(e)|0o600, int(e.GetDevice()))
	w.skippedLast = errors.Is(err, syscall.EPERM)
	if w.skippedLast {
		w.skipped(&fs.PathError{Op: "mknod", Path: name, Err: err})
		return nil
	}
	return err
}

func (w *folderWriter) finish(name string, e *coppicev1.Entry) error {
	if hasData(e) {
		if err := w.file.Close(); err != nil {
			return err
		}
	}
	if w.skippedLast || e.GetLinkTo() != nil || fileType(e) == syscall.S_IFDIR {
		return nil
	}
	return w.setAttrs(name, e)
}

// exportedMode returns the permission bits of an entry that a user exports. Only root keeps owners, and a setuid
// program of somebody else's must not become one that runs as that user.
func exportedMode(e *coppicev1.Entry, uid, gid int) uint32 {
	mode := e.GetMode() &^ syscall.S_IFMT
	if uid == 0 || fileType(e) == syscall.S_IFDIR {
		return mode
	}
	if int(e.GetUid()) != uid {
		mode &^= syscall.S_ISUID
	}
	if int(e.GetGid()) != gid {
		mode &^= syscall.S_ISGID
	}
	return mode
}

// aclLast orders attributes for a user other than root, who can set the others only while the mode allows writing.
func aclLast(xattrs []*coppicev1.Xattr) []*coppicev1.Xattr {
	i := slices.IndexFunc(xattrs, func(x *coppicev1.Xattr) bool { return string(x.GetName()) == vfs.AccessACL })
	if i < 0 {
		return xattrs
	}
	return slices.Concat(xattrs[:i], xattrs[i+1:], xattrs[i:i+1])
}

// setAttrs sets an entry's owner, xattrs, mode and time. It can safely use a path, since the name was created through
// w.root.
func (w *folderWriter) setAttrs(name string, e *coppicev1.Entry) error {
	path := filepath.Join(w.root.Name(), name)
	if os.Geteuid() == 0 {
		if err := os.Lchown(path, int(e.GetUid()), int(e.GetGid())); err != nil {
			return err
		}
	}
	mode := exportedMode(e, os.Geteuid(), os.Getegid())
	for _, x := range aclLast(e.GetXattrs()) {
		err := xattr.LSet(path, string(x.GetName()), x.GetValue())
		// ENOSPC means that the value is too large.
		if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.ENOSPC) {
			w.skipped(err)
			if string(x.GetName()) == vfs.AccessACL {
				mode = storableACL(e, x).SafeMode(mode)
			}
		} else if err != nil {
			return err
		}
	}
	if fileType(e) != syscall.S_IFLNK {
		if err := unix.Chmod(path, mode); err != nil {
			return err
		}
	}
	modified := unix.Timespec{Sec: e.GetModified().GetSeconds(), Nsec: int64(e.GetModified().GetNanos())}
	return unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{modified, modified}, unix.AT_SYMLINK_NOFOLLOW)
}
