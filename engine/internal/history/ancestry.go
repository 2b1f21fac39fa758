package history

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Each state lists its ancestors: for each other disk, the newest checkpoint that the state has taken in by a branch or
// a merge. The list travels with the tree through checkpoints and rollbacks, so finding a merge's base needs none of
// the checkpoints in between. The methods here need the catalog locked.

const (
	// nearAncestors is how many of the newest ancestors a branch inherits, so that a deep chain of branches costs
	// nothing.
	nearAncestors = 8
	// MaxAncestors is how many disks that still exist a state remembers having merged.
	MaxAncestors = 256
)

func ancestorOf(checkpoint *record.Entry, merged bool) *record.Ancestor {
	return &record.Ancestor{Disk: checkpoint.GetDisk(), Checkpoint: checkpoint.GetId(), Merged: merged}
}

// branchAncestors returns those of a branch that starts from a checkpoint.
func branchAncestors(origin *record.Entry) []*record.Ancestor {
	all := append(slices.Clone(origin.GetAncestors()), ancestorOf(origin, false))
	return all[max(0, len(all)-nearAncestors):]
}

// mergedAncestors returns those of a disk that takes in a checkpoint.
func (h *History) mergedAncestors(disk, source *record.Entry) (kept []*record.Ancestor) {
	all := slices.Concat(disk.GetAncestors(), source.GetAncestors(), []*record.Ancestor{ancestorOf(source, true)})
	slices.SortFunc(all, func(a, b *record.Ancestor) int { return cmp.Compare(b.GetCheckpoint(), a.GetCheckpoint()) })
	seen := map[uint64]bool{disk.GetId(): true}
	for _, a := range all {
		worthKeeping := len(kept) < nearAncestors || len(kept) < MaxAncestors && h.Catalog.Entry(a.GetDisk()) != nil
		if worthKeeping && !seen[a.GetDisk()] {
			kept = append(kept, a)
		}
		seen[a.GetDisk()] = true
	}
	slices.Reverse(kept)
	return kept
}

// frontier maps each disk to its newest checkpoint that some state contains. A disk contains all of its own
// checkpoints.
type frontier map[uint64]uint64

func frontierOf(info *record.Entry) frontier {
	f := frontier{info.GetId(): math.MaxUint64}
	if info.GetDisk() != 0 {
		f = frontier{info.GetDisk(): info.GetId()}
	}
	for _, a := range info.GetAncestors() {
		f[a.GetDisk()] = cmp.Or(f[a.GetDisk()], a.GetCheckpoint())
	}
	return f
}

func (f frontier) add(other frontier) {
	for disk, newest := range other {
		f[disk] = max(f[disk], newest)
	}
}

// newestCommon returns, newest first, the checkpoints that two states both contain, without those that another of them
// contains. It reports false if one of them has been removed.
func (h *History) newestCommon(a, b frontier) (bases []*catalog.Entry, found bool) {
	diskOf := map[uint64]uint64{}
	for disk, newest := range a {
		if checkpoint := min(newest, b[disk]); checkpoint != 0 {
			diskOf[checkpoint] = disk
		}
	}
	covered := frontier{}
	for _, id := range slices.Backward(slices.Sorted(maps.Keys(diskOf))) {
		if covered[diskOf[id]] >= id {
			continue
		}
		base := h.Catalog.Visible(id)
		if base == nil {
			return nil, false
		}
		bases = append(bases, base)
		covered.add(frontierOf(base.Info()))
	}
	return bases, true
}

// mergeBases is newestCommon for the two sides of a merge.
func (h *History) mergeBases(source, disk *catalog.Entry) ([]*catalog.Entry, error) {
	from, into := h.Catalog.RefOf(source.ID()), h.Catalog.RefOf(disk.ID())
	if source.Info().GetDisk() == disk.ID() {
		return nil, errs.New(errs.ErrInvalid,
			"%s is one of %s's own checkpoints; roll back to it, or name the base whose changes to it are wanted",
			from, into)
	}
	theirs, ours := frontierOf(source.Info()), frontierOf(disk.Info())
	for _, a := range source.Info().GetAncestors() {
		if a.GetDisk() == disk.ID() && a.GetMerged() {
			theirs[disk.ID()] = h.lastSharedState(a.GetCheckpoint(), disk.Info().GetParent())
		}
	}
	bases, found := h.newestCommon(theirs, ours)
	if !found {
		return nil, errs.New(errs.ErrNoBase,
			"the base is gone: the checkpoint at which %s and %s parted, or were last "+
				"merged, has been removed, and can be restored only if it is still listed as deleted", from, into)
	}
	if len(bases) == 0 {
		return nil, errs.New(errs.ErrNoBase, "%s and %s are not known to have grown from one checkpoint", from, into)
	}
	return bases, nil
}

// lastSharedState is given a disk's checkpoint that another disk has merged, and the disk's present parent. It returns
// the merged checkpoint if the parent grew from it, or if it is gone. Otherwise a rollback has left the merged
// checkpoint behind, and the result is the newest checkpoint that both grew from.
func (h *History) lastSharedState(merged, parent uint64) uint64 {
	c, a, b := h.Catalog, merged, parent
	for a != b && c.Entry(a) != nil && c.Entry(b) != nil {
		if a > b { // A parent is older than its child, so the newer of the two steps back.
			a = c.Entry(a).Info().GetParent()
		} else {
			b = c.Entry(b).Info().GetParent()
		}
	}
	if a == merged || c.Visible(merged) == nil {
		return merged
	}
	return c.SkipDeleted(c.Entry(merged).Info().GetDisk(), a)
}
