package filesys

import (
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Format makes the root directory of an empty tree.
func (t *Txn) Format(uid, gid uint32) {
	t.Totals.NextIno = Root
	t.allocate(Spec{Mode: syscall.S_IFDIR | 0o755, UID: uid, GID: gid}).Links = 2
}

func (t *Txn) allocate(spec Spec) *inode {
	n := &inode{Attr: Attr{Ino: t.Totals.NextIno, Mode: spec.Mode, UID: spec.UID, GID: spec.GID, Device: spec.Device}}
	for _, at := range n.times() {
		*at = t.Now
	}
	n.noteWrite(t.Now)
	if t.Totals.Inodes++; t.Visitor == 0 {
		t.Totals.NextIno++
	} else {
		n.Ino, t.Totals.Visited = visitedInode(t.Visitor, t.Totals.Visited), t.Totals.Visited+1
	}
	t.edited = append(t.edited, n)
	return n
}

// editDir returns a directory that can take entries.
func (t *Txn) editDir(ino Ino) (*inode, error) {
	dir, err := t.edit(ino)
	switch {
	case err != nil:
		return nil, err
	case !dir.IsDir():
		return nil, errs.ErrNotDir
	case dir.Links == 0:
		return nil, errs.ErrNotFound
	}
	return dir, nil
}

// editDirWithout is editDir for a directory that must not have the name yet.
func (t *Txn) editDirWithout(ino Ino, name string) (*inode, error) {
	if e, err := t.find(ino, name); err != nil {
		return nil, err
	} else if e.Ino != 0 {
		return nil, errs.ErrExists
	}
	return t.editDir(ino)
}

// Make adds an inode of any type under a new name.
func (t *Txn) Make(dirIno Ino, name string, spec Spec) (Attr, error) {
	dir, err := t.editDirWithout(dirIno, name)
	if err != nil {
		return Attr{}, err
	}
	if spec.Mode&syscall.S_IFMT == syscall.S_IFDIR {
		if err := t.checkNewDir(dirIno); err != nil {
			return Attr{}, err
		}
	}
	n, err := t.add(dir, DirEntry{Name: name}, spec)
	if err != nil {
		return Attr{}, err
	}
	return n.Attr, nil
}

// add makes an inode for an entry whose name is free, and which may bring its place in the listing.
func (t *Txn) add(dir *inode, e DirEntry, spec Spec) (*inode, error) {
	n, err := t.newInode(&dir.Attr, spec)
	if err != nil {
		return nil, err
	}
	if n.Links = 1; n.IsDir() {
		n.Links = 2
	}
	if e.Ino, e.Type = n.Ino, n.Type(); e.Cookie == 0 {
		e.Cookie = dir.nextCookie()
	}
	t.putEntry(dir, e)
	return n, nil
}

// MakeUnnamed adds a file that has no name until it is linked, as O_TMPFILE does.
func (t *Txn) MakeUnnamed(dirIno Ino, spec Spec) (Attr, error) {
	dir, err := t.Stat(dirIno)
	if err != nil {
		return Attr{}, err
	} else if !dir.IsDir() {
		return Attr{}, errs.ErrNotDir
	}
	n, err := t.newInode(&dir, spec)
	if err != nil {
		return Attr{}, err
	}
	t.orphan(n.Ino)
	return n.Attr, RequireFile(n.Attr)
}

func (t *Txn) newInode(dir *Attr, spec Spec) (*inode, error) {
	if spec.Mode&syscall.S_IFMT == 0 {
		spec.Mode |= syscall.S_IFREG
	}
	n := t.allocate(spec)
	n.Mode &= syscall.S_IFMT | permissionBits
	if dir.Mode&syscall.S_ISGID != 0 {
		n.GID = dir.GID
		if n.IsDir() {
			n.Mode |= syscall.S_ISGID
		}
	}
	switch n.Type() {
	case syscall.S_IFLNK:
		return n, t.setTarget(n, spec.Target)
	case syscall.S_IFREG, syscall.S_IFDIR, syscall.S_IFCHR, syscall.S_IFBLK, syscall.S_IFIFO, syscall.S_IFSOCK:
		return n, nil
	}
	return nil, errs.New(errs.ErrInvalid, "mode %#o has no known file type", spec.Mode)
}

func (t *Txn) setTarget(n *inode, target string) error {
	if len(target) > MaxTarget {
		return errs.New(errs.ErrNameTooLong, "a link target of %d bytes is longer than the limit of %d", len(target), MaxTarget)
	} else if target == "" || strings.Contains(target, "\x00") {
		return errs.New(errs.ErrInvalid, "%q cannot be a link target", target)
	}
	n.Size = int64(len(target))
	return t.putBlob(key(n.Ino, kindTarget), []byte(target))
}

// Readlink returns a symbolic link's target.
func (v View) Readlink(ino Ino) (Blob, error) {
	target, ok, err := v.getBlob(key(ino, kindTarget))
	if err == nil && !ok {
		if _, err = v.Stat(ino); err == nil {
			err = errs.New(errs.ErrInvalid, "not a symbolic link")
		}
	}
	return target, err
}

// Link gives an inode another name.
func (t *Txn) Link(ino, dirIno Ino, name string) (Attr, error) {
	dir, err := t.editDirWithout(dirIno, name)
	if err != nil {
		return Attr{}, err
	}
	n, err := t.edit(ino)
	switch {
	case err != nil:
		return Attr{}, err
	case n.IsDir():
		return Attr{}, errs.New(errs.ErrNotPermitted, "a directory cannot have hard links")
	case n.Links >= maxLinks:
		return Attr{}, errs.New(errs.ErrTooLarge, "too many links")
	case n.Links == 0:
		t.unorphan(ino)
	}
	n.Links++
	t.putEntry(dir, DirEntry{Name: name, Ino: ino, Type: n.Type(), Cookie: dir.nextCookie()})
	return n.Attr, nil
}

func (t *Txn) orphan(ino Ino) {
	t.batch.Put(tree.Item{Key: key(0, kindOrphan, uint64(ino))})
	t.Totals.Orphans++
	t.Orphaned = ino
}

func (t *Txn) unorphan(ino Ino) {
	t.batch.Delete(key(0, kindOrphan, uint64(ino)))
	t.Totals.Orphans--
}
