package volume

import (
	"errors"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// sweepBatch is how many inodes a sweep destroys before it lets the volume's other users in.
const sweepBatch = 1024

// MarkUnswept has the next Sweep look at the volume, if it has nameless inodes or deferred edits. It reads the tree.
func (v *Volume) MarkUnswept() {
	isNamedDisk := !v.IsCheckpoint() && v.Name() != ""
	if len(v.deferred) > 0 || v.totals.Orphans > 0 && isNamedDisk {
		v.group.mu.Lock()
		defer v.group.mu.Unlock()
		v.group.unswept[v] = struct{}{}
	}
}

// Sweep destroys the nameless inodes that nobody holds. Those were open during a crash, or when the checkpoint was made
// that a disk now starts from. It applies deferred edits too. Unless it may fetch nodes from a bucket, it leaves the
// volumes that need any for later.
func (g *Group) Sweep(fetch bool) error {
	if g.ReadOnly {
		g.TakeChanged() // No commit ever takes them, and each export adds its pinned copy.
		return nil
	}
	g.mu.Lock()
	volumes := slices.Collect(maps.Keys(g.unswept))
	clear(g.unswept)
	g.mu.Unlock()

	var failures []error
	for _, v := range volumes {
		err := v.sweep(false)
		if fetch && errors.Is(err, errs.ErrCold) && v.tenant.Bucket.Failure() == nil {
			err = g.RetryCold(v.sweep)
		}
		if !errors.Is(err, errs.ErrCold) && v.tenant.Bucket.Failure() == nil {
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
}

func (v *Volume) sweep(wait bool) error {
	for {
		more, err := v.sweepSome(wait)
		if err != nil || !more {
			return err
		}
	}
}

func (v *Volume) sweepSome(wait bool) (more bool, err error) {
	v.Lock()
	defer v.Unlock()
	err = v.Ready()
	if err == nil && !v.IsCheckpoint() {
		err = v.Maintain(journal.Freeing, wait, func(t *filesys.Txn) (err error) {
			more, err = t.ReapSome(sweepBatch)
			return err
		})
	}
	if err == nil {
		return more, nil
	}
	if v.Removed() {
		return false, nil //nolint:nilerr // Nothing is left to sweep.
	}
	v.MarkUnswept()
	return false, err
}
