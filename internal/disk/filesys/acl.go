package filesys

import (
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/acl"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// An ACL is an extended attribute that is always stored in the tree itself, so that no rule has to read data. The mode
// overrides the three entries that it shares with the access ACL, so a chmod changes only the inode.

func (v View) storedACL(n *Inode, name string) (acl.ACL, error) {
	value, err := v.inlineXattr(n, name)
	if value == nil {
		return nil, err
	}
	list, _ := acl.Parse(value) // Release 1 let Go programs store anything under this name. That is no ACL.
	return list, nil
}

// AccessACL returns an inode's ACL, or nil.
func (v View) AccessACL(n *Inode) (acl.ACL, error) {
	list, err := v.storedACL(n, vfs.AccessACL)
	return list.WithMode(n.Mode), err
}

// PutAccessACL replaces an inode's ACL, and leaves its mode to the caller. The ACL may be nil.
func (t *Txn) PutAccessACL(n *Inode, list acl.ACL) error {
	var value []byte
	if list.IsExtended() {
		value = list.Encode()
	}
	return t.replaceInlineXattr(n, vfs.AccessACL, value)
}

func (t *Txn) setACL(n *Inode, name string, value []byte, mode vfs.XattrMode) error {
	list, err := acl.Parse(value)
	switch {
	case err != nil:
		return err
	case len(list) > acl.MaxEntries:
		return errs.New(errs.ErrTooLarge, "an ACL cannot have more than %d entries", acl.MaxEntries)
	case n.Type() == syscall.S_IFLNK:
		return errs.New(errs.ErrInvalid, "a symbolic link cannot have an ACL")
	case name == vfs.DefaultACL && !n.IsDir():
		return errs.New(errs.ErrInvalid, "only a directory can have a default ACL")
	case name == vfs.DefaultACL:
		return t.replaceInlineXattr(n, name, list.Encode())
	}
	n.Mode = list.ApplyTo(n.Mode)
	if mode == vfs.XattrDropSetGID {
		n.Mode &^= syscall.S_ISGID
	}
	return t.PutAccessACL(n, list)
}

// Heritage is the default ACL and the flags that a directory passes on to new inodes, and so to all below those.
type Heritage struct {
	defaultACL acl.ACL
	flags      vfs.Flags
}

// HeritageOf returns what a directory passes on.
func (v View) HeritageOf(dir *Inode) (Heritage, error) {
	flags, err := v.flags(dir)
	if err != nil {
		return Heritage{}, err
	}
	list, err := v.storedACL(dir, vfs.DefaultACL)
	return Heritage{defaultACL: list, flags: flags &^ protections}, err
}

// Access returns the mode and the ACL of a new inode, given the Mode and Masked of its Spec.
func (h Heritage) Access(mode, masked uint32) (uint32, acl.ACL) {
	if h.defaultACL == nil {
		return mode, nil
	}
	asked := mode | masked
	mode = h.defaultACL.ApplyTo(mode) & asked
	return mode, h.defaultACL.WithMode(mode)
}

// Inherit gives a new inode its directory's heritage. Masked is that of its Spec.
func (t *Txn) Inherit(n *Inode, h Heritage, masked uint32) error {
	if n.Type() == syscall.S_IFLNK {
		return nil
	}
	mode, list := h.Access(n.Mode, masked)
	n.Mode = mode
	if err := t.PutAccessACL(n, list); err != nil {
		return err
	}
	if n.IsDir() && h.defaultACL != nil {
		if err := t.replaceInlineXattr(n, vfs.DefaultACL, h.defaultACL.Encode()); err != nil {
			return err
		}
	}
	if h.flags == 0 || !n.takesFlags() {
		return nil
	}
	return t.putFlags(n, h.flags)
}

// inheritFrom is Inherit for an inode that was made in a directory from a Spec.
func (t *Txn) inheritFrom(dir, n *Inode, spec Spec) error {
	heritage, err := t.HeritageOf(dir)
	if err != nil {
		return err
	}
	return t.Inherit(n, heritage, spec.Masked)
}
