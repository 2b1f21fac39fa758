package engine

import (
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file refuses data of a known size that no purging could make room for, before anything is purged for it.

// requireCouldFit fails if n more bytes would exceed the tenant's quota even after every purge. It purges nothing.
func (a *account) requireCouldFit(n int64) error {
	quota := a.Settings().GetQuota()
	if quota == 0 || n <= 0 || n <= quota-a.Used() {
		return nil
	}
	if n > quota {
		return errs.New(ErrQuota, "the tenant has used %s of its quota of %s, and this needs at least %s, "+
			"which is more than the whole quota; have it raised",
			humanize.IBytes(uint64(a.Used())), humanize.IBytes(uint64(quota)), humanize.IBytes(uint64(n)))
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.recount(); err != nil || n <= quota-a.Used() {
		return err
	}
	kept := a.keptBytes()
	if n <= quota-kept {
		return nil
	}
	return errs.New(ErrQuota,
		"this needs at least %s, but the tenant's disks and checkpoints hold %s of its quota of %s; "+
			"delete files or checkpoints, or have the quota raised",
		humanize.IBytes(uint64(n)), humanize.IBytes(uint64(kept)), humanize.IBytes(uint64(quota)))
}

// keptBytes returns a lower bound on what the tenant would use after every purge. It measures what it can, since a
// bound that is too low only lets purging go ahead.
func (a *account) keptBytes() int64 {
	footprint := compare.Footprint{Trees: a.e.trees, Account: a.ID}
	var counted tree.Ref
	unpinCounted := func() {}
	for _, d := range a.keptEntries() {
		root, unpin, err := a.e.pinTree(d)
		if err != nil {
			continue
		}
		err = footprint.Add(root, counted)
		unpinCounted()
		counted, unpinCounted = root, unpin
		if err != nil {
			break
		}
	}
	unpinCounted()
	return footprint.Bytes()
}

// keptEntries returns the tenant's disks and checkpoints that are never purged for room, with each disk after its
// checkpoints. It leaves out linked disks, whose data stops counting once it is written back.
func (a *account) keptEntries() (kept []*entry) {
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	for _, disk := range a.e.catalog.disks[a.tenant.id()] {
		if disk.isLinkedDisk() {
			continue
		}
		first := len(kept)
		for _, checkpoint := range disk.checkpoints {
			if !checkpoint.info.Load().GetAutomatic() {
				kept = append(kept, checkpoint)
			}
		}
		slices.SortFunc(kept[first:], byID)
		kept = append(kept, disk)
	}
	return kept
}

// pinTree returns an entry's present tree, which stays readable until unpin is called.
func (e *Engine) pinTree(d *entry) (root tree.Ref, unpin func(), err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if d.removed {
		return root, nil, errRemoved
	}
	if err := d.ready(); err != nil {
		return root, nil, err
	}
	pinned, err := e.pin(d, false)
	if err != nil {
		return root, nil, err
	}
	return pinned.tree.Freeze(), func() { e.dropNameless(pinned) }, nil
}
