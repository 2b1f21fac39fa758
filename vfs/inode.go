package vfs

import (
	"syscall"
	"time"
)

// Ino is an inode number. A disk never uses one twice, even across rollbacks.
type Ino uint64

const (
	// Root is a disk's top directory.
	Root Ino = 1
	// FirstVirtual is the lowest virtual inode number. A disk stores no inode with such a number: a session uses them
	// for the read-only directory .coppice and for what is under it.
	FirstVirtual Ino = 1 << 63
	// StatusIno is the inode of .coppice/status.json. Each open file has its own content, and Stat gives the size as
	// zero, so a surface that needs the size must read the file.
	StatusIno = FirstVirtual + 2
)

// IsVirtual reports whether an inode is .coppice or is under it. A Cache is not told when such an inode changes.
func IsVirtual(ino Ino) bool { return ino >= FirstVirtual }

// DotDir is the name of the read-only directory that a mount has in its root.
const DotDir = ".coppice"

// MaxFileName is the length in bytes of the longest file name.
const MaxFileName = 255

// ImageName is the name of the one file that a session on a block disk shows.
const ImageName = "disk.img"

// Attr is what stat reports.
type Attr struct {
	Ino       Ino
	Mode      uint32 // type and permission bits, as in stat(2)
	UID, GID  uint32
	Links     uint32
	Device    uint32
	Size      int64
	Allocated int64 // bytes that are not holes

	Accessed, Modified, Changed, Born time.Time

	// NoXattrs is set if the inode is known to have no extended attributes, and so no ACL and no flags.
	NoXattrs bool
	// OtherWriter is set only by File.Stat. It says that another session had the file open for writing first, and still
	// has. That session's kernel may have mapped the file, and would then write its own pages over this session's.
	OtherWriter bool
}

// Type returns the mode's type bits.
func (a *Attr) Type() uint32 { return a.Mode & syscall.S_IFMT }

// IsDir reports whether the inode is a directory.
func (a *Attr) IsDir() bool { return a.Type() == syscall.S_IFDIR }

// AttrChange lists attributes to set. A nil field is left alone.
type AttrChange struct {
	Mode               *uint32 // permission bits
	UID, GID           *uint32
	Size               *int64
	Accessed, Modified *time.Time
	// DropSetID clears the setuid and setgid bits, as a change by an unprivileged user must.
	DropSetID bool
	// Touch says that the times are the present, to which even an append-only inode may be set.
	Touch bool
}

// Spec describes an inode to make.
type Spec struct {
	Mode     uint32 // type and permission bits as in stat(2), not fs.FileMode; no type means a regular file
	UID, GID uint32
	Device   uint32 // for a device node
	Target   string // for a symbolic link
	// Masked are the permission bits that the caller's umask has taken out of Mode. They count after all in a directory
	// that has a default ACL, which takes the place of the umask.
	Masked uint32
}

// Cookie is an entry's position in its directory's listing. It stays valid whatever else is added or removed, and
// across restarts. Zero is the start, and 1 and 2 are left free for "." and "..".
type Cookie uint64

// DirEntry is one name in a directory.
type DirEntry struct {
	Name   string
	Ino    Ino
	Type   uint32 // the mode's type bits
	Cookie Cookie
}

// IsDir reports whether the entry names a directory.
func (e DirEntry) IsDir() bool { return e.Type&syscall.S_IFMT == syscall.S_IFDIR }

// DirPage is part of a directory's listing.
type DirPage struct {
	// Parent is the directory above. It is set only on the first page.
	Parent  Ino
	Entries []DirEntry
	// Attrs, if they were asked for, has one element for each entry. It is zero for an inode that cannot be read.
	Attrs []Attr
}

// RenameMode says what a rename does when the new name is taken.
type RenameMode int

// These are the modes of renameat2(2). A whiteout is the character device 0:0, which a rename leaves at the old name
// for overlayfs.
const (
	RenameReplace RenameMode = iota
	RenameNoReplace
	RenameExchange
	RenameWhiteout
	RenameWhiteoutNoReplace
)
