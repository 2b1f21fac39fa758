package catalog

import (
	"cmp"
	"context"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file is what callers can do with deleted disks and checkpoints.

// RestoreWindow is how long a deleted disk or checkpoint can be restored, unless its room is needed sooner.
const RestoreWindow = 24 * time.Hour

// KeepsDeleted reports whether a removal can be undone. It cannot while a cluster has a node of release 1.
func (c *Catalog) KeepsDeleted() bool { return c.Store.Format() >= 2 }

// DeletedInfo says when a disk or a checkpoint was deleted.
type DeletedInfo struct {
	// ID tells it from other deleted ones that had the same name.
	ID              uint64
	Deleted         time.Time
	RestorableUntil time.Time
}

// DeletedDisk describes a disk that can be restored.
type DeletedDisk struct {
	Disk
	DeletedInfo
}

// DeletedCheckpoint describes a checkpoint that can be restored.
type DeletedCheckpoint struct {
	Checkpoint
	DeletedInfo
}

// Restorable lists what can be restored, in the order of deletion.
type Restorable struct {
	Disks []DeletedDisk
	// Checkpoints were deleted by themselves, from disks that exist.
	Checkpoints []DeletedCheckpoint
}

// ListDeleted returns the deleted disks and checkpoints that a caller may see.
func (c *Catalog) ListDeleted(caller *auth.Caller) (list Restorable) {
	c.Lock()
	defer c.Unlock()
	for e := range c.deletedEntries(caller.Tenant().ID()) {
		if !c.Covers(caller, e.Volume) || c.isOnDeletedDisk(e) {
			continue
		}
		at := time.Unix(0, e.Info().GetDeletedUnixNano())
		deleted := DeletedInfo{ID: e.ID(), Deleted: at, RestorableUntil: at.Add(RestoreWindow)}
		if !e.IsCheckpoint() {
			list.Disks = append(list.Disks, DeletedDisk{c.DescribeDisk(caller, e), deleted})
			continue
		}
		checkpoint := c.DescribeCheckpoint(caller, e)
		checkpoint.Ref = c.lastRefOf(e.Volume)
		list.Checkpoints = append(list.Checkpoints, DeletedCheckpoint{checkpoint, deleted})
	}
	return list
}

// findDeleted returns the deleted entry that had a name: the one with the given id, or with no id the one that was
// deleted last. It needs the catalog locked.
func (c *Catalog) findDeleted(
	ctx context.Context, caller *auth.Caller, ref vfs.Ref, id uint64,
) (found *Entry, err error) {
	if err := caller.Require(ctx, auth.MayWrite); err != nil {
		return nil, err
	}
	tenant, diskIsDeleted := caller.Tenant().ID(), false
	for e := range c.deletedEntries(tenant) {
		if !c.Covers(caller, e.Volume) {
			continue
		}
		had := c.lastRefOf(e.Volume)
		diskIsDeleted = diskIsDeleted || had == vfs.Ref{Disk: ref.Disk}
		if had == ref && !c.isOnDeletedDisk(e) && (id == 0 || id == e.ID()) {
			found = e
		}
	}
	switch {
	case found != nil:
		return found, nil
	case id != 0:
		return nil, errs.New(errs.ErrNotFound,
			"nothing that was deleted has both the name %.130s and the id %d", ref, id)
	case diskIsDeleted && c.disks(tenant)[ref.Disk] == nil:
		return nil, errs.New(errs.ErrNotFound,
			"disk %q was deleted; restore the disk, which brings its checkpoints", ref.Disk)
	}
	return nil, errs.New(errs.ErrNotFound, "%.130s is not among what was deleted and can still be restored", ref)
}

// RestoreOptions adjust Restore.
type RestoreOptions struct {
	// ID chooses among several deleted ones that had the name. Zero is the one that was deleted last.
	ID uint64
	// Name is a new name for the disk or the checkpoint. Empty keeps the old one.
	Name string
}

// Restore brings back a deleted disk with its checkpoints, or a deleted checkpoint. If a try was running on the disk
// when it was deleted, Restore returns that try, even with an error, and the caller must roll it back.
func (c *Catalog) Restore(
	ctx context.Context, caller *auth.Caller, ref vfs.Ref, opts RestoreOptions,
) (e *Entry, orphan *volume.Try, err error) {
	request := Request{Right: auth.MayWrite, Priority: journal.Metadata}
	err = c.Change(ctx, caller, request, func(ch *Change) (err error) {
		e, err = c.findDeleted(ctx, caller, ref, opts.ID)
		if err != nil {
			return err
		}
		ch.After = func() { orphan = e.StartOrphanedTry() }
		return ch.restore(e, cmp.Or(opts.Name, e.Name()))
	})
	return e, orphan, err
}

func (ch *Change) restore(e *Entry, name string) error {
	c := ch.catalog
	if err := vfs.CheckName(name); err != nil {
		return err
	}
	if c.namesFor(e)[name] != nil {
		return errs.New(errs.ErrExists,
			"the name %q is in use; restore %s under another name", name, c.lastRefOf(e.Volume))
	}
	info := ch.Edit(e)
	info.Name, info.DeletedUnixNano = name, 0
	if info.IsExpired(ch.Now) || info.GetAutomatic() { // Somebody has now asked for it, so it is kept.
		info.ExpiresUnixNano, info.Automatic, info.Periodic = 0, false, false
	}
	if e.IsCheckpoint() {
		return nil
	}
	ch.restoreBases(e)
	return ch.CheckRoomForDisks(1)
}

// restoreBases brings back the automatic checkpoints that expired only because a disk was deleted. Until then they were
// kept as possible bases for its merges.
func (ch *Change) restoreBases(disk *Entry) {
	c := ch.catalog
	for _, ancestor := range disk.Info().GetAncestors() {
		base := c.entries[ancestor.GetCheckpoint()]
		if base == nil || base.Tenant() != disk.Tenant() {
			continue
		}
		deleted := base.Info().GetDeletedUnixNano()
		expiredSince := deleted >= disk.Info().GetDeletedUnixNano() && base.Info().IsExpired(deleted)
		if expiredSince && base.Info().GetAutomatic() && c.namesFor(base)[base.Name()] == nil {
			ch.Edit(base).DeletedUnixNano = 0
		}
	}
}

// Purge removes a deleted disk or checkpoint for good. The id is as for RestoreOptions.
func (c *Catalog) Purge(ctx context.Context, caller *auth.Caller, ref vfs.Ref, id uint64) error {
	return c.Change(ctx, caller, Request{Right: auth.MayWrite, Priority: journal.Freeing}, func(ch *Change) error {
		e, err := c.findDeleted(ctx, caller, ref, id)
		if err != nil {
			return err
		}
		ch.Drop(e.ID())
		return nil
	})
}
