package catalog

import (
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/vfs"
)

// This file is the catalog as its parts see it.

// Pin is part of volume.Catalog. The copy is in no op, since a restart would remove it, but commits count it.
func (c *Catalog) Pin(v *volume.Volume, keepLink bool) (*volume.Volume, error) {
	if v.Removed() {
		return nil, volume.ErrRemoved
	}
	source := v.Info()
	info := &record.Entry{Id: c.lastID + 1, Tenant: source.GetTenant(), Kind: source.GetKind(), Size: source.GetSize()}
	if keepLink {
		c.Links.Inherit(info, source)
	}
	if err := c.put(&record.Put{Entry: info, CopyOf: source.GetId()}); err != nil {
		return nil, err
	}
	pinned := c.entries[info.GetId()].Volume
	pinned.KeepContentTime(v)
	return pinned, nil
}

// Unpin is part of volume.Catalog. It leaves alone a volume that has been given a name.
func (c *Catalog) Unpin(v *volume.Volume) {
	c.Lock()
	defer c.Unlock()
	if v.Name() != "" || v.Removed() {
		return
	}
	c.remove(c.entries[v.ID()])
	if v.ID() > c.frozenID { // No commit has the entry, so a short read costs no write.
		c.Volumes.UnmarkChanged(v.ID())
	}
}

// PinnedTree is an entry's state at one moment. Its data stays readable until Unpin is called for its Copy.
type PinnedTree struct {
	Copy *volume.Volume
	Root tree.Ref
	// Info is the record that the original had.
	Info *record.Entry
}

// PinTree is Pin for a caller that holds no lock. It fails with ErrCold if the tree lacks deferred edits.
func (c *Catalog) PinTree(e *Entry, keepLink bool) (PinnedTree, error) {
	c.Lock()
	defer c.Unlock()
	if err := e.Ready(); err != nil && !e.Removed() {
		return PinnedTree{}, err
	}
	pinned, err := c.Pin(e.Volume, keepLink)
	if err != nil {
		return PinnedTree{}, err
	}
	return PinnedTree{Copy: pinned, Root: pinned.FreezeTree(), Info: e.Info()}, nil
}

// CheckpointOf is part of volume.Catalog.
func (c *Catalog) CheckpointOf(disk *volume.Volume, name string) *volume.Volume {
	c.RLock()
	defer c.RUnlock()
	if disk.Removed() {
		return nil
	}
	if checkpoint := c.entries[disk.ID()].checkpoints[name]; checkpoint != nil {
		return checkpoint.Volume
	}
	return nil
}

// CheckpointsOf is part of volume.Catalog.
func (c *Catalog) CheckpointsOf(disk *volume.Volume) (checkpoints []*volume.Volume) {
	c.RLock()
	defer c.RUnlock()
	if disk.Removed() {
		return nil
	}
	for _, checkpoint := range c.entries[disk.ID()].checkpoints {
		checkpoints = append(checkpoints, checkpoint.Volume)
	}
	return checkpoints
}

// Volume is part of lease.Catalog.
func (c *Catalog) Volume(id uint64) *volume.Volume {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if e := c.entries[id]; e != nil {
		return e.Volume
	}
	return nil
}

// NameOf is part of lease.Catalog.
func (c *Catalog) NameOf(v *volume.Volume) vfs.Ref {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.lastRefOf(v)
}

// RemoveLink is part of links.Catalog.
func (c *Catalog) RemoveLink(id uint64) error { return c.dropUnsynced([]uint64{id}) }
