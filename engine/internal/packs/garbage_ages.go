package packs

import (
	"maps"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

// GarbageAges remembers when this process first found each object to be garbage. A bucket has a new Store for each
// term and each connection, which finds out for itself what is garbage, but need not wait for it all over again.
// The zero value is ready for use.
type GarbageAges struct {
	mu    sync.Mutex
	times map[garbageKey]time.Time
}

type garbageKey struct {
	tenant journal.Home
	name   string
}

// first returns when an object was first found to be garbage, which may be now.
func (s *GarbageAges) first(tenant journal.Home, name string, now time.Time) time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	if then, seen := s.times[garbageKey{tenant, name}]; seen {
		return then
	}
	if s.times == nil {
		s.times = map[garbageKey]time.Time{}
	}
	s.times[garbageKey{tenant, name}] = now
	return now
}

// keepOnly forgets the objects of a bucket that are no longer waiting to be deleted.
func (s *GarbageAges) keepOnly(tenant journal.Home, waiting map[string]garbage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.times, func(seen garbageKey, _ time.Time) bool {
		_, waits := waiting[seen.name]
		return seen.tenant == tenant && !waits
	})
}

func (s *GarbageAges) forget(tenant journal.Home, name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.times, garbageKey{tenant, name})
}
