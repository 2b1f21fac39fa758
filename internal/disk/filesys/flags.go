package filesys

import (
	"syscall"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// The flags of chattr are an extended attribute, so an inode that has no attributes needs no lookup. A kernel does not
// enforce them on a FUSE mount, so the operations here do. The methods that take an Inode leave that to their callers,
// and the steps of a merge ignore flags, as a rollback does.

const protections = vfs.FlagImmutable | vfs.FlagAppendOnly

func (n *Inode) takesFlags() bool { return n.IsDir() || n.Type() == syscall.S_IFREG }

func (v View) flags(n *Inode) (vfs.Flags, error) {
	value, err := v.inlineXattr(n, vfs.FlagsXattr)
	flags, _ := vfs.DecodeFlags(value)
	return flags, err
}

func (t *Txn) setFlags(n *Inode, value []byte) error {
	flags, valid := vfs.DecodeFlags(value)
	switch {
	case !valid:
		return errs.New(errs.ErrInvalid, "the only flags are immutable, append-only, no-dump and no-atime")
	case !n.takesFlags():
		return errs.New(errs.ErrInvalid, "only a regular file or a directory can have flags")
	}
	return t.putFlags(n, flags)
}

func (t *Txn) putFlags(n *Inode, flags vfs.Flags) error {
	var value []byte
	if flags != 0 {
		value = flags.Encode()
	}
	return t.replaceInlineXattr(n, vfs.FlagsXattr, value)
}

// refuseFlags fails with ErrProtected if an inode has any of the given flags.
func (t *Txn) refuseFlags(n *Inode, refused vfs.Flags) error {
	flags, err := t.flags(n)
	if err == nil && flags&refused != 0 && !t.IgnoresFlags {
		return vfs.ErrProtected
	}
	return err
}

// CheckGrow fails with ErrProtected unless a directory may gain an entry, or a file may grow at its end.
func (t *Txn) CheckGrow(n *Inode) error { return t.refuseFlags(n, vfs.FlagImmutable) }

// CheckChange fails with ErrProtected unless an inode may change in any way.
func (t *Txn) CheckChange(n *Inode) error { return t.refuseFlags(n, protections) }

// CheckUnlink fails with ErrProtected unless a directory may lose its entry for an inode. It edits that inode.
func (t *Txn) CheckUnlink(dir *Inode, ino Ino) error {
	n, err := t.Edit(ino)
	if err != nil {
		return err
	}
	if err := t.CheckChange(dir); err != nil {
		return err
	}
	return t.CheckChange(n)
}

// checkSetAttr lets an append-only inode be touched, and lose its setuid bits before a write.
func (t *Txn) checkSetAttr(n *Inode, c AttrChange) error {
	setsTimes := (c.Accessed != nil || c.Modified != nil) && !c.Touch
	if c.Mode != nil || c.UID != nil || c.GID != nil || c.Size != nil || setsTimes {
		return t.CheckChange(n)
	}
	return t.CheckGrow(n)
}
