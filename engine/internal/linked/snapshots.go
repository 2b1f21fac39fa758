package linked

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// Snapshots records at which ticks of a link's history its checkpoints, branches and pinned copies see the bucket. It
// provides the Ticks of a Host. The zero value is empty, and it is safe for concurrent use.
type Snapshots struct {
	clock atomic.Uint64 // never ahead of the history's own

	mu    sync.Mutex
	asOf  map[any]uint64 // by snapshot
	ticks []uint64       // the distinct values of asOf in order, or nil when that is out of date
}

// Add records a snapshot that sees the bucket as of a tick. The snapshot is any comparable value that stands for
// it alone. A catalog id does not, since a deleted checkpoint's new entry briefly shares its id with the old one.
func (s *Snapshots) Add(snapshot any, asOf uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.asOf == nil {
		s.asOf = map[any]uint64{}
	}
	s.asOf[snapshot], s.ticks = asOf, nil
}

// Remove forgets a snapshot.
func (s *Snapshots) Remove(snapshot any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.asOf, snapshot)
	s.ticks = nil
}

// SetClock records the tick that the history has reached.
func (s *Snapshots) SetClock(tick uint64) { s.clock.Store(tick) }

// Ticks is part of Host.
func (s *Snapshots) Ticks() (asOf []uint64, clock uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ticks == nil {
		s.ticks = slices.Compact(slices.Sorted(maps.Values(s.asOf)))
	}
	clock = max(1, s.clock.Load())
	if len(s.ticks) > 0 {
		clock = max(clock, s.ticks[len(s.ticks)-1])
	}
	return s.ticks, clock
}
