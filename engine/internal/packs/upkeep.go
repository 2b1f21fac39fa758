package packs

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Each manifest says how far cleaning has come, so that the next owner does not begin again. None of that decides what
// is garbage, which every owner finds out for itself.

// maxRecordedGarbage bounds what that adds to a manifest. The rest is recorded once the oldest have been deleted.
const maxRecordedGarbage = 4096

// Upkeep is what a manifest records of cleaning.
type Upkeep struct {
	// CleanedBy is set if CleanAhead has taken purged entries out of the catalog.
	CleanedBy CommitID

	garbage   []*record.Garbage
	uncleaned []uint64 // homes, in order
}

// CommitID is the end of a commit's record, and its nonce.
type CommitID struct {
	End   journal.Position
	Nonce string
}

// Binds reports whether a journal whose last run has the given epoch must hold the commit in order to go on from the
// bucket. A later run has either passed that test, or started from the bucket alone.
func (c CommitID) Binds(lastEpoch uint32) bool {
	return c != CommitID{} && lastEpoch <= c.End.Epoch.Number()
}

func decodeUpkeep(m *record.Manifest) Upkeep {
	return Upkeep{
		CleanedBy: CommitID{m.GetCleanedBy().GetEnd().Journal(), string(m.GetCleanedBy().GetNonce())},
		garbage:   m.GetGarbage(), uncleaned: m.GetUncleanedHomes(),
	}
}

func (u Upkeep) addTo(m *record.Manifest) {
	m.Garbage, m.UncleanedHomes = u.garbage, u.uncleaned
	if u.CleanedBy != (CommitID{}) {
		m.CleanedBy = &record.CommitId{End: record.NewPosition(u.CleanedBy.End), Nonce: []byte(u.CleanedBy.Nonce)}
	}
}

func hashName(name string) uint64 {
	sum := sha256.Sum256([]byte(name))
	return binary.BigEndian.Uint64(sum[:])
}

// garbageTimes returns since when each recorded object has been garbage, in Unix seconds, by the hash of its name.
func (u Upkeep) garbageTimes() map[uint64]int64 {
	times := map[uint64]int64{}
	for _, g := range u.garbage {
		for _, object := range g.GetObjects() {
			times[object] = g.GetSinceUnix()
		}
	}
	return times
}

func encodeGarbage(times map[uint64]int64) (groups []*record.Garbage) {
	oldestFirst := slices.SortedFunc(maps.Keys(times), func(a, b uint64) int { return cmp.Compare(times[a], times[b]) })
	for _, object := range oldestFirst[:min(len(oldestFirst), maxRecordedGarbage)] {
		if len(groups) == 0 || groups[len(groups)-1].GetSinceUnix() != times[object] {
			groups = append(groups, &record.Garbage{SinceUnix: times[object]})
		}
		groups[len(groups)-1].Objects = append(groups[len(groups)-1].Objects, object)
	}
	return groups
}

// updateUpkeep fills in a state that is about to be published. What that very swap drops is left for a later manifest,
// since it is not known when the swap will happen.
func (s *Store) updateUpkeep(last, next *bucketState) {
	s.mu.Lock()
	defer s.mu.Unlock()
	times := map[uint64]int64{}
	if !s.cleaner.everListed {
		times = last.garbageTimes()
	}
	for _, g := range s.garbage {
		times[g.hash] = g.since.Add(time.Second - 1).Unix()
	}
	next.garbage, next.uncleaned = encodeGarbage(times), nil
	for id, home := range next.Homes {
		changed := home.Flushed != last.Homes[id].Flushed
		if (changed || last.listsAsUncleaned(id)) && s.cleaner.cleanedHomes[id] != home.Flushed {
			next.uncleaned = append(next.uncleaned, uint64(id))
		}
	}
	slices.Sort(next.uncleaned)
	maps.DeleteFunc(s.cleaner.cleanedHomes, func(id journal.Home, flushed journal.Position) bool {
		return next.Homes[id].Flushed != flushed
	})
	s.cleaner.unrecorded = false
}

func (u Upkeep) listsAsUncleaned(home journal.Home) bool {
	_, listed := slices.BinarySearch(u.uncleaned, uint64(home))
	return listed
}

// RecordUpkeep stores a manifest if the last one is out of date. A store that is being written would soon do so anyway,
// but an idle one would not.
func (s *Store) RecordUpkeep(ctx context.Context) error {
	s.mu.Lock()
	wanted := s.cleaner.unrecorded && len(s.garbage) > 0
	s.mu.Unlock()
	for _, home := range s.current.Load().uncleaned {
		wanted = wanted || !s.IsUncleaned(journal.Home(home))
	}
	if !wanted {
		return nil
	}
	return s.publish(ctx, func(*bucketState) {})
}

// IsUncleaned reports whether a tenant's own bucket has been written, by any owner, since it was last found to have
// nothing to clean.
func (s *Store) IsUncleaned(home journal.Home) bool {
	e := s.current.Load()
	s.mu.Lock()
	defer s.mu.Unlock()
	return e.listsAsUncleaned(home) && s.cleaner.cleanedHomes[home] != e.Homes[home].Flushed
}

// NoteCleaned says that a tenant's own bucket had nothing left to clean after its flush at a position. The next
// manifest records that.
func (s *Store) NoteCleaned(home journal.Home, flushed journal.Position) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleaner.cleanedHomes[home] = flushed
}
