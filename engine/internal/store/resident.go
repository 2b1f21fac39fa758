package store

import (
	"maps"
	"slices"
	"sync"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// With no bucket, data stays in the journal's segments, which the folder's manifests list as resident packs.

// residentFormat is the first format that has resident packs.
const residentFormat = 2

// segments is the store as packs.Segments.
type segments struct{ store *Store }

func (j segments) SegmentSize() int64             { return j.store.dir.id.SegmentSize }
func (j segments) SegmentPath(place int64) string { return j.store.journal.SegmentPath(place) }
func (j segments) WantsResident() bool            { return j.store.wantsResident() }

func (j segments) Punch(start int64, holes []journal.Hole) error {
	return j.store.journal.Punch(start, holes)
}

func (j segments) WritersSince(place int64) []uint64 {
	tenants := j.store.writers.since(place)
	if place < j.store.journal.Began().Byte { // An earlier run wrote there.
		tenants = append(tenants, packs.UnknownTenant)
	}
	return tenants
}

func (s *Store) wantsResident() bool {
	return s.InFolder() && !s.opts.PackEverything && s.Format() >= residentFormat
}

// refuseFolderAsBucket refuses a data directory's folder that has been parted from its journal.
func (s *Store) refuseFolderAsBucket() error {
	if !s.packs.HasResidentPacks() || s.InFolder() {
		return nil
	}
	return errs.New(errs.ErrInvalid, "%s is the folder of a server that had no --bucket, and the store's data is in "+
		"that server's journal. Put the folder back in its data directory, as %q, and start that directory. With an "+
		"empty --bucket, it moves the whole store there", s.opts.BucketName, bucketDir)
}

// findLostSegments follows the opening of the journal, and notes the resident packs whose segments are missing.
//
// That is also how an old copy of the folder looks, whose segments have been packed since. If such a copy was written
// over the folder, the newer packs are still there, and the cleaner would delete them as leftovers.
func (s *Store) findLostSegments() error {
	if !s.InFolder() || s.deposed {
		return nil
	}
	_, resident := s.packs.NeededSegments()
	s.lostSegments = slices.DeleteFunc(slices.Sorted(maps.Keys(resident)), s.journal.HoldsOffset)
	if len(s.lostSegments) == 0 && s.journalMeetsBucket() && !s.opts.Salvage || s.opts.ReadOnly {
		return nil
	}
	outdated, err := s.packs.HasLaterSpare(s.life)
	if err != nil {
		return err
	}
	if outdated {
		return errs.New(errs.ErrDamaged, "the HEAD in %s is older than a manifest there, as if an old copy had been "+
			"written over that folder; delete HEAD and start with --salvage, which goes by the newest manifest",
			s.opts.BucketName)
	}
	if err := s.lostSegmentError(); err != nil {
		s.opts.Log.Error("some files cannot be read", "error", err)
	}
	return nil
}

// lostSegmentError names a segment that was missing at the start, and is still needed.
func (s *Store) lostSegmentError() error {
	if len(s.lostSegments) == 0 {
		return nil
	}
	_, resident := s.packs.NeededSegments()
	for _, start := range s.lostSegments {
		if resident[start] {
			return errs.New(errs.ErrDamaged, "%s is missing, and held the only copy of some data; put it back and "+
				"restart, or delete what check names and run gc", s.journal.SegmentPath(start))
		}
	}
	return nil
}

// writers remembers which tenants have written to which segments. A segment that is kept for one tenant's data may hold
// another's dead bytes, which must go when that tenant does.
type writers struct {
	mu   sync.Mutex
	last map[uint64]int64 // by tenant, the start of the last segment that it has written to
}

func (w *writers) note(tenant uint64, segment int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.last == nil {
		w.last = map[uint64]int64{}
	}
	w.last[tenant] = max(w.last[tenant], segment)
}

func (w *writers) since(segment int64) []uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(w.last)), func(id uint64) bool { return w.last[id] < segment })
}

func (w *writers) forgetBefore(segment int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.last, func(_ uint64, last int64) bool { return last < segment })
}

// noteWriter follows an append of the tenant's.
func (a *Account) noteWriter() {
	s := a.store
	if end := s.journal.Appended(); end >= a.notedUntil.Load() {
		segment := s.wholeSegments(end)
		s.writers.note(a.ID.Tenant(), segment)
		a.notedUntil.Store(segment + s.dir.id.SegmentSize)
	}
}
