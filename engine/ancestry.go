package engine

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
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

// sameAncestors is false after a merge, even one that changed no file.
func sameAncestors(a, b *record.Entry) bool {
	return slices.EqualFunc(a.GetAncestors(), b.GetAncestors(), func(x, y *record.Ancestor) bool { return proto.Equal(x, y) })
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

// reach is, by disk, the newest checkpoint that a state has. A disk has all of its own.
type reach map[uint64]uint64

func reachOf(info *record.Entry) reach {
	newest := reach{info.GetId(): math.MaxUint64}
	if info.GetDisk() != 0 {
		newest = reach{info.GetDisk(): info.GetId()}
	}
	for _, a := range info.GetAncestors() {
		newest[a.GetDisk()] = cmp.Or(newest[a.GetDisk()], a.GetCheckpoint())
	}
	return newest
}

// newestCommon returns, newest first, the checkpoints that both have and that are part of no other such. It reports false
// if one of them is gone. It needs Engine.mu.
func (c *catalog) newestCommon(a, b reach) (bases []*entry, found bool) {
	disks := map[uint64]uint64{} // by checkpoint
	for disk, newest := range a {
		if id := min(newest, b[disk]); id != 0 {
			disks[id] = disk
		}
	}
	covered := reach{}
	for _, id := range slices.Backward(slices.Sorted(maps.Keys(disks))) {
		if covered[disks[id]] >= id {
			continue
		} else if c.visible(id) == nil {
			return nil, false
		}
		bases = append(bases, c.byID[id])
		covered.add(reachOf(c.byID[id].info.Load()))
	}
	return bases, true
}

func (r reach) add(other reach) {
	for disk, newest := range other {
		r[disk] = max(r[disk], newest)
	}
}

// mergeBases is newestCommon for the two sides of a merge. It needs Engine.mu.
func (c *catalog) mergeBases(source, disk *entry) ([]*entry, error) {
	from, into := c.refOf(source.id()), c.refOf(disk.id())
	if source.info.Load().GetDisk() == disk.id() {
		return nil, errs.New(ErrInvalid, "%s is one of %s's own checkpoints; roll back to it, or name the base whose changes to it are wanted", from, into)
	}
	theirs, ours := reachOf(source.info.Load()), reachOf(disk.info.Load())
	for _, a := range source.info.Load().GetAncestors() {
		if a.GetDisk() == disk.id() && a.GetMerged() {
			theirs[disk.id()] = c.partingOf(a.GetCheckpoint(), disk.info.Load().GetParent())
		}
	}
	bases, found := c.newestCommon(theirs, ours)
	if !found {
		return nil, errs.New(ErrNoBase, "the base is gone: the checkpoint at which %s and %s parted, or were last merged, "+
			"has been removed, and can be restored only if it is still listed as deleted", from, into)
	} else if len(bases) == 0 {
		return nil, errs.New(ErrNoBase, "%s and %s are not known to have grown from one checkpoint", from, into)
	}
	return bases, nil
}

// partingOf returns the first of two checkpoints if the second grew from it, or if it is gone. Otherwise a rollback
// has left it behind, and the result is the newest that both grew from.
func (c *catalog) partingOf(first, second uint64) uint64 {
	a, b := first, second
	for a != b && c.byID[a] != nil && c.byID[b] != nil { // a parent is older than its child
		if a > b {
			a = c.byID[a].info.Load().GetParent()
		} else {
			b = c.byID[b].info.Load().GetParent()
		}
	}
	if a == first || c.visible(first) == nil {
		return first
	}
	return c.skipDeleted(c.byID[first].info.Load().GetDisk(), a)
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
		for checkpoint := range disk.allCheckpoints {
			adopt(checkpoint)
		}
	}
}
