package linked

import (
	"context"
	"errors"
	"strings"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// maxParallel is how many small requests one caller makes at a time.
const maxParallel = 2*neighbourhood + 1

func inParallel(n int, do func(i int) error) error {
	var group errgroup.Group
	group.SetLimit(maxParallel)
	for i := range n {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}

// describe gives an inode its attributes, which S3 leaves out of listings. If a program seems to be going through many
// files, it describes the inode's neighbours too.
func (ld *Loader) describe(ctx context.Context, ino filesys.Ino) error {
	inodes := []filesys.Ino{ino}
	if ld.misses.traits.near(ino) {
		for other := range around(ino) {
			inodes = append(inodes, other)
		}
	}
	failures, err := ld.describeAll(ctx, inodes)
	if err != nil {
		return err
	}
	return failures[0]
}

// describeAll describes several inodes at once. It returns each inode's failure, or an error that applies to them all.
func (ld *Loader) describeAll(ctx context.Context, inodes []filesys.Ino) (failures []error, err error) {
	objects, found := make([]*record.Plain, len(inodes)), make([]linkfs.Found, len(inodes))
	failures = make([]error, len(inodes))
	if err := ld.tree().Read(func(view filesys.View) (err error) {
		for i := 0; i < len(inodes) && err == nil; i++ {
			objects[i], err = linkfs.ProvisionalObject(view, inodes[i])
		}
		return err
	}); err != nil {
		return nil, err
	}
	_ = inParallel(len(inodes), func(i int) error {
		if objects[i] != nil {
			found[i], failures[i] = ld.readAttrs(ctx, objects[i])
		}
		return nil
	})
	return failures, ld.tree().Edit(ctx, Change{Effect: Import}, func(t *filesys.Txn) (err error) {
		for i := 0; i < len(inodes) && err == nil; i++ {
			if objects[i] != nil && failures[i] == nil {
				err = linkfs.CompleteAttrs(t, inodes[i], found[i])
			}
		}
		return err
	})
}

// readAttrs finds the attributes of one version of an object. An object that has gone keeps the defaults.
func (ld *Loader) readAttrs(ctx context.Context, o *record.Plain) (f linkfs.Found, err error) {
	l, isFolder := ld.link, linkfs.IsFolder(o.GetKey())
	if isFolder {
		o = l.folder(o.GetKey())
	}
	f = linkfs.Found{Plain: l.provisional(o).Plain}
	current, err := l.bucket.describe(ctx, o.GetKey())
	switch {
	// An object that is encrypted with a key of its own is refused, and keeps the defaults.
	case err != nil && !errors.Is(err, backends.ErrRefused):
		return f, err
	case current != nil && (isFolder || tagOf(current) == o.GetTag()):
		f = l.fromMetadata(*current)
	case err == nil && !isFolder && ld.isLinkedDisk():
		ld.Expire()
	}
	if !ld.isLinkedDisk() { // The past is read after the bucket, since it is written before the bucket is.
		held, err := get(l.host.History(), func(view filesys.View) (*record.Plain, error) {
			held, _, err := heldAt(view, o.GetKey(), ld.asOf)
			return held, err
		})
		if err != nil {
			return f, err
		}
		if held.GetTraits() != nil && (isFolder || held.GetTag() == o.GetTag()) {
			f.Plain = held
		}
	}
	if isSymlink(f.Plain) {
		return l.withTarget(ctx, f)
	}
	return f, nil
}

// withTarget reads a symbolic link's target. An object that cannot be a target shows as a regular file.
func (l *Link) withTarget(ctx context.Context, f linkfs.Found) (linkfs.Found, error) {
	if 0 < f.GetSize() && f.GetSize() <= filesys.MaxTarget {
		target := make([]byte, f.GetSize())
		err := l.ReadAt(ctx, f.Plain, target, 0)
		if err != nil && !errors.Is(err, ErrGone) {
			return f, err
		}
		if err == nil && !strings.Contains(string(target), "\x00") {
			f.Target = string(target)
			return f, nil
		}
	}
	f.Traits.Mode = syscall.S_IFREG | 0o644
	return f, nil
}
