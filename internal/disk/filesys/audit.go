package filesys

import (
	"errors"
	"hash/maphash"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Audit checks that a tree's items, which it is given in order, make a consistent file system. It takes constant
// memory: each fact on which two inodes must agree is hashed, and one inode adds the hash to a sum while the other
// subtracts it.
type Audit struct {
	// Fixed is set for a block disk, whose image's inode does not count its extents.
	Fixed bool
	// HiddenInode returns the hidden inode that the item of a version or an upload stands for, or zero.
	HiddenInode func(tree.Item) (Ino, error)

	seed    maphash.Seed
	balance uint64
	found   Totals
	fault   error

	current                        Inode
	names, entries, subdirectories int64
	allocated, end, xattrBytes     int64
	remote, source                 bool
}

// fact is a statement that two inodes must both make, such as that one is the parent of the other.
type fact struct {
	kind  fskey.Kind
	dir   Ino
	entry DirEntry
}

func (a *Audit) count(by int, f fact) {
	if a.seed == (maphash.Seed{}) {
		a.seed = maphash.MakeSeed()
	}
	a.balance += uint64(by) * maphash.Comparable(a.seed, f)
}

func (a *Audit) require(ok bool, ino Ino, what string) {
	if !ok && a.fault == nil {
		a.fault = errs.New(errs.ErrDamaged, "inode %d %s", ino, what)
	}
}

// Item checks the tree's next item.
func (a *Audit) Item(item tree.Item) {
	if a.fault != nil {
		return
	}
	ino, kind := Owner(item.Key), fskey.KindOf(item.Key)
	switch {
	case kind == fskey.Orphan:
		a.found.Orphans++
		a.count(1, fact{kind: fskey.Orphan, dir: Ino(fskey.Number(item.Key, 0))})
	case kind == fskey.Version || kind == fskey.Upload:
		var hidden Ino
		hidden, a.fault = a.HiddenInode(item)
		if hidden != 0 || kind == fskey.Upload { // Only a delete marker has no inode.
			a.count(1, fact{kind: fskey.Version, dir: hidden})
		}
	case kind == fskey.NullVersion || kind == fskey.Uncertain || fskey.Lock <= kind && kind <= fskey.Conflict:
		// These are stored under inode 0, and no inode has to agree with them.
	case kind == fskey.Inode:
		a.finishInode()
		a.fault = errors.Join(a.fault, a.current.decode(ino, item.Value))
		a.found.Inodes++
		if ino < firstImported {
			a.found.NextIno = ino + 1
		}
	case ino != a.current.Ino || kind == 0:
		a.require(false, ino, "is gone, but left items behind")
	default:
		a.fault = a.checkPart(item)
	}
}

// checkPart checks an item that belongs to the current inode.
func (a *Audit) checkPart(item tree.Item) error {
	n := &a.current
	switch kind := fskey.KindOf(item.Key); kind {
	case fskey.Parent:
		a.names++
		entry := DirEntry{Ino: n.Ino, Type: n.Type(), Cookie: Cookie(fskey.Number(item.Key, 1))}
		a.count(-1, fact{fskey.Parent, Ino(fskey.Number(item.Key, 0)), entry})
	case fskey.Source:
		a.source = true
	case fskey.Xattr:
		a.xattrBytes += int64(len(fskey.Suffix(item.Key)) + 1)
	case fskey.Name, fskey.Listing:
		e, err := decodeEntry(item)
		if kind == fskey.Listing {
			a.count(-1, fact{fskey.Listing, n.Ino, e})
			return err
		}
		a.count(1, fact{fskey.Listing, n.Ino, e})
		e.Name = ""
		a.count(1, fact{fskey.Parent, n.Ino, e})
		a.entries++
		if e.IsDir() {
			a.subdirectories++
		}
		return err
	case fskey.Extent:
		e, err := decodeExtent(item)
		a.require(e.From >= a.end, n.Ino, "has overlapping extents")
		a.require(!e.IsData() || e.To <= n.Size, n.Ino, "has data past its end")
		a.remote = a.remote || e.Remote
		a.allocated, a.end = a.allocated+e.To-e.From, e.To
		return errors.Join(err, a.fault)
	}
	return nil
}

func (a *Audit) finishInode() {
	n := &a.current
	if n.Ino == 0 {
		return
	}
	links := a.names
	if n.IsDir() && (a.names == 1 || n.Ino == Root) {
		links = 2 + a.subdirectories
	} else if n.isHidden() {
		links++
		a.count(-1, fact{kind: fskey.Version, dir: n.Ino})
	}
	if links == 0 {
		a.count(-1, fact{kind: fskey.Orphan, dir: n.Ino})
	}
	a.require(int64(n.Links) == links, n.Ino, "has a wrong link count")
	a.require(!n.IsDir() || n.Size == a.entries, n.Ino, "has a wrong count of entries")
	a.require(a.Fixed || n.Allocated == a.allocated, n.Ino, "has a wrong count of allocated bytes")
	a.require(n.xattrBytes == a.xattrBytes, n.Ino, "has a wrong count of attributes")
	a.require(!a.remote || a.source, n.Ino, "has bytes in a linked bucket, but no object there")
	a.remote, a.source = false, false
	a.names, a.entries, a.subdirectories, a.allocated, a.end, a.xattrBytes = 0, 0, 0, 0, 0, 0
}

// Finish returns the first fault, given the totals that the catalog holds for the tree.
func (a *Audit) Finish(totals Totals) error {
	a.finishInode()
	switch {
	case a.fault != nil:
		return a.fault
	case a.balance != 0:
		return errs.New(errs.ErrDamaged, "directory entries and inodes disagree")
	case a.found.Inodes != totals.Inodes || a.found.Orphans != totals.Orphans || a.found.NextIno > totals.NextIno:
		return errs.New(errs.ErrDamaged, "the catalog's counts of inodes are wrong")
	}
	return nil
}
