package filesys

import (
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Remove removes a name from a directory. The name must lead to a directory if isDir is set, and must not otherwise.
func (t *Txn) Remove(dirIno Ino, name string, isDir bool) error {
	dir, e, err := t.editEntry(dirIno, name)
	if err != nil {
		return err
	}
	if e.Ino == 0 {
		return errs.ErrNotFound
	}
	if err := t.CheckUnlink(dir, e.Ino); err != nil {
		return err
	}
	return t.UnlinkEntry(dir, e, isDir)
}

// editEntry returns a directory to change, and its entry with the name if it has one.
func (t *Txn) editEntry(dirIno Ino, name string) (*Inode, DirEntry, error) {
	e, err := t.Find(dirIno, name)
	if err != nil {
		return nil, e, err
	}
	dir, err := t.EditDir(dirIno)
	return dir, e, err
}

// UnlinkEntry is like Remove, for a caller that already has the directory and the entry. It ignores flags.
func (t *Txn) UnlinkEntry(dir *Inode, e DirEntry, isDir bool) error {
	n, err := t.Edit(e.Ino)
	if err == nil && isDir && n.IsDir() && n.Size == 0 {
		err = t.RequireListing(n.Ino) // A directory that seems empty may have names in a linked bucket.
	}
	switch {
	case err != nil:
		return err
	case isDir && !n.IsDir():
		return errs.ErrNotDir
	case !isDir && n.IsDir():
		return errs.ErrIsDir
	case isDir && n.Size > 0:
		return errs.ErrNotEmpty
	case isDir:
		n.Links = 0
	default:
		n.Links--
	}
	t.deleteEntry(dir, e)
	if n.Links == 0 {
		t.release(n)
	}
	return nil
}

// release destroys an inode that has lost its last name, or makes it an orphan if it is in use.
func (t *Txn) release(n *Inode) {
	if t.InUse(n.Ino) {
		t.orphan(n.Ino)
	} else {
		t.Destroy(n.Ino)
	}
}

// Reap destroys an inode if it has no name and is no longer in use.
func (t *Txn) Reap(ino Ino) error {
	_, orphaned, err := t.Tree.Get(fskey.New(0, fskey.Orphan, uint64(ino)))
	if orphaned && !t.InUse(ino) {
		t.unorphan(ino)
		t.Destroy(ino)
	}
	return err
}

// ReapSome calls Reap for up to limit orphans, such as the files that were open at a crash. It reports whether there
// may be more.
func (t *Txn) ReapSome(limit int) (more bool, err error) {
	err = t.scanKind(0, fskey.Orphan, func(item tree.Item) bool {
		if ino := Ino(fskey.Number(item.Key, 0)); !t.InUse(ino) {
			t.unorphan(ino)
			t.Destroy(ino)
			limit--
		}
		return limit > 0
	})
	return limit == 0, err
}
