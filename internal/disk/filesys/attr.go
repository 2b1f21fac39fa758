package filesys

import (
	"syscall"

	"github.com/coppicefs/coppice/internal/errs"
)

const permissionBits = 0o7777

// SetAttr changes an inode's attributes.
func (t *Txn) SetAttr(ino Ino, c AttrChange) (Attr, error) {
	n, err := t.Edit(ino)
	if err != nil {
		return Attr{}, err
	}
	if err := t.checkSetAttr(n, c); err != nil {
		return Attr{}, err
	}
	if c.Size != nil {
		if err := t.truncate(n, *c.Size); err != nil {
			return Attr{}, err
		}
	}
	if (c.Size != nil || c.UID != nil || c.GID != nil) && !n.IsDir() {
		if err := t.dropCapabilities(n); err != nil {
			return Attr{}, err
		}
	}
	if c.DropSetID && !n.IsDir() {
		n.dropSetID()
	}
	if c.Mode != nil {
		n.SetPermissions(*c.Mode)
	}
	set(&n.UID, c.UID)
	set(&n.GID, c.GID)
	set(&n.Accessed, c.Accessed)
	set(&n.Modified, c.Modified)
	return n.Attr, nil
}

// SetPermissions sets the permission bits of the inode's mode, and leaves its type as it is.
func (n *Inode) SetPermissions(mode uint32) { n.Mode = n.Type() | mode&permissionBits }

func set[T any](field, value *T) {
	if value != nil {
		*field = *value
	}
}

func (n *Inode) dropSetID() {
	n.Mode &^= syscall.S_ISUID
	if n.Mode&syscall.S_IXGRP != 0 { // Without group execute permission, setgid grants nothing.
		n.Mode &^= syscall.S_ISGID
	}
}

func (t *Txn) truncate(n *Inode, size int64) error {
	if err := RequireFile(n.Attr); err != nil {
		return err
	}
	if err := CheckSpan(size, 0); err != nil {
		return err
	}
	before := n.Size
	n.noteSpan(size)
	n.Size = size
	n.noteWrite(t.Now)
	switch {
	case size == 0:
		t.DropExtents(n.Ino)
		t.Replaced, n.Allocated = FileSpan{n.Ino, 0, MaxFileSize}, 0
	case size <= before:
		return t.Splice(n, size, MaxFileSize, nil)
	}
	return nil
}

// CheckSpan returns an error unless a file can hold n bytes at offset.
func CheckSpan(offset, n int64) error {
	switch {
	case offset < 0 || n < 0:
		return errs.New(errs.ErrInvalid, "an offset or a length must not be negative")
	case offset > MaxFileSize-n:
		return errs.New(errs.ErrTooLarge, "a file cannot be larger than 1 EiB")
	}
	return nil
}
