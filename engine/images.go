package engine

import (
	"cmp"
	"context"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Share makes a checkpoint of the default tenant an image, which every tenant may branch, or stops it being one. A
// branch gets the checkpoint's files, without its old versions, delete markers or uploads. Branches that were made stay
// whole. Nothing else crosses tenants.
//
// Ending an image is a withdrawal of access, which returns as RevokeToken does.
func (a *Access) Share(ctx context.Context, ref Ref, shared bool) error {
	if shared {
		return a.share(ctx, ref)
	}
	return a.unshare(ctx, ref)
}

func (a *Access) share(ctx context.Context, ref Ref) (err error) {
	defer a.audit(&err, "share", ref)
	checkpoint, err := a.findToShare(ctx, ref)
	if err != nil {
		return err
	}
	if checkpoint.info.Load().GetLinkedTo() != 0 {
		return errs.New(ErrInvalid, "%s needs its linked bucket, which other tenants may not reach; "+
			"make an image of a materialized checkpoint", ref)
	}
	return a.setImageFiles(ctx, checkpoint, func(info *record.Entry) error {
		info.Image = true
		return nil
	})
}

func (a *Access) unshare(ctx context.Context, ref Ref) (err error) {
	defer a.confirmWithdrawal(ctx, &err, ref.String()+" is no longer an image")
	defer a.audit(&err, "unshare", ref)
	checkpoint, err := a.findToShare(ctx, ref)
	if err != nil {
		return err
	}
	return a.changeCatalog(ctx, mayAdminister, journal.Freeing, nil, func(c *catalogChange) error {
		if checkpoint.removed {
			return errs.New(ErrNotFound, "%s was just removed", ref)
		}
		info := checkpoint.copyInfo()
		info.Image, info.ImageFiles = false, 0
		c.put(info, 0)
		if files := c.imageCopy(checkpoint); files != nil {
			c.op.Removes = append(c.op.Removes, files.id())
		}
		return nil
	})
}

func (a *Access) findToShare(ctx context.Context, ref Ref) (*entry, error) {
	if err := a.require(ctx, mayAdminister); err != nil {
		return nil, err
	}
	if ref.Checkpoint == "" || a.tenant != defaultTenantID {
		return nil, errs.New(ErrInvalid, "an image is a checkpoint of the tenant %q", DefaultTenant)
	}
	return a.lookUp(ctx, ref, mayAdminister)
}

// Images lists the images, sorted by name.
func (a *Access) Images(ctx context.Context) (images []Checkpoint, err error) {
	defer a.auditRead(&err, "list images", "")
	defer a.e.settleCatalog(&err)
	if err := a.requireWholeTenant(ctx); err != nil {
		return nil, err
	}
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	for _, d := range a.e.catalog.images {
		images = append(images, a.describeCheckpoint(d))
	}
	slices.SortFunc(images, func(a, b Checkpoint) int { return cmp.Compare(a.Ref.String(), b.Ref.String()) })
	return images, nil
}

// findImage needs Engine.mu.
func (a *Access) findImage(ctx context.Context, image Ref) (*entry, error) {
	if err := a.require(ctx, mayManage); err != nil {
		return nil, err
	} else if d, _ := a.e.catalog.find(defaultTenantID, image); d != nil && d.info.Load().GetImage() {
		return d, nil
	}
	return nil, errNoImage(image)
}

func errNoImage(ref Ref) error { return errs.New(ErrNotFound, "there is no image %.130s", ref) }
