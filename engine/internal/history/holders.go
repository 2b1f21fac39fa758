package history

import (
	"context"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/vfs"
)

// Holders returns who has, or last had, the disk of a ref open, and then the same for each disk that it was branched
// from, nearest first. A branch's files may hold those disks' mount points, so the caller need not cover them.
func (h *History) Holders(ctx context.Context, caller *auth.Caller, ref vfs.Ref) ([][]string, error) {
	disks, err := h.lineage(ctx, caller, ref)
	holders := make([][]string, len(disks))
	for i, disk := range disks {
		holders[i] = h.holdersOf(disk)
	}
	return holders, err
}

// holdersOf lists a disk's writers, and then the last one that has ended.
func (h *History) holdersOf(disk *catalog.Entry) (holders []string) {
	disk.RLock()
	defer disk.RUnlock()
	h.Catalog.RLock()
	defer h.Catalog.RUnlock()
	for _, s := range disk.Sessions() {
		if !s.ReadOnly() {
			holders = append(holders, s.Holder())
		}
	}
	return append(holders, disk.LastHolder())
}

func (h *History) lineage(ctx context.Context, caller *auth.Caller, ref vfs.Ref) ([]*catalog.Entry, error) {
	c := h.Catalog
	c.RLock()
	defer c.RUnlock()
	e, err := c.Find(ctx, caller, ref, auth.MayRead)
	if err != nil {
		return nil, err
	}
	if e.IsCheckpoint() {
		e = c.DiskOf(e)
	}
	disks := []*catalog.Entry{e}
	add := func(id uint64) {
		if disk := c.Entry(id); disk != nil && id < e.ID() && disk.Tenant() == e.Tenant() {
			disks = append(disks, disk)
		}
	}
	if origin := c.Entry(e.Info().GetOrigin()); origin != nil {
		add(origin.Info().GetDisk())
	}
	for _, ancestor := range slices.Backward(e.Info().GetAncestors()) { // These outlast the origin's checkpoint.
		if !ancestor.GetMerged() {
			add(ancestor.GetDisk())
		}
	}
	return disks, nil
}
