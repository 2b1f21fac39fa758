// Package dir is a bucket in a local folder. A key is a file's path, so a key cannot also be the folder of another key.
// Several processes may share one bucket.
package dir

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/internal/uncached"
)

const (
	// draftPrefix starts the name of a file that is still being written. Its writer holds a lock on
	// it. It is never listed, and a listing removes one that a crash has left.
	draftPrefix = ".coppice-draft-"
	// draftLockTimeout is how long a writer may take to lock a new, empty draft before that counts as abandoned.
	draftLockTimeout = time.Minute
)

// Bucket is a folder.
type Bucket struct {
	root  *os.Root
	path  string // absolute
	pacer Pacer  // may be nil
}

// Open opens a folder, which must exist. Open does not create it, since it may be on a disk that is not mounted.
func Open(folder string) (*Bucket, error) {
	absolute, err := filepath.Abs(folder)
	if err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(absolute)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w: the folder %s does not exist", backends.ErrNoBucket, folder)
	}
	return &Bucket{root: root, path: absolute}, classify(err)
}

// Close is part of backends.Bucket.
func (b *Bucket) Close() error { return b.root.Close() }

func classify(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return backends.ErrNotFound
	case errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS):
		return fmt.Errorf("%w: %w", backends.ErrDenied, err)
	case errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT):
		return fmt.Errorf("%w: %w", backends.ErrFull, err)
	case errors.Is(err, syscall.ENOTDIR) || errors.Is(err, syscall.EISDIR) || errors.Is(err, syscall.ENAMETOOLONG):
		return fmt.Errorf("%w: %w", backends.ErrRefused, err)
	}
	return err
}

func checkKey(key string) error {
	if !fs.ValidPath(key) || key == "." || strings.HasPrefix(path.Base(key), draftPrefix) {
		return fmt.Errorf("%w: %q cannot be a file's path", backends.ErrRefused, key)
	}
	return nil
}

// describe makes an object's version from its inode number and its time. Every put makes a new file, and gives it a
// later time than the one that it replaces, since the host may reuse an inode number.
func describe(key string, info fs.FileInfo) backends.Object {
	version := fmt.Sprintf("%x-%x", info.Sys().(*syscall.Stat_t).Ino, info.ModTime().UnixNano())
	return backends.Object{Key: key, Size: info.Size(), Modified: info.ModTime(), Version: backends.Version(version)}
}

// Get is part of backends.Bucket.
func (b *Bucket) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	if err := checkKey(key); err != nil {
		return backends.Object{}, err
	}
	f, err := b.root.Open(key)
	if err != nil {
		return backends.Object{}, classify(err)
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return backends.Object{}, err
	}
	if info.IsDir() {
		return backends.Object{}, backends.ErrNotFound
	}
	o := describe(key, info)
	p = p[:o.Filled(offset, len(p))]
	if uncached.IsOnce(ctx) {
		_, err = uncached.ReadDirect(f, p, offset)
	} else {
		_, err = f.ReadAt(p, offset)
	}
	return o, err
}

// OpenFile opens an object's file, for a caller that makes many small reads of an object which never changes.
func (b *Bucket) OpenFile(key string) (*os.File, error) {
	if err := checkKey(key); err != nil {
		return nil, err
	}
	f, err := b.root.Open(key)
	return f, classify(err)
}

// Put is part of backends.Bucket. The object is durable when it returns.
func (b *Bucket) Put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition,
) (backends.Version, error) {
	return b.put(ctx, key, body, when, 0o700, func(*os.File) error { return nil })
}

// put writes a draft file and renames it to the key. It calls label on the finished file just before the rename.
func (b *Bucket) put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition, folderMode fs.FileMode,
	label func(*os.File) error,
) (backends.Version, error) {
	if err := checkKey(key); err != nil {
		return "", err
	}
	if err := b.makeFolder(path.Dir(key), folderMode); err != nil {
		return "", classify(err)
	}
	draft := path.Join(path.Dir(key), draftPrefix+rand.Text())
	f, err := b.root.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return "", classify(err)
	}
	defer func() {
		_ = f.Close()
		_ = b.root.Remove(draft) // It has been renamed, unless the put failed.
	}()
	if err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX); err != nil {
		return "", err
	}
	if err := b.fill(ctx, f, body); err != nil {
		return "", classify(err)
	}
	if err := b.publish(f, draft, key, when, label); err != nil {
		return "", classify(err)
	}
	info, err := f.Stat()
	if err != nil {
		return "", err
	}
	return describe(key, info).Version, nil
}

func (b *Bucket) publish(f *os.File, draft, key string, when backends.Condition, label func(*os.File) error) error {
	if err := f.Sync(); err != nil {
		return err
	}
	// The writer still has the bytes, so nobody will read them soon.
	_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
	return b.changeFolder(path.Dir(key), func() error {
		var current backends.Object
		if info, err := b.root.Stat(key); err == nil {
			current = describe(key, info)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if when.Absent && current.Version != "" || when.Version != "" && when.Version != current.Version {
			return backends.ErrCondition
		}
		if info, err := f.Stat(); err != nil {
			return err
		} else if later := current.Modified.Add(time.Microsecond); info.ModTime().Before(later) {
			if err := b.root.Chtimes(draft, later, later); err != nil {
				return err
			}
		}
		if err := label(f); err != nil {
			return err
		}
		return b.root.Rename(draft, key)
	})
}

// changeFolder runs change with the folder locked against other writers, and makes it durable.
func (b *Bucket) changeFolder(name string, change func() error) error {
	folder, err := b.root.Open(name)
	if err != nil {
		return err
	}
	defer folder.Close()
	if err := syscall.Flock(int(folder.Fd()), syscall.LOCK_EX); err != nil {
		return err
	}
	if err := b.requireInPlace(); err != nil {
		return err
	}
	if err := change(); err != nil {
		return err
	}
	return folder.Sync()
}

// requireInPlace fails if the bucket's path no longer leads to the folder that was opened. Whoever opens that path next
// would not find what is stored now.
func (b *Bucket) requireInPlace() error {
	opened, err := b.root.Stat(".")
	if err != nil {
		return err
	}
	current, err := os.Stat(b.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err != nil || !os.SameFile(opened, current) {
		return fmt.Errorf("%w: the folder %s has been moved or replaced since it was opened; put it back, or restart",
			backends.ErrNoBucket, b.path)
	}
	return nil
}

func (b *Bucket) makeFolder(name string, mode fs.FileMode) error {
	if _, err := b.root.Stat(name); name == "." || !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := b.makeFolder(path.Dir(name), mode); err != nil {
		return err
	}
	return b.changeFolder(path.Dir(name), func() error { return b.root.MkdirAll(name, mode) })
}

// Delete is part of backends.Bucket.
func (b *Bucket) Delete(_ context.Context, key string) error {
	if err := checkKey(key); err != nil {
		return err
	}
	err := b.changeFolder(path.Dir(key), func() error {
		if info, err := b.root.Lstat(key); err != nil || info.IsDir() {
			return err
		}
		return b.root.Remove(key)
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return classify(err)
}
