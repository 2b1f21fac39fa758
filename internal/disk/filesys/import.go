package filesys

import (
	"encoding/binary"
	"slices"
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is all that the POSIX rules know of linked buckets. A tree that shows one holds only the names and bytes
// that have been imported so far. An operation that needs more fails with NotImported. Package linkfs has the rest.

// ImportGuard keeps an operation from relying on names that the tree has not imported, or imported too long ago.
// Its methods fail with NotImported if the bucket must be asked first.
type ImportGuard interface {
	// RequireName guards the lookup of a name. Found says whether the directory has an entry with that name.
	RequireName(v View, dir Ino, name string, found bool) error
	// RequireListing guards whatever depends on all of a directory's names.
	RequireListing(v View, dir Ino) error
	// ReadDir is like View.ReadDir, but may return a directory's first entries before the tree has its last. The
	// entries then have cookies that only this method takes.
	ReadDir(v View, dir Ino, after Cookie, limit int) ([]DirEntry, error)
}

// Need is what an operation lacks.
type Need int

// These are the values of Need. Each comment names the fields of NotImported that say what is needed.
const (
	NeedName      Need = iota // the Name in the directory Ino
	NeedListing               // all the names in the directory Ino
	NeedAttrs                 // the real attributes of Ino, which has provisional ones
	NeedBytes                 // the bytes of Ino between From and To
	NeedMoreNames             // entries of the directory Ino after the cookie From, or to know that there are none
)

// NotImported is the error of an operation that should be run again once the tree has what it needs.
type NotImported struct {
	Need     Need
	Ino      Ino
	Name     string
	From, To int64
}

func (NotImported) Error() string { return "the data has not been fetched from the linked bucket yet" }
func (NotImported) Unwrap() error { return errs.ErrCold }

// NotImported returns the error that asks for the first bytes of a file's remote extent.
func (e Extent) NotImported(ino Ino) error {
	const maxBytes = 64 << 20
	return NotImported{Need: NeedBytes, Ino: ino, From: e.From, To: min(e.To, e.From+maxBytes)}
}

// RequireListing fails with NotImported unless the tree has all of a directory's names.
func (v View) RequireListing(dir Ino) error {
	if v.Guard == nil {
		return nil
	}
	return v.Guard.RequireListing(v, dir)
}

// LastCookie returns the cookie of the newest entry that a directory has had, or zero.
func (n *Inode) LastCookie() Cookie { return n.lastCookie }

// ReadDirOldestFirst returns up to limit entries whose cookies are greater than after, and at most through. It sees
// only the names that have been imported.
func (v View) ReadDirOldestFirst(dir Ino, after, through Cookie, limit int) (entries []DirEntry, err error) {
	for after < through && len(entries) < limit && err == nil {
		last, start := min(through, after+Cookie(limit-len(entries))), len(entries)
		err = v.scanEntries(listingKey(dir, last), listingKey(dir, after), func(e DirEntry) bool {
			entries = append(entries, e)
			return true
		})
		slices.Reverse(entries[start:])
		after = last
	}
	return entries, err
}

// A checkpoint that imports an inode must not take a number that its disk may use, since the disk can be rolled back
// to it. So each checkpoint has a range of its own, above firstImported.
const (
	firstImported        Ino = 1 << 62
	importsPerCheckpoint     = 1 << 30
)

// importedIno returns the number of the n-th inode that a checkpoint imports.
func importedIno(checkpoint, n uint64) Ino {
	return firstImported | Ino(checkpoint*importsPerCheckpoint+n)
}

// Queue adds an inode to a linked disk's write-back queue, as one that has just changed.
func (t *Txn) Queue(ino Ino) {
	t.Batch.Put(tree.Item{
		Key: fskey.New(0, fskey.Pending, uint64(ino)), Value: binary.AppendVarint(nil, t.Now.UnixMilli()),
	})
}

// ConvertToSymlink turns a file with provisional attributes, and so with at most one name, into a symbolic link.
func (t *Txn) ConvertToSymlink(n *Inode, target string) error {
	dir, cookie, err := t.parent(n.Ino)
	if err != nil {
		return err
	}
	if dir != 0 {
		e, err := t.entryAt(dir, cookie)
		if err != nil {
			return err
		}
		e.Type = syscall.S_IFLNK
		t.putEntry(&Inode{Attr: Attr{Ino: dir}}, e) // The directory's own inode does not change.
	}
	n.Mode, n.Allocated = syscall.S_IFLNK, 0
	t.DropExtents(n.Ino)
	return t.setTarget(n, target)
}
