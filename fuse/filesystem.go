// Package fuse serves a disk to the kernel. It translates requests and holds no storage logic.
//
// A mount writes through, so a checkpoint needs nothing from the kernel. The kernel caches reads,
// attributes and missing names until the engine says that they changed, and checks permissions.
// Node ids are inode numbers, so a mount keeps no table of them and its memory does not grow with
// the files that the kernel knows.
//
// Its two locks, those of the open files and of the readers, are never held across a call.
package fuse

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/coppicefs/coppice/engine"
)

// FileSystem is a session on a disk. Its methods are those of engine.Files.
type FileSystem interface {
	ReadOnly() bool
	Shared() bool
	CacheTime() time.Duration
	Usage() (engine.Usage, error)
	Sync() error
	// Close makes the session's writes durable too, or says that they may not be.
	Close() error

	Stat(ino engine.Ino) (engine.Attr, error)
	SetAttr(ino engine.Ino, c engine.AttrChange) (engine.Attr, error)
	Readlink(ino engine.Ino) (string, error)
	Forget(ino engine.Ino)

	Lookup(dir engine.Ino, name string) (engine.Attr, error)
	ReadDirPage(dir engine.Ino, after engine.Cookie, limit int, withAttrs bool) (engine.DirPage, error)
	Make(dir engine.Ino, name string, spec engine.Spec) (engine.Attr, error)
	Link(ino, dir engine.Ino, name string) (engine.Attr, error)
	Unlink(dir engine.Ino, name string) error
	Rmdir(dir engine.Ino, name string) error
	Rename(fromDir engine.Ino, from string, toDir engine.Ino, to string, mode engine.RenameMode) error

	Xattr(ino engine.Ino, name string) ([]byte, error)
	Xattrs(ino engine.Ino) ([]string, error)
	SetXattr(ino engine.Ino, name string, value []byte, mode engine.XattrMode) error
	RemoveXattr(ino engine.Ino, name string) error

	Open(ino engine.Ino, writable bool) (File, error)
	Create(dir engine.Ino, name string, spec engine.Spec) (File, engine.Attr, error)
	Copy(to File, offset int64, source File, from, n int64) (int64, error)
}

// File is an open file. Its methods are those of engine.File.
type File interface {
	io.ReaderAt
	io.Closer
	Stat() (engine.Attr, error)
	SetAttr(c engine.AttrChange) (engine.Attr, error)
	Write(p []byte, offset int64, opts engine.WriteOptions) error
	Punch(offset, n int64) error
	Allocate(offset, n int64, opts engine.AllocateOptions) error
	SeekData(offset int64) (int64, error)
	SeekHole(offset int64) (int64, error)
	Sync() error

	TestLock(l engine.Lock) (engine.Lock, bool, error)
	TryLock(l engine.Lock) error
	Lock(ctx context.Context, l engine.Lock) error
}

// Opener starts the session for a mount, which must tell the cache what others change.
type Opener func(cache engine.Cache) (FileSystem, error)

// Local opens a session on an engine in this process.
func Local(ctx context.Context, a *engine.Access, ref engine.Ref, opts engine.OpenOptions) Opener {
	return func(cache engine.Cache) (FileSystem, error) {
		opts.Cache = cache
		files, err := a.OpenFiles(ctx, ref, opts)
		return local{files}, err
	}
}

type local struct{ *engine.Files }

func (l local) Close() error {
	err := l.Sync()
	if errors.Is(err, engine.ErrStale) {
		err = nil // the disk was removed, or taken by force
	}
	return errors.Join(err, l.Files.Close())
}

func (l local) Open(ino engine.Ino, writable bool) (File, error) { return l.Files.Open(ino, writable) }

func (l local) Create(dir engine.Ino, name string, spec engine.Spec) (File, engine.Attr, error) {
	return l.Files.Create(dir, name, spec)
}

func (l local) Copy(to File, offset int64, source File, from, n int64) (int64, error) {
	return to.(*engine.File).CopyFrom(source.(*engine.File), from, offset, n)
}
