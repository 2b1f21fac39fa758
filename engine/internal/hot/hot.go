// Package hot finds the ranges of addresses that are read repeatedly, and keeps copies of them on the host.
//
// The journal and the cache give space back in segments and chunks of megabytes, most of which nobody may be reading. A
// copy holds only the bytes that were read, so a working set that is spread thinly takes no more space than a dense
// one. Reading 4 KiB of a copy costs one pread and one small checksum.
//
// A range becomes hot at its third read. It is not copied while the journal holds it, so data that never leaves the
// journal is never written twice. Copies are gathered into slabs, which are pinned pieces of the cache.
//
// What must hold:
//   - Only bytes that a bucket holds are copied, so any copy may be lost.
//   - A read returns only bytes whose checksum, which covers their address, has verified.
//   - A slab outlives a restart only if the store's history is still the one that it was copied from.
//
// Lock order: Set.writeMu, then Set.mu. The second is never held across I/O.
package hot

import (
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/address"
)

const (
	// MaxRange is the length of the longest hot range. A longer read makes several.
	MaxRange = 128 << 10

	maxSlabBytes   = 4 << 20
	memoryPerEntry = 64
)

// Range is some addresses, and the lane that they are in.
type Range struct {
	address.Range
	Lane record.Lane
}

// Slice returns the n bytes that start skip bytes into r.
func (r Range) Slice(skip, n int64) Range { return Range{r.Range.Slice(skip, n), r.Lane} }

// Options configure a Set.
type Options struct {
	Cache *cache.Cache
	// Limit is the most host space for copies. It must be positive.
	Limit int64
	// Memory bounds the number of hot ranges.
	Memory int64
	// History names the history of everything that has been copied so far.
	History func() []byte
	// Continues reports whether the store's history continues one that History named in an earlier run.
	Continues func(history []byte) bool
}

// Set is the hot ranges of one store. It is safe for concurrent use.
type Set struct {
	opts       Options
	maxEntries int   // bounds the entries that have a copy, and also those that have none
	slabBytes  int64 // the size at which a slab is full

	// writeMu is held to add, move or evict copies. Changing any of the next fields takes both locks.
	writeMu sync.Mutex
	slabs   []*slab // those in the cache, oldest first
	filling *slab   // the one in memory; nil if there is none

	// writeMu alone guards these.
	limit  int64
	cost   int64  // of all slabs
	fullIn period // the last period in which no slab was worth evicting
	pruned int    // the index of the slab at which PruneSome goes on
	closed bool

	mu       sync.Mutex
	regions  map[regionKey]*region
	uncopied int // the number of entries that have no copy
	counter  counter
	now      period
	offered  int64  // the cost of the ranges that have asked for room in this period
	version  uint64 // changes whenever an entry is added, or read for the first time in a period
}

// A period is the Set's unit of time. It ends when ranges of half the limit have asked for room. So nothing ages while
// there is only scanning, writing or idleness. An entry is in use if it was read in this period or the last.
type period uint32

// Open returns a Set with the copies that an earlier run left.
func Open(opts Options) *Set {
	s := &Set{
		opts: opts, maxEntries: int(opts.Memory / 2 / memoryPerEntry), slabBytes: min(opts.Limit/16, maxSlabBytes),
		limit: opts.Limit, regions: map[regionKey]*region{}, counter: newCounter(2*opts.Limit, opts.Memory/4),
		now: 2, version: 1 + rand.Uint64()>>1,
	}
	for _, piece := range opts.Cache.FindPinned() {
		s.load(piece)
	}
	s.SetLimit(opts.Limit)
	return s
}

// Close stores the copies that are still in memory. Nothing is copied or deleted afterwards.
func (s *Set) Close() {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	s.seal()
	s.closed = true
}

// NoteRead records a read that no copy answered. It reports whether any of the range is hot and lacks a copy.
func (s *Set) NoteRead(r Range) (wantsCopy bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	covered, wantsCopy := s.touchAll(r)
	if covered == r.Len {
		return wantsCopy
	}
	for _, part := range s.counter.count(r) {
		s.mark(part)
		wantsCopy = true
	}
	return wantsCopy
}

// Mark makes a range hot, as if it had been read often.
func (s *Set) Mark(r Range) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.touchAll(r)
	s.mark(r)
}

// Touch counts as a read of the hot range that starts at an address. It returns that range's length, or zero if there
// is none.
func (s *Set) Touch(lane record.Lane, addr address.Addr) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	for part, e := range s.parts(Range{address.Range{Addr: addr, Len: MaxRange}, lane}) {
		if e == nil {
			break
		}
		s.touch(e)
		return part.Len
	}
	return 0
}

// HasCopy reports whether all of a range has a copy.
func (s *Set) HasCopy(r Range) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.parts(r) {
		if e == nil || e.slab == nil {
			return false
		}
	}
	return true
}

// Uncopied returns the hot ranges that have no copy and start before an offset, in order.
func (s *Set) Uncopied(before int64) (ranges []Range) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, g := range s.sortedRegions(func(g *region) bool { return g.uncopied > 0 && g.start < before }) {
		for _, e := range g.entries {
			if r := g.rangeOf(e); e.slab == nil && r.Offset < before {
				ranges = append(ranges, r)
			}
		}
	}
	return ranges
}

// Forget cools a range that Uncopied returned, unless it has been copied since.
func (s *Set) Forget(r Range) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removeIfIn(r, nil)
}

// touchAll counts as a read of the entries that overlap a range. It returns how many of its bytes they cover, and
// whether any of them lacks a copy. The caller holds mu.
func (s *Set) touchAll(r Range) (covered int64, anyUncopied bool) {
	for part, e := range s.parts(r) {
		if e != nil {
			s.touch(e)
			covered += part.Len
			anyUncopied = anyUncopied || e.slab == nil
		}
	}
	return covered, anyUncopied
}

// touch counts as a read of an entry. The caller holds mu.
func (s *Set) touch(e *entry) {
	if e.lastRead != s.now {
		s.account(*e, -1)
		e.lastRead = s.now
		s.account(*e, +1)
		s.version++
	}
}

// mark adds entries for the parts of a range that have none. The caller holds mu.
func (s *Set) mark(r Range) {
	for _, gap := range s.gaps(r) {
		if s.uncopied < s.maxEntries {
			s.insert(gap, entry{lastRead: s.now})
		} else {
			s.offer(gap.Len)
		}
	}
}

func (s *Set) inUse(e entry) bool { return s.now-e.lastRead < 2 }

// offer notes that n bytes have asked for room, which may end the period. The caller holds mu.
func (s *Set) offer(n int64) {
	s.offered += s.costOf(n)
	if s.offered < s.opts.Limit/2 {
		return
	}
	s.now, s.offered = s.now+1, 0
	for _, b := range s.slabs {
		b.used[s.now%2] = 0
	}
	if s.filling != nil {
		s.filling.used[s.now%2] = 0
	}
	if s.uncopied >= s.maxEntries {
		s.forgetUnused()
	}
}

// forgetUnused drops the entries that have no copy and are not in use. The caller holds mu.
func (s *Set) forgetUnused() {
	for _, g := range s.regions {
		before := len(g.entries)
		g.entries = slices.DeleteFunc(g.entries, func(e entry) bool { return e.slab == nil && !s.inUse(e) })
		s.countUncopied(g, len(g.entries)-before)
		s.dropIfEmpty(g)
	}
}
