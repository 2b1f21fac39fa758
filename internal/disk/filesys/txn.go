package filesys

import (
	"slices"
	"time"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Data keeps bytes outside the tree.
type Data interface {
	Reader
	Put(p []byte) (address.Range, error)
}

// Totals are the counters that are stored with a tree.
type Totals struct {
	NextIno  Ino
	Inodes   int64
	Orphans  int64  // inodes that lost their last name while they were in use
	Imported uint64 // inodes that a checkpoint has imported from a linked bucket
	Written  bool   // whether a block disk has ever been written
}

// FileSpan is the bytes of a file from one offset up to another.
type FileSpan struct {
	Ino      Ino
	From, To int64
}

// Txn gathers one operation's edits. Its reads see the tree as it was before them.
type Txn struct {
	View
	Data   Data
	Totals Totals
	Now    time.Time
	// Limit is the most data that the tree may hold, or zero for no limit.
	Limit int64
	// InUse says whether an inode must outlive its last name.
	InUse func(Ino) bool
	// BeingWritten says whether an inode is open for writing. Only imports from a linked bucket need it.
	BeingWritten func(Ino) bool
	// Queues is set on a linked disk, where each inode that changes joins the write-back queue.
	Queues bool
	// IgnoresFlags is set for a change that no user asks for, and that must be made even to an immutable inode.
	IgnoresFlags bool
	// ImportingCheckpoint is the tree's id if the tree is a checkpoint that is importing from a linked bucket.
	ImportingCheckpoint uint64

	// Orphaned is set to an inode that the operation left in use but with no name.
	Orphaned Ino
	// Replaced is set to the span of a file whose bytes the operation replaced, or cut off.
	Replaced FileSpan
	// Fresh is the first range that the operation added to the journal, and that no tree holds yet.
	Fresh address.Range
	// FreshBytes counts the new data that the operation gave to files.
	FreshBytes int64
	// SharesData is set if the operation gave a file data that was stored before.
	SharesData bool
	// Batch holds the edits so far, except for those to inodes, which Finish adds.
	Batch tree.Batch

	edited []*Inode
}

// Finish returns the edits, which are empty if nothing changed.
func (t *Txn) Finish() tree.Batch {
	var buf [128]byte
	for _, n := range t.edited {
		t.Batch.Put(tree.Item{Key: fskey.New(n.Ino, fskey.Inode), Value: n.encode(buf[:0])})
		if t.Queues && n.Links > 0 && !n.isHidden() && n.Ino != Root {
			t.Queue(n.Ino)
		}
	}
	t.edited = nil
	return t.Batch
}

// Edit returns an inode to change, which Finish will store. It sets the inode's change time. Every call for one
// inode returns the same value, so later steps of an operation see what earlier ones did to it.
func (t *Txn) Edit(ino Ino) (*Inode, error) {
	n, err := t.EditAny(ino)
	if err == nil && n.isHidden() {
		return nil, errs.New(errs.ErrNotPermitted, "inode %d is a version or an upload", ino)
	}
	return n, err
}

// EditAny is like Edit, but accepts a hidden inode too.
func (t *Txn) EditAny(ino Ino) (*Inode, error) {
	if n := t.findEdited(ino); n != nil {
		return n, nil
	}
	n, err := t.EditQuietly(ino)
	if err != nil {
		return nil, err
	}
	n.Changed = t.Now
	n.Changes++
	return n, nil
}

// EditQuietly is like EditAny, but does not count as a change to the inode.
func (t *Txn) EditQuietly(ino Ino) (*Inode, error) {
	if n := t.findEdited(ino); n != nil {
		return n, nil
	}
	n := &Inode{}
	if err := t.Load(ino, n); err != nil {
		return nil, err
	}
	t.edited = append(t.edited, n)
	return n, nil
}

func (t *Txn) findEdited(ino Ino) *Inode {
	for _, n := range t.edited {
		if n.Ino == ino {
			return n
		}
	}
	return nil
}

// Destroy removes an inode and every item under its number. The inode must have no name left.
func (t *Txn) Destroy(ino Ino) {
	t.edited = slices.DeleteFunc(t.edited, func(n *Inode) bool { return n.Ino == ino })
	t.Batch.DeleteRange(fskey.New(ino, 0), fskey.New(ino+1, 0))
	t.Totals.Inodes--
}

// noteData is told of each range that the operation gives to a file.
func (t *Txn) noteData(r address.Range) {
	if t.Fresh.Len > 0 && r.Compare(t.Fresh.Addr) >= 0 {
		t.FreshBytes += r.Len
	} else if r.Len > 0 {
		t.SharesData = true
	}
}

// PutData adds bytes to the journal, for an item of this transaction to point to.
func (t *Txn) PutData(p []byte) (address.Range, error) {
	stored, err := t.Data.Put(p)
	if t.Fresh == (address.Range{}) {
		t.Fresh = stored
	}
	return stored, err
}
