package hot

import (
	"cmp"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/internal/bufpool"
)

// This file frees space. Its unexported methods need Set.writeMu.
//
// The slab that is least in use goes first, and what is in use of it moves to a new slab. If even that one is mostly in
// use, new ranges are refused instead. So a working set that is larger than the limit keeps part of itself here, where
// an LRU would rewrite all of it for ever.

// makeRoom reports whether it could fit so much more within the limit.
func (s *Set) makeRoom(cost int64) bool {
	for s.cost+cost > s.limit {
		victim := s.worthEvicting()
		if victim == nil {
			return false
		}
		s.evict(victim, func(c slabCopy) bool { return c.inUse })
	}
	return true
}

// worthEvicting returns the slab that is least in use, or nil if more than three quarters of that is.
func (s *Set) worthEvicting() *slab {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fullIn == s.now || len(s.slabs) == 0 {
		return nil
	}
	if b := s.leastUsed(); b.usedCost() <= b.cost/4*3 {
		return b
	}
	s.fullIn = s.now
	return nil
}

// leastUsed also needs mu, and at least one slab.
func (s *Set) leastUsed() *slab {
	share := func(b *slab) float64 { return float64(b.usedCost()) / float64(b.cost) }
	return slices.MinFunc(s.slabs, func(a, b *slab) int { return cmp.Compare(share(a), share(b)) })
}

// SetLimit lowers the limit, or raises it as far as Options.Limit. It evicts what is past it, in use or not.
func (s *Set) SetLimit(limit int64) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	s.limit = min(limit, s.opts.Limit)
	s.evictDownTo(s.limit)
}

// Clear deletes every copy, and forgets every read.
func (s *Set) Clear() {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	s.evictDownTo(0)
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.regions)
	s.uncopied = 0
	s.counter.clear()
}

func (s *Set) evictDownTo(cost int64) {
	for !s.closed && s.cost > cost {
		if len(s.slabs) == 0 {
			s.evict(s.filling, keepNone)
			continue
		}
		s.mu.Lock()
		victim := s.leastUsed()
		s.mu.Unlock()
		s.evict(victim, keepNone)
	}
}

// Prune rewrites each slab that holds a copy of a range which is not live, so that none stays on the host.
func (s *Set) Prune(isLive func(Range) bool) {
	s.writeMu.Lock()
	s.seal()
	slabs := slices.Clone(s.slabs)
	s.writeMu.Unlock()
	for _, b := range slabs {
		s.prune(b, isLive)
	}
}

// PruneSome is like Prune, but looks at so few slabs that it takes about the given number of calls to see them all.
func (s *Set) PruneSome(isLive func(Range) bool, calls int) {
	s.writeMu.Lock()
	if s.pruned >= len(s.slabs) {
		s.pruned = 0
	}
	end := min(len(s.slabs), s.pruned+len(s.slabs)/calls+1)
	slabs := slices.Clone(s.slabs[s.pruned:end])
	s.pruned = end
	s.writeMu.Unlock()
	for _, b := range slabs {
		s.prune(b, isLive)
	}
}

// prune takes writeMu only once it has asked about the slab's ranges, since reads may be waiting to make copies.
func (s *Set) prune(b *slab, isLive func(Range) bool) {
	dead := map[Range]bool{}
	for _, c := range s.copiesIn(b) {
		if !isLive(c.Range) {
			dead[c.Range] = true
		}
	}
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	if len(dead) > 0 && !s.closed && slices.Contains(s.slabs, b) {
		s.evict(b, func(c slabCopy) bool { return !dead[c.Range] })
	}
}

// slabCopy is one of the copies in a slab.
type slabCopy struct {
	location
	inUse bool
}

func keepNone(slabCopy) bool { return false }

func (s *Set) copiesIn(b *slab) (copies []slabCopy) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, g := range b.regions {
		for _, e := range g.entries {
			if e.slab == b {
				copies = append(copies, slabCopy{locationOf(g.rangeOf(e), e), s.inUse(e)})
			}
		}
	}
	return copies
}

// evict deletes a slab, once the copies to keep have moved to another. The slab that is being filled can keep none.
func (s *Set) evict(b *slab, keep func(slabCopy) bool) {
	buffer := bufpool.Get(MaxRange)
	defer bufpool.Put(buffer)
	for _, c := range s.copiesIn(b) {
		if data := buffer[:c.Len]; keep(c) && s.readCopy(data, c.location, 0, true) == nil {
			s.write(c.Range, b, data)
			continue
		}
		s.mu.Lock()
		s.removeIfIn(c.Range, b)
		s.mu.Unlock()
	}
	s.mu.Lock()
	if i := slices.Index(s.slabs, b); i < 0 {
		s.filling = nil
	} else {
		s.slabs = slices.Delete(s.slabs, i, i+1)
		if i < s.pruned {
			s.pruned--
		}
	}
	s.mu.Unlock()
	s.cost -= b.cost
	if b.piece != (cache.Pinned{}) {
		s.opts.Cache.Unpin(b.piece)
	}
}
