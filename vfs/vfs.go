// Package vfs defines what every surface of a Coppice disk shares: inodes and their attributes, locks, the names of
// disks and checkpoints, errors, and the FileSystem interface.
//
// A session in the engine and a session on a remote server both implement FileSystem, and package fuse serves either
// to the kernel. This package needs no other module, so a program that merely uses a server does not link
// the storage engine. Package engine has aliases for the values and errors here.
package vfs

import (
	"context"
	"io"
	"time"
)

// FileSystem is a session on a disk. Its methods are documented on engine.Files.
type FileSystem interface {
	ReadOnly() bool
	Shared() bool
	CacheTime() time.Duration
	Usage() (Usage, error)
	Sync() error
	// Close makes the session's writes durable and ends the session. An error means that writes may have been lost.
	Close() error

	Stat(ino Ino) (Attr, error)
	SetAttr(ino Ino, c AttrChange) (Attr, error)
	Readlink(ino Ino) (string, error)
	Forget(ino Ino)
	Paths(inos []Ino) ([]Path, error)

	Lookup(dir Ino, name string) (Attr, error)
	ReadDirPage(dir Ino, after Cookie, limit int, withAttrs bool) (DirPage, error)
	Make(dir Ino, name string, spec Spec) (Attr, error)
	Link(ino, dir Ino, name string) (Attr, error)
	Unlink(dir Ino, name string) error
	Rmdir(dir Ino, name string) error
	Rename(fromDir Ino, from string, toDir Ino, to string, mode RenameMode) error

	Xattr(ino Ino, name string) ([]byte, error)
	Xattrs(ino Ino) ([]string, error)
	SetXattr(ino Ino, name string, value []byte, mode XattrMode) error
	RemoveXattr(ino Ino, name string) error

	Open(ino Ino, writable bool) (File, error)
	Create(dir Ino, name string, spec Spec) (File, Attr, error)
	// Copy copies n bytes of source, starting at from, into to at offset. Both files must belong to this session.
	Copy(to File, offset int64, source File, from, n int64) (int64, error)
}

// File is an open file. Its methods are documented on engine.File.
type File interface {
	io.ReaderAt
	io.Closer
	Stat() (Attr, error)
	SetAttr(c AttrChange) (Attr, error)
	Write(p []byte, offset int64, opts WriteOptions) error
	Punch(offset, n int64) error
	Allocate(offset, n int64, opts AllocateOptions) error
	SeekData(offset int64) (int64, error)
	SeekHole(offset int64) (int64, error)
	Sync() error

	TestLock(l Lock) (Lock, bool, error)
	TryLock(l Lock) error
	Lock(ctx context.Context, l Lock) error
}

// Opener starts a session. The session tells cache about the changes that other sessions make.
type Opener func(cache Cache) (FileSystem, error)

// Cache is something, such as a kernel, that remembers a session's answers. The session calls it from one goroutine,
// and holds no lock while it does.
type Cache interface {
	// InvalidateInode says that an inode's attributes or content changed.
	InvalidateInode(ino Ino)
	// InvalidateName says that a name in a directory was added, removed or pointed at another inode.
	InvalidateName(dir Ino, name string)
}

// Listener is a Cache that also wants to know which of its invalidations were for real changes. The others only
// guard against changes that it may have missed.
type Listener interface {
	Cache
	// Changed follows the invalidations of its notices. A zero notice means that anything may have changed. It must
	// not wait.
	Changed(notices []Notice)
}

// Path is one of an inode's paths, and the directory that holds that name. The root's is ".".
type Path struct {
	Ino, Dir Ino
	Path     string
}

// FileSystem.Paths takes at most MaxPathInodes inodes, and returns at most MaxPaths paths for each.
const MaxPathInodes, MaxPaths = 32, 8

// Notice tells a cache what to drop: an inode or, if Name is set, one entry of that directory.
// The zero Notice tells it to drop everything.
type Notice struct {
	Ino  Ino
	Name string
}

// Usage is what statfs reports.
type Usage struct {
	Used, Free int64 // in bytes
	Inodes     int64
}

// MaxWrite is the largest write that a crash keeps or loses whole.
const MaxWrite = 32 << 20

// WriteOptions adjust File.Write.
type WriteOptions struct {
	// Append writes at the end of the file, wherever that is by then.
	Append bool
	// DropSetID clears the setuid and setgid bits, as a write by an unprivileged user must.
	DropSetID bool
	// Mapped says that the data is pages of a shared mapping. Their bytes then do not replace any that another session
	// has changed, if this session's Cache has yet to drop those.
	Mapped bool
	// Bulk is a hint that the data will not be read soon, and is best kept out of the host's page cache.
	Bulk bool
}

// AllocateOptions adjust File.Allocate.
type AllocateOptions struct {
	// KeepSize leaves the file's size alone when the span reaches past its end.
	KeepSize bool
	// Zero also replaces the span's data with zeros.
	Zero bool
}
