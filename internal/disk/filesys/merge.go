package filesys

import (
	"slices"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file holds the steps that a merge is made of. An inode may have no name between two steps, so only the tree
// after the last one is sound.

// Pattern is what a merge copies from an inode to one of another tree. It shares the data that it points to.
type Pattern struct {
	Attr
	// Content is set if the bytes change. Extents then replace the span From to To.
	Content  bool
	From, To int64
	Extents  []Extent

	items      []tree.Item // the target and the extended attributes, with keys that start at the kind
	xattrBytes int64
}

// Pattern returns the pattern of an inode, without its content.
func (v View) Pattern(ino Ino) (Pattern, error) {
	var n Inode
	if err := v.Load(ino, &n); err != nil {
		return Pattern{}, err
	}
	p := Pattern{Attr: n.Attr, xattrBytes: n.xattrBytes}
	err := v.Tree.Scan(fskey.New(ino, fskey.Target), fskey.End(ino, fskey.Xattr), func(item tree.Item) bool {
		p.items = append(p.items, BlobOf(item).Item(slices.Clone(item.Key[fskey.PrefixLen-1:])))
		return true
	})
	return p, err
}

// MakeFromPattern adds an inode under a name that is free.
func (t *Txn) MakeFromPattern(at Dentry, p Pattern) (Ino, error) {
	dir, err := t.editDirWithout(at.Dir, at.Name)
	if err != nil {
		return 0, err
	}
	n := t.allocate(Spec{Mode: p.Mode, Device: p.Device})
	if !n.IsDir() {
		n.Size = p.Size
	}
	t.addFirstName(dir, DirEntry{Name: at.Name}, n)
	return n.Ino, t.copyPattern(n, p)
}

// ApplyPattern changes an inode of the pattern's type. A directory keeps its entries and its modification time.
func (t *Txn) ApplyPattern(ino Ino, p Pattern) error {
	n, err := t.Edit(ino)
	if err != nil {
		return err
	}
	t.Batch.DeleteRange(fskey.New(ino, fskey.Target), fskey.End(ino, fskey.Xattr))
	return t.copyPattern(n, p)
}

func (t *Txn) copyPattern(n *Inode, p Pattern) error {
	for _, item := range p.items {
		item.Key = append(fskey.New(n.Ino, fskey.Kind(item.Key[0])), item.Key[1:]...)
		t.Batch.Put(item)
	}
	if p.Content {
		n.noteSpan(p.From)
		n.noteWrite(t.Now)
		n.Size = p.Size
	}
	n.Mode, n.UID, n.GID = p.Mode, p.UID, p.GID
	n.setXattrBytes(p.xattrBytes)
	if !n.IsDir() {
		n.Modified = p.Modified
	}
	if !p.Content || p.From >= p.To {
		return nil
	}
	return t.Splice(n, p.From, p.To, p.Extents)
}

// Detach takes a name away, and leaves its inode for Attach or Discard.
func (t *Txn) Detach(at Dentry) error {
	dir, e, err := t.editEntry(at.Dir, at.Name)
	if err != nil {
		return err
	}
	n, err := t.Edit(e.Ino)
	if err != nil {
		return err
	}
	if !n.IsDir() {
		n.Links--
	}
	t.deleteEntry(dir, e)
	return nil
}

// Attach gives a free name to a file, or to a directory that has none.
func (t *Txn) Attach(ino Ino, at Dentry) error {
	dir, err := t.editDirWithout(at.Dir, at.Name)
	if err != nil {
		return err
	}
	n, err := t.Edit(ino)
	if err != nil {
		return err
	}
	if !n.IsDir() {
		n.Links++
	}
	t.putEntry(dir, DirEntry{Name: at.Name, Ino: ino, Type: n.Type(), Cookie: dir.nextCookie()})
	return nil
}

// Discard removes a detached inode, unless it has a name. It reports whether it did.
func (t *Txn) Discard(ino Ino) (bool, error) {
	dir, _, err := t.parent(ino)
	if err != nil || dir != 0 {
		return false, err
	}
	n, err := t.Edit(ino)
	if err != nil {
		return false, err
	}
	if n.IsDir() && n.Size > 0 {
		return false, errs.ErrNotEmpty
	}
	n.Links = 0
	t.release(n)
	return true, nil
}
