package engine

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// This file makes periodic checkpoints, and removes what has expired.

const (
	housekeepingInterval = 250 * time.Millisecond
	// reprieve is how soon whatever has expired, but was needed, is looked at again.
	reprieve = 5 * time.Second
	// returnTime is how long after a start the mounts and connections of the last run have to come back, and so
	// to keep what has expired under them.
	returnTime = time.Minute
	// expiredAtOnce bounds one op.
	expiredAtOnce = 1024
)

// timetable is when housekeeping has something to do. Engine.mu guards it.
type timetable struct {
	nextExpiry int64 // no entry expires sooner
	// scheduled holds each disk that has a schedule, and when it is next due. Zero is one interval from now.
	scheduled map[*entry]int64
	// No entry up to lastInherited that a session may come back to is removed before returnedBy.
	lastInherited uint64
	returnedBy    int64
	// visitsKnownFrom is returnTime after the last break, which may have lost the record of a visit.
	visitsKnownFrom int64
}

// awaitsReturn reports whether a session of an earlier run may yet come back to an entry.
func (t *timetable) awaitsReturn(d *entry, now int64) bool {
	return d.id() <= t.lastInherited && now < t.returnedBy && (now < t.visitsKnownFrom || !d.isUnvisitedCheckpoint())
}

// awaitsVisitor reports whether a mount or a connection of a checkpoint has gone silent, and may yet come back. Unlike
// awaitsReturn, it goes by the visits that are known even after a take-over, since its caller needs room now.
func (t *timetable) awaitsVisitor(d *entry, now int64) bool {
	inherited := d.id() <= t.lastInherited && now < t.returnedBy && !d.isUnvisitedCheckpoint()
	return inherited || d.leases.lapsedSince(now-int64(returnTime))
}

// note follows a new description of an entry.
func (t *timetable) note(d *entry, was *record.Entry) {
	info := d.info.Load()
	if at := info.GetExpiresUnixNano(); at != 0 {
		t.nextExpiry = min(t.nextExpiry, at)
	}
	if every := info.GetSchedule().GetEveryNanos(); every == 0 || isDeleted(info) {
		delete(t.scheduled, d)
	} else if every != was.GetSchedule().GetEveryNanos() || isDeleted(was) {
		t.scheduled[d] = 0
	}
}

func (e *Engine) startHousekeeping() {
	e.mu.Lock()
	defer e.mu.Unlock()
	t := &e.catalog.timetable
	t.lastInherited, t.returnedBy = e.catalog.lastID, e.opts.now().Add(returnTime).UnixNano()
	t.visitsKnownFrom = e.lastBreak.GetEnding().GetEndedUnixNano() + int64(returnTime)
	e.life.Go(e.keepHouseInBackground)
}

func (e *Engine) keepHouseInBackground() {
	tick := time.NewTicker(housekeepingInterval)
	defer tick.Stop()
	for failing := false; e.life.Await(tick.C, nil); {
		err := e.keepHouse(e.life)
		if err != nil && !failing && !store.IsEnding(err) && e.life.Err() == nil {
			e.opts.Log.Warn("a periodic checkpoint, or the removal of what has expired, failed", "error", err)
		}
		failing = err != nil
	}
}

func (e *Engine) keepHouse(ctx context.Context) (err error) {
	now := e.opts.now().UnixNano()
	for _, d := range e.dueDisks(now) {
		if l := d.bufferedLease(); l != nil {
			e.checkpointDevice(ctx, l)
		} else {
			err = errors.Join(err, e.checkpointPeriodically(ctx, d))
		}
	}
	byTenant := map[*account][]*entry{}
	for _, d := range e.expiredEntries(now) {
		byTenant[d.account] = append(byTenant[d.account], d)
	}
	for _, expired := range byTenant {
		for some := range slices.Chunk(expired, expiredAtOnce) {
			err = errors.Join(err, e.removeExpired(ctx, some))
		}
	}
	return errors.Join(err, e.purgeDeletedBefore(now-int64(RestoreWindow), "the day for restoring it is over"))
}

// actingFor is the operator's Access to an entry's tenant.
func (e *Engine) actingFor(d *entry) *Access {
	tenant := d.account.tenant
	return &Access{e: e, tenant: tenant.id(), tenantName: tenant.info.Load().GetName(), account: d.account, ended: e.life}
}

func (e *Engine) dueDisks(now int64) (due []*entry) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for d, at := range e.catalog.timetable.scheduled {
		every := d.info.Load().GetSchedule().GetEveryNanos()
		if at == 0 { // as after a start, which must not put it off
			at = every + cmp.Or(d.lastPeriodic(), now)
		}
		if at <= now {
			if at = max(at+every, now+every/2); e.catalog.wantsPeriodic(d) {
				due = append(due, d)
			}
		}
		e.catalog.timetable.scheduled[d] = at
	}
	slices.SortFunc(due, byID)
	return due
}

// wantsPeriodic reports whether a disk has changed. A checkpoint that will expire does not stand for a periodic one.
func (c *catalog) wantsPeriodic(d *entry) bool {
	if same := c.sameAs(d); same != nil && same.info.Load().GetExpiresUnixNano() != 0 {
		return d.resume.GetWrittenUnixNano() > d.lastPeriodic()
	}
	return d.edited.Load()
}

// periodic returns a disk's periodic checkpoints, oldest first. It needs Engine.mu.
func (d *entry) periodic() []*entry {
	return slices.DeleteFunc(slices.SortedFunc(maps.Values(d.checkpoints), byID), func(c *entry) bool { return !c.info.Load().GetPeriodic() })
}

func (d *entry) lastPeriodic() int64 {
	if all := d.periodic(); len(all) > 0 {
		return all[len(all)-1].info.Load().GetCreatedUnixNano()
	}
	return 0
}

// checkpointDevice is checkpointPeriodically in the background, so that one slow kernel holds up no other disk.
func (e *Engine) checkpointDevice(ctx context.Context, l *lease) {
	if l.periodic.Swap(true) {
		return
	}
	e.life.Go(func() {
		defer l.periodic.Store(false)
		resume, err := l.d.pauseDevice(ctx)
		if err == nil {
			defer resume()
			err = e.checkpointPeriodically(ctx, l.d)
		}
		if err != nil && !store.IsEnding(err) && e.life.Err() == nil {
			e.opts.Log.Warn("a periodic checkpoint failed", "error", err)
		}
	})
}

// checkpointPeriodically also has the oldest expire, if there are then too many.
func (e *Engine) checkpointPeriodically(ctx context.Context, d *entry) error {
	return e.actingFor(d).changeCatalog(ctx, mayWrite, journal.Metadata, nil, func(c *catalogChange) error {
		schedule := scheduleOf(d.info.Load())
		if d.removed || schedule.Every == 0 {
			return nil
		}
		c.admin = false // any tenant can ask for these
		info := c.automatic(d, "periodic-", "")
		if info.Periodic = true; schedule.KeepFor > 0 {
			info.ExpiresUnixNano = c.now + int64(schedule.KeepFor)
		} else if schedule.Keep > 0 {
			info.ExpiresUnixNano = 0
		}
		older := d.periodic()
		for i := 0; schedule.Keep > 0 && i <= len(older)-schedule.Keep; i++ {
			if surplus := older[i].copyInfo(); !isExpired(surplus, c.now) {
				surplus.ExpiresUnixNano = c.now
				c.put(surplus, 0)
			}
		}
		return nil
	})
}

func isExpired(info *record.Entry, now int64) bool {
	return info.GetExpiresUnixNano() != 0 && info.GetExpiresUnixNano() <= now
}

// expiredEntries returns those that can go now.
func (e *Engine) expiredEntries(now int64) (expired []*entry) {
	e.mu.Lock()
	t := &e.catalog.timetable
	due := t.nextExpiry <= now
	if due {
		t.nextExpiry = math.MaxInt64
	}
	if e.mu.Unlock(); !due {
		return nil
	}

	next := int64(math.MaxInt64)
	e.mu.RLock()
	for _, d := range e.catalog.byID {
		if e.catalog.isHidden(d) {
			continue
		}
		if info := d.info.Load(); isExpired(info, now) && info.GetName() != "" {
			expired, next = append(expired, d), min(next, now+int64(reprieve))
		} else if info.GetExpiresUnixNano() != 0 {
			next = min(next, info.GetExpiresUnixNano())
		}
	}
	expired = slices.DeleteFunc(expired, func(d *entry) bool { return t.awaitsReturn(d, now) })
	expired = slices.DeleteFunc(expired, e.catalog.needs().has)
	e.mu.RUnlock()

	e.mu.Lock()
	defer e.mu.Unlock()
	t.nextExpiry = min(t.nextExpiry, next)
	slices.SortFunc(expired, byID)
	return expired
}

// needs knows which entries must outlast their time. It is good while Engine.mu is held.
type needs struct {
	*catalog
	bases    map[uint64]bool
	lastGood map[*entry][2]*entry // each disk's, now and if its running try is rolled back
}

func (c *catalog) needs() *needs { return &needs{catalog: c, lastGood: map[*entry][2]*entry{}} }

// has is true of what is in use, an image, a disk's last good checkpoint, and an automatic one that a merge may want for its base.
func (n *needs) has(d *entry) bool {
	info := d.info.Load()
	disk := n.byID[info.GetDisk()]
	if d.inUseOrShared() {
		return true
	} else if disk == nil {
		return slices.ContainsFunc(slices.Collect(maps.Values(d.checkpoints)), (*entry).inUseOrShared)
	} else if _, known := n.lastGood[disk]; !known {
		n.lastGood[disk] = [2]*entry{disk.lastGood(), disk.lastGoodAfterRollback()}
	}
	good := n.lastGood[disk]
	return slices.Contains(good[:], d) || disk.triesFrom(d) || info.GetAutomatic() && n.isBase(d)
}

func (d *entry) inUseOrShared() bool {
	return len(d.sessions) > 0 || d.try.Load() != nil || d.info.Load().GetImage()
}

func (n *needs) isBase(d *entry) bool {
	if n.bases == nil {
		n.bases = map[uint64]bool{}
		for _, disks := range n.disks {
			for _, disk := range disks {
				for _, a := range disk.info.Load().GetAncestors() {
					n.bases[a.GetCheckpoint()] = true
				}
			}
		}
	}
	return n.bases[d.id()]
}

// removeExpired is given entries of one tenant. It leaves any that Remove would refuse. A periodic checkpoint
// is purged at once, since its schedule says how many of those are kept.
func (e *Engine) removeExpired(ctx context.Context, expired []*entry) error {
	a := e.actingFor(expired[0])
	var gone []Ref
	err := a.changeCatalog(ctx, mayWrite, journal.Freeing, nil, func(c *catalogChange) error {
		needed, going := c.needs(), map[uint64]bool{}
		gone = nil
		for _, d := range expired {
			info := d.info.Load()
			if d.removed || !isExpired(info, c.now) || needed.has(d) || d.leases.lapsedSince(c.now-int64(returnTime)) {
				continue
			}
			if going[info.GetDisk()] { // It is deleted with its disk.
				continue
			}
			if err := c.removeEntry(d, RemoveOptions{Purge: info.GetPeriodic()}); err == nil {
				going[d.id()] = true
				gone = append(gone, c.refOf(d.id()))
			} else if errors.Is(err, ErrCold) && d.account.Bucket.Failure() == nil {
				return err
			}
		}
		return nil
	})
	for i := 0; i < len(gone) && err == nil; i++ {
		e.opts.Log.Info("expired", "target", gone[i].String(), "tenant", a.tenantName)
	}
	return err
}
