package volume

import (
	"errors"
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file is a session's operations on names and attributes. Package filesys has their rules.

// Usage returns what the volume holds, and what more it can take.
func (s *Session) Usage() (vfs.Usage, error) {
	v := s.volume
	free := v.tenant.FreeBytes()
	if quota := v.tenant.Settings().GetQuota(); quota > 0 {
		free = max(0, min(free, quota-v.tenant.Used()))
	}
	return read(s.ended, s, func(filesys.View) (vfs.Usage, error) {
		u := vfs.Usage{Used: v.Used(), Free: free, Inodes: v.totals.Inodes}
		if size := v.Info().GetSize(); size > 0 {
			u.Free = max(0, min(free, size-u.Used))
		}
		return u, nil
	})
}

// Stat returns an inode's attributes.
func (s *Session) Stat(ino vfs.Ino) (vfs.Attr, error) {
	if vfs.IsVirtual(ino) {
		return s.statVirtual(ino)
	}
	return read(s.ended, s, func(view filesys.View) (vfs.Attr, error) { return s.volume.withImageSize(view.Stat(ino)) })
}

// Lookup returns the attributes of a name in a directory.
func (s *Session) Lookup(dir vfs.Ino, name string) (vfs.Attr, error) {
	switch {
	case vfs.IsVirtual(dir):
		return s.lookUpVirtual(dir, name)
	case dir == vfs.Root && name == DotDir && s.hasDotDir():
		return s.lookUpDotDir()
	}
	return s.lookUpReal(dir, name)
}

func (s *Session) lookUpReal(dir vfs.Ino, name string) (vfs.Attr, error) {
	return read(s.ended, s, func(view filesys.View) (vfs.Attr, error) {
		return s.volume.withImageSize(view.Lookup(dir, name))
	})
}

// withImageSize fills in the sizes of a block disk's image, which its inode does not keep up to date.
func (v *Volume) withImageSize(attr vfs.Attr, err error) (vfs.Attr, error) {
	if attr.Ino == ImageIno && v.IsBlock() {
		attr.Size, attr.Allocated = v.Info().GetSize(), v.Used()
	}
	return attr, err
}

// Resolve looks up each name of a slash-separated path from the root.
func (s *Session) Resolve(path string) (vfs.Attr, error) {
	return read(s.ended, s, func(view filesys.View) (vfs.Attr, error) {
		attr, err := view.Stat(vfs.Root)
		for name := range strings.SplitSeq(path, "/") {
			if err == nil && name != "" && name != "." {
				attr, err = view.Lookup(attr.Ino, name)
			}
		}
		return s.volume.withImageSize(attr, err)
	})
}

// Paths returns the paths of some inodes. It leaves out those that have none.
func (s *Session) Paths(inos []vfs.Ino) ([]vfs.Path, error) {
	return read(s.ended, s, func(view filesys.View) (paths []vfs.Path, _ error) {
		for _, ino := range inos {
			found, err := view.PathsOf(ino)
			if err != nil && !errors.Is(err, errs.ErrNotFound) {
				return nil, err
			}
			paths = append(paths, found...)
		}
		return paths, nil
	})
}

// firstCookie is the least cookie of a directory's entry. Those below it stand for the start of a listing.
const firstCookie = 3

// ReadDirPage returns up to limit entries that follow a cookie, and perhaps their attributes, all at one moment.
func (s *Session) ReadDirPage(dir vfs.Ino, after vfs.Cookie, limit int, withAttrs bool) (vfs.DirPage, error) {
	if vfs.IsVirtual(dir) {
		return s.readVirtualDir(dir, after, limit, withAttrs)
	}
	return read(s.ended, s, func(view filesys.View) (page vfs.DirPage, err error) {
		page, err = view.ReadDirPage(dir, after, limit)
		showsBucket := view.Guard != nil
		if err != nil || !withAttrs && !showsBucket {
			return page, err
		}
		if withAttrs {
			page.Attrs = make([]vfs.Attr, len(page.Entries))
		}
		return page, s.statEntries(view, page)
	})
}

// statEntries fills in a page's Attrs, if it has them. It also clears the type of each small file of a linked bucket
// whose metadata has not been fetched, since the file may turn out to be a symbolic link.
func (s *Session) statEntries(view filesys.View, page vfs.DirPage) error {
	for i, entry := range page.Entries {
		attr, err := s.volume.withImageSize(view.Stat(entry.Ino))
		_, onlyListed := errors.AsType[filesys.NotImported](err)
		switch {
		case err == nil && page.Attrs != nil:
			page.Attrs[i] = attr
		case onlyListed && entry.Type == syscall.S_IFREG && attr.Size <= filesys.MaxTarget:
			page.Entries[i].Type = 0
		case !onlyListed && errors.Is(err, errs.ErrCold):
			return err
		}
	}
	return nil
}

// Parent returns the directory above a directory.
func (s *Session) Parent(dir vfs.Ino) (vfs.Ino, error) {
	return read(s.ended, s, func(view filesys.View) (vfs.Ino, error) { return view.Parent(dir) })
}

// Readlink returns a symbolic link's target.
func (s *Session) Readlink(ino vfs.Ino) (string, error) {
	if vfs.IsVirtual(ino) {
		return readInCheckpoint(s, ino, errs.ErrInvalid, (*Session).Readlink)
	}
	target, err := s.readBlob(func(view filesys.View) (filesys.Blob, error) { return view.Readlink(ino) })
	return string(target), err
}

// capabilityXattr gives a program privileges. Like setuid, it is hidden under DotDir.
const capabilityXattr = "security.capability"

// Xattr returns an extended attribute's value.
func (s *Session) Xattr(ino vfs.Ino, name string) ([]byte, error) {
	if !vfs.IsVirtual(ino) {
		return s.readBlob(func(view filesys.View) (filesys.Blob, error) { return view.Xattr(ino, name) })
	}
	if name == capabilityXattr {
		return nil, errs.ErrNoXattr
	}
	return readInCheckpoint(s, ino, errs.ErrNoXattr, func(checkpoint *Session, ino vfs.Ino) ([]byte, error) {
		return checkpoint.Xattr(ino, name)
	})
}

func (s *Session) readBlob(find func(filesys.View) (filesys.Blob, error)) (value []byte, err error) {
	err = retryIfMoved(func() error {
		blob, err := read(s.ended, s, find)
		if err != nil {
			return err
		}
		value, err = blob.Read(s.volume.group.Store.Reader(store.WaitForBucket))
		return err
	})
	return value, err
}

// Xattrs returns the names of an inode's extended attributes, sorted.
func (s *Session) Xattrs(ino vfs.Ino) ([]string, error) {
	if vfs.IsVirtual(ino) {
		names, err := readInCheckpoint(s, ino, nil, (*Session).Xattrs)
		return slices.DeleteFunc(names, func(name string) bool { return name == capabilityXattr }), err
	}
	return read(s.ended, s, func(view filesys.View) ([]string, error) { return view.Xattrs(ino) })
}

var errFixedImage = errs.New(errs.ErrNotPermitted,
	"a block disk holds only "+vfs.ImageName+", whose size is the disk's")

// changeNames runs an operation that adds, removes or moves a name.
func (s *Session) changeNames(priority journal.Priority, operate func(*filesys.Txn) error) error {
	if s.volume.IsBlock() && !s.readOnly {
		return errFixedImage
	}
	return s.Change(priority, operate)
}

// Make adds a file, directory, symbolic link, device node, FIFO or socket.
func (s *Session) Make(dir vfs.Ino, name string, spec vfs.Spec) (attr vfs.Attr, err error) {
	err = s.changeNames(journal.UserData, func(t *filesys.Txn) (err error) {
		attr, err = t.Make(dir, name, spec)
		return err
	})
	return attr, err
}

// Link gives an inode another name.
func (s *Session) Link(ino, dir vfs.Ino, name string) (attr vfs.Attr, err error) {
	err = s.changeNames(journal.UserData, func(t *filesys.Txn) (err error) {
		attr, err = t.Link(ino, dir, name)
		return err
	})
	return attr, err
}

// Unlink removes a name that is not a directory's.
func (s *Session) Unlink(dir vfs.Ino, name string) error {
	return s.changeNames(journal.Freeing, func(t *filesys.Txn) error { return t.Remove(dir, name, false) })
}

// Rmdir removes an empty directory.
func (s *Session) Rmdir(dir vfs.Ino, name string) error {
	return s.changeNames(journal.Freeing, func(t *filesys.Txn) error { return t.Remove(dir, name, true) })
}

// Rename moves a name in one step.
func (s *Session) Rename(fromDir vfs.Ino, from string, toDir vfs.Ino, to string, mode vfs.RenameMode) error {
	return s.changeNames(journal.Metadata, func(t *filesys.Txn) error {
		return t.Rename(fromDir, from, toDir, to, mode)
	})
}

// SetAttr changes an inode's attributes.
func (s *Session) SetAttr(ino vfs.Ino, c vfs.AttrChange) (attr vfs.Attr, err error) {
	err = s.Change(s.attrPriority(ino, c), s.setAttr(ino, c, &attr))
	return attr, err
}

// attrPriority counts emptying a file as a delete, so that it works on a full disk.
func (s *Session) attrPriority(ino vfs.Ino, c vfs.AttrChange) journal.Priority {
	if c.Size != nil && *c.Size == 0 && !s.volume.IsBlock() {
		attr, err := readUnconfirmed(s.ended, s, func(view filesys.View) (vfs.Attr, error) { return view.Stat(ino) })
		if err == nil && attr.Size > 0 {
			return journal.Freeing
		}
	}
	return journal.Metadata
}

// setAttr returns the operation that changes an inode's attributes, and leaves the outcome in attr.
func (s *Session) setAttr(ino vfs.Ino, c vfs.AttrChange, attr *vfs.Attr) func(*filesys.Txn) error {
	v := s.volume
	return func(t *filesys.Txn) (err error) {
		if c.Size != nil && v.IsBlock() {
			if *c.Size != v.Info().GetSize() {
				return errFixedImage
			}
			c.Size = nil
		}
		*attr, err = v.withImageSize(t.SetAttr(ino, c))
		return err
	}
}

// SetXattr sets an extended attribute.
func (s *Session) SetXattr(ino vfs.Ino, name string, value []byte, mode vfs.XattrMode) error {
	if name == vfs.FlagsXattr && s.volume.IsBlock() { // A write to an image does not read its inode.
		return errs.New(errs.ErrInvalid, "a block disk's files cannot have flags")
	}
	return s.Change(journal.UserData, func(t *filesys.Txn) error { return t.SetXattr(ino, name, value, mode) })
}

// RemoveXattr removes an extended attribute.
func (s *Session) RemoveXattr(ino vfs.Ino, name string) error {
	return s.Change(journal.Metadata, func(t *filesys.Txn) error { return t.RemoveXattr(ino, name) })
}
