package history

import (
	"cmp"
	"math"
	"sync"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// timetable says when housekeeping has something to do. It is a catalog.Watcher. Times are in Unix nanoseconds.
type timetable struct {
	mu         sync.Mutex
	nextExpiry int64 // No entry expires sooner.
	// scheduled holds each disk that has a schedule, and when its next checkpoint is due.
	scheduled map[*catalog.Entry]int64
	// pausing holds the disks whose periodic checkpoint is waiting for a client.
	pausing map[*catalog.Entry]bool
}

// These stand for a due time that has not been worked out, and say what it counts from if the disk has no periodic
// checkpoint yet. A start does not know when the schedule was set, so it goes by the disk's creation.
const (
	countFromNow      = 0
	countFromCreation = -1
)

func newTimetable() *timetable {
	return &timetable{scheduled: map[*catalog.Entry]int64{}, pausing: map[*catalog.Entry]bool{}}
}

func (t *timetable) Changed(e *catalog.Entry, was *record.Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	info := e.Info()
	if at := info.GetExpiresUnixNano(); at != 0 {
		t.nextExpiry = min(t.nextExpiry, at)
	}
	if was.IsDeleted() && !info.IsDeleted() { // The checkpoints of a deleted disk were not being watched.
		t.nextExpiry = 0
	}
	switch every := info.GetSchedule().GetEveryNanos(); {
	case every == 0 || info.IsDeleted():
		delete(t.scheduled, e)
	case every != was.GetSchedule().GetEveryNanos() || was.IsDeleted():
		t.scheduled[e] = countFromNow
		if was == nil {
			t.scheduled[e] = countFromCreation
		}
	}
}

func (t *timetable) Retired(e *catalog.Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.scheduled, e)
}

// takeDueDisks returns the disks whose periodic checkpoint is due, and works out when their next ones are. It needs the
// catalog locked.
func (t *timetable) takeDueDisks(now int64) (due []*catalog.Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for disk, at := range t.scheduled {
		every := disk.Info().GetSchedule().GetEveryNanos()
		// It counts from the last periodic checkpoint, so that restarts cannot keep putting the next one off.
		switch at {
		case countFromNow:
			at = every + cmp.Or(lastPeriodic(disk), now)
		case countFromCreation:
			at = every + cmp.Or(lastPeriodic(disk), disk.Info().GetCreatedUnixNano())
		}
		if at <= now {
			due = append(due, disk)
			at = max(at+every, now+every/2)
		}
		t.scheduled[disk] = at
	}
	return due
}

// takeDueExpiry reports whether any entry may have expired. If so, the caller must look at every entry, and then call
// expectExpiry.
func (t *timetable) takeDueExpiry(now int64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.nextExpiry > now {
		return false
	}
	t.nextExpiry = math.MaxInt64
	return true
}

func (t *timetable) expectExpiry(at int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.nextExpiry = min(t.nextExpiry, at)
}

// beginPause reports false if the disk's last periodic checkpoint is still waiting for a pause.
func (t *timetable) beginPause(disk *catalog.Entry) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	waiting := t.pausing[disk]
	t.pausing[disk] = true
	return !waiting
}

func (t *timetable) endPause(disk *catalog.Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.pausing, disk)
}
