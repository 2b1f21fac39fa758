package engine

import (
	"errors"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
)

// sweepBatch is how many inodes a sweep destroys before it lets other users of the disk in.
const sweepBatch = 1024

// sweep destroys nameless inodes that nobody holds: those that were open in a crash, or when the
// checkpoint that a disk now starts from was made. It applies deferred edits too. Unless it may
// fetch nodes, it leaves the disks that need some for later.
func (e *Engine) sweep(fetch bool) (err error) {
	if e.opts.ReadOnly {
		e.catalog.takeChanged() // No commit ever takes them, and each export adds its pin.
		return nil
	}
	e.catalog.changesMu.Lock()
	disks := slices.Collect(maps.Keys(e.catalog.unswept))
	clear(e.catalog.unswept)
	e.catalog.changesMu.Unlock()
	for _, d := range disks {
		failure := e.sweepDisk(d, false)
		if fetch && errors.Is(failure, ErrCold) && d.account.Bucket.Failure() == nil {
			failure = e.warming(func(wait bool) error { return e.sweepDisk(d, wait) })
		}
		if !errors.Is(failure, ErrCold) && d.account.Bucket.Failure() == nil {
			err = errors.Join(err, failure)
		}
	}
	return err
}

func (e *Engine) sweepDisk(d *entry, wait bool) error {
	for more := true; more; {
		d.mu.Lock()
		err := d.ready()
		if more = err == nil && d.info.Load().GetDisk() == 0; more {
			err = e.editTree(e.newTxn(d, wait), d, nil, journal.Freeing, func(t *filesys.Txn) (err error) {
				more, err = t.ReapSome(sweepBatch)
				return err
			})
		}
		if errors.Is(err, errRemoved) || err != nil && e.isRemoved(d) {
			more, err = false, nil
		} else if err != nil {
			e.catalog.markUnswept(d)
		}
		d.mu.Unlock()
		if err != nil {
			return err
		}
	}
	return nil
}

func (e *Engine) isRemoved(d *entry) bool {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return d.removed
}
