package filesys

import (
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file holds the rules by which an inode and its items must agree. A sound inode says how many items it has. So
// the old inode stands in for the items that have not changed, and those are never read.

// maxCounter bounds the counters of inodes and of cookies, so that neither can reach the bits that mark an imported
// inode or a streamed cookie.
const maxCounter = 1 << 61

// inodeAudit is the part of an Audit that is about the owner of the current key.
type inodeAudit struct {
	ino     Ino
	was, is Inode // each is zero if its tree has no such inode
	tally   tally

	extentsEnd           int64 // where the last new extent ends
	gainedRemote         bool
	moved, sourceChanged bool
}

func (n *inodeAudit) existed() bool { return n.was.Ino != 0 }
func (n *inodeAudit) exists() bool  { return n.is.Ino != 0 }

// tally sums up an inode's items.
type tally struct {
	names, entries, subdirectories     int64
	allocated, xattrBytes, targetBytes int64
}

// tally returns what the inode says of its items.
func (n *Inode) tally() tally {
	t := tally{names: int64(n.Links), allocated: n.Allocated, xattrBytes: n.xattrBytes}
	switch n.Type() {
	case 0:
		t.names = 0
	case syscall.S_IFLNK:
		t.targetBytes = n.Size
	case syscall.S_IFDIR:
		t.names, t.entries, t.subdirectories = min(t.names, 1), n.Size, max(t.names-2, 0)
		if n.Ino == Root {
			t.names = 0
		}
	}
	return t
}

// turnTo makes an inode the current one.
func (a *Audit) turnTo(ino Ino) {
	if ino == a.inode.ino {
		return
	}
	a.finishInode()
	a.inode = inodeAudit{ino: ino}
	if ino != 0 && a.fault == nil {
		a.inode.was, a.inode.is = a.load(a.before, ino), a.load(a.after, ino)
		a.inode.tally = a.inode.was.tally()
	}
}

// load returns the zero Inode if there is no such inode.
func (a *Audit) load(v View, ino Ino) (n Inode) {
	item, found, err := v.Tree.Get(fskey.New(ino, fskey.Inode))
	if found {
		err = n.decode(ino, item.Value)
	}
	a.fail(err)
	return n
}

// checkAgainstInode checks a new item of the current inode.
func (a *Audit) checkAgainstInode(item tree.Item) {
	n := &a.inode
	a.requireOfInode(n.ino == 0 || n.exists(), "is gone, but left items behind")
	switch fskey.KindOf(item.Key) {
	case fskey.Name: // The listing must say the same, so it needs no check.
		e, err := decodeEntry(item)
		a.fail(err)
		if CheckName(e.Name) != nil {
			a.fail(errs.New(errs.ErrDamaged, "inode %d has an entry with the impossible name %q", n.ino, e.Name))
		}
		a.requireOfInode(ReservedCookies < e.Cookie && e.Cookie <= n.is.lastCookie, problemCookie)
	case fskey.Extent:
		e, err := decodeExtent(item)
		a.fail(err)
		a.checkExtent(e)
	}
}

const (
	problemCookie  = "has an entry whose cookie it has not handed out"
	problemPastEnd = "has data past its end"
)

func (a *Audit) checkExtent(e Extent) {
	n := &a.inode
	overlaps := e.From < n.extentsEnd
	if n.existed() && a.fault == nil {
		// The first extent that ends after e starts must be e itself, and the next one must start after e.
		err := a.after.Extents(n.ino, e.From, MaxFileSize, func(other Extent) bool {
			overlaps = overlaps || other.To != e.To && other.From < e.To
			return other.To == e.To
		})
		a.fail(err)
	}
	a.requireOfInode(!overlaps, "has overlapping extents")
	a.requireOfInode(!e.IsData() || e.To <= n.is.Size, problemPastEnd)
	n.extentsEnd, n.gainedRemote = e.To, n.gainedRemote || e.Remote
}

// finishInode checks the current inode, once all of its changed items have been counted.
func (a *Audit) finishInode() {
	n := &a.inode
	if n.ino == 0 || a.fault != nil {
		return
	}
	if n.existed() {
		a.countUnnamed(&n.was, -1)
	}
	if n.existed() && n.was.Type() != n.is.Type() {
		a.recountParents()
	}
	if !n.exists() {
		a.requireOfInode(!a.hasAny(fskey.New(n.ino, 0), fskey.New(n.ino+1, 0)), "is gone, but left items behind")
		return
	}
	a.countUnnamed(&n.is, 1)
	a.checkAttributes(&n.is)
	a.checkTally()
	a.checkLoweredLimits()
	a.checkSource()
	if n.is.IsDir() && n.is.Links > 0 && (n.moved || !n.was.IsDir()) {
		a.depthOf(n.ino)
	}
}

// countUnnamed states that an inode must have an item under inode 0, if it is hidden or an orphan.
func (a *Audit) countUnnamed(n *Inode, times int64) {
	switch {
	case n.isHidden():
		a.state(hiddenInodes, -times, fact{ino: n.Ino})
	case n.Links == 0:
		a.state(orphans, -times, fact{ino: n.Ino})
	}
}

// recountParents corrects the sums for an inode whose type has changed. They have taken all of its names, even the old
// ones, to be of the new type.
func (a *Audit) recountParents() {
	n := &a.inode
	a.fail(a.before.scanKind(n.ino, fskey.Parent, func(item tree.Item) bool {
		a.countParent(item, n.was.Type(), -1)
		a.countParent(item, n.is.Type(), 1)
		return true
	}))
}

func (a *Audit) checkAttributes(n *Inode) {
	switch n.Type() {
	case syscall.S_IFREG:
	case 0:
		a.requireOfInode(n.Links == 1, "has a wrong link count")
	case syscall.S_IFDIR:
		a.requireOfInode(n.Links != 1, "has a wrong link count")
		a.requireOfInode(n.Links > 0 || n.Size == 0, "is a removed directory, but has entries")
	case syscall.S_IFLNK:
		a.requireOfInode(n.Size > 0, "is a symbolic link with no target")
	case syscall.S_IFCHR, syscall.S_IFBLK, syscall.S_IFIFO, syscall.S_IFSOCK:
		a.requireOfInode(n.Size == 0, "is a special file, but has a size")
	default:
		a.requireOfInode(false, "has no known file type")
	}
	a.requireOfInode(n.Mode&^(syscall.S_IFMT|permissionBits) == 0, "has unknown bits in its mode")
	a.requireOfInode(n.Allocated == 0 || n.Type() == syscall.S_IFREG || n.isHidden(), "is no file, but has extents")
	a.requireOfInode(n.lastCookie <= maxCounter, "has run out of cookies")
	if n.Ino >= firstImported {
		handedOut := !vfs.IsVirtual(n.Ino) && uint64(n.Ino)%importsPerCheckpoint < a.change.AfterTotals.Imported
		a.requireOfInode(handedOut, "has a number that the disk has not handed out")
	}
}

func (a *Audit) checkTally() {
	found, stated := a.inode.tally, a.inode.is.tally()
	isImage := a.change.Fixed && a.inode.ino == ImageIno // An image's inode does not count its extents.
	a.requireOfInode(found.names == stated.names, "has a wrong link count")
	a.requireOfInode(found.entries == stated.entries, "has a wrong count of entries")
	a.requireOfInode(found.subdirectories == stated.subdirectories, "has a wrong count of subdirectories")
	a.requireOfInode(found.allocated == stated.allocated || isImage, "has a wrong count of allocated bytes")
	a.requireOfInode(found.xattrBytes == stated.xattrBytes, "has a wrong count of attributes")
	a.requireOfInode(found.targetBytes == stated.targetBytes, "has a wrong length of link target")
}

// checkLoweredLimits checks the items that have not changed, if the inode's size or its last cookie has fallen.
func (a *Audit) checkLoweredLimits() {
	n := &a.inode
	if n.is.lastCookie < n.was.lastCookie {
		a.requireOfInode(!a.hasAny(fskey.New(n.ino, fskey.Listing), listingKey(n.ino, n.is.lastCookie)), problemCookie)
	}
	if n.is.Size < n.was.Size {
		a.fail(a.after.Extents(n.ino, n.is.Size, n.was.Size, func(e Extent) bool {
			a.requireOfInode(!e.IsData(), problemPastEnd)
			return a.fault == nil
		}))
	}
}

// checkSource requires a source for remote bytes, and a linked bucket for a source. But a checkpoint that has been
// materialized keeps the sources of its directories and of its orphans, which nothing reads.
func (a *Audit) checkSource() {
	n := &a.inode
	if !n.existed() && !n.sourceChanged && !n.gainedRemote { // This saves a lookup for most new inodes.
		return
	}
	if a.hasAny(fskey.New(n.ino, fskey.Source), fskey.End(n.ino, fskey.Source)) {
		allowed := a.change.Linked || n.is.IsDir() || n.is.Links == 0
		a.requireOfInode(allowed, "has an object in a linked bucket, but the disk has no such bucket")
		return
	}
	remote := n.gainedRemote
	if n.sourceChanged && !remote { // A file loses its source once, when its last bytes have been copied in.
		a.fail(a.after.Extents(n.ino, 0, MaxFileSize, func(e Extent) bool {
			remote = e.Remote
			return !remote
		}))
	}
	a.requireOfInode(!remote, "has bytes in a linked bucket, but no object there")
}
