package fstest

import (
	"errors"

	"github.com/coppicefs/coppice/internal/disk/acl"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// SharedWith returns an ACL that gives a user all that a mode's group bits allow, and the owning group nothing.
func SharedWith(user, mode uint32) acl.ACL {
	return Must(acl.New([]acl.Entry{
		{Tag: acl.Owner}, {Tag: acl.User, Permissions: 0o7, ID: user}, {Tag: acl.OwningGroup}, {Tag: acl.Mask},
		{Tag: acl.Other},
	})).WithMode(mode)
}

// SetXattr sets an extended attribute at a path.
func (fs *FS) SetXattr(name, xattr string, value []byte) error {
	ino := fs.Stat(name).Ino
	return fs.Edit(func(t *filesys.Txn) error { return t.SetXattr(ino, xattr, value, vfs.XattrAny) })
}

// ACL returns the access ACL or the default ACL at a path, or nil.
func (fs *FS) ACL(name, xattr string) acl.ACL {
	blob, err := fs.View().Xattr(fs.Stat(name).Ino, xattr)
	if errors.Is(err, errs.ErrNoXattr) {
		return nil
	}
	return Must(acl.Parse(Must(Must(blob, err).Read(fs.Data))))
}
