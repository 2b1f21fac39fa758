package engine

import (
	"cmp"
	"context"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

// Share makes a checkpoint of the default tenant an image, which every tenant may branch, or stops it
// being one. Branches that were made stay whole. Nothing else crosses tenants.
func (a *Access) Share(ctx context.Context, ref Ref, shared bool) (err error) {
	defer a.audit(&err, map[bool]string{true: "share", false: "unshare"}[shared], ref)
	if err := a.require(ctx, mayAdminister); err != nil {
		return err
	} else if ref.Checkpoint == "" || a.tenant != defaultTenantID {
		return errs.New(ErrInvalid, "an image is a checkpoint of the tenant %q", DefaultTenant)
	}
	d, err := a.lookUp(ctx, ref, mayAdminister)
	if err == nil && shared { // or a commit might store its nodes as those of the first tenant to branch it
		err = a.e.beforeClose(a.e.commit)
	}
	if err != nil {
		return err
	}
	return a.changeCatalog(ctx, mayAdminister, journal.Adjusting, nil, func(c *catalogChange) error {
		if d.removed {
			return errs.New(ErrNotFound, "%s was just removed", ref)
		}
		info := d.copyInfo()
		if shared && info.GetLinkedTo() != 0 {
			return errs.New(ErrInvalid, "%s needs its linked bucket, which other tenants may not reach; make an image of a materialized checkpoint", ref)
		}
		info.Image = shared
		c.put(info, 0)
		return nil
	})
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
	return nil, errs.New(ErrNotFound, "there is no image %.130s", image)
}
