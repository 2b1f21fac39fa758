package catalog

import (
	"iter"
	"time"
)

// This file decides which entries must be kept, though they have expired or their room is wanted. All of it needs the
// catalog locked, but for ExpectReturns.

// Needs answers that for many entries, and remembers what it works out. It is good only while the catalog stays locked.
type Needs struct {
	catalog  *Catalog
	bases    map[uint64]bool
	lastGood map[*Entry]lastGood // by disk
}

// lastGood is a disk's last good checkpoint: now, and if its running try is rolled back.
type lastGood struct{ now, afterRollback *Entry }

// Needs returns a new Needs.
func (c *Catalog) Needs() *Needs { return &Needs{catalog: c, lastGood: map[*Entry]lastGood{}} }

// Has reports whether an entry is in use or is an image, or is a disk with such a checkpoint. It is also true of a
// disk's last good checkpoint, of the one that its try began from, and of an automatic one that a merge may want as its
// base.
func (n *Needs) Has(e *Entry) bool {
	if e.isInUseOrShared() {
		return true
	}
	disk := n.catalog.DiskOf(e)
	if disk == nil {
		for _, checkpoint := range e.checkpoints {
			if checkpoint.isInUseOrShared() {
				return true
			}
		}
		return false
	}
	good, known := n.lastGood[disk]
	if !known {
		good = lastGood{disk.LastGood(), disk.lastGoodAfterRollback()}
		n.lastGood[disk] = good
	}
	isRollbackTarget := e == good.now || e == good.afterRollback || disk.TriesFrom(e.Volume)
	return isRollbackTarget || e.Info().GetAutomatic() && n.isBase(e)
}

func (e *Entry) isInUseOrShared() bool {
	return len(e.Sessions()) > 0 || e.Try() != nil || e.Info().GetImage()
}

// isBase reports whether any disk has a checkpoint among its ancestors.
func (n *Needs) isBase(checkpoint *Entry) bool {
	if n.bases == nil {
		n.bases = map[uint64]bool{}
		for _, ns := range n.catalog.namespaces {
			for _, disk := range ns.disks {
				for _, ancestor := range disk.Info().GetAncestors() {
					n.bases[ancestor.GetCheckpoint()] = true
				}
			}
		}
	}
	return n.bases[checkpoint.ID()]
}

// unneededCheckpoints yields a tenant's automatic checkpoints that may be purged to make room, oldest first.
func (c *Catalog) unneededCheckpoints(tenant uint64) iter.Seq[*Entry] {
	return func(yield func(*Entry) bool) {
		needs, now := c.Needs(), c.Now().UnixNano()
		for e := range c.queued(tenant, automaticQueue) {
			kept := c.IsHidden(e) || e.Held() || c.isKeptBySchedule(e) || c.awaitsKnownClient(e, now) || needs.Has(e)
			if !kept && !yield(e) {
				return
			}
		}
	}
}

// isKeptBySchedule reports whether a checkpoint is periodic, and the user has said how many of those to keep or for how
// long.
func (c *Catalog) isKeptBySchedule(checkpoint *Entry) bool {
	info, schedule := checkpoint.Info(), ScheduleOf(c.DiskOf(checkpoint).Info())
	return info.GetPeriodic() && (schedule.Keep > 0 || schedule.KeepFor > 0 || info.GetExpiresUnixNano() == 0)
}

// ReturnTime is how long a mount or a connection has to come back, after a start or after it has fallen silent. Until
// then, what it was using does not expire.
const ReturnTime = time.Minute

// returns says which entries the clients of the last run may yet come back to.
type returns struct {
	lastID uint64 // the newest entry that the last run made
	until  int64
	// visitsKnownFrom is ReturnTime after the last break, which may have lost the record that a checkpoint was opened.
	visitsKnownFrom int64
}

// ExpectReturns starts the time in which the clients of the last run may come back.
func (c *Catalog) ExpectReturns() {
	c.Lock()
	defer c.Unlock()
	c.returns = returns{
		lastID: c.lastID, until: c.Now().Add(ReturnTime).UnixNano(),
		visitsKnownFrom: c.Volumes.LastBreak().GetEnding().GetEndedUnixNano() + int64(ReturnTime),
	}
}

// AwaitsClient reports whether an entry must not expire yet, since a client that was using it may come back.
func (c *Catalog) AwaitsClient(e *Entry, now int64) bool {
	visitMayBeLost := e.ID() <= c.returns.lastID && now < min(c.returns.until, c.returns.visitsKnownFrom)
	return visitMayBeLost || c.awaitsKnownClient(e, now)
}

// awaitsKnownClient is AwaitsClient for a caller that needs room now, and so goes only by the visits that are on
// record.
func (c *Catalog) awaitsKnownClient(e *Entry, now int64) bool {
	usedInLastRun := e.ID() <= c.returns.lastID && !e.IsUnvisitedCheckpoint()
	return usedInLastRun && now < c.returns.until || e.Leases.LapsedSince(now-int64(ReturnTime))
}
