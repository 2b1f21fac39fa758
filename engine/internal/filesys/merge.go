package filesys

import (
	"slices"

	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is the steps that a merge is made of. An inode may have no name between them, so only the tree
// after the last one is sound.

// Places returns the directory and the name of each of an inode's entries.
func (v View) Places(ino Ino) (places []Place, err error) {
	var broken error
	err = v.scanKind(ino, kindParent, func(item tree.Item) bool {
		var e DirEntry
		dir := Ino(number(item.Key, 0))
		e, broken = v.entryAt(dir, Cookie(number(item.Key, 1)))
		places = append(places, Place{dir, e.Name})
		return broken == nil
	})
	if broken != nil {
		return nil, broken
	}
	return places, err
}

// Place is a name in a directory.
type Place struct {
	Dir  Ino
	Name string
}

// RequireLocal fails with Unvisited while any of a span is only in a linked bucket.
func (v View) RequireLocal(ino Ino, from, to int64) error {
	_, next, err := v.NextRemote(ino, from)
	if next.Remote && next.From < to {
		return next.Clip(from, to).unvisited(ino)
	}
	return err
}

// Pattern is what an inode of another tree should be given. It shares the data that it points to.
type Pattern struct {
	Attr
	// Content is set if the bytes change. Extents then replace the span From to To.
	Content  bool
	From, To int64
	Extents  []Extent
	// Metadata is set if its headers or tags as an object change, as they may with its bytes too.
	Metadata bool

	items      []tree.Item // its target and xattrs, with keys that lack the inode
	xattrBytes int64
	object     *likeness
}

// Pattern returns an inode's, but for its content.
func (v View) Pattern(ino Ino) (p Pattern, err error) {
	l, err := v.loadLabelled(ino)
	if p.Attr, p.xattrBytes = l.Attr, l.xattrBytes; err != nil {
		return p, err
	}
	err = v.Tree.Scan(key(ino, kindTarget), key(ino, kindXattr+1), func(item tree.Item) bool {
		p.items = append(p.items, tree.Item{Key: slices.Clone(item.Key[prefixLen-1:]), Value: slices.Clone(item.Value), Data: item.Data})
		return true
	})
	if err != nil || !l.stored || l.IsDir() {
		return p, err
	}
	o := Object{ino: ino}
	o.setLabel(l.label, 0)
	p.object = &likeness{Payload: Payload{Size: l.Size}, label: l.label, modified: l.Modified}
	p.object.facets, err = v.Facets(o)
	return p, err
}

// MakeLike adds an inode under a name that is free.
func (t *Txn) MakeLike(at Place, p Pattern) (Ino, error) {
	dir, err := t.editDirWithout(at.Dir, at.Name)
	if err != nil {
		return 0, err
	}
	n := t.allocate(Spec{Mode: p.Mode, Device: p.Device})
	if n.Links = 1; n.IsDir() {
		n.Links = 2
	} else {
		n.Size = p.Size
	}
	t.putEntry(dir, DirEntry{Name: at.Name, Ino: n.Ino, Type: n.Type(), Cookie: dir.nextCookie()})
	return n.Ino, t.imitate(n, p)
}

// Imitate changes an inode of the same type. A directory keeps its entries and its time.
func (t *Txn) Imitate(ino Ino, p Pattern) error {
	n, err := t.edit(ino)
	if err != nil {
		return err
	}
	t.batch.DeleteRange(key(ino, kindTarget), key(ino, kindXattr+1))
	if p.Metadata || p.Content && p.object != nil {
		t.batch.DeleteRange(facetKey(ino, facetLabel), facetKey(ino, facetParts+1))
	}
	return t.imitate(n, p)
}

func (t *Txn) imitate(n *inode, p Pattern) (err error) {
	for _, item := range p.items {
		item.Key = append(key(n.Ino, item.Key[0]), item.Key[1:]...)
		t.batch.Put(item)
	}
	if p.Content {
		n.noteSpan(p.From)
		n.noteWrite(t.Now)
		if n.Size = p.Size; p.From < p.To {
			err = t.splice(n, p.From, p.To, p.Extents)
		}
	}
	if (p.Content || p.Metadata) && p.object != nil && err == nil {
		err = t.fill(n, *p.object, 0, nil)
	}
	if n.Mode, n.UID, n.GID, n.xattrBytes = p.Mode, p.UID, p.GID, p.xattrBytes; !n.IsDir() {
		n.Modified = p.Modified
	}
	return err
}

// Detach takes a name away, and leaves its inode for Attach or Discard.
func (t *Txn) Detach(at Place) error {
	dir, e, err := t.editEntry(at.Dir, at.Name)
	if err != nil {
		return err
	}
	n, err := t.edit(e.Ino)
	if err != nil {
		return err
	} else if !n.IsDir() {
		n.Links--
	}
	t.deleteEntry(dir, e)
	return nil
}

// Attach gives a name that is free to a file, or to a directory that has none.
func (t *Txn) Attach(ino Ino, at Place) error {
	dir, err := t.editDirWithout(at.Dir, at.Name)
	if err != nil {
		return err
	}
	n, err := t.edit(ino)
	if err != nil {
		return err
	} else if !n.IsDir() {
		n.Links++
	}
	t.putEntry(dir, DirEntry{Name: at.Name, Ino: ino, Type: n.Type(), Cookie: dir.nextCookie()})
	return nil
}

// Discard ends the life of a detached inode, unless it has a name. It reports whether it did.
func (t *Txn) Discard(ino Ino) (bool, error) {
	if dir, _, err := t.parent(ino); dir != 0 || err != nil {
		return false, err
	}
	n, err := t.edit(ino)
	if err != nil {
		return false, err
	} else if n.IsDir() && n.Size > 0 {
		return false, errs.ErrNotEmpty
	}
	n.Links = 0
	t.release(n)
	return true, nil
}
