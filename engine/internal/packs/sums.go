package packs

import "maps"

// sums is what a pass over all of a state's packs finds. A large store has tens of thousands, and writers that are
// short of space ask often, so each state is summed once.
type sums struct {
	of                       *bucketState
	stored, packed, resident int64
	unencrypted              bool           // some object is
	segments                 map[int64]bool // the starts of the resident packs' segments
}

func (s *Store) sum() *sums {
	e := s.current.Load()
	if known := s.sums.Load(); known != nil && known.of == e {
		return known
	}
	fresh := &sums{of: e, stored: e.manifestBytes()}
	for _, manifest := range e.head.GetManifests() {
		fresh.unencrypted = fresh.unencrypted || manifest.GetKey() == 0
	}
	var starts []int64
	for p := range e.packs() {
		size := p.GetObject().GetSize()
		fresh.stored, fresh.packed = fresh.stored+size, fresh.packed+p.GetBytes()
		if isResident(p) {
			fresh.resident, starts = fresh.resident+size, append(starts, p.GetResidence().GetStart())
		} else if p.GetObject().GetKey() == 0 {
			fresh.unencrypted = true
		}
	}
	fresh.segments = make(map[int64]bool, len(starts))
	if len(starts) > 0 && s.opts.Segments != nil {
		for _, start := range starts {
			fresh.segments[s.segmentOf(start)] = true
		}
	}
	s.sums.Store(fresh)
	return fresh
}

// StoredBytes is the size of the packs and manifests in use.
func (s *Store) StoredBytes() int64 { return s.sum().stored }

// PackedBytes is what the packs in use hold, before compression.
func (s *Store) PackedBytes() int64 { return s.sum().packed }

// ResidentBytes is the part of StoredBytes that is in the journal.
func (s *Store) ResidentBytes() int64 { return s.sum().resident }

// Encrypted reports whether every object in use is.
func (s *Store) Encrypted() bool { return s.HasKey() && !s.sum().unencrypted }

// NeededSegments says what the bucket needs of the journal beside it: everything from a place on, and the segments that
// start at the given places.
func (s *Store) NeededSegments() (from int64, starts map[int64]bool) {
	sums := s.sum()
	return sums.of.Position.Byte, maps.Clone(sums.segments)
}
