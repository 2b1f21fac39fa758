// Package filesys lays a POSIX file system out in a tree, and holds the rules of each operation. A block disk is the
// same layout with one file in it.
//
// An operation only reads the tree, and lists its edits in a Txn. The caller journals and applies them. So an
// operation that fails changes nothing, and replay needs none of this package.
//
// Two packages build on this one, and it imports neither: objectfs shows the tree as an S3 bucket, and linkfs ties it
// to an existing bucket. They use the lower-level methods, which take or return an Inode. Keep this package's imports
// few, since it is meant to run in clients too.
//
// Checking modes and ACLs is left to the caller's kernel. The package takes no locks.
package filesys

import (
	"bytes"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// These limit the lengths in bytes of a name, a link's target, an attribute's value, a file and the list of a file's
// attributes, and the number of links to one inode.
const (
	MaxName     = vfs.MaxFileName
	MaxTarget   = 4095
	MaxXattr    = 64 << 10
	MaxFileSize = 1 << 60

	maxXattrList = 64 << 10
	maxLinks     = 1 << 31
)

// Reader reads the bytes that a tree points to.
type Reader interface {
	ReadAt(p []byte, addr address.Addr) error
}

// View reads one file system.
type View struct {
	Tree *tree.Tree
	// Guard is set if the tree shows a linked bucket. Without it, an operation sees only what has been imported.
	Guard ImportGuard
	// AllowProvisional lets an operation with a Guard use inodes whose attributes are still provisional.
	AllowProvisional bool
}

// Stat returns an inode's attributes.
func (v View) Stat(ino Ino) (Attr, error) {
	var n Inode
	err := v.Load(ino, &n)
	return n.Attr, err
}

// Load reads an inode into n. It fails with ErrStale if there is no such inode.
func (v View) Load(ino Ino, n *Inode) error {
	item, found, err := v.Tree.Get(fskey.New(ino, fskey.Inode))
	switch {
	case err != nil:
		return err
	case !found && vfs.IsVirtual(ino):
		return errs.ErrReadOnly
	case !found:
		return errs.New(errs.ErrStale, "inode %d is gone", ino)
	}
	if err := n.decode(ino, item.Value); err != nil {
		return err
	}
	if n.Provisional && v.Guard != nil && !v.AllowProvisional {
		return NotImported{Need: NeedAttrs, Ino: ino}
	}
	return nil
}

// Has reports whether there is such an inode.
func (v View) Has(ino Ino) (bool, error) {
	_, has, err := v.Tree.Get(fskey.New(ino, fskey.Inode))
	return has, err
}

// Same reports whether an inode is unchanged between two file systems that have a common ancestor.
func (v View) Same(other View, ino Ino) (bool, error) {
	a, found, err := v.Tree.Get(fskey.New(ino, fskey.Inode))
	if !found {
		return false, err
	}
	b, found, err := other.Tree.Get(fskey.New(ino, fskey.Inode))
	return found && bytes.Equal(a.Value, b.Value), err
}

// Inodes returns up to limit of the inode numbers that follow a given one.
func (v View) Inodes(after Ino, limit int) (inodes []Ino, err error) {
	for len(inodes) < limit {
		found := false
		err := v.Tree.Scan(fskey.New(after+1, 0), fskey.New(^Ino(0), 0), func(item tree.Item) bool {
			after, found = Owner(item.Key), true
			return false
		})
		if err != nil || !found {
			return inodes, err
		}
		inodes = append(inodes, after)
	}
	return inodes, nil
}

// Scan is like the tree's Scan, but visit can fail. Scan stops at the first error, and returns it.
func (v View) Scan(from, to []byte, visit func(tree.Item) (more bool, err error)) error {
	var visitErr error
	err := v.Tree.Scan(from, to, func(item tree.Item) (more bool) {
		more, visitErr = visit(item)
		return more && visitErr == nil
	})
	if err != nil {
		return err
	}
	return visitErr
}

// HasAny reports whether the tree has a key that is at least from and less than to.
func (v View) HasAny(from, to []byte) (found bool, err error) {
	err = v.Tree.Scan(from, to, func(tree.Item) bool {
		found = true
		return false
	})
	return found, err
}

// scanKind visits an inode's items of one kind, until visit returns false.
func (v View) scanKind(ino Ino, kind fskey.Kind, visit func(tree.Item) bool) error {
	return v.Tree.Scan(fskey.New(ino, kind), fskey.End(ino, kind), visit)
}
