package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// An image gives other tenants a checkpoint's files, and nothing else that its tree holds: no old versions, delete
// markers, uploads, or files that were deleted while open. The checkpoint must keep those for its own tenant. So where
// it has any, the image gets a nameless copy of the tree without them, and branches start from that copy.
//
// Entry.image_files names the copy, or the checkpoint itself if that holds only files. The copy is made once, when the
// image is shared. An image that was shared by release 1 gets its copy when it is first branched.

// imageFiles returns the entry that an image's branches start from, or nil if that has yet to be found or made.
// It needs Engine.mu.
func (c *catalog) imageFiles(image *entry) *entry { return c.byID[image.info.Load().GetImageFiles()] }

// isImageCopy reports whether a nameless entry holds the files of an image, and so must outlast a restart.
func (c *catalog) isImageCopy(d *entry) bool {
	for _, image := range c.images {
		if c.imageFiles(image) == d {
			return true
		}
	}
	return false
}

// imageCopy returns the nameless copy of a checkpoint's files, or nil if it has none.
func (c *catalog) imageCopy(checkpoint *entry) *entry {
	if files := c.imageFiles(checkpoint); files != checkpoint {
		return files
	}
	return nil
}

// holdsImage reports whether an entry is an image, or is a disk with a checkpoint that is one.
func (c *catalog) holdsImage(d *entry) bool {
	for _, image := range c.images {
		if image == d || image.info.Load().GetDisk() == d.id() {
			return true
		}
	}
	return false
}

// setImageFiles gives a checkpoint its Entry.image_files, unless it has them. The same op applies amend, which may
// refuse it, to the checkpoint's description.
func (a *Access) setImageFiles(ctx context.Context, checkpoint *entry, amend func(*record.Entry) error) error {
	e := a.e
	// Taking turns keeps several callers from copying one image at once.
	if err := e.largeComparisons.Acquire(ctx, 1); err != nil {
		return err
	}
	defer e.largeComparisons.Release(1)
	files, err := e.findOrCopyFiles(ctx, checkpoint)
	if err != nil {
		return err
	}
	// Without this commit, a later one might store the tree's nodes as those of the first tenant to branch it.
	err = e.life.Run(e.store.Commit)
	if err == nil {
		err = a.changeCatalog(ctx, mayAdminister, journal.Metadata, nil, func(c *catalogChange) error {
			if checkpoint.removed || files.removed {
				return errs.New(ErrNotFound, "the checkpoint was just removed or unshared")
			}
			info := checkpoint.copyInfo()
			info.ImageFiles = files.id()
			c.put(info, 0)
			return amend(info)
		})
	}
	if checkpoint.info.Load().GetImageFiles() != files.id() {
		e.dropNameless(files)
	}
	return err
}

func (e *Engine) findOrCopyFiles(ctx context.Context, checkpoint *entry) (*entry, error) {
	e.mu.RLock()
	files := e.catalog.imageFiles(checkpoint)
	e.mu.RUnlock()
	if files != nil {
		return files, nil
	}
	var hasUnnamed bool
	err := e.warming(func(wait bool) (err error) {
		checkpoint.mu.RLock()
		defer checkpoint.mu.RUnlock()
		if err := checkpoint.ready(); err != nil {
			return err
		}
		hasUnnamed, err = objectfs.HasUnnamed(e.view(&checkpoint.tree, wait))
		return err
	})
	if err != nil || !hasUnnamed {
		return checkpoint, err
	}
	return e.copyFiles(ctx, checkpoint)
}

// copyFiles returns a new nameless entry with a checkpoint's files. Its cost grows only with what it leaves out.
func (e *Engine) copyFiles(ctx context.Context, checkpoint *entry) (*entry, error) {
	var files *entry
	err := e.changeCatalog(withoutReceipt(ctx), mayAdminister, journal.Metadata, nil, func(c *catalogChange) error {
		if checkpoint.removed {
			return errs.New(ErrNotFound, "the checkpoint was just removed")
		}
		info := c.add("", checkpoint.info.Load())
		c.after = func() { files = c.byID[info.GetId()] }
		return nil
	})
	for more := true; more && err == nil; {
		more, err = e.dropSomeUnnamed(ctx, files)
	}
	if err != nil && files != nil {
		e.dropNameless(files)
	}
	return files, err
}

func (e *Engine) dropSomeUnnamed(ctx context.Context, d *entry) (more bool, err error) {
	if err := e.life.Check(ctx); err != nil {
		return false, err
	}
	if err := e.store.Admit(journal.Metadata); err != nil {
		return false, err
	}
	err = e.warming(func(wait bool) error {
		d.mu.Lock()
		defer d.mu.Unlock()
		return e.editTree(e.newTxn(d, wait), d, nil, journal.Metadata, func(t *filesys.Txn) (err error) {
			more, err = objectfs.DropUnnamed(t, sweepBatch)
			return err
		})
	})
	return more, err
}

// prepareImage gives an image that release 1 shared its Entry.image_files.
func (a *Access) prepareImage(ctx context.Context, ref Ref) error {
	e := a.e
	e.mu.RLock()
	image, err := a.findImage(ctx, ref)
	prepared := err == nil && e.catalog.imageFiles(image) != nil
	e.mu.RUnlock()
	if err != nil || prepared {
		return err
	}
	return e.setImageFiles(withoutReceipt(ctx), image, func(info *record.Entry) error {
		if !info.GetImage() {
			return errNoImage(ref)
		}
		return nil
	})
}
