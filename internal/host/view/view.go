// Package view is a client's cached view of a disk that nobody else can change. It holds the parts of the disk's tree
// that have been fetched, with the client's own changes made to them by the same code as on the server.
//
// An operation that needs more fails with tree.Unknown. The caller fetches that, and runs the operation again.
//
// What must hold: a key that is not known has not been changed since the view was last emptied. So a fetch may be
// answered at any moment after the changes made before that, and whatever it brings for keys that are known is ignored.
package view

import (
	"bytes"
	"errors"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/vfs"
)

// A view is full when it passes one of these limits. The sizes count keys and values, which take about half of a
// view's memory.
const (
	maxBytes  = 16 << 20
	maxRanges = 1 << 14
	// maxSharedBytes bounds all of the process's views. Past it, each may still hold leastBytes.
	maxSharedBytes, leastBytes = 48 << 20, 512 << 10
)

// sharedBytes is the size of all views that have not been closed.
var sharedBytes atomic.Int64

// Disk is the view of one disk. It is not safe for concurrent use.
type Disk struct {
	keys       *tree.Partial
	totals     filesys.Totals // Only NextIno is the disk's.
	bytes      int64
	generation uint64
	written    written
}

// New returns an empty view of a disk whose next inode will have a given number.
func New(nextIno vfs.Ino) *Disk {
	return &Disk{keys: tree.NewPartial(), totals: filesys.Totals{NextIno: nextIno}, written: newWritten()}
}

// Empty forgets every key. It must be called before a view is dropped.
func (d *Disk) Empty() {
	d.count(-d.bytes)
	d.keys = tree.NewPartial()
	d.generation++
}

// Generation changes whenever the view is emptied. What a fetch brings is useless if that has happened since it began.
func (d *Disk) Generation() uint64 { return d.generation }

func (d *Disk) count(bytes int64) {
	d.bytes += bytes
	sharedBytes.Add(bytes)
}

// IsFull reports whether the view has grown so large that it should be emptied.
func (d *Disk) IsFull() bool {
	crowdsOthers := d.bytes > leastBytes && sharedBytes.Load() > maxSharedBytes
	return d.bytes > maxBytes || d.keys.Ranges() > maxRanges || crowdsOthers
}

// Files returns the file system, for reading.
func (d *Disk) Files() filesys.View { return filesys.View{Tree: d.keys.Tree()} }

// Begin starts an operation. An inode that loses its last name in it stays until DropIfNameless, as it does on the
// server for a mount.
func (d *Disk) Begin(now time.Time) *filesys.Txn {
	return &filesys.Txn{
		View: d.Files(), Data: &d.written, Totals: d.totals, Now: now, InUse: func(vfs.Ino) bool { return true },
	}
}

// Commit makes the edits that an operation's Finish has returned.
func (d *Disk) Commit(t *filesys.Txn, edits tree.Batch) {
	for ino := d.totals.NextIno; ino < t.Totals.NextIno; ino++ {
		d.keys.Learn(filesys.KeysOf(ino), nil) // A new inode has no keys but those of this operation.
	}
	d.totals = t.Totals
	d.keys.Apply(edits)
	d.count(int64(len(edits)))
}

// DropIfNameless destroys an inode that has no user, unless it has a name or is not known.
func (d *Disk) DropIfNameless(ino vfs.Ino) {
	if attr, err := d.Files().Stat(ino); err != nil || attr.Links > 0 {
		return
	}
	var edits tree.Batch
	keys := filesys.KeysOf(ino)
	edits.DeleteRange(keys.From, keys.To)
	d.keys.Apply(edits)
}

var errMalformed = errors.New("the server sent keys that are out of order")

// Learn takes the outcome of a fetch: a batch that puts, in order, every item of a range of the server's tree.
func (d *Disk) Learn(r tree.KeyRange, fetched tree.Batch) error {
	if err := fetched.Check(); err != nil {
		return err
	}
	if bytes.Compare(r.From, r.To) >= 0 {
		return errMalformed
	}
	var items []tree.Item
	for e := range fetched.Edits() {
		if e.Until != nil || len(items) > 0 && bytes.Compare(items[len(items)-1].Key, e.Key) >= 0 {
			return errMalformed
		}
		items = append(items, e.Item)
	}
	for _, gap := range d.keys.Gaps(r) {
		inGap, err := filesys.ItemsWithin(items, gap)
		if err != nil {
			return err
		}
		d.keys.Learn(gap, inGap)
		d.count(int64(len(inGap)))
	}
	return nil
}

// neighbourhood is how many inodes with adjacent numbers are taken to be wanted together. They were made together, so
// they are mostly the files of a few directories.
const neighbourhood = 256

// FetchFrom returns where to start a fetch that is to bring an unknown key. That is at the start of the key's
// neighbourhood, since programs visit a directory's files in any order. The fetch may then fall short of the key.
func (d *Disk) FetchFrom(key []byte) []byte {
	start := filesys.KeysOf(filesys.Owner(key) / neighbourhood * neighbourhood).From
	if _, isExtent := filesys.ExtentEnd(key); isExtent || bytes.Compare(start, key) >= 0 {
		return key
	}
	return d.keys.Gaps(tree.KeyRange{From: start, To: tree.KeyAfter(key)})[0].From
}

// SmallFile is the size up to which files are fetched whole, and with their neighbours.
const SmallFile = 256 << 10

// SmallFilesNear visits the extents of the known small files around an inode, nearest first, until visit returns false.
func (d *Disk) SmallFilesNear(center vfs.Ino, visit func(vfs.Ino, filesys.Extent) bool) {
	files, more := d.Files(), true
	visitFile := func(ino vfs.Ino) {
		attr, err := files.Stat(ino)
		if err != nil || filesys.RequireFile(attr) != nil || attr.Size > SmallFile {
			return
		}
		_ = files.Extents(ino, 0, attr.Size, func(e filesys.Extent) bool { // What is unknown is left out.
			more = more && visit(ino, e)
			return more
		})
	}
	visitFile(center)
	for distance := vfs.Ino(1); more && distance <= neighbourhood; distance++ {
		visitFile(center + distance)
		if distance < center {
			visitFile(center - distance)
		}
	}
}
