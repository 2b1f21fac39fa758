package catalog

import "iter"

// This file decides which entries must be kept, though they have expired or their room is wanted. All of it needs the
// catalog locked.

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
// disk's last good checkpoint, of the one that its try began from, and of an automatic one that a merge or a push may
// want as its base.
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
	return isRollbackTarget || e.Info().GetAutomatic() && (len(e.Info().GetPushBases()) > 0 || n.isBase(e))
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
