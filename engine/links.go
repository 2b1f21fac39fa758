package engine

import (
	"cmp"
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/links"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
)

// A linked disk is a files disk that shows an existing bucket, and writes its changes back to that as plain objects.

type (
	// LinkOptions are the URL of a linked disk's bucket, the Refresh time in which a change there shows, and whether
	// the disk is ReadOnly.
	LinkOptions = links.Options
	// LinkedBucket is what Options.OpenOrigin is asked to open: a URL, with the tenant's CredentialsFile. If it is
	// Public, the URL must lead to a provider's own servers. It must keep clear of any TenantBucketURL.
	LinkedBucket = links.Bucket
	// Link describes the bucket that a disk shows: its LinkOptions, whether the disk is a Private branch, and its
	// Pending changes, Conflicts, Skipped keys and Fault.
	Link = links.Info
	// Conflict is a Key that an outsider changed first, and the Time when that was found. The outsider's version has
	// the key, and the disk's own version, if it had one, is KeptAs another path.
	Conflict = linkfs.Conflict
	// SkippedKey is a Key that cannot be a path, and Why.
	SkippedKey = linked.SkippedKey
)

// The default and the least of LinkOptions.Refresh.
const (
	DefaultRefresh = links.DefaultRefresh
	MinRefresh     = links.MinRefresh
)

// Refresh has a linked disk show the bucket as it is now.
func (a *Access) Refresh(ctx context.Context, disk string) (err error) {
	defer a.auditRefusal(&err, "refresh", disk)
	entry, err := a.lookUp(ctx, Ref{Disk: disk}, auth.MayRead)
	if err != nil {
		return err
	}
	view := links.ViewOf(entry.Volume)
	if view == nil {
		return errs.New(ErrInvalid, "disk %q is not linked to a bucket", disk)
	}
	if !entry.IsLinkedDisk() {
		return errs.New(ErrInvalid,
			"%q is a branch, which keeps what it first saw of the bucket; branch the linked disk again", disk)
	}
	return view.Refresh(ctx)
}

// WriteBack returns once a linked disk's bucket has every change that returned before the call. That happens by itself
// within seconds. A disk first gets what its attachment or its delegation holds back. With no name, WriteBack is for
// every disk that the caller may see. Other disks have nothing to do.
func (a *Access) WriteBack(ctx context.Context, disk string) (err error) {
	defer a.auditRefusal(&err, "write back", disk)
	if disk == "" {
		err = a.caller.Require(ctx, auth.MayWrite)
	} else {
		_, err = a.lookUp(ctx, Ref{Disk: disk}, auth.MayWrite)
	}
	if err != nil {
		return err
	}
	return a.engine.call(ctx, func(ctx context.Context) error {
		firstErr := a.engine.catalog.DrainClients(ctx, a.caller, disk)
		for _, v := range a.linkedDisks() {
			if (disk == "" || v.Name() == disk) && !a.engine.opts.ReadOnly {
				err := writeBack(ctx, v) // One disk's failure does not keep the others from being written back.
				firstErr = cmp.Or(firstErr, err)
			}
		}
		return firstErr
	})
}

func writeBack(ctx context.Context, disk *volume.Volume) error {
	err := disk.AwaitReplays(ctx)
	if err == nil {
		err = links.ViewOf(disk).Link().Flush(ctx)
	}
	if err != nil && !disk.Removed() {
		return errs.New(ErrBucket, "disk %q keeps changes that its bucket has not taken: %w", disk.Name(), err)
	}
	return nil
}

// linkedDisks returns the tenant's linked disks that the caller may see.
func (a *Access) linkedDisks() (disks []*volume.Volume) {
	c := a.engine.catalog
	c.RLock()
	defer c.RUnlock()
	for _, disk := range c.Links.Disks() {
		if c.Covers(a.caller, disk) {
			disks = append(disks, disk)
		}
	}
	return disks
}

// Materialize copies into a checkpoint all that it shows of a linked bucket, which it then no longer needs. It takes as
// long as that copy does, and goes on from where an earlier call was stopped.
func (a *Access) Materialize(ctx context.Context, ref Ref) (_ Checkpoint, err error) {
	defer a.audit(&err, "materialize", ref)
	return a.engine.history.Materialize(ctx, a.caller, ref)
}
