package filesys

import "github.com/coppicefs/coppice/vfs"

// These types are defined and documented in package vfs.
type (
	// Ino is an inode number.
	Ino = vfs.Ino
	// Attr is what stat reports.
	Attr = vfs.Attr
	// AttrChange lists attributes to set.
	AttrChange = vfs.AttrChange
	// Spec describes an inode to make.
	Spec = vfs.Spec
	// DirEntry is one name in a directory.
	DirEntry = vfs.DirEntry
	// Cookie is an entry's position in a listing.
	Cookie = vfs.Cookie
)

// Root is a disk's top directory.
const Root = vfs.Root

// ImageIno is the inode of the one file that a block disk holds.
const ImageIno = Root + 1
