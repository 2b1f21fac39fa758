package index

import (
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
)

// scheduler lets Pebble run one compaction at a time, and none until start is called. It is also the handle of each
// compaction that it allows.
//
// Pebble's default scheduler will not do, for two reasons. It allows compactions during Open, and one that outlives a
// failed Open panics. It also wakes ten times a second in an idle server, to see whether a limit has changed.
type scheduler struct {
	db      pebble.DBForCompaction
	enabled atomic.Bool
	running atomic.Int32
	// calling is a lock, held across each call to db, so that Unregister can wait for the last.
	calling chan struct{}
}

func newScheduler() *scheduler { return &scheduler{calling: make(chan struct{}, 1)} }

// start allows compactions, once the database is open.
func (s *scheduler) start() {
	s.enabled.Store(true)
	s.scheduleWaiting()
}

// scheduleWaiting starts a compaction that TrySchedule had to refuse, if there is one.
func (s *scheduler) scheduleWaiting() {
	s.calling <- struct{}{}
	defer func() { <-s.calling }()
	if !s.enabled.Load() || s.running.Load() > 0 {
		return
	}
	if s.db.Schedule(s) {
		s.running.Add(1)
	}
}

// Register is part of pebble.CompactionScheduler, as are the next three methods.
func (s *scheduler) Register(_ int, db pebble.DBForCompaction) { s.db = db }

func (s *scheduler) Unregister() {
	s.calling <- struct{}{}
	s.enabled.Store(false)
	<-s.calling
}

func (s *scheduler) TrySchedule() (bool, pebble.CompactionGrantHandle) {
	if s.enabled.Load() && s.running.CompareAndSwap(0, 1) {
		return true, s
	}
	return false, nil
}

func (s *scheduler) UpdateGetAllowedWithoutPermission() {}

// Done is part of pebble.CompactionGrantHandle, as are the remaining methods.
func (s *scheduler) Done() {
	s.running.Add(-1)
	s.scheduleWaiting()
}

func (s *scheduler) Started()                                          {}
func (s *scheduler) MeasureCPU(pebble.CompactionGoroutineKind)         {}
func (s *scheduler) CumulativeStats(pebble.CompactionGrantHandleStats) {}
