package filesys

import (
	"syscall"

	"github.com/coppicefs/coppice/internal/errs"
)

const permissionBits = 0o7777

// SetAttr changes an inode's attributes.
func (t *Txn) SetAttr(ino Ino, c AttrChange) (Attr, error) {
	n, err := t.edit(ino)
	if err != nil {
		return Attr{}, err
	}
	if c.Size != nil {
		err = t.truncate(n, *c.Size)
	}
	if err == nil && (c.Size != nil || c.UID != nil || c.GID != nil) && !n.IsDir() {
		err = t.dropCapabilities(n)
	}
	if c.DropSetID && !n.IsDir() {
		n.dropSetID()
	}
	if c.Mode != nil {
		n.Mode = n.Type() | *c.Mode&permissionBits
	}
	set(&n.UID, c.UID)
	set(&n.GID, c.GID)
	set(&n.Accessed, c.Accessed)
	set(&n.Modified, c.Modified)
	return n.Attr, err
}

func set[T any](field, value *T) {
	if value != nil {
		*field = *value
	}
}

func (n *inode) dropSetID() {
	n.Mode &^= syscall.S_ISUID
	if n.Mode&syscall.S_IXGRP != 0 { // without it, setgid grants nothing
		n.Mode &^= syscall.S_ISGID
	}
}

func (t *Txn) truncate(n *inode, size int64) error {
	if err := RequireFile(n.Attr); err != nil {
		return err
	} else if err := CheckSpan(size, 0); err != nil {
		return err
	}
	before := n.Size
	n.noteSpan(size)
	n.Size = size
	n.noteWrite(t.Now)
	switch {
	case size == 0:
		t.batch.DeleteRange(key(n.Ino, kindExtent), key(n.Ino, kindExtent+1))
		n.Allocated = 0
	case size <= before:
		return t.splice(n, size, MaxFileSize, nil)
	}
	return nil
}

// CheckSpan refuses n bytes at offset unless a file can hold them.
func CheckSpan(offset, n int64) error {
	switch {
	case offset < 0 || n < 0:
		return errs.New(errs.ErrInvalid, "a negative offset or length")
	case offset > MaxFileSize-n:
		return errs.New(errs.ErrTooLarge, "a file holds at most 1 EiB")
	}
	return nil
}
