package hot

import (
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/cache"
)

// This file writes copies into slabs, and loads them again. Its unexported methods need Set.writeMu.

// indexAllowance is what an entry is charged for its part of a slab's index.
const indexAllowance = 16

// slab is a batch of copies, which is stored and deleted as one. Set.mu guards the fields that reads use.
type slab struct {
	// buffer holds the copies until piece does. It is only ever appended to, so a reader may keep it with no lock.
	buffer []byte
	piece  cache.Pinned
	ranges rangeList // for the index; empty once it is stored

	regions []*region // all that have had an entry in the slab
	cost    int64     // its share of the limit
	used    [2]int64  // the cost of its entries that are in use, by the parity of the period of their last read
}

func (b *slab) usedCost() int64 { return b.used[0] + b.used[1] }

func (b *slab) addRegion(g *region) {
	if len(b.regions) == 0 || b.regions[len(b.regions)-1] != g && !slices.Contains(b.regions, g) {
		b.regions = append(b.regions, g)
	}
}

// costOf returns the share of the limit that a copy of n bytes takes. Its floor bounds the number of copies, and so the
// memory for their entries.
func (s *Set) costOf(n int64) int64 {
	return max(storedSize(n)+indexAllowance, s.opts.Limit/int64(s.maxEntries))
}

// account adds an entry to its slab's use, or with -1 takes it away. The caller holds mu.
func (s *Set) account(e entry, sign int64) {
	if e.slab != nil && s.inUse(e) {
		e.slab.used[e.lastRead%2] += sign * s.costOf(e.len())
	}
}

// Copy copies the hot ranges that lie wholly within r, as far as there is room. The data is that of r, which a bucket
// must hold.
func (s *Set) Copy(r Range, data []byte) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	for _, part := range s.uncopiedWithin(r) {
		if s.admit(part) {
			s.write(part, nil, data[part.Offset-r.Offset:][:part.Len])
		}
	}
}

func (s *Set) uncopiedWithin(r Range) (ranges []Range) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for part, e := range s.parts(r) {
		if e != nil && e.slab == nil && e.len() == part.Len {
			ranges = append(ranges, part)
		}
	}
	return ranges
}

// Admit makes room for a range that Uncopied returned, so that the caller need not read it in vain. If there is no
// room, it forgets the range and reports false.
func (s *Set) Admit(r Range) bool {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	return s.admit(r)
}

func (s *Set) admit(r Range) bool {
	if !s.closed && s.makeRoom(s.costOf(r.Len)) {
		return true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removeIfIn(r, nil)
	s.offer(r.Len)
	return false
}

// write gives the entry for a range a new copy, if its present one is in a slab. A nil slab stands for no copy.
func (s *Set) write(r Range, old *slab, data []byte) {
	s.mu.Lock()
	if e := s.find(r); e != nil && e.slab == old {
		s.appendToFilling(r, e, data)
		if old == nil {
			s.countUncopied(s.regions[keyOf(r)], -1)
			s.offer(r.Len)
		}
	}
	s.mu.Unlock()
	if s.filling != nil && int64(len(s.filling.buffer)) >= s.slabBytes {
		s.seal()
	}
}

// appendToFilling also needs mu.
func (s *Set) appendToFilling(r Range, e *entry, data []byte) {
	if s.filling == nil {
		s.filling = &slab{}
	}
	b := s.filling
	s.account(*e, -1)
	e.slab, e.at = b, uint32(len(b.buffer))
	s.account(*e, +1)
	b.buffer = appendCopy(b.buffer, data, r.Addr)
	b.ranges.add(r)
	b.addRegion(s.regions[keyOf(r)])
	s.charge(b, b.cost+s.costOf(r.Len))
}

// charge raises a slab's cost.
func (s *Set) charge(b *slab, cost int64) {
	if cost > b.cost {
		s.cost, b.cost = s.cost+cost-b.cost, cost
	}
}

// Store moves the copies that are in memory to the cache, where they outlive the process.
func (s *Set) Store() {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	s.seal()
}

// seal stores the slab that is being filled. If the host will not take it, its copies are forgotten.
func (s *Set) seal() {
	b := s.filling
	if b == nil {
		return
	}
	content := appendIndex(b.buffer, s.opts.History(), b.ranges)
	piece, stored := s.opts.Cache.Pin(fmt.Sprintf("%016x", rand.Uint64()), content)
	s.mu.Lock()
	s.filling = nil
	s.addStored(b, piece)
	s.mu.Unlock()
	if !stored {
		s.evict(b, keepNone)
	}
}

// addStored also needs mu. A slab costs at least a sixteenth of a full one, which bounds their number.
func (s *Set) addStored(b *slab, piece cache.Pinned) {
	b.buffer, b.ranges, b.piece = nil, rangeList{}, piece
	s.charge(b, max(piece.Space, s.slabBytes/16))
	s.slabs = append(s.slabs, b)
}

// load adopts a slab that an earlier run left, or deletes it. Nobody else has the Set yet.
func (s *Set) load(piece cache.Pinned) {
	history, ranges, sound := readIndex(piece.Size, func(p []byte, offset int64) error {
		return s.opts.Cache.ReadPinned(piece, p, offset, true)
	})
	if !sound || !s.opts.Continues(history) {
		s.opts.Cache.Unpin(piece)
		return
	}
	b, at := &slab{}, int64(0)
	for _, r := range ranges {
		if gaps := s.gaps(r); len(gaps) == 1 && gaps[0] == r { // Otherwise another slab has some of the same bytes.
			s.insert(r, entry{slab: b, at: uint32(at), lastRead: s.now - 1})
		}
		s.charge(b, b.cost+s.costOf(r.Len))
		at += storedSize(r.Len)
	}
	s.addStored(b, piece)
}
