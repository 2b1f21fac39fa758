package filesys

import (
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Format makes the root directory of an empty tree.
func (t *Txn) Format(uid, gid uint32) {
	t.Totals.NextIno = Root
	t.allocate(Spec{Mode: syscall.S_IFDIR | 0o755, UID: uid, GID: gid}).Links = 2
}

// allocate makes an inode that has no links yet.
func (t *Txn) allocate(spec Spec) *Inode {
	n := &Inode{Attr: Attr{Mode: spec.Mode, UID: spec.UID, GID: spec.GID, Device: spec.Device, NoXattrs: true}}
	if t.ImportingCheckpoint == 0 {
		n.Ino = t.Totals.NextIno
		t.Totals.NextIno++
	} else {
		n.Ino = importedIno(t.ImportingCheckpoint, t.Totals.Imported)
		t.Totals.Imported++
	}
	t.Totals.Inodes++
	for _, at := range n.times() {
		*at = t.Now
	}
	n.noteWrite(t.Now)
	t.edited = append(t.edited, n)
	return n
}

// NewHidden makes an inode that has no name and no type, such as an object's version or an upload. No POSIX operation
// can change it, and it lasts until Destroy.
func (t *Txn) NewHidden() *Inode {
	n := t.allocate(Spec{})
	n.Links = 1
	return n
}

// EditDir is like Edit, for a directory that is to gain or lose entries.
func (t *Txn) EditDir(ino Ino) (*Inode, error) {
	dir, err := t.Edit(ino)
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

// editDirWithout is like EditDir, but fails if the directory already has the name.
func (t *Txn) editDirWithout(ino Ino, name string) (*Inode, error) {
	e, err := t.Find(ino, name)
	if err != nil {
		return nil, err
	}
	if e.Ino != 0 {
		return nil, errs.ErrExists
	}
	return t.EditDir(ino)
}

// Make adds an inode of any type under a new name.
func (t *Txn) Make(dirIno Ino, name string, spec Spec) (Attr, error) {
	dir, err := t.editDirWithout(dirIno, name)
	if err != nil {
		return Attr{}, err
	}
	if err := t.CheckGrow(dir); err != nil {
		return Attr{}, err
	}
	if spec.Mode&syscall.S_IFMT == syscall.S_IFDIR {
		if err := t.checkNewDir(dirIno); err != nil {
			return Attr{}, err
		}
	}
	n, err := t.AddInode(dir, DirEntry{Name: name}, spec)
	if err != nil {
		return Attr{}, err
	}
	if err := t.inheritFrom(dir, n, spec); err != nil {
		return Attr{}, err
	}
	return n.Attr, nil
}

// AddInode makes an inode under the Name of an entry, which must be free. If the entry has a Cookie, the name takes
// that position in the listing. It does not check the depth of a new directory, and the inode inherits no ACL.
func (t *Txn) AddInode(dir *Inode, e DirEntry, spec Spec) (*Inode, error) {
	n, err := t.newInode(&dir.Attr, spec)
	if err != nil {
		return nil, err
	}
	t.addFirstName(dir, e, n)
	return n, nil
}

func (t *Txn) addFirstName(dir *Inode, e DirEntry, n *Inode) {
	n.Links = 1
	if n.IsDir() {
		n.Links = 2
	}
	e.Ino, e.Type = n.Ino, n.Type()
	if e.Cookie == 0 {
		e.Cookie = dir.nextCookie()
	}
	t.putEntry(dir, e)
}

// MakeUnnamed adds a file that has no name until it is linked, as O_TMPFILE does.
func (t *Txn) MakeUnnamed(dirIno Ino, spec Spec) (Attr, error) {
	var dir Inode
	if err := t.Load(dirIno, &dir); err != nil {
		return Attr{}, err
	}
	if !dir.IsDir() {
		return Attr{}, errs.ErrNotDir
	}
	if err := t.CheckGrow(&dir); err != nil {
		return Attr{}, err
	}
	n, err := t.newInode(&dir.Attr, spec)
	if err != nil {
		return Attr{}, err
	}
	if err := t.inheritFrom(&dir, n, spec); err != nil {
		return Attr{}, err
	}
	t.orphan(n.Ino)
	return n.Attr, RequireFile(n.Attr)
}

func (t *Txn) newInode(dir *Attr, spec Spec) (*Inode, error) {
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

func (t *Txn) setTarget(n *Inode, target string) error {
	if len(target) > MaxTarget {
		return errs.New(errs.ErrNameTooLong,
			"a link target of %d bytes is longer than the limit of %d", len(target), MaxTarget)
	}
	if target == "" || strings.Contains(target, "\x00") {
		return errs.New(errs.ErrInvalid, "%q cannot be a link target", target)
	}
	n.Size = int64(len(target))
	return t.putBlob(fskey.New(n.Ino, fskey.Target), []byte(target))
}

// Readlink returns a symbolic link's target.
func (v View) Readlink(ino Ino) (Blob, error) {
	target, found, err := v.getBlob(fskey.New(ino, fskey.Target))
	if err != nil || found {
		return target, err
	}
	if _, err := v.Stat(ino); err != nil {
		return Blob{}, err
	}
	return Blob{}, errs.New(errs.ErrInvalid, "not a symbolic link")
}

// Link gives an inode another name.
func (t *Txn) Link(ino, dirIno Ino, name string) (Attr, error) {
	dir, err := t.editDirWithout(dirIno, name)
	if err != nil {
		return Attr{}, err
	}
	if err := t.CheckGrow(dir); err != nil {
		return Attr{}, err
	}
	n, err := t.Edit(ino)
	if err == nil {
		err = t.CheckChange(n)
	}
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
	t.Batch.Put(tree.Item{Key: fskey.New(0, fskey.Orphan, uint64(ino))})
	t.Totals.Orphans++
	t.Orphaned = ino
}

func (t *Txn) unorphan(ino Ino) {
	t.Batch.Delete(fskey.New(0, fskey.Orphan, uint64(ino)))
	t.Totals.Orphans--
}
