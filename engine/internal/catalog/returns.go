package catalog

import (
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// After a start, clients have ReturnTime to come back to what they were using. Starts may follow each other faster than
// that, so the time is also added up in the journal. The store has an absence clock, which counts the seconds in which
// it served while some client was awaited. A record.Absence holds that clock's reading from when the wait began, and
// the client's return deletes it.

// ReturnTime is how long a mount or a connection has to come back, after a start or after it has fallen silent. Until
// then, what it was using does not expire.
const ReturnTime = time.Minute

// absenceFormat is the first format with absences. A leader that knows only an older one would not end them.
const absenceFormat = 2

// returns says which entries the clients of the last run may yet come back to. The barrier guards it.
type returns struct {
	lastID uint64 // the newest entry that the last run made
	until  int64
	// visitsKnownFrom is ReturnTime after the last break, which may have lost the record that a checkpoint was opened.
	visitsKnownFrom int64

	clock       uint64       // the absence clock
	nextTick    atomic.Int64 // when that may advance
	clockWanted atomic.Bool  // something has waited for it in this run
	lastReturn  atomic.Int64 // the end in the journal of the last op that ended an absence
}

// ExpectReturns starts the time in which the clients of the last run may come back.
func (c *Catalog) ExpectReturns() {
	c.Lock()
	defer c.Unlock()
	r, now := &c.returns, c.Now()
	r.lastID, r.until = c.lastID, now.Add(ReturnTime).UnixNano()
	r.visitsKnownFrom = c.Volumes.LastBreak().GetEnding().GetEndedUnixNano() + int64(ReturnTime)
	r.nextTick.Store(now.Add(time.Second).UnixNano())
}

// AwaitsClient reports whether an entry must not expire yet, since a client that was using it may come back. It needs
// the catalog locked.
func (c *Catalog) AwaitsClient(e *Entry, now int64) bool {
	visitMayBeLost := now < c.returns.visitsKnownFrom && c.isWithinReturnTime(e, now)
	return visitMayBeLost || c.awaitsKnownClient(e, now)
}

// awaitsKnownClient is AwaitsClient for a caller that needs room now, and so goes only by the visits that are on
// record.
func (c *Catalog) awaitsKnownClient(e *Entry, now int64) bool {
	return !e.IsUnvisitedCheckpoint() && c.isWithinReturnTime(e, now) || e.hasLapsedLease(now-int64(ReturnTime))
}

func (c *Catalog) isWithinReturnTime(e *Entry, now int64) bool {
	return e.ID() <= c.returns.lastID && now < c.returns.until && !c.IsOverdue(e.absence)
}

// hasLapsedLease reports whether a client of an entry, or of one of its checkpoints, has fallen silent since a time.
func (e *Entry) hasLapsedLease(since int64) bool {
	for _, checkpoint := range e.checkpoints {
		if checkpoint.Leases.LapsedSince(since) {
			return true
		}
	}
	return e.Leases.LapsedSince(since)
}

// NewAbsence is part of lease.Catalog.
func (c *Catalog) NewAbsence(current *record.Absence) *record.Absence {
	if c.counts(current) || c.Store.Format() < absenceFormat || c.Volumes.ReadOnly {
		return nil
	}
	return &record.Absence{Since: c.returns.clock, Breaks: c.Volumes.LastBreak().GetEnding().GetBreaks()}
}

// counts is false for an absence from before the last break, which may have lost the record of the client's return.
func (c *Catalog) counts(a *record.Absence) bool {
	return a != nil && a.GetBreaks() == c.Volumes.LastBreak().GetEnding().GetBreaks()
}

// IsOverdue is part of lease.Catalog.
func (c *Catalog) IsOverdue(a *record.Absence) bool {
	if !c.counts(a) {
		return false
	}
	c.returns.clockWanted.Store(true)
	// The first tick does not count, since some of its second came before the absence.
	return c.returns.clock > a.GetSince()+uint64(ReturnTime/time.Second)
}

// LacksAbsence reports whether an entry waits for the clients of an earlier run, and the next start would begin that
// wait again. It needs the catalog locked.
func (c *Catalog) LacksAbsence(e *Entry, now int64) bool {
	return c.isWithinReturnTime(e, now) && c.NewAbsence(e.absence) != nil
}

// BeginAbsences records that some entries are waiting for clients, except for those that are needed by now. The caller
// holds no lock.
func (c *Catalog) BeginAbsences(entries []*Entry) error {
	c.Lock()
	defer c.Unlock()
	needs := c.Needs()
	for _, e := range entries {
		absence := c.NewAbsence(e.absence)
		if absence == nil || e.Removed() || needs.Has(e) {
			continue
		}
		if err := c.noteResume(&record.ResumeChange{Entry: e.ID(), Absence: absence}); err != nil {
			return err
		}
		c.returns.clockWanted.Store(true)
	}
	return nil
}

// TickAbsenceClock advances the clock by one second at most, so that time for which this process stood still is not
// held against any client. The caller holds no lock.
func (c *Catalog) TickAbsenceClock(now int64) error {
	r := &c.returns
	if !r.clockWanted.Load() || now < r.nextTick.Load() {
		return nil
	}
	r.nextTick.Store(now + int64(time.Second))
	c.Lock()
	defer c.Unlock()
	if now >= r.until { // This run has lasted long enough by itself.
		r.clockWanted.Store(false)
		return nil
	}
	return c.noteResume(&record.ResumeChange{Entry: record.DefaultTenant, AbsenceClock: r.clock + 1})
}

// noteResume journals and applies a change that needs no sync. It needs the exclusive barrier.
func (c *Catalog) noteResume(change *record.ResumeChange) error {
	if _, err := c.Store.AppendOp(&record.Op{Resume: change}, journal.Freeing); err != nil {
		return err
	}
	c.applyResume(change)
	return nil
}

// applyAbsence applies what a change says of an entry's absence, or of the clock.
func (c *Catalog) applyAbsence(change *record.ResumeChange) {
	if e := c.entries[change.GetEntry()]; e != nil && (change.GetAbsence() != nil || change.GetReturned()) {
		e.absence = change.GetAbsence()
	}
	if change.GetAbsenceClock() > 0 {
		c.returns.clock = change.GetAbsenceClock()
		c.Volumes.MarkChanged(record.DefaultTenant)
	}
}

// endAbsences comes before a session opens on an entry. It needs the exclusive barrier, and syncReturns must follow.
func (c *Catalog) endAbsences(opened *Entry) {
	for _, e := range []*Entry{opened, c.DiskOf(opened)} {
		if e == nil || e.absence == nil || c.Volumes.ReadOnly {
			continue
		}
		// A journal that refuses this op refuses the clock's too, and must not stop reads.
		change := &record.ResumeChange{Entry: e.ID(), Returned: true}
		if end, err := c.Store.AppendOp(&record.Op{Resume: change}, journal.Freeing); err == nil {
			c.returns.lastReturn.Store(end.Byte)
		}
		c.applyResume(change)
	}
}

// syncReturns ignores a failure, for the same reason as endAbsences. The caller holds no lock.
func (c *Catalog) syncReturns() {
	if place := c.returns.lastReturn.Load(); place > 0 && c.Store.Sync(place) == nil {
		c.returns.lastReturn.CompareAndSwap(place, 0)
	}
}
