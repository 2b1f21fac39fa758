package vfs

import "encoding/binary"

// These are the extended attributes that a file system enforces, and does not merely store.
const (
	// AccessACL is an inode's POSIX ACL, in Linux's form. Setting it sets the mode too, and a change of mode changes
	// it. As with a mode, it is a mount's kernel that checks it.
	AccessACL = "system.posix_acl_access"
	// DefaultACL is the POSIX ACL that a directory passes on to new inodes.
	DefaultACL = "system.posix_acl_default"
	// FlagsXattr holds the Flags of a file or a directory that has any.
	FlagsXattr = "system.coppice_flags"
)

// XattrMode says whether an extended attribute may or must exist already.
type XattrMode int

const (
	// XattrAny, XattrCreate and XattrReplace are the modes of setxattr(2).
	XattrAny XattrMode = iota
	XattrCreate
	XattrReplace
	// XattrEnforced is XattrAny for an ACL or for flags. A server that is too old to enforce those refuses this mode
	// with ErrInvalid, where it would store the attribute with any of the others.
	XattrEnforced
	// XattrDropSetGID is XattrEnforced, and also clears the setgid bit. An ACL from outside the file's group must do
	// so.
	XattrDropSetGID
)

// Flags are what chattr sets. Their values are those of Linux's FS_IOC_GETFLAGS.
type Flags uint32

const (
	// FlagImmutable refuses every change to the inode, to its names and to a directory's entries, except to its flags.
	FlagImmutable Flags = 0x10
	// FlagAppendOnly is like FlagImmutable, but lets a file grow at its end, and a directory gain entries.
	FlagAppendOnly Flags = 0x20
	// FlagNoDump asks backup programs to skip the inode. New inodes take it from their directory.
	FlagNoDump Flags = 0x40
	// FlagNoAtime is inherited too. It has no other effect, since no read changes an access time.
	FlagNoAtime Flags = 0x80

	// KnownFlags are all that can be set.
	KnownFlags = FlagImmutable | FlagAppendOnly | FlagNoDump | FlagNoAtime
)

// Encode returns the value of FlagsXattr, which is four bytes in little-endian order.
func (f Flags) Encode() []byte { return binary.LittleEndian.AppendUint32(nil, uint32(f)) }

// DecodeFlags is the inverse of Encode. It reports whether the value is valid.
func DecodeFlags(value []byte) (Flags, bool) {
	if len(value) != 4 {
		return 0, false
	}
	f := Flags(binary.LittleEndian.Uint32(value))
	return f & KnownFlags, f&^KnownFlags == 0
}
