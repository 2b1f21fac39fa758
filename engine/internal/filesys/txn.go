// Package filesys lays a POSIX file system out in a tree. It owns the keys and values, and the
// rules of each operation. A block disk is the same layout holding one file, and the files that start
// with "object" show the same tree as a bucket. Those that start with "link" tie it to somebody else's.
//
// An operation only reads the tree, and lists its edits in a Txn; the caller journals and applies
// them. So an operation that fails changes nothing, and replay needs none of this package.
//
// Checking permissions is left to the caller's kernel. The package takes no locks.
package filesys

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Limits.
const (
	MaxName     = vfs.MaxFileName
	MaxTarget   = 4095
	MaxXattr    = 64 << 10
	MaxFileSize = 1 << 60

	maxXattrList = 64 << 10
	maxLinks     = 1 << 31
	maxInline    = 512 // a longer target or xattr is stored as data
)

// Reader reads bytes that a tree points to.
type Reader interface {
	ReadAt(p []byte, addr journal.Addr) error
}

// Data keeps bytes outside the tree.
type Data interface {
	Reader
	Put(p []byte) (journal.Range, error)
}

// View reads one file system.
type View struct {
	Tree *tree.Tree
	// Disk is the one whose Object Locks hold here.
	Disk uint64
	// VersionedAt is when that disk first kept versions, in Unix nanoseconds, or zero.
	VersionedAt int64
	// Bulky allows an operation on an object of many extents.
	Bulky bool
	// Visits is set if the tree shows a linked bucket. An operation then fails with Unvisited rather than go
	// by what the tree has yet to learn.
	Visits Visits
	// Sketches lets it go by inodes that have yet to be given their traits.
	Sketches bool
}

// Totals are the counters that travel with a tree.
type Totals struct {
	NextIno Ino
	Inodes  int64
	Orphans int64 // inodes with no name that were still in use
	Visited uint64
	Written bool // a block disk has been, at any time
}

// Txn gathers one operation's edits. Its reads see the tree as it was before them.
type Txn struct {
	View
	Data   Data
	Totals Totals
	Now    time.Time
	// Limit is the most data that the tree may hold, or zero.
	Limit int64
	// Versioning and ObjectLock are the disk's settings, for changes to objects.
	Versioning record.Versioning
	ObjectLock *record.ObjectLock
	// InUse says whether an inode must outlive its last name.
	InUse func(Ino) bool
	// BeingWritten says whether an inode is open for writing.
	BeingWritten func(Ino) bool
	// Queues is set on a linked disk, where each inode that changes joins the write-back queue.
	Queues bool
	// Visitor is the id of a checkpoint that is being given inodes from a linked bucket.
	Visitor uint64
	// Orphaned is set to an inode that the operation left in use but with no name.
	Orphaned Ino
	// Fresh is the first range that the operation added to the journal, and that no tree holds yet.
	Fresh journal.Range

	batch  tree.Batch
	edited []*inode
}

// Finish returns the edits, which are empty if nothing changed.
func (t *Txn) Finish() tree.Batch {
	var buf [128]byte
	for _, n := range t.edited {
		t.batch.Put(tree.Item{Key: key(n.Ino, kindInode), Value: n.encode(buf[:0])})
		if t.Queues && n.Links > 0 && !n.held() && n.Ino != Root {
			t.Queue(n.Ino)
		}
	}
	t.edited = nil
	return t.batch
}

// Stat returns an inode's attributes.
func (v View) Stat(ino Ino) (Attr, error) {
	var n inode
	err := v.load(ino, &n)
	return n.Attr, err
}

// Has reports whether there is such an inode.
func (v View) Has(ino Ino) (bool, error) {
	_, has, err := v.Tree.Get(key(ino, kindInode))
	return has, err
}

// Same reports whether an inode is unchanged between two file systems of one lineage.
func (v View) Same(other View, ino Ino) (bool, error) {
	a, inA, errA := v.Tree.Get(key(ino, kindInode))
	b, inB, errB := other.Tree.Get(key(ino, kindInode))
	return inA && inB && bytes.Equal(a.Value, b.Value), cmp.Or(errA, errB)
}

func (v View) load(ino Ino, n *inode) error {
	item, ok, err := v.Tree.Get(key(ino, kindInode))
	if err != nil {
		return err
	} else if !ok && ino >= vfs.FirstVirtual {
		return errs.ErrReadOnly
	} else if !ok {
		return errs.New(errs.ErrStale, "inode %d is gone", ino)
	} else if err := n.decode(ino, item.Value); err != nil || !n.sketch || v.Visits == nil || v.Sketches {
		return err
	}
	return Unvisited{Need: NeedTraits, Ino: ino}
}

// scanKind visits an inode's items of one kind.
func (v View) scanKind(ino Ino, kind byte, visit func(tree.Item) bool) error {
	return v.Tree.Scan(key(ino, kind), key(ino, kind+1), visit)
}

// edit returns an inode that Finish will store, with its change time set.
func (t *Txn) edit(ino Ino) (*inode, error) {
	n, err := t.editAny(ino)
	if err == nil && n.held() {
		return nil, errs.New(errs.ErrNotPermitted, "inode %d is a version or an upload", ino)
	}
	return n, err
}

func (t *Txn) editAny(ino Ino) (*inode, error) {
	for _, n := range t.edited {
		if n.Ino == ino {
			return n, nil
		}
	}
	n := &inode{}
	if err := t.load(ino, n); err != nil {
		return nil, err
	}
	n.Changed = t.Now
	n.changes++
	t.edited = append(t.edited, n)
	return n, nil
}

// destroy removes an inode and everything under its number.
func (t *Txn) destroy(n *inode) {
	t.edited = slices.DeleteFunc(t.edited, func(o *inode) bool { return o.Ino == n.Ino })
	t.batch.DeleteRange(key(n.Ino, 0), key(n.Ino+1, 0))
	t.Totals.Inodes--
}

func (t *Txn) putBlob(k, value []byte) error {
	b, err := t.newBlob(value)
	t.batch.Put(tree.Item{Key: k, Value: b.inline, Data: b.stored})
	return err
}

func (t *Txn) newBlob(value []byte) (Blob, error) {
	if len(value) <= maxInline {
		return Blob{inline: value}, nil
	}
	stored, err := t.putData(value)
	return Blob{stored: stored}, err
}

func (t *Txn) putData(p []byte) (journal.Range, error) {
	stored, err := t.Data.Put(p)
	t.Fresh = cmp.Or(t.Fresh, stored)
	return stored, err
}

// Blob is a symbolic link's target, an extended attribute's value or a facet, not yet read.
type Blob struct {
	inline []byte
	stored journal.Range
}

// Read returns the value. It does not use the tree.
func (b Blob) Read(data Reader) ([]byte, error) {
	if b.stored.Len == 0 {
		return b.inline, nil
	}
	value := make([]byte, b.stored.Len)
	return value, data.ReadAt(value, b.stored.Addr)
}

func (v View) getBlob(k []byte) (Blob, bool, error) {
	item, ok, err := v.Tree.Get(k)
	return Blob{slices.Clone(item.Value), item.Data}, ok, err
}
