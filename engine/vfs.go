package engine

import "github.com/coppicefs/coppice/vfs"

// These types are defined and documented in package vfs.
type (
	// Ref names a Disk, or one Checkpoint of it. ParseRef makes one from text such as "work@first".
	Ref = vfs.Ref
	// Ino is an inode number.
	Ino = vfs.Ino
	// Attr is what stat reports.
	Attr = vfs.Attr
	// AttrChange lists attributes to set.
	AttrChange = vfs.AttrChange
	// Spec describes an inode to make. Its Mode has the bits of stat(2), such as syscall.S_IFDIR, and is not an
	// fs.FileMode.
	Spec = vfs.Spec
	// DirEntry is one name in a directory.
	DirEntry = vfs.DirEntry
	// DirPage is part of a directory's listing.
	DirPage = vfs.DirPage
	// Cookie is an entry's position in a listing.
	Cookie = vfs.Cookie
	// RenameMode says what Rename does when the new name is taken.
	RenameMode = vfs.RenameMode
	// XattrMode says whether an extended attribute may or must exist already.
	XattrMode = vfs.XattrMode
	// Usage is what statfs reports.
	Usage = vfs.Usage
	// WriteOptions adjust Write.
	WriteOptions = vfs.WriteOptions
	// AllocateOptions adjust Allocate.
	AllocateOptions = vfs.AllocateOptions
	// Lock is an advisory lock on a range of a file.
	Lock = vfs.Lock
	// LockMode is what a Lock asks for.
	LockMode = vfs.LockMode
	// Cache is something, such as a kernel, that remembers a session's answers.
	Cache = vfs.Cache
	// Notice tells a cache what to drop.
	Notice = vfs.Notice
)

// These constants are defined and documented in package vfs.
const (
	Root      = vfs.Root
	StatusIno = vfs.StatusIno
	ImageName = vfs.ImageName

	RenameReplace   = vfs.RenameReplace
	RenameNoReplace = vfs.RenameNoReplace
	RenameExchange  = vfs.RenameExchange

	RenameWhiteout          = vfs.RenameWhiteout
	RenameWhiteoutNoReplace = vfs.RenameWhiteoutNoReplace

	XattrAny     = vfs.XattrAny
	XattrCreate  = vfs.XattrCreate
	XattrReplace = vfs.XattrReplace

	XattrEnforced   = vfs.XattrEnforced
	XattrDropSetGID = vfs.XattrDropSetGID

	LockNone      = vfs.LockNone
	LockShared    = vfs.LockShared
	LockExclusive = vfs.LockExclusive
	LockToEnd     = vfs.LockToEnd

	MaxNameLength = vfs.MaxNameLength
	MaxFileName   = vfs.MaxFileName
	MaxWrite      = vfs.MaxWrite

	LeaseTime  = vfs.LeaseTime
	CacheLease = vfs.CacheLease
	MaxAwaited = vfs.MaxAwaited
	MaxHolder  = vfs.MaxHolder
)

// CheckName returns an ErrInvalid unless name can name a disk or a checkpoint.
func CheckName(name string) error { return vfs.CheckName(name) }

// ParseRef reads DISK or DISK@CHECKPOINT.
func ParseRef(s string) (Ref, error) { return vfs.ParseRef(s) }

// IsVirtual reports whether an inode is DotDir or is under it.
func IsVirtual(ino Ino) bool { return vfs.IsVirtual(ino) }
