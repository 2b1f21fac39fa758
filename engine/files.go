package engine

import (
	"errors"
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// MaxDepth is how deeply directories may nest. A change that would pass it fails with ErrNameTooLong.
const MaxDepth = filesys.MaxDepth

// bucketRoom is reported as free when there is a real bucket, whose size nobody knows.
const bucketRoom = 1 << 50

// Usage returns what the disk holds, and what more it can take.
func (s *Files) Usage() (Usage, error) {
	free, _ := s.e.store.HostFreeBytes() // a host that cannot say has nothing to promise
	if !s.e.store.InFolder() {
		free = bucketRoom
	}
	if account := s.d.account; account.Settings().GetQuota() > 0 {
		free = max(0, min(free, account.Settings().GetQuota()-account.Used()))
	}
	return read(s.ended, s, func(v filesys.View) (Usage, error) {
		u := Usage{Used: v.Tree.Mapped(), Free: free, Inodes: s.d.totals.Inodes}
		if size := s.d.info.Load().GetSize(); size > 0 {
			u.Free = max(0, min(free, size-u.Used))
		}
		return u, nil
	})
}

// Stat returns an inode's attributes.
func (s *Files) Stat(ino Ino) (Attr, error) {
	if IsVirtual(ino) {
		return s.statVirtual(ino)
	}
	return read(s.ended, s, func(v filesys.View) (Attr, error) { return s.complete(v.Stat(ino)) })
}

// Lookup returns the attributes of a name in a directory.
func (s *Files) Lookup(dir Ino, name string) (Attr, error) {
	if IsVirtual(dir) {
		return s.lookUpVirtual(dir, name)
	} else if dir == Root && name == DotDir && s.hasDotDir() {
		return s.lookUpDotDir()
	}
	return s.lookUpReal(dir, name)
}

func (s *Files) lookUpReal(dir Ino, name string) (Attr, error) {
	return read(s.ended, s, func(v filesys.View) (Attr, error) { return s.complete(v.Lookup(dir, name)) })
}

// complete fills in what the catalog and the tree know best about a block disk's image.
func (s *Files) complete(attr Attr, err error) (Attr, error) {
	if attr.Ino == imageIno && s.d.isBlock() {
		attr.Size, attr.Allocated = s.d.info.Load().GetSize(), s.d.tree.Mapped()
	}
	return attr, err
}

// Resolve looks up each name of a slash-separated path from the root. It follows no symbolic link.
func (s *Files) Resolve(path string) (Attr, error) {
	return read(s.ended, s, func(v filesys.View) (Attr, error) {
		attr, err := v.Stat(Root)
		for name := range strings.SplitSeq(path, "/") {
			if err == nil && name != "" && name != "." {
				attr, err = v.Lookup(attr.Ino, name)
			}
		}
		return s.complete(attr, err)
	})
}

// ReadDir returns up to limit entries that follow the one with the given cookie, newest first, and
// none at the end. A name that exists throughout a listing is returned exactly once. An entry's Type is zero
// while only its object in a linked bucket can tell.
func (s *Files) ReadDir(dir Ino, after Cookie, limit int) ([]DirEntry, error) {
	page, err := s.ReadDirPage(dir, after, limit, false)
	return page.Entries, err
}

// ReadDirPage is ReadDir, Parent and perhaps a Stat of each entry, all at one moment.
func (s *Files) ReadDirPage(dir Ino, after Cookie, limit int, withAttrs bool) (DirPage, error) {
	const lastUnusedCookie = 2
	if IsVirtual(dir) {
		return s.readVirtualDir(dir, after, limit, withAttrs)
	}
	return read(s.ended, s, func(v filesys.View) (page DirPage, err error) {
		if page.Entries, err = v.ReadDir(dir, after, limit); err == nil && after <= lastUnusedCookie {
			page.Parent, err = v.Parent(dir)
		}
		if err != nil || !withAttrs && v.Guard == nil {
			return page, err
		} else if withAttrs {
			page.Attrs = make([]Attr, len(page.Entries))
		}
		for i, e := range page.Entries {
			attr, err := s.complete(v.Stat(e.Ino))
			_, sketch := errors.AsType[filesys.NotImported](err)
			switch {
			case err == nil && withAttrs:
				page.Attrs[i] = attr
			case sketch && e.Type == syscall.S_IFREG && attr.Size <= filesys.MaxTarget: // it may be a symbolic link
				page.Entries[i].Type = 0
			case !sketch && errors.Is(err, ErrCold):
				return page, err
			}
		}
		return page, nil
	})
}

// Parent returns the directory above a directory. The root is its own.
func (s *Files) Parent(dir Ino) (Ino, error) {
	return read(s.ended, s, func(v filesys.View) (Ino, error) { return v.Parent(dir) })
}

// Readlink returns a symbolic link's target.
func (s *Files) Readlink(ino Ino) (string, error) {
	if IsVirtual(ino) {
		return throughDotDir(s, ino, ErrInvalid, (*Files).Readlink)
	}
	target, err := s.readBlob(func(v filesys.View) (filesys.Blob, error) { return v.Readlink(ino) })
	return string(target), err
}

// Xattr returns an extended attribute's value.
func (s *Files) Xattr(ino Ino, name string) ([]byte, error) {
	if IsVirtual(ino) && name == "security.capability" { // as with setuid
		return nil, ErrNoXattr
	} else if IsVirtual(ino) {
		return throughDotDir(s, ino, ErrNoXattr, func(in *Files, ino Ino) ([]byte, error) { return in.Xattr(ino, name) })
	}
	return s.readBlob(func(v filesys.View) (filesys.Blob, error) { return v.Xattr(ino, name) })
}

func (s *Files) readBlob(find func(filesys.View) (filesys.Blob, error)) (value []byte, err error) {
	err = rereading(func() error {
		blob, err := read(s.ended, s, find)
		if err == nil {
			value, err = blob.Read(s.e.store.Reader(store.WaitForBucket))
		}
		return err
	})
	return value, err
}

// Xattrs returns the names of an inode's extended attributes, sorted.
func (s *Files) Xattrs(ino Ino) ([]string, error) {
	if IsVirtual(ino) {
		names, err := throughDotDir(s, ino, nil, (*Files).Xattrs)
		return slices.DeleteFunc(names, func(name string) bool { return name == "security.capability" }), err
	}
	return read(s.ended, s, func(v filesys.View) ([]string, error) { return v.Xattrs(ino) })
}

var errFixedImage = errs.New(ErrNotPermitted, "a block disk holds only "+ImageName+", whose size is the disk's")

// changeNames runs an operation that adds, removes or moves a name.
func (s *Files) changeNames(priority journal.Priority, operate func(*filesys.Txn) error) error {
	if s.d.isBlock() && !s.readOnly {
		return errFixedImage
	}
	return s.change(s.ended, priority, operate)
}

// Make adds a file, directory, symbolic link, device node, FIFO or socket.
func (s *Files) Make(dir Ino, name string, spec Spec) (attr Attr, err error) {
	err = s.changeNames(journal.UserData, func(t *filesys.Txn) error {
		attr, err = t.Make(dir, name, spec)
		return err
	})
	return attr, err
}

// Link gives an inode another name.
func (s *Files) Link(ino, dir Ino, name string) (attr Attr, err error) {
	err = s.changeNames(journal.UserData, func(t *filesys.Txn) error {
		attr, err = t.Link(ino, dir, name)
		return err
	})
	return attr, err
}

// Unlink removes a name that is not a directory's. An open file lives on until it is closed.
func (s *Files) Unlink(dir Ino, name string) error {
	return s.changeNames(journal.Freeing, func(t *filesys.Txn) error { return t.Remove(dir, name, false) })
}

// Rmdir removes an empty directory.
func (s *Files) Rmdir(dir Ino, name string) error {
	return s.changeNames(journal.Freeing, func(t *filesys.Txn) error { return t.Remove(dir, name, true) })
}

// Rename moves a name in one step.
func (s *Files) Rename(fromDir Ino, from string, toDir Ino, to string, mode RenameMode) error {
	return s.changeNames(journal.Metadata, func(t *filesys.Txn) error { return t.Rename(fromDir, from, toDir, to, mode) })
}

// SetAttr changes an inode's attributes.
func (s *Files) SetAttr(ino Ino, c AttrChange) (attr Attr, err error) {
	err = s.change(s.ended, s.attrPriority(ino, c), s.setAttr(ino, c, &attr))
	return attr, err
}

// attrPriority counts emptying a file as a delete.
func (s *Files) attrPriority(ino Ino, c AttrChange) journal.Priority {
	if c.Size != nil && *c.Size == 0 && !s.d.isBlock() {
		attr, err := readUnconfirmed(s.ended, s, func(v filesys.View) (Attr, error) { return v.Stat(ino) })
		if err == nil && attr.Size > 0 {
			return journal.Freeing
		}
	}
	return journal.Metadata
}

func (s *Files) setAttr(ino Ino, c AttrChange, attr *Attr) func(*filesys.Txn) error {
	return func(t *filesys.Txn) (err error) {
		if c.Size != nil && s.d.isBlock() {
			if *c.Size != s.d.info.Load().GetSize() {
				return errFixedImage
			}
			c.Size = nil
		}
		*attr, err = s.complete(t.SetAttr(ino, c))
		return err
	}
}

// SetXattr sets an extended attribute. Its value is at most 64 KiB.
func (s *Files) SetXattr(ino Ino, name string, value []byte, mode XattrMode) error {
	return s.change(s.ended, journal.UserData, func(t *filesys.Txn) error { return t.SetXattr(ino, name, value, mode) })
}

// RemoveXattr removes an extended attribute.
func (s *Files) RemoveXattr(ino Ino, name string) error {
	return s.change(s.ended, journal.Metadata, func(t *filesys.Txn) error { return t.RemoveXattr(ino, name) })
}
