package history

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// An image gives other tenants a checkpoint's files, and nothing else that its tree holds: no old versions, delete
// markers, uploads, or files that were deleted while open. The checkpoint must keep those for its own tenant. So where
// it has any, the image gets a nameless copy of the tree without them, and branches start from that copy.
//
// The copy is made once, when the image is shared. An image that release 1 shared gets its copy when it is first
// branched.

// InodesDroppedPerOp bounds one op of such a copy.
const InodesDroppedPerOp = 1024

var administer = catalog.Request{Right: auth.MayAdminister, Priority: journal.Metadata}

// Share makes a checkpoint of the default tenant an image.
func (h *History) Share(ctx context.Context, caller *auth.Caller, ref vfs.Ref) error {
	checkpoint, err := h.findToShare(ctx, caller, ref)
	if err != nil {
		return err
	}
	if checkpoint.Info().GetLinkedTo() != 0 {
		return errs.New(errs.ErrInvalid, "%s needs its linked bucket, which other tenants may not reach; "+
			"make an image of a materialized checkpoint", ref)
	}
	return h.setImageFiles(ctx, caller, checkpoint, func(info *record.Entry) error {
		info.Image = true
		return nil
	})
}

// Unshare ends a checkpoint's being an image.
func (h *History) Unshare(ctx context.Context, caller *auth.Caller, ref vfs.Ref) error {
	checkpoint, err := h.findToShare(ctx, caller, ref)
	if err != nil {
		return err
	}
	request := catalog.Request{Right: auth.MayAdminister, Priority: journal.Freeing}
	return h.Catalog.Change(ctx, caller, request, func(ch *catalog.Change) error {
		if checkpoint.Removed() {
			return errs.New(errs.ErrNotFound, "%s was just removed", ref)
		}
		ch.Unshare(checkpoint)
		return nil
	})
}

func (h *History) findToShare(ctx context.Context, caller *auth.Caller, ref vfs.Ref) (*catalog.Entry, error) {
	if err := caller.Require(ctx, auth.MayAdminister); err != nil {
		return nil, err
	}
	if ref.Checkpoint == "" || caller.Tenant().ID() != record.DefaultTenant {
		return nil, errs.New(errs.ErrInvalid, "an image is a checkpoint of the tenant %q", auth.DefaultTenant)
	}
	return h.Catalog.LookUp(ctx, caller, ref, auth.MayAdminister)
}

// findImage needs the catalog locked.
func (h *History) findImage(ctx context.Context, caller *auth.Caller, ref vfs.Ref) (*catalog.Entry, error) {
	if err := caller.Require(ctx, auth.MayManage); err != nil {
		return nil, err
	}
	if image, _ := h.Catalog.Named(record.DefaultTenant, ref); image != nil && image.Info().GetImage() {
		return image, nil
	}
	return nil, errNoImage(ref)
}

func errNoImage(ref vfs.Ref) error {
	return errs.New(errs.ErrNotFound, "there is no image %.130s", ref)
}

// prepareImage gives an image that release 1 shared the entry that its branches start from.
func (h *History) prepareImage(ctx context.Context, caller *auth.Caller, ref vfs.Ref) error {
	c := h.Catalog
	c.RLock()
	image, err := h.findImage(ctx, caller, ref)
	prepared := err == nil && c.ImageFiles(image) != nil
	c.RUnlock()
	if err != nil || prepared {
		return err
	}
	return h.setImageFiles(catalog.WithoutReceipt(ctx), c.Operator(), image, func(info *record.Entry) error {
		if !info.GetImage() {
			return errNoImage(ref)
		}
		return nil
	})
}

// setImageFiles gives a checkpoint the entry that its branches start from, unless it has one. The same op applies amend
// to the checkpoint's record, and amend may refuse the op.
func (h *History) setImageFiles(
	ctx context.Context, caller *auth.Caller, checkpoint *catalog.Entry, amend func(*record.Entry) error,
) error {
	// Going one at a time keeps several callers from copying one image at once.
	if err := h.largeComparisons.Acquire(ctx, 1); err != nil {
		return err
	}
	defer h.largeComparisons.Release(1)
	files, err := h.findOrCopyFiles(ctx, checkpoint)
	if err != nil {
		return err
	}
	defer func() {
		if checkpoint.Info().GetImageFiles() != files.ID() {
			h.Catalog.Unpin(files.Volume)
		}
	}()
	// Without this commit, a later one might store the tree's nodes as those of the first tenant to branch it.
	if err := h.life.Run(h.Store.Commit); err != nil {
		return err
	}
	return h.Catalog.Change(ctx, caller, administer, func(ch *catalog.Change) error {
		if checkpoint.Removed() || files.Removed() {
			return errs.New(errs.ErrNotFound, "the checkpoint was just removed or unshared")
		}
		info := ch.Edit(checkpoint)
		info.ImageFiles = files.ID()
		return amend(info)
	})
}

func (h *History) findOrCopyFiles(ctx context.Context, checkpoint *catalog.Entry) (*catalog.Entry, error) {
	h.Catalog.RLock()
	files := h.Catalog.ImageFiles(checkpoint)
	h.Catalog.RUnlock()
	if files != nil {
		return files, nil
	}
	var hasMoreThanFiles bool
	err := checkpoint.Read(func(view filesys.View) (err error) {
		hasMoreThanFiles, err = objectfs.HasUnnamed(view)
		return err
	})
	if err != nil || !hasMoreThanFiles {
		return checkpoint, err
	}
	return h.copyFiles(ctx, checkpoint)
}

// copyFiles returns a new nameless entry with a checkpoint's files. Its cost grows only with what it leaves out.
func (h *History) copyFiles(ctx context.Context, checkpoint *catalog.Entry) (files *catalog.Entry, err error) {
	c := h.Catalog
	err = c.Change(catalog.WithoutReceipt(ctx), c.Operator(), administer, func(ch *catalog.Change) error {
		if checkpoint.Removed() {
			return errs.New(errs.ErrNotFound, "the checkpoint was just removed")
		}
		info := ch.Add("", checkpoint.Info())
		ch.After = func() { files = c.Entry(info.GetId()) }
		return nil
	})
	for more := true; more && err == nil; {
		more, err = h.dropSomeUnnamed(ctx, files)
	}
	if err != nil && files != nil {
		c.Unpin(files.Volume)
	}
	return files, err
}

func (h *History) dropSomeUnnamed(ctx context.Context, files *catalog.Entry) (more bool, err error) {
	if err := h.life.Check(ctx); err != nil {
		return false, err
	}
	if err := h.Store.Admit(journal.Metadata); err != nil {
		return false, err
	}
	err = h.Catalog.Volumes.RetryCold(func(wait bool) error {
		files.Lock()
		defer files.Unlock()
		return files.Maintain(journal.Metadata, wait, func(t *filesys.Txn) (err error) {
			more, err = objectfs.DropUnnamed(t, InodesDroppedPerOp)
			return err
		})
	})
	return more, err
}
