package packs

import (
	"maps"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

// Sightings remembers when this process first found each object to be garbage. A bucket has a new Store for each
// term and each connection, which finds out for itself what is garbage, but need not wait for it all over again.
// The zero value is ready for use.
type Sightings struct {
	mu    sync.Mutex
	times map[sighting]time.Time
}

type sighting struct {
	tenant journal.Home
	name   string
}

// first returns the time of the first sighting, which may be this one.
func (s *Sightings) first(tenant journal.Home, name string, now time.Time) time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	if then, seen := s.times[sighting{tenant, name}]; seen {
		return then
	}
	if s.times == nil {
		s.times = map[sighting]time.Time{}
	}
	s.times[sighting{tenant, name}] = now
	return now
}

// keepOnly forgets the rest of a bucket's objects.
func (s *Sightings) keepOnly(tenant journal.Home, waiting map[string]garbage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.times, func(seen sighting, _ time.Time) bool {
		_, waits := waiting[seen.name]
		return seen.tenant == tenant && !waits
	})
}

func (s *Sightings) forget(tenant journal.Home, name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.times, sighting{tenant, name})
}
