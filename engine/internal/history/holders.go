package history

import (
	"context"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/vfs"
)

// A state's files may hold the mount points of the disks that it came from, as a virtual environment does. So each
// checkpoint and branch records those as its homes, which anyone who covers it may learn. Where such a disk has been
// mounted since is told only to a caller who covers that disk.

// maxHomes bounds the size of an entry's record.
const maxHomes = 4

// homesAmong returns the first few distinct holders that are mounts.
func homesAmong(holders []string) (homes []string) {
	for _, holder := range holders {
		if _, dir := machine.ParseHolder(holder); dir != "" && !slices.Contains(homes, holder) {
			homes = append(homes, holder)
		}
		if len(homes) == maxHomes {
			break
		}
	}
	return homes
}

// homesOfBranch needs the catalog locked.
func (h *History) homesOfBranch(origin *record.Entry) []string {
	return homesAmong(slices.Concat(origin.GetHomes(), h.Catalog.Entry(origin.GetDisk()).Info().GetHomes()))
}

// Holders returns who has, or last had, the disk of a ref open. The same follows for each disk that it was branched
// from and that the caller covers, nearest first, and then come the disk's homes. For a caller who covers only a
// checkpoint, that checkpoint's homes stand for its disk's holders.
func (h *History) Holders(ctx context.Context, caller *auth.Caller, ref vfs.Ref) ([][]string, error) {
	l, err := h.lineage(ctx, caller, ref)
	if err != nil {
		return nil, err
	}
	var holders [][]string
	if l.hidesOwnDisk {
		holders = append(holders, l.checkpointHomes)
	}
	for _, disk := range l.disks {
		disk.RLock()
		holders = append(holders, disk.Holders())
		disk.RUnlock()
	}
	return append(holders, l.diskHomes), nil
}

// lineage is what a caller may know of where a ref came from.
type lineage struct {
	disks                      []*catalog.Entry
	hidesOwnDisk               bool
	checkpointHomes, diskHomes []string
}

func (h *History) lineage(ctx context.Context, caller *auth.Caller, ref vfs.Ref) (l lineage, err error) {
	c := h.Catalog
	c.RLock()
	defer c.RUnlock()
	e, err := c.Find(ctx, caller, ref, auth.MayRead)
	if err != nil {
		return l, err
	}
	if e.IsCheckpoint() {
		l.checkpointHomes, e = e.Info().GetHomes(), c.DiskOf(e)
	}
	l.hidesOwnDisk, l.diskHomes = !c.Covers(caller, e.Volume), e.Info().GetHomes()
	add := func(id uint64) {
		if disk := c.Entry(id); disk != nil && id <= e.ID() && c.Covers(caller, disk.Volume) {
			l.disks = append(l.disks, disk)
		}
	}
	add(e.ID())
	if origin := c.Entry(e.Info().GetOrigin()); origin != nil {
		add(origin.Info().GetDisk())
	}
	for _, ancestor := range slices.Backward(e.Info().GetAncestors()) { // These outlast the origin's checkpoint.
		if !ancestor.GetMerged() {
			add(ancestor.GetDisk())
		}
	}
	return l, nil
}
