package filesys

import (
	"context"
	"hash/maphash"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// An audit decides whether a tree is a sound file system, given an earlier tree that is known to be one. It looks at
// the items that differ, and so costs what has changed. To audit a whole tree is to audit a change from the empty one.
//
//   - Each new item must be well formed: see audit_item.go.
//   - Each inode must count its own items rightly: see audit_inode.go.
//   - Each fact that two items must both state is hashed. One item adds the hash to a sum and the other subtracts it,
//     and an item that is removed does the opposite. So the sums end at zero. The hash has a random seed.
//   - Each directory that has a new parent must lead to the root: see audit_tree.go.

// Change is a step from one frozen tree of a disk or a checkpoint to another. Either may have unwritten nodes.
// A link's own tree is no file system, and cannot be audited.
type Change struct {
	Trees *tree.Store
	// Before must be the empty tree, or be sound with BeforeTotals and with the same value of Fixed.
	Before, After             tree.Ref
	BeforeTotals, AfterTotals Totals
	// Fixed is set for a block disk, and ImageSize is then the size of After's image.
	Fixed     bool
	ImageSize int64
	// Linked is set if After may show a linked bucket. BeforeLinked must be set if Before may, unless Linked is.
	Linked, BeforeLinked bool
	// HiddenInode returns the hidden inode that the item of a version or an upload stands for, or zero. It fails with
	// ErrDamaged if the item is malformed. If it is nil, the tree may have no such items.
	HiddenInode func(tree.Item) (Ino, error)
}

// AuditChange fails with ErrDamaged unless the tree after a change is a sound file system. It reads nodes but no data,
// and may wait for the bucket.
func AuditChange(ctx context.Context, c Change) error {
	// These two changes can make any item wrong, and only trees of linked buckets have them.
	if c.BeforeLinked && !c.Linked || c.AfterTotals.Imported < c.BeforeTotals.Imported {
		c.Before, c.BeforeTotals = tree.Ref{}, Totals{}
	}
	a := NewAudit(c)
	err := c.Trees.Diff(c.Before, c.After, func(key []byte) error {
		if err := ctx.Err(); err != nil {
			return context.Cause(ctx)
		}
		a.changed(key)
		return a.fault
	})
	if err != nil {
		return err
	}
	return a.Finish()
}

// Audit is an audit in progress. Its memory grows only with the directories that have a new parent.
type Audit struct {
	change        Change
	before, after View
	fault         error // the first one

	seed                  maphash.Seed
	sums                  [len(disagreements)]uint64
	newInodes, newOrphans int64
	inode                 inodeAudit
	depths                map[Ino]int64 // of directories that are known to lead to the root
}

// NewAudit starts an audit for a caller that walks a tree for reasons of its own. Before must be the empty tree.
func NewAudit(c Change) *Audit {
	before, after := c.Trees.Open(c.Before), c.Trees.Open(c.After)
	return &Audit{
		change: c, before: View{Tree: before.Waiting()}, after: View{Tree: after.Waiting()},
		seed: maphash.MakeSeed(), depths: map[Ino]int64{Root: 0},
	}
}

// Item checks the next item, in order of key, that the change has added.
func (a *Audit) Item(item tree.Item) {
	a.turnTo(Owner(item.Key))
	a.checkShape(item)
	if a.fault == nil {
		a.checkAgainstInode(item)
		a.count(item, 1)
	}
}

// changed checks the next key whose item the change has added, replaced or removed.
func (a *Audit) changed(key []byte) {
	a.turnTo(Owner(key))
	if a.inode.existed() || Owner(key) == 0 {
		old, found, err := a.before.Tree.Get(key)
		a.fail(err)
		if found {
			a.count(old, -1)
		}
	}
	item, found, err := a.after.Tree.Get(key)
	a.fail(err)
	if found {
		a.Item(item)
	}
}

// Finish returns the first fault.
func (a *Audit) Finish() error {
	a.finishInode()
	for topic, sum := range a.sums {
		a.require(sum == 0, disagreements[topic])
	}
	for _, check := range []func(){a.checkRoot, a.checkTotals, a.checkDepthNote, a.checkImage} {
		if a.fault == nil {
			check()
		}
	}
	return a.fault
}

// topic is a kind of fact.
type topic int

const (
	listings topic = iota
	parents
	orphans
	hiddenInodes
)

var disagreements = [...]string{
	listings:     "a directory's names and its listing disagree",
	parents:      "directory entries and inodes disagree",
	orphans:      "the list of orphans does not match the inodes that have no name",
	hiddenInodes: "versions or uploads do not match their inodes",
}

// fact is a statement that two items must both make, such as that a directory has an entry.
type fact struct {
	ino   Ino
	entry DirEntry
}

func (a *Audit) state(t topic, times int64, f fact) {
	a.sums[t] += uint64(times) * maphash.Comparable(a.seed, f)
}

// count adds an item to the sums and to its inode's tally if times is 1, and takes it out if times is -1.
func (a *Audit) count(item tree.Item, times int64) {
	ino, t := Owner(item.Key), &a.inode.tally
	switch fskey.KindOf(item.Key) {
	case fskey.Inode:
		a.newInodes += times
	case fskey.Orphan:
		a.newOrphans += times
		a.state(orphans, times, fact{ino: Ino(fskey.Number(item.Key, 0))})
	case fskey.Version, fskey.Upload:
		a.countHidden(item, times)
	case fskey.Parent:
		t.names += times
		a.inode.moved = true
		a.countParent(item, a.inode.is.Type(), times)
	case fskey.Target:
		t.targetBytes += times * blobLen(item)
	case fskey.Xattr:
		t.xattrBytes += times * int64(len(fskey.Suffix(item.Key))+1)
	case fskey.Name:
		e, err := decodeEntry(item)
		a.fail(err)
		t.entries += times
		if e.IsDir() {
			t.subdirectories += times
		}
		a.state(listings, times, fact{ino, e})
		e.Name = ""
		a.state(parents, times, fact{ino, e})
	case fskey.Listing:
		e, err := decodeEntry(item)
		a.fail(err)
		a.state(listings, -times, fact{ino, e})
	case fskey.Extent:
		e, err := decodeExtent(item)
		a.fail(err)
		t.allocated += times * (e.To - e.From)
	case fskey.Source:
		a.inode.sourceChanged = true
	}
}

func (a *Audit) countParent(item tree.Item, fileType uint32, times int64) {
	entry := DirEntry{Ino: Owner(item.Key), Type: fileType, Cookie: Cookie(fskey.Number(item.Key, 1))}
	a.state(parents, -times, fact{Ino(fskey.Number(item.Key, 0)), entry})
}

func (a *Audit) countHidden(item tree.Item, times int64) {
	if a.change.HiddenInode == nil {
		a.require(false, "the tree cannot have versions or uploads")
		return
	}
	hidden, err := a.change.HiddenInode(item)
	a.fail(err)
	if hidden != 0 || fskey.KindOf(item.Key) == fskey.Upload { // Only a delete marker has no inode.
		a.state(hiddenInodes, times, fact{ino: hidden})
	}
}

// fail records an error, unless it is nil or is not the first.
func (a *Audit) fail(err error) {
	if a.fault == nil {
		a.fault = err
	}
}

func (a *Audit) require(ok bool, problem string) {
	if !ok {
		a.fail(errs.New(errs.ErrDamaged, "%s", problem))
	}
}

// requireOfInode is like require, for a problem of the current inode.
func (a *Audit) requireOfInode(ok bool, problem string) {
	if !ok {
		a.fail(errs.New(errs.ErrDamaged, "inode %d %s", a.inode.ino, problem))
	}
}

// hasAny reports whether the new tree has a key that is at least from and less than to.
func (a *Audit) hasAny(from, to []byte) bool {
	found, err := a.after.HasAny(from, to)
	a.fail(err)
	return found
}
