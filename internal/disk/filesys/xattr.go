package filesys

import (
	"errors"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

func xattrKey(ino Ino, name string) ([]byte, error) {
	if name == "" || len(name) > MaxName || strings.Contains(name, "\x00") {
		return nil, errs.New(errs.ErrInvalid, "an attribute's name must have 1 to %d bytes, none of them zero", MaxName)
	}
	return fskey.Named(ino, fskey.Xattr, name), nil
}

// Xattr returns an extended attribute's value.
func (v View) Xattr(ino Ino, name string) (Blob, error) {
	k, err := xattrKey(ino, name)
	if err != nil {
		return Blob{}, err
	}
	value, ok, err := v.getBlob(k)
	if err == nil && !ok {
		return Blob{}, errs.ErrNoXattr
	}
	return value, err
}

// Xattrs returns the names of an inode's extended attributes, sorted.
func (v View) Xattrs(ino Ino) (names []string, err error) {
	err = v.scanKind(ino, fskey.Xattr, func(item tree.Item) bool {
		names = append(names, string(fskey.Suffix(item.Key)))
		return true
	})
	return names, err
}

// findXattr returns an inode to change, and the key of an attribute that it may have.
func (t *Txn) findXattr(ino Ino, name string) (n *Inode, k []byte, exists bool, err error) {
	k, err = xattrKey(ino, name)
	if err != nil {
		return nil, nil, false, err
	}
	n, err = t.Edit(ino)
	if err != nil || n.xattrBytes == 0 {
		return n, k, false, err
	}
	_, exists, err = t.Tree.Get(k)
	return n, k, exists, err
}

// SetXattr sets an extended attribute.
func (t *Txn) SetXattr(ino Ino, name string, value []byte, mode vfs.XattrMode) error {
	n, k, exists, err := t.findXattr(ino, name)
	switch {
	case err != nil:
		return err
	case len(value) > MaxXattr:
		return errs.New(errs.ErrTooLarge, "an attribute's value cannot be larger than 64 KiB")
	case exists && mode == vfs.XattrCreate:
		return errs.ErrExists
	case !exists && mode == vfs.XattrReplace:
		return errs.ErrNoXattr
	case !exists:
		n.xattrBytes += int64(len(name) + 1)
		if n.xattrBytes > maxXattrList {
			return errs.New(errs.ErrNoSpace, "the names of a file's attributes cannot total more than 64 KiB")
		}
	}
	return t.putBlob(k, value)
}

// RemoveXattr removes an extended attribute.
func (t *Txn) RemoveXattr(ino Ino, name string) error {
	n, k, exists, err := t.findXattr(ino, name)
	if err != nil {
		return err
	}
	if !exists {
		return errs.ErrNoXattr
	}
	n.xattrBytes -= int64(len(name) + 1)
	t.Batch.Delete(k)
	return nil
}

// dropCapabilities takes file capabilities from a program whose content or owner changes.
func (t *Txn) dropCapabilities(n *Inode) error {
	if n.xattrBytes == 0 {
		return nil
	}
	if err := t.RemoveXattr(n.Ino, "security.capability"); !errors.Is(err, errs.ErrNoXattr) {
		return err
	}
	return nil
}
