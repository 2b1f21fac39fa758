package catalog

import (
	"cmp"
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file decides which disks and checkpoints a caller's token covers. It goes by ids, since a name may be used
// again. All of it needs the catalog locked, but for LookUp and Hold.

// Covers reports whether a caller may see a disk or a checkpoint.
func (c *Catalog) Covers(caller *auth.Caller, v *volume.Volume) bool {
	info := v.Info()
	if info.GetTenant() != caller.Tenant().ID() {
		return false
	}
	if !caller.Limited() {
		return true
	}
	target := c.targetOf(caller.Token())
	isTarget := target != 0 && (info.GetId() == target || info.GetDisk() == target)
	if disk := c.entries[info.GetDisk()]; disk != nil {
		info = disk.Info()
	}
	isOwnBranch := info.GetMadeBy() == caller.Token().GetId()
	return isTarget || isOwnBranch
}

// targetOf returns the id of the disk or the checkpoint that a token is limited to. It is zero if the token has no such
// limit, or if its target was deleted after the token was made, even if the target has been restored since.
func (c *Catalog) targetOf(token *record.Entry) uint64 {
	target := token.GetToken().GetTarget()
	for e := c.entries[target]; e != nil; e = c.DiskOf(e) {
		if token.GetId() <= e.Info().GetTokensEndedThrough() {
			return 0
		}
	}
	return target
}

// Find returns a disk or a checkpoint to a caller that has a right to it. A token for less than the tenant learns
// nothing about which other names exist.
func (c *Catalog) Find(ctx context.Context, caller *auth.Caller, ref vfs.Ref, want auth.Right) (*Entry, error) {
	if err := caller.Require(ctx, want); err != nil {
		return nil, err
	}
	tenant := caller.Tenant().ID()
	e, err := c.Named(tenant, ref)
	nearest := cmp.Or(e, c.disks(tenant)[ref.Disk])
	if caller.Limited() && (nearest == nil || !c.Covers(caller, nearest.Volume)) {
		return nil, errs.New(errs.ErrDenied, "the token does not cover %.130s", ref)
	}
	if nearest == nil && c.keepsDeletedDisk(tenant, ref.Disk) {
		return nil, errs.New(errs.ErrNotFound,
			"there is no disk %q; it was removed or has expired, and \"coppice restore %s\" brings it back",
			ref.Disk, ref.Disk)
	}
	return e, err
}

// LookUp is Find for a caller that holds no lock.
func (c *Catalog) LookUp(ctx context.Context, caller *auth.Caller, ref vfs.Ref, want auth.Right) (*Entry, error) {
	c.RLock()
	defer c.RUnlock()
	return c.Find(ctx, caller, ref, want)
}

// Hold keeps a checkpoint from being purged for room until release is called. A call that uses a checkpoint holds it,
// since the call itself may need room. A bad ref is left for that call to report.
func (c *Catalog) Hold(ctx context.Context, caller *auth.Caller, ref vfs.Ref) (release func()) {
	c.RLock()
	defer c.RUnlock()
	e, err := c.Find(ctx, caller, ref, auth.MayRead)
	if err != nil {
		return func() {}
	}
	return e.Hold()
}

// findToRemove keeps a token from removing the very thing that it was given, or an image.
func (c *Catalog) findToRemove(ctx context.Context, caller *auth.Caller, ref vfs.Ref) (*Entry, error) {
	e, err := c.Find(ctx, caller, ref, auth.MayWrite)
	if err != nil || caller.Admin() {
		return e, err
	}
	if e.ID() == caller.Grant().GetTarget() {
		return nil, errs.New(errs.ErrDenied, "that needs a token for the whole tenant")
	}
	if images := c.imagesIn(e); len(images) > 0 {
		return nil, errs.New(errs.ErrDenied,
			"%s is an image, which only an administrator may remove", c.RefOf(images[0].ID()))
	}
	return e, nil
}

// RefFor is RefOf, but is also zero for an entry that the caller may not see.
func (c *Catalog) RefFor(caller *auth.Caller, id uint64) vfs.Ref {
	if e := c.entries[id]; e == nil || !c.Covers(caller, e.Volume) {
		return vfs.Ref{}
	}
	return c.RefOf(id)
}

// coveredDisks returns the disks of the caller's tenant that the caller may see, in no order.
func (c *Catalog) coveredDisks(caller *auth.Caller) (disks []*Entry) {
	for _, disk := range c.disks(caller.Tenant().ID()) {
		if c.Covers(caller, disk.Volume) {
			disks = append(disks, disk)
		}
	}
	return disks
}
