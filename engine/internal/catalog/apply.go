package catalog

import (
	"cmp"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// apply makes the change that an op describes, in normal running and in replay alike. It fails only on an op that was
// not checked and prepared first, which is to say a damaged one.
func (c *Catalog) apply(op *record.Op) error {
	lockorder.AssertHeld[lockorder.Barrier]()
	for _, put := range op.GetPuts() {
		if err := c.put(put); err != nil {
			return err
		}
	}
	c.reparentChildren(op.GetRemoves())
	for _, id := range op.GetRemoves() {
		c.removeID(id)
	}
	c.lastID = max(c.lastID, op.GetLastId())
	for _, receipt := range op.GetMovedReceipts() {
		c.keepReceipt(receipt)
	}
	c.keepReceipt(op.GetReceipt())
	c.applyResume(op.GetResume())
	if e := c.entries[op.GetRollback().GetDisk()]; e != nil {
		e.Leases.NoteRollback(op.GetRollback())
	}
	if change := op.GetLeases(); change != nil {
		e := c.entries[change.GetDisk()]
		if e == nil {
			return missingEntry(change.GetDisk())
		}
		e.Leases.Apply(change)
	}
	if edit := op.GetEdit(); edit != nil {
		e := c.entries[edit.GetDisk()]
		if e == nil {
			return missingEntry(edit.GetDisk())
		}
		return e.ApplyEdit(edit)
	}
	return nil
}

func missingEntry(id uint64) error {
	return errs.New(errs.ErrDamaged, "a record refers to catalog entry %d, which does not exist", id)
}

// applyResume applies a change to a volume's resume record, or a break, which is stored with the default tenant.
func (c *Catalog) applyResume(change *record.ResumeChange) {
	if e := c.entries[change.GetEntry()]; e != nil {
		e.ApplyResume(change)
	}
	if change.GetEntry() == record.DefaultTenant && change.GetBreak() != nil {
		c.Volumes.SetLastBreak(change.GetBreak())
		c.Volumes.MarkChanged(record.DefaultTenant)
	}
	c.applyAbsence(change)
}

// put adds an entry or replaces its record, and gives it a copy of another's tree if the op says so.
func (c *Catalog) put(put *record.Put) error {
	info, source := put.GetEntry(), c.entries[put.GetCopyOf()]
	if source == nil && put.GetCopyOf() != 0 {
		return missingEntry(put.GetCopyOf())
	}
	old := c.entries[info.GetId()]
	if old != nil && info.IsSealed() && !old.Info().IsSealed() {
		return c.replaceForSeal(old, info)
	}
	if old != nil && info.IsDeleted() && !old.Info().IsDeleted() {
		c.replaceForDeletion(old)
	}
	if err := c.set(info); err != nil {
		return err
	}
	c.Volumes.MarkChanged(info.GetId())
	e := c.entries[info.GetId()]
	if e == nil {
		return nil
	}
	if state := put.GetState(); state != nil {
		e.Adopt(cmp.Or(source, e).Volume, state)
		e.Leases.Load(state.GetLeases())
	} else if source != nil {
		e.CopyFrom(source.Volume)
	}
	if source != nil && e.Tenant() != source.Tenant() {
		return c.noteSharing(e.Tenant())
	}
	return nil
}

// set adds an entry, with an empty tree if it is of a kind that has one, or replaces an entry's record.
func (c *Catalog) set(info *record.Entry) error {
	was := c.infoOf(info.GetId())
	switch {
	case info.GetId() == 0:
		return missingEntry(0)
	case was != nil && (was.GetKind() != info.GetKind() || was.GetTenant() != info.GetTenant()):
		return errs.New(errs.ErrDamaged, "a record changes the kind or the tenant of catalog entry %d", info.GetId())
	case info.GetDisk() != 0 && c.entries[info.GetDisk()] == nil:
		return missingEntry(info.GetDisk())
	}
	if was == nil {
		if err := c.add(info); err != nil {
			return err
		}
	}
	if auth.Holds(info) {
		return c.Registry.Set(info)
	}

	// Pinned copies take ids that are in no op. After a replay, a new token's id must still be above the ended ones.
	c.lastID = max(c.lastID, info.GetTokensEndedThrough())

	e := c.entries[info.GetId()]
	if e.Name() != info.GetName() {
		c.dropName(e)
	}
	e.SetInfo(info)
	for _, w := range c.Watchers {
		w.Changed(e, was)
	}
	c.purgeOrder.update(was, info)
	c.noteDeletion(e, was)
	if hasName(info) && !info.IsDeleted() {
		c.namesFor(e)[info.GetName()] = e
	}
	delete(c.images, info.GetId())
	if info.GetImage() {
		c.images[info.GetId()] = e
	}
	return c.Links.Update(e.Volume, was)
}

// add makes room in the tables for a new entry.
func (c *Catalog) add(info *record.Entry) error {
	c.lastID = max(c.lastID, info.GetId())
	if info.GetKind() == record.Kind_KIND_TENANT {
		c.namespaces[info.GetId()] = &namespace{}
		return nil
	}
	ns := c.namespaces[info.GetTenant()]
	if ns == nil {
		return missingEntry(info.GetTenant())
	}
	ns.entries++
	if !auth.Holds(info) {
		c.entries[info.GetId()] = c.newEntry(info, c.Registry.Tenant(info.GetTenant()), ns)
	}
	return nil
}

// infoOf returns the record of an entry of any kind, or nil.
func (c *Catalog) infoOf(id uint64) *record.Entry {
	if e := c.entries[id]; e != nil {
		return e.Info()
	}
	info, _ := c.Registry.Find(id)
	return info
}

// hasName reports whether a volume's entry can be found by its name. A link's name is only for messages.
func hasName(info *record.Entry) bool {
	return info.GetName() != "" && info.GetKind() != record.Kind_KIND_LINK
}

// namesFor returns the names among which an entry has its own: its disk's checkpoints, or its tenant's disks.
func (c *Catalog) namesFor(e *Entry) map[string]*Entry {
	names := &e.namespace.disks
	if disk := c.DiskOf(e); disk != nil {
		names = &disk.checkpoints
	}
	if *names == nil {
		*names = map[string]*Entry{}
	}
	return *names
}

// dropName frees an entry's name, unless another entry has taken the name since.
func (c *Catalog) dropName(e *Entry) {
	if hasName(e.Info()) && c.namesFor(e)[e.Name()] == e {
		delete(c.namesFor(e), e.Name())
	}
}

// removeID removes an entry of any kind, if there is one.
func (c *Catalog) removeID(id uint64) {
	if e := c.entries[id]; e != nil {
		c.remove(e)
		return
	}
	info, _ := c.Registry.Find(id)
	if info == nil {
		return
	}
	if ns := c.namespaces[info.GetTenant()]; ns != nil {
		ns.entries--
	}
	delete(c.namespaces, id)
	c.Registry.Remove(id)
	c.Volumes.MarkChanged(id)
}

// remove removes an entry for good, with its checkpoints and any copy of its files that it has as an image.
func (c *Catalog) remove(e *Entry) {
	if files := c.imageCopy(e); files != nil {
		c.remove(files)
	}
	for checkpoint := range e.AllCheckpoints {
		c.remove(checkpoint)
	}
	c.dropName(e)
	c.purgeOrder.update(e.Info(), nil)
	if e.Info().IsDeleted() {
		c.forgetDeleted(e)
	}
	e.namespace.entries--
	delete(c.images, e.ID())
	delete(c.entries, e.ID())
	c.retire(e)
	c.Volumes.MarkChanged(e.ID())
}

// retire tells whoever still holds an entry that the catalog no longer does.
func (c *Catalog) retire(e *Entry) {
	e.Retire()
	if disk := c.DiskOf(e); disk != nil {
		disk.ForgetCheckpoint(e.Volume)
	}
	for _, w := range c.Watchers {
		w.Retired(e)
	}
	c.Links.Retire(e.Volume)
}

// reparentChildren runs before entries are removed. Each state of a disk whose parent checkpoint is among them gets
// that checkpoint's parent instead, so that the disk's history stays in one piece.
func (c *Catalog) reparentChildren(removed []uint64) {
	if len(removed) == 0 {
		return
	}
	newParents, disks := map[uint64]uint64{}, map[*Entry]bool{} // The first is by the id of a removed checkpoint.
	for _, id := range removed {
		if e := c.entries[id]; e != nil && e.IsCheckpoint() {
			newParents[id], disks[c.DiskOf(e)] = e.Info().GetParent(), true
		}
	}
	// A parent is older than its child, so it is resolved first.
	for _, id := range slices.Sorted(maps.Keys(newParents)) {
		if grandparent, parentGoesToo := newParents[newParents[id]]; parentGoesToo {
			newParents[id] = grandparent
		}
	}
	reparent := func(e *Entry) {
		parent, losesParent := newParents[e.Info().GetParent()]
		if !losesParent {
			return
		}
		info := e.CopyInfo()
		info.Parent = parent
		e.SetInfo(info)
		e.SetEdited(!e.IsCheckpoint())
		c.Volumes.MarkChanged(e.ID())
	}
	for disk := range disks {
		reparent(disk)
		for checkpoint := range disk.AllCheckpoints {
			reparent(checkpoint)
		}
	}
}
