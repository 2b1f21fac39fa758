package catalog

import (
	"cmp"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file is how the catalog holds deleted entries. Removal and expiry delete an entry: it gives up its name, and
// keeps its id and its tree, so commits, flushes and recovery treat it like any other. It is later restored, or else
// purged, which removes it for good. Everything here needs the catalog locked.

// delete has the op delete a disk or a checkpoint.
func (ch *Change) delete(e *Entry) {
	c := ch.catalog
	info := ch.Unshare(e)
	// The order of deletions must hold even if the clock steps back, or another node's clock is behind.
	info.DeletedUnixNano = max(ch.Now, c.lastDeletion(ch.caller.Tenant().ID())+1)
	info.TokensEndedThrough = c.lastID
	for _, image := range c.imagesIn(e) {
		if image != e {
			ch.Unshare(image)
		}
	}
	// An op has room for one such change. That is enough, since only a forced removal finds writers, and it is of one
	// disk.
	if fenced := e.FenceWriters(ch.Now); fenced != nil {
		ch.Op.Resume = fenced
	}
}

// isOnDeletedDisk reports whether an entry is a checkpoint of a deleted disk.
func (c *Catalog) isOnDeletedDisk(e *Entry) bool {
	disk := c.DiskOf(e)
	return disk != nil && disk.Info().IsDeleted()
}

// IsHidden reports whether an entry was deleted, by itself or with its disk.
func (c *Catalog) IsHidden(e *Entry) bool { return e.Info().IsDeleted() || c.isOnDeletedDisk(e) }

// Visible returns the entry with an id, or nil if it was deleted or purged.
func (c *Catalog) Visible(id uint64) *Entry {
	if e := c.entries[id]; e != nil && !c.IsHidden(e) {
		return e
	}
	return nil
}

// keepsDeletedDisk reports whether a tenant has a deleted disk that had a name.
func (c *Catalog) keepsDeletedDisk(tenant uint64, name string) bool {
	for e := range c.deletedEntries(tenant) {
		if !e.IsCheckpoint() && e.Name() == name {
			return true
		}
	}
	return false
}

// SkipDeleted returns the id of a checkpoint, or if that is a deleted one of the given disk, the id of its nearest
// ancestor that is not. A deleted checkpoint keeps its position in its disk's history, so that it can be restored to
// it.
func (c *Catalog) SkipDeleted(disk, id uint64) uint64 {
	for c.entries[id] != nil {
		info := c.entries[id].Info()
		if !info.IsDeleted() || info.GetDisk() != disk {
			break
		}
		id = info.GetParent()
	}
	return id
}

// parentOf returns the id of the checkpoint that users see as an entry's parent.
func (c *Catalog) parentOf(e *Entry) uint64 {
	return c.SkipDeleted(cmp.Or(e.Info().GetDisk(), e.ID()), e.Info().GetParent())
}

// noteDeletion follows a new record of an entry, which may have deleted or restored it.
func (c *Catalog) noteDeletion(e *Entry, was *record.Entry) {
	if e.Info().IsDeleted() == was.IsDeleted() {
		return
	}
	if was.IsDeleted() {
		c.forgetDeleted(e)
		return
	}
	c.dropName(e)
	disk := c.DiskOf(e)
	if disk == nil {
		e.namespace.deletedDisks++
		return
	}
	if disk.deletedCheckpoints == nil {
		disk.deletedCheckpoints = map[uint64]*Entry{}
	}
	disk.deletedCheckpoints[e.ID()] = e
	if disk.Info().GetParent() == e.ID() { // The disk may differ from the parent that users now see.
		disk.SetEdited(true)
		c.Volumes.MarkChanged(disk.ID())
	}
}

// forgetDeleted is for a deleted entry that is being restored or purged.
func (c *Catalog) forgetDeleted(e *Entry) {
	if disk := c.DiskOf(e); disk != nil {
		delete(disk.deletedCheckpoints, e.ID())
	} else {
		e.namespace.deletedDisks--
	}
}

// replaceForDeletion is for an entry that is about to be deleted. The entry and its checkpoints are replaced in memory
// by copies with no sessions, leases or running try. Whoever still holds an original finds it removed, even after a
// restore.
func (c *Catalog) replaceForDeletion(old *Entry) {
	e := c.newEntry(old.Info(), old.Tenant(), old.namespace)
	e.Succeed(old.Volume)
	e.checkpoints, e.deletedCheckpoints = old.checkpoints, old.deletedCheckpoints
	c.entries[e.ID()] = e
	c.namesFor(e)[e.Name()] = e
	if e.Info().GetImage() {
		c.images[e.ID()] = e
	}
	_ = c.Links.Update(e.Volume, nil) // It cannot fail, since the original still shows the same link.
	if !old.Leases.Empty() {
		c.Volumes.MarkChanged(e.ID())
	}

	c.retire(old)
	old.checkpoints, old.deletedCheckpoints = nil, nil
	for _, checkpoint := range e.checkpoints {
		c.replaceForDeletion(checkpoint)
	}
}
