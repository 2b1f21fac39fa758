package engine

import (
	"cmp"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file is how the catalog holds deleted entries. They stay in catalog.byID, so commits, flushes and recovery
// treat them like any other, and are in no map of names. Everything here needs Engine.mu.

func isDeleted(info *record.Entry) bool { return info.GetDeletedUnixNano() != 0 }

// isOnDeletedDisk reports whether an entry is a checkpoint of a deleted disk.
func (c *catalog) isOnDeletedDisk(d *entry) bool {
	disk := c.byID[d.info.Load().GetDisk()]
	return disk != nil && isDeleted(disk.info.Load())
}

// isHidden reports whether an entry was deleted, by itself or with its disk.
func (c *catalog) isHidden(d *entry) bool { return isDeleted(d.info.Load()) || c.isOnDeletedDisk(d) }

// visible returns the entry with an id, or nil if it was deleted or purged.
func (c *catalog) visible(id uint64) *entry {
	if d := c.byID[id]; d != nil && !c.isHidden(d) {
		return d
	}
	return nil
}

// keepsDeletedDisk reports whether a tenant has a deleted disk that had a name.
func (c *catalog) keepsDeletedDisk(tenant uint64, name string) bool {
	for d := range c.deletedEntries(tenant) {
		if info := d.info.Load(); info.GetDisk() == 0 && info.GetName() == name {
			return true
		}
	}
	return false
}

// lastRefOf returns the name that an entry has, or had when it was deleted.
func (c *catalog) lastRefOf(d *entry) Ref {
	info := d.info.Load()
	if disk := c.byID[info.GetDisk()]; disk != nil {
		return Ref{Disk: disk.info.Load().GetName(), Checkpoint: info.GetName()}
	}
	return Ref{Disk: info.GetName()}
}

// skipDeleted returns the id of a checkpoint, or if that is a deleted one of the given disk, of its nearest ancestor
// that is not. A deleted checkpoint keeps its place in its disk's history, so that it can be restored to it.
func (c *catalog) skipDeleted(disk, id uint64) uint64 {
	for c.byID[id] != nil {
		info := c.byID[id].info.Load()
		if !isDeleted(info) || info.GetDisk() != disk {
			break
		}
		id = info.GetParent()
	}
	return id
}

// parentOf returns the id of the checkpoint that users see as an entry's parent.
func (c *catalog) parentOf(d *entry) uint64 {
	return c.skipDeleted(cmp.Or(d.info.Load().GetDisk(), d.id()), d.info.Load().GetParent())
}

// targetOf returns the id of the disk or the checkpoint that a token is limited to. It is zero if the token has no
// such limit, or if that was deleted after the token was made, even if it has been restored since.
func (c *catalog) targetOf(token *record.Entry) uint64 {
	target := c.byID[token.GetToken().GetTarget()]
	for d := target; d != nil; d = c.byID[d.info.Load().GetDisk()] {
		if token.GetId() <= d.info.Load().GetTokensEndedThrough() {
			return 0
		}
	}
	return token.GetToken().GetTarget()
}

// isTargetOfToken reports whether any token is limited to an entry, or to one of its checkpoints.
func (c *catalog) isTargetOfToken(d *entry) bool {
	for _, token := range c.tokens {
		target := c.byID[c.targetOf(token.info.Load())]
		if target != nil && (target == d || target.info.Load().GetDisk() == d.id()) {
			return true
		}
	}
	return false
}

// noteDeletion follows a new description of an entry, which may have deleted or restored it.
func (c *catalog) noteDeletion(d *entry, was *record.Entry) {
	info := d.info.Load()
	if isDeleted(info) == isDeleted(was) {
		return
	}
	if !isDeleted(info) {
		c.forgetDeleted(d)
		c.timetable.nextExpiry = 0 // The checkpoints of a deleted disk were not being watched.
		return
	}
	c.dropName(d)
	disk := c.byID[info.GetDisk()]
	if disk == nil {
		d.account.deletedDisks++
		return
	}
	if disk.deletedCheckpoints == nil {
		disk.deletedCheckpoints = map[uint64]*entry{}
	}
	disk.deletedCheckpoints[d.id()] = d
	if disk.info.Load().GetParent() == d.id() { // The disk may differ from the parent that users now see.
		disk.edited.Store(true)
		c.markChanged(disk.id())
	}
}

// forgetDeleted is for a deleted entry that is being restored or purged.
func (c *catalog) forgetDeleted(d *entry) {
	if disk := c.byID[d.info.Load().GetDisk()]; disk != nil {
		delete(disk.deletedCheckpoints, d.id())
	} else {
		d.account.deletedDisks--
	}
}

// cutOff is for an entry that is about to be deleted. The entry and its checkpoints are replaced in memory by copies
// with no sessions, leases or running try. Whoever still holds an original finds it removed, even after a restore.
func (c *catalog) cutOff(old *entry) {
	info := old.info.Load()
	d := &entry{
		turn:    lifetime.NewLongMutex(),
		account: old.account, tree: c.trees.Open(old.tree.Freeze()), totals: old.totals, deferred: old.deferred,
		resume: proto.CloneOf(old.resume), checkpoints: old.checkpoints, deletedCheckpoints: old.deletedCheckpoints,
	}
	d.info.Store(info)
	d.written.Store(old.written.Load())
	d.lastWrite.Store(old.lastWrite.Load())
	d.lastNote.Store(old.lastNote.Load())
	d.edited.Store(old.edited.Load())
	c.byID[d.id()] = d
	c.namesFor(info)[info.GetName()] = d
	if info.GetImage() {
		c.images[d.id()] = d
	}
	_ = c.setLink(d, nil) // The original still shows the same link, so the link exists.
	c.markUnswept(d)
	if len(old.leases.byID) > 0 {
		c.markChanged(d.id())
	}

	c.retire(old)
	old.checkpoints, old.deletedCheckpoints = nil, nil
	for _, checkpoint := range d.checkpoints {
		c.cutOff(checkpoint)
	}
}
