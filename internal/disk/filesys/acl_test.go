package filesys_test

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/acl"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

func TestAModeAndAnACLFollowEachOther(t *testing.T) {
	fs := fstest.New(t)
	ino := fs.WriteFile("file", "")
	require.NoError(t, fs.SetXattr("file", vfs.AccessACL, fstest.SharedWith(9, 0o670).Encode()))
	require.EqualValues(t, syscall.S_IFREG|0o670, fs.Stat("file").Mode)
	require.False(t, fs.Stat("file").NoXattrs)

	fs.SetAttr(ino, vfs.AttrChange{Mode: new(uint32(0o444))})
	require.Equal(t, fstest.SharedWith(9, 0o444), fs.ACL("file", vfs.AccessACL))

	plain := acl.ACL{{Tag: acl.Owner, Permissions: 7}, {Tag: acl.OwningGroup, Permissions: 5}, {Tag: acl.Other}}
	require.NoError(t, fs.SetXattr("file", vfs.AccessACL, plain.Encode()))
	require.EqualValues(t, syscall.S_IFREG|0o750, fs.Stat("file").Mode)
	require.True(t, fs.Stat("file").NoXattrs)
	require.NoError(t, fs.Audit())
}

func TestADefaultACLTakesThePlaceOfTheUmask(t *testing.T) {
	fs := fstest.New(t)
	fs.Mkdir("shared")
	inherited := fstest.SharedWith(9, 0o770)
	require.NoError(t, fs.SetXattr("shared", vfs.DefaultACL, inherited.Encode()))

	require.EqualValues(t, syscall.S_IFREG|0o600, fs.Make("plain", vfs.Spec{Mode: 0o600, Masked: 0o066}).Mode)
	require.EqualValues(t, syscall.S_IFREG|0o660, fs.Make("shared/file", vfs.Spec{Mode: 0o600, Masked: 0o066}).Mode)
	require.Equal(t, fstest.SharedWith(9, 0o660), fs.ACL("shared/file", vfs.AccessACL))
	require.Nil(t, fs.ACL("shared/file", vfs.DefaultACL))

	fs.Mkdir("shared/dir")
	require.Equal(t, fstest.SharedWith(9, 0o750), fs.ACL("shared/dir", vfs.AccessACL))
	require.Equal(t, inherited, fs.ACL("shared/dir", vfs.DefaultACL))
	require.True(t, fs.Make("shared/link", vfs.Spec{Mode: syscall.S_IFLNK | 0o777, Target: "file"}).NoXattrs)
	require.NoError(t, fs.Audit())
}

func TestAnACLThatCannotBeEnforcedIsRefused(t *testing.T) {
	fs := fstest.New(t)
	fs.WriteFile("file", "")
	list := fstest.SharedWith(0, 0o660)
	require.ErrorIs(t, fs.SetXattr("file", vfs.AccessACL, []byte("nonsense")), errs.ErrInvalid)
	require.ErrorIs(t, fs.SetXattr("file", vfs.DefaultACL, list.Encode()), errs.ErrInvalid)
	for len(list) < acl.MaxEntries {
		list = append(list, acl.Entry{Tag: acl.User, ID: uint32(len(list))})
	}
	require.NoError(t, fs.SetXattr("file", vfs.AccessACL, list.Encode()))
	list = append(list, acl.Entry{Tag: acl.Group})
	require.ErrorIs(t, fs.SetXattr("file", vfs.AccessACL, list.Encode()), errs.ErrTooLarge)
	require.Len(t, fs.ACL("file", vfs.AccessACL), acl.MaxEntries)
}
