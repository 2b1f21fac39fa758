package linked

import (
	"context"
	"errors"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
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
	if err := ld.describing.lock(ctx, ino); err != nil {
		return err
	}
	object, err := get(ld.tree(), func(v filesys.View) (*record.Plain, error) {
		return linkfs.ProvisionalObject(v, ino)
	})
	inodes := []filesys.Ino{ino}
	if object != nil && !linkfs.IsFolder(object.GetKey()) {
		ld.noteWant(wantsAttrs)
	}
	if object != nil && ld.misses.traits.near(ino) {
		inodes = append(inodes, ld.claim(slices.Collect(around(ino)))...)
	}
	defer ld.release(inodes)
	if object == nil {
		return err
	}
	failures, err := ld.describeAll(ctx, inodes)
	if err != nil {
		return err
	}
	return failures[0]
}

// claim returns those of the inodes that nobody else is describing. The caller must release them.
func (ld *Loader) claim(inodes []filesys.Ino) []filesys.Ino {
	return slices.DeleteFunc(inodes, func(ino filesys.Ino) bool { return !ld.describing.try(ino) })
}

func (ld *Loader) release(inodes []filesys.Ino) {
	for _, ino := range inodes {
		ld.describing.unlock(ino)
	}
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
	var current *backends.Entry
	if !isFolder && ld.walk.wants(l.now()) == wantsBytes {
		current = l.fetchAndDescribe(o)
	}
	if current == nil {
		current, err = l.bucket.describe(ctx, o.GetKey())
	}
	switch {
	case errors.Is(err, errs.ErrUnreadable):
		f.Unreadable = !isFolder
	case err != nil:
		return f, err
	case current != nil && (isFolder || tagOf(current) == o.GetTag()):
		f = l.fromMetadata(*current)
	case !isFolder && ld.isLinkedDisk():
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
	if f.Target = f.GetTraits().GetTarget(); f.Target != "" {
		return f, nil
	}
	if 0 < f.GetSize() && f.GetSize() <= filesys.MaxTarget {
		target := make([]byte, f.GetSize())
		err := l.ReadAt(ctx, f.Plain, target, 0)
		f.Unreadable = errors.Is(err, errs.ErrUnreadable)
		if err != nil && !errors.Is(err, ErrGone) && !f.Unreadable {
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

// BeforeOpen fails with ErrUnreadable while a file's object is forbidden or archived. It asks the bucket again about an
// object that was.
func (ld *Loader) BeforeOpen(ctx context.Context, ino filesys.Ino) error {
	source, _ := get(ld.tree(), func(view filesys.View) (*record.Source, error) { return linkfs.Source(view, ino) })
	if !source.GetUnreadable() { // The open itself reports any error.
		return nil
	}
	found, err := ld.readAttrs(ctx, source.GetObject())
	if err != nil {
		return err
	}
	if found.Unreadable {
		return errs.New(errs.ErrUnreadable, "the object %.200q is forbidden, or archived and must be restored first",
			found.GetKey())
	}
	return ld.tree().Edit(ctx, Change{Effect: Import}, func(t *filesys.Txn) error {
		return linkfs.MarkReadable(t, ino, found)
	})
}
