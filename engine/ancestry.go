package engine

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Each state lists the newest checkpoint that it has of each other disk, by a branch or a merge. The list travels with
// the tree, through checkpoints and rollbacks, so finding a base needs none of the checkpoints in between.

const (
	// A branch inherits the newest nearAncestors, so that depth costs nothing.
	nearAncestors = 8
	// maxAncestors is how many disks that still exist a state remembers having merged.
	maxAncestors = 256
)

func ancestorOf(checkpoint *record.Entry, merged bool) *record.Ancestor {
	return &record.Ancestor{Disk: checkpoint.GetDisk(), Checkpoint: checkpoint.GetId(), Merged: merged}
}

func branchAncestors(origin *record.Entry) []*record.Ancestor {
	all := append(slices.Clone(origin.GetAncestors()), ancestorOf(origin, false))
	return all[max(0, len(all)-nearAncestors):]
}

// mergedAncestors are those of a disk that takes in a checkpoint. It needs Engine.mu.
func (c *catalog) mergedAncestors(disk, source *record.Entry) (kept []*record.Ancestor) {
	all := slices.Concat(disk.GetAncestors(), source.GetAncestors(), []*record.Ancestor{ancestorOf(source, true)})
	slices.SortFunc(all, func(a, b *record.Ancestor) int { return cmp.Compare(b.GetCheckpoint(), a.GetCheckpoint()) })
	seen := map[uint64]bool{disk.GetId(): true}
	for _, a := range all {
		if !seen[a.GetDisk()] && len(kept) < maxAncestors && (len(kept) < nearAncestors || c.byID[a.GetDisk()] != nil) {
			kept = append(kept, a)
		}
		seen[a.GetDisk()] = true
	}
	slices.Reverse(kept)
	return kept
}

// reach returns, by disk, the newest checkpoint that a state has. A disk has all of its own.
func reach(info *record.Entry) map[uint64]uint64 {
	newest := map[uint64]uint64{info.GetId(): math.MaxUint64}
	if info.GetDisk() != 0 {
		newest = map[uint64]uint64{info.GetDisk(): info.GetId()}
	}
	for _, a := range info.GetAncestors() {
		newest[a.GetDisk()] = cmp.Or(newest[a.GetDisk()], a.GetCheckpoint())
	}
	return newest
}

// mergeBase returns the newest checkpoint that two states both have. It needs Engine.mu.
func (c *catalog) mergeBase(source, disk *entry) (*entry, error) {
	from, into := c.refOf(source.id()), c.refOf(disk.id())
	if source.info.Load().GetDisk() == disk.id() {
		return nil, errs.New(ErrInvalid, "%s is one of %s's own checkpoints; roll back to it, or name the base whose changes to it are wanted", from, into)
	}
	var base uint64
	theirs, ours := reach(source.info.Load()), reach(disk.info.Load())
	for _, a := range source.info.Load().GetAncestors() {
		if a.GetDisk() == disk.id() && a.GetMerged() {
			theirs[disk.id()] = c.partingOf(a.GetCheckpoint(), disk.info.Load().GetParent())
		}
	}
	for id, newest := range theirs {
		base = max(base, min(newest, ours[id]))
	}
	if base == 0 {
		return nil, errs.New(ErrNoBase, "%s and %s are not known to have grown from one checkpoint", from, into)
	} else if c.byID[base] == nil {
		return nil, errs.New(ErrNoBase, "the base is gone: the checkpoint at which %s and %s parted, or were last merged, has been removed", from, into)
	}
	return c.byID[base], nil
}

// partingOf returns the first of two checkpoints if the second grew from it, or if it is gone. Otherwise a rollback
// has left it behind, and the result is the newest that both grew from.
func (c *catalog) partingOf(a, b uint64) uint64 {
	for a != b && c.byID[a] != nil && c.byID[b] != nil { // a parent is older than its child
		if a > b {
			a = c.byID[a].info.Load().GetParent()
		} else {
			b = c.byID[b].info.Load().GetParent()
		}
	}
	return a
}

// adoptOrphans is part of apply. Before checkpoints of a disk are removed, it hands their children on that disk to
// their parents, so that its history stays in one piece.
func (c *catalog) adoptOrphans(removed []uint64) {
	parents, disks := map[uint64]uint64{}, map[*entry]bool{}
	for _, id := range removed {
		if d := c.byID[id]; d != nil && d.info.Load().GetDisk() != 0 {
			parents[id], disks[c.byID[d.info.Load().GetDisk()]] = d.info.Load().GetParent(), true
		}
	}
	for _, id := range slices.Sorted(maps.Keys(parents)) { // a parent is older than its child
		if above, goes := parents[parents[id]]; goes {
			parents[id] = above
		}
	}
	adopt := func(d *entry) {
		if above, goes := parents[d.info.Load().GetParent()]; goes {
			info := d.copyInfo()
			info.Parent = above
			d.info.Store(info)
			d.edited.Store(info.GetDisk() == 0)
			c.markChanged(d.id())
		}
	}
	for disk := range disks {
		adopt(disk)
		for _, checkpoint := range disk.checkpoints {
			adopt(checkpoint)
		}
	}
}
