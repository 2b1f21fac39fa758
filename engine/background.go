package engine

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
)

const (
	syncInterval   = 500 * time.Millisecond
	commitInterval = 5 * time.Second
	retryPause     = 200 * time.Millisecond
	idleCacheBytes = 4 << 20
	sweepBatch     = 1024
)

// syncInBackground makes writes durable that nobody syncs.
func (e *Engine) syncInBackground() {
	tick := time.NewTicker(syncInterval)
	defer tick.Stop()
	for e.await(tick.C, e.backlog.wantSync) {
		if err := e.journal.SyncAll(); err != nil {
			if !isEnding(err) {
				e.opts.Log.Error("writes have stopped", "error", err)
			}
			return
		}
	}
}

func (e *Engine) commitInBackground() {
	tick := time.NewTicker(commitInterval)
	defer tick.Stop()
	var seen uint64
	var failing, rested bool
	for {
		err := e.maintain()
		if err != nil && !failing && !isEnding(err) {
			e.opts.Log.Error("background work failed, and will be retried", "error", err)
		}
		if failing = err != nil; failing {
			e.await(time.After(retryPause), nil)
		}
		if !e.awaitCommit(tick.C) {
			return
		}

		activity := e.activity.Load()
		idle := activity == seen
		if idle && !rested {
			e.rest()
		}
		seen, rested = activity, idle
	}
}

// isEnding reports whether an error only says that the engine's time is over, which is logged where it is found.
func isEnding(err error) bool {
	return errors.Is(err, ErrClosed) || errors.Is(err, ErrFenced) || errors.Is(err, ErrUnavailable)
}

// awaitCommit ignores wake-ups that the last commit already answered.
func (e *Engine) awaitCommit(tick <-chan time.Time) bool {
	for {
		select {
		case <-tick:
			return true
		case <-e.backlog.wantCommit:
			if e.commitsDue() > 0 {
				return true
			}
		case <-e.closing.Done():
			return false
		}
	}
}

// await returns false once the engine is closing.
func (e *Engine) await(tick <-chan time.Time, signal <-chan struct{}) bool {
	select {
	case <-tick:
	case <-signal:
	case <-e.closing.Done():
		return false
	}
	return true
}

// maintain does the upkeep that needs nothing from the bucket.
func (e *Engine) maintain() error {
	if err := errors.Join(e.sweep(false), e.commit()); err != nil {
		return err
	}
	return e.drainLocal()
}

func (e *Engine) rest() {
	e.trees.Trim(idleCacheBytes)
	e.packMemory.Rest()
	e.links.Rest()
	if e.opts.OnIdle != nil {
		e.opts.OnIdle()
	}
}

// sweep destroys nameless inodes that nobody holds: those that were open in a crash, or when the
// checkpoint that a disk now starts from was made. It applies deferred edits too. Unless it may
// fetch nodes, it leaves the disks that need some for later.
func (e *Engine) sweep(fetch bool) (err error) {
	if e.opts.ReadOnly {
		return nil
	}
	e.catalog.changesMu.Lock()
	disks := slices.Collect(maps.Keys(e.catalog.unswept))
	clear(e.catalog.unswept)
	e.catalog.changesMu.Unlock()
	for _, d := range disks {
		failure := e.sweepDisk(d, false)
		if fetch && errors.Is(failure, ErrCold) && d.account.home.trouble() == nil {
			failure = e.warming(func(wait bool) error { return e.sweepDisk(d, wait) })
		}
		if !errors.Is(failure, ErrCold) && d.account.home.trouble() == nil {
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
