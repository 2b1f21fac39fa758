package filesys

import (
	"errors"
	"hash/maphash"

	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Audit checks that a tree's items, shown to it in order, make a sound file system. It takes
// constant memory: facts that two inodes must agree on are hashed, added by one and taken away by
// the other.
type Audit struct {
	// Fixed is set for a block disk, whose image's inode does not count its extents.
	Fixed bool

	seed    maphash.Seed
	balance uint64
	found   Totals
	fault   error

	current                        inode
	names, entries, subdirectories int64
	allocated, end, xattrBytes     int64
	remote, source                 bool
}

// fact is something that must be stated on two sides.
type fact struct {
	kind  byte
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

// Item takes the next item.
func (a *Audit) Item(item tree.Item) {
	if a.fault != nil {
		return
	}
	ino, kind := Owner(item.Key), kindOf(item.Key)
	switch {
	case kind == kindOrphan:
		a.found.Orphans++
		a.count(1, fact{kind: kindOrphan, dir: Ino(number(item.Key, 0))})
	case kind == kindVersion:
		ver, err := decodeVersion(item)
		if a.fault = err; ver.ino != 0 {
			a.count(1, fact{kind: kindVersion, dir: ver.ino})
		}
	case kind == kindUpload:
		a.count(1, fact{kind: kindVersion, dir: uploadInode(item)})
	case kind == kindNull || kind == kindDoubt || kindLock <= kind && kind <= kindConflict:
	case kind == kindInode:
		a.finishInode()
		a.fault = errors.Join(a.fault, a.current.decode(ino, item.Value))
		if a.found.Inodes++; ino < firstVisited {
			a.found.NextIno = ino + 1
		}
	case ino != a.current.Ino || kind == 0:
		a.require(false, ino, "is gone, but left items behind")
	default:
		a.fault = a.part(item)
	}
}

func (a *Audit) part(item tree.Item) error {
	n := &a.current
	switch kind := kindOf(item.Key); kind {
	case kindParent:
		a.names++
		entry := DirEntry{Ino: n.Ino, Type: n.Type(), Cookie: Cookie(number(item.Key, 1))}
		a.count(-1, fact{kindParent, Ino(number(item.Key, 0)), entry})
	case kindSource:
		a.source = true
	case kindXattr:
		a.xattrBytes += int64(len(item.Key) - prefixLen + 1)
	case kindName, kindListing:
		e, err := decodeEntry(item)
		if kind == kindListing {
			a.count(-1, fact{kindListing, n.Ino, e})
			return err
		}
		a.count(1, fact{kindListing, n.Ino, e})
		e.Name = ""
		a.count(1, fact{kindParent, n.Ino, e})
		if a.entries++; e.IsDir() {
			a.subdirectories++
		}
		return err
	case kindExtent:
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
	} else if n.held() {
		links++
		a.count(-1, fact{kind: kindVersion, dir: n.Ino})
	}
	if links == 0 {
		a.count(-1, fact{kind: kindOrphan, dir: n.Ino})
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
