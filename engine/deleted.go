package engine

import (
	"cmp"
	"context"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is what callers can do with deleted disks and checkpoints. Removal and expiry delete an entry: it gives up
// its name, and keeps its id and its tree. It is then either restored, or purged, which removes it for good.

// RestoreWindow is how long a deleted disk or checkpoint can be restored, unless its room is needed sooner.
const RestoreWindow = 24 * time.Hour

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

// KeepsDeleted reports whether a removal can be undone. It cannot while a cluster has a node of release 1.
func (a *Access) KeepsDeleted() bool { return a.e.store.Format() >= 2 }

// ListDeleted returns the deleted disks and checkpoints that the caller may see.
func (a *Access) ListDeleted(ctx context.Context) (list Restorable, err error) {
	defer a.auditRead(&err, "list deleted", "")
	defer a.e.settleCatalog(&err)
	if err := a.require(ctx, mayRead); err != nil {
		return list, err
	}
	a.e.mu.Lock() // This stands for each disk's own lock.
	defer a.e.mu.Unlock()
	c := &a.e.catalog
	for d := range c.deletedEntries(a.tenant) {
		info := d.info.Load()
		if !a.covers(d) || c.isOnDeletedDisk(d) {
			continue
		}
		at := time.Unix(0, info.GetDeletedUnixNano())
		deleted := DeletedInfo{ID: d.id(), Deleted: at, RestorableUntil: at.Add(RestoreWindow)}
		if info.GetDisk() == 0 {
			list.Disks = append(list.Disks, DeletedDisk{a.describeLocked(d), deleted})
			continue
		}
		checkpoint := a.describeCheckpoint(d)
		checkpoint.Ref = c.lastRefOf(d)
		list.Checkpoints = append(list.Checkpoints, DeletedCheckpoint{checkpoint, deleted})
	}
	return list, nil
}

// findDeleted returns the deleted entry that had a name: the one with the given id, or else the one that was deleted
// last. It needs Engine.mu.
func (a *Access) findDeleted(ctx context.Context, ref Ref, id uint64) (found *entry, err error) {
	if err := a.require(ctx, mayWrite); err != nil {
		return nil, err
	}
	c, diskIsDeleted := &a.e.catalog, false
	for d := range c.deletedEntries(a.tenant) {
		if !a.covers(d) {
			continue
		}
		had := c.lastRefOf(d)
		diskIsDeleted = diskIsDeleted || had == Ref{Disk: ref.Disk}
		if had == ref && !c.isOnDeletedDisk(d) && (id == 0 || id == d.id()) {
			found = d
		}
	}
	switch {
	case found != nil:
		return found, nil
	case id != 0:
		return nil, errs.New(ErrNotFound, "nothing that was deleted has both the name %.130s and the id %d", ref, id)
	case diskIsDeleted && c.disks[a.tenant][ref.Disk] == nil:
		return nil, errs.New(ErrNotFound, "disk %q was deleted; restore the disk, which brings its checkpoints", ref.Disk)
	}
	return nil, errs.New(ErrNotFound, "%.130s is not among what was deleted and can still be restored", ref)
}

// RestoreOptions adjust Restore.
type RestoreOptions struct {
	// ID chooses among several deleted ones that had the name. Zero is the one that was deleted last.
	ID uint64
	// Name is a new name for the disk or the checkpoint. Empty keeps the old one.
	Name string
}

// Restore brings back a deleted disk with its checkpoints, or a deleted checkpoint. Tokens that
// were made for it stay dead, and an image is no longer shared. A time to live that has run out is lifted.
func (a *Access) Restore(ctx context.Context, ref Ref, opts RestoreOptions) (err error) {
	defer a.audit(&err, "restore", ref, "id", opts.ID, "name", opts.Name)
	var d *entry
	var interrupted *tryRun
	err = a.changeCatalog(ctx, mayWrite, journal.Metadata, nil, func(c *catalogChange) (err error) {
		d, err = a.findDeleted(ctx, ref, opts.ID)
		if err != nil {
			return err
		}
		c.after = func() { interrupted = d.orphanRunningTry() }
		return c.restore(d, cmp.Or(opts.Name, d.info.Load().GetName()))
	})
	if interrupted != nil {
		const why = "its disk was removed"
		if a.e.undo(d, interrupted, why) != nil {
			go a.e.undoOrphan(d, interrupted, why)
		}
	}
	return err
}

func (c *catalogChange) restore(d *entry, name string) error {
	if err := CheckName(name); err != nil {
		return err
	}
	info := d.copyInfo()
	if c.namesFor(info)[name] != nil {
		return errs.New(ErrExists, "the name %q is in use; restore %s under another name", name, c.lastRefOf(d))
	}
	info.Name, info.DeletedUnixNano = name, 0
	if isExpired(info, c.now) || info.GetAutomatic() { // Somebody has now asked for it.
		info.ExpiresUnixNano, info.Automatic, info.Periodic = 0, false, false
	}
	c.put(info, 0)
	if info.GetDisk() != 0 {
		return nil
	}
	c.restoreBases(info)
	return c.checkRoom(1)
}

// restoreBases brings back the automatic checkpoints that expired only because a disk, which may want them as the
// base of a merge, was deleted.
func (c *catalogChange) restoreBases(disk *record.Entry) {
	for _, ancestor := range disk.GetAncestors() {
		base := c.byID[ancestor.GetCheckpoint()]
		if base == nil || base.account != c.byID[disk.GetId()].account {
			continue
		}
		info := base.copyInfo()
		at := info.GetDeletedUnixNano()
		expiredSince := at >= c.byID[disk.GetId()].info.Load().GetDeletedUnixNano() && isExpired(info, at)
		if expiredSince && info.GetAutomatic() && c.namesFor(info)[info.GetName()] == nil {
			info.DeletedUnixNano = 0
			c.put(info, 0)
		}
	}
}

// Purge removes a deleted disk or checkpoint for good. An id of zero is the last one that was deleted under the name.
// It succeeds only once the bucket has the purge.
func (a *Access) Purge(ctx context.Context, ref Ref, id uint64) (err error) {
	defer a.confirmPurge(ctx, &err, ref)
	defer a.audit(&err, "purge", ref, "id", id)
	return a.changeCatalog(ctx, mayWrite, journal.Freeing, nil, func(c *catalogChange) error {
		d, err := a.findDeleted(ctx, ref, id)
		if err != nil {
			return err
		}
		c.op.Removes = append(c.op.Removes, d.id())
		return nil
	})
}

// delete has the op delete a disk or a checkpoint, so that it can be restored.
func (c *catalogChange) delete(d *entry) {
	info := d.copyInfo()
	// The order of deletions must hold even if the clock steps back, or another node's is behind.
	info.DeletedUnixNano, info.TokensEndedThrough = max(c.now, c.lastDeletion(c.tenant)+1), c.lastID
	c.putUnshared(d, info)
	for _, image := range c.images {
		if image.info.Load().GetDisk() == d.id() {
			c.putUnshared(image, image.copyInfo())
		}
	}
	// Only a forced removal finds writers, and that is of one disk.
	if writers := d.resume.GetWriters(); len(writers) > 0 {
		c.op.Resume = c.e.endingOf(d, writers, record.How_HOW_FENCED, c.now)
	}
}

// putUnshared has the op give an entry a new description, in which it is no image.
func (c *catalogChange) putUnshared(d *entry, info *record.Entry) {
	info.Image, info.ImageFiles = false, 0
	c.put(info, 0)
	if files := c.imageCopy(d); files != nil {
		c.op.Removes = append(c.op.Removes, files.id())
	}
}

// purgeDeletedBefore purges whatever any tenant deleted up to a time.
func (e *Engine) purgeDeletedBefore(unixNano int64, reason string) error {
	for {
		purged, err := e.purge(reason, func(c *catalog) (due []*entry) {
			for d := range c.deletedEntries(everyTenant) {
				if d.info.Load().GetDeletedUnixNano() > unixNano || len(due) == expiredAtOnce {
					break
				}
				due = append(due, d)
			}
			return due
		})
		if len(purged) == 0 || err != nil {
			return err
		}
	}
}
