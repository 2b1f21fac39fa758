package catalog

import (
	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/compare"
)

// KeptBytes is auth.Reclaimer's. It measures what it can, since a bound that is too low only lets purging go ahead.
func (c *Catalog) KeptBytes(tenant *auth.Tenant) int64 {
	footprint := compare.Footprint{Trees: c.Store.Trees(), Account: tenant.Account.ID}
	var previous PinnedTree
	unpinPrevious := func() {
		if previous.Copy != nil {
			c.Unpin(previous.Copy)
		}
	}
	defer unpinPrevious()
	for _, e := range c.keptEntries(tenant) {
		pinned, err := c.PinTree(e, false)
		if err != nil {
			continue
		}
		err = footprint.Add(pinned.Root, previous.Root)
		unpinPrevious()
		previous = pinned
		if err != nil {
			break
		}
	}
	return footprint.Bytes()
}

// keptEntries returns the tenant's disks and checkpoints that are never purged for room, with each disk after its
// checkpoints. It leaves out linked disks, whose data stops counting once it is written back.
func (c *Catalog) keptEntries(tenant *auth.Tenant) (kept []*Entry) {
	c.RLock()
	defer c.RUnlock()
	for _, disk := range c.disks(tenant.ID()) {
		if disk.IsLinkedDisk() {
			continue
		}
		for _, checkpoint := range disk.Checkpoints() {
			if !checkpoint.Info().GetAutomatic() {
				kept = append(kept, checkpoint)
			}
		}
		kept = append(kept, disk)
	}
	return kept
}
