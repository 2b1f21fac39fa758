package filesys

import (
	"strings"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

func checkXattrName(name string) error {
	if name == "" || len(name) > MaxName || strings.Contains(name, "\x00") {
		return errs.New(errs.ErrInvalid, "an attribute's name must have 1 to %d bytes, none of them zero", MaxName)
	}
	return nil
}

// Xattr returns an extended attribute's value.
func (v View) Xattr(ino Ino, name string) (Blob, error) {
	if err := checkXattrName(name); err != nil {
		return Blob{}, err
	}
	value, found, err := v.getBlob(fskey.Named(ino, fskey.Xattr, name))
	switch {
	case err != nil:
		return Blob{}, err
	case !found:
		return Blob{}, errs.ErrNoXattr
	case name != vfs.AccessACL:
		return value, nil
	}
	var n Inode
	if err := v.Load(ino, &n); err != nil {
		return Blob{}, err
	}
	list, err := v.AccessACL(&n)
	if list == nil {
		return value, err
	}
	return Blob{inline: list.Encode()}, nil
}

// Xattrs returns the names of an inode's extended attributes, sorted.
func (v View) Xattrs(ino Ino) (names []string, err error) {
	err = v.scanKind(ino, fskey.Xattr, func(item tree.Item) bool {
		names = append(names, string(fskey.Suffix(item.Key)))
		return true
	})
	return names, err
}

// inlineXattr returns the value of an attribute that is stored in the tree itself, or nil.
func (v View) inlineXattr(n *Inode, name string) ([]byte, error) {
	if n.xattrBytes == 0 {
		return nil, nil
	}
	item, _, err := v.Tree.Get(fskey.Named(n.Ino, fskey.Xattr, name))
	return item.Value, err
}

func (v View) hasXattr(n *Inode, name string) (exists bool, err error) {
	if n.xattrBytes == 0 {
		return false, nil
	}
	_, exists, err = v.Tree.Get(fskey.Named(n.Ino, fskey.Xattr, name))
	return exists, err
}

// editXattr returns an inode whose attribute may be changed, and reports whether it has that attribute.
func (t *Txn) editXattr(ino Ino, name string) (n *Inode, exists bool, err error) {
	if err := checkXattrName(name); err != nil {
		return nil, false, err
	}
	n, err = t.Edit(ino)
	if err == nil && name != vfs.FlagsXattr {
		err = t.CheckChange(n)
	}
	if err != nil {
		return nil, false, err
	}
	exists, err = t.hasXattr(n, name)
	return n, exists, err
}

// SetXattr sets an extended attribute.
func (t *Txn) SetXattr(ino Ino, name string, value []byte, mode vfs.XattrMode) error {
	n, exists, err := t.editXattr(ino, name)
	switch {
	case err != nil:
		return err
	case len(value) > MaxXattr:
		return errs.New(errs.ErrTooLarge, "an attribute's value cannot be larger than 64 KiB")
	case exists && mode == vfs.XattrCreate:
		return errs.ErrExists
	case !exists && mode == vfs.XattrReplace:
		return errs.ErrNoXattr
	case name == vfs.AccessACL || name == vfs.DefaultACL:
		return t.setACL(n, name, value, mode)
	case name == vfs.FlagsXattr:
		return t.setFlags(n, value)
	case !exists:
		if err := n.countXattr(name); err != nil {
			return err
		}
	}
	return t.putBlob(fskey.Named(ino, fskey.Xattr, name), value)
}

// countXattr counts a new attribute.
func (n *Inode) countXattr(name string) error {
	n.setXattrBytes(n.xattrBytes + int64(len(name)+1))
	if n.xattrBytes > maxXattrList {
		return errs.New(errs.ErrNoSpace, "the names of a file's attributes cannot total more than 64 KiB")
	}
	return nil
}

// RemoveXattr removes an extended attribute.
func (t *Txn) RemoveXattr(ino Ino, name string) error {
	n, exists, err := t.editXattr(ino, name)
	if err != nil {
		return err
	}
	if !exists {
		return errs.ErrNoXattr
	}
	return t.replaceInlineXattr(n, name, nil)
}

// replaceInlineXattr stores an attribute in the tree itself, or removes any that has the name if the value is nil. An
// operation may call it only once for each attribute.
func (t *Txn) replaceInlineXattr(n *Inode, name string, value []byte) error {
	exists, err := t.hasXattr(n, name)
	if err != nil || !exists && value == nil {
		return err
	}
	key := fskey.Named(n.Ino, fskey.Xattr, name)
	if value == nil {
		n.setXattrBytes(n.xattrBytes - int64(len(name)+1))
		t.Batch.Delete(key)
		return nil
	}
	t.Batch.Put(tree.Item{Key: key, Value: value})
	if exists {
		return nil
	}
	return n.countXattr(name)
}

// CopyXattrs gives a new file the attributes of the one that it replaces. It leaves out the ACL and the flags, which
// have rules of their own, and the capabilities, which a change of content drops.
func (t *Txn) CopyXattrs(from Ino, to *Inode) error {
	var items []tree.Item
	err := t.scanKind(from, fskey.Xattr, func(item tree.Item) bool {
		items = append(items, item)
		return true
	})
	if err != nil {
		return err
	}
	for _, item := range items {
		name := string(fskey.Suffix(item.Key))
		if name == vfs.AccessACL || name == vfs.FlagsXattr || name == capabilityXattr {
			continue
		}
		if err := to.countXattr(name); err != nil {
			return err
		}
		item.Key = fskey.Named(to.Ino, fskey.Xattr, name)
		t.Batch.Put(item)
	}
	return nil
}

const capabilityXattr = "security.capability"

// dropCapabilities takes file capabilities from a program whose content or owner changes.
func (t *Txn) dropCapabilities(n *Inode) error {
	return t.replaceInlineXattr(n, capabilityXattr, nil)
}
