package engine

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/vfs"
)

// Opener returns a function that opens a session on ref as a vfs.FileSystem. Pass it to fuse.New to mount the disk
// from this process. The function's argument takes the place of opts.Cache.
func (a *Access) Opener(ctx context.Context, ref Ref, opts OpenOptions) vfs.Opener {
	return func(cache Cache) (vfs.FileSystem, error) {
		opts := opts
		opts.Cache = cache
		files, err := a.OpenFiles(ctx, ref, opts)
		if err != nil {
			return nil, err
		}
		return fileSystem{files}, nil
	}
}

// fileSystem adapts Files to vfs.FileSystem.
type fileSystem struct{ *Files }

func (fs fileSystem) Close() error {
	err := fs.Sync()
	if errors.Is(err, ErrStale) {
		err = nil // The disk was removed, or taken by force.
	}
	return errors.Join(err, fs.Files.Close())
}

func (fs fileSystem) Open(ino Ino, writable bool) (vfs.File, error) {
	return fs.Files.Open(ino, writable)
}

func (fs fileSystem) Create(dir Ino, name string, spec Spec) (vfs.File, Attr, error) {
	return fs.Files.Create(dir, name, spec)
}

func (fs fileSystem) Copy(to vfs.File, offset int64, source vfs.File, from, n int64) (int64, error) {
	return to.(*File).CopyFrom(source.(*File), from, offset, n)
}
