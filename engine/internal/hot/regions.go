package hot

import (
	"cmp"
	"iter"
	"slices"
	"sort"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/address"
)

// This file is the table of hot ranges, which never overlap. All of it needs Set.mu.

// regionBytes is the span of addresses whose entries share one sorted slice. No entry crosses a region's end.
const regionBytes = 8 << 20

type regionKey struct {
	start   int64
	epoch   address.Epoch
	account address.Account
	lane    record.Lane
}

func keyOf(r Range) regionKey {
	return regionKey{r.Offset - r.Offset%regionBytes, r.Epoch, r.Account, r.Lane}
}

type region struct {
	regionKey
	entries  []entry // in order of address
	uncopied int
}

// entry is one hot range.
type entry struct {
	slab     *slab  // nil if it has no copy
	at       uint32 // where its copy starts in the slab
	from, to uint32 // offsets in its region
	lastRead period
}

func (e entry) len() int64 { return int64(e.to - e.from) }

func (g *region) rangeOf(e entry) Range {
	addr := address.Addr{Epoch: g.epoch, Offset: g.start + int64(e.from), Account: g.account}
	return Range{address.Range{Addr: addr, Len: e.len()}, g.lane}
}

// search returns the index of the first entry that ends past an offset.
func (g *region) search(offset int64) int {
	return sort.Search(len(g.entries), func(i int) bool { return g.start+int64(g.entries[i].to) > offset })
}

// firstPart returns the start of a range, as far as it lies in one entry or in none. The entry is valid until the next
// is inserted or removed.
func (s *Set) firstPart(r Range) (Range, *entry) {
	key := keyOf(r)
	end := min(r.End(), key.start+regionBytes)
	if g := s.regions[key]; g != nil {
		if i := g.search(r.Offset); i < len(g.entries) {
			e := &g.entries[i]
			if g.start+int64(e.from) <= r.Offset {
				return r.Slice(0, min(end, g.start+int64(e.to))-r.Offset), e
			}
			end = min(end, g.start+int64(e.from))
		}
	}
	return r.Slice(0, end-r.Offset), nil
}

// parts cuts a range where entries start and end. It yields each part with its entry, or with nil.
func (s *Set) parts(r Range) iter.Seq2[Range, *entry] {
	return func(yield func(Range, *entry) bool) {
		for r.Len > 0 {
			part, e := s.firstPart(r)
			if !yield(part, e) {
				return
			}
			r = r.Slice(part.Len, r.Len-part.Len)
		}
	}
}

// gaps returns the parts of a range that have no entry, each short enough to become one.
func (s *Set) gaps(r Range) (gaps []Range) {
	for part, e := range s.parts(r) {
		for skip := int64(0); e == nil && skip < part.Len; skip += MaxRange {
			gaps = append(gaps, part.Slice(skip, min(part.Len-skip, MaxRange)))
		}
	}
	return gaps
}

// find returns the entry for exactly a range, or nil.
func (s *Set) find(r Range) *entry {
	part, e := s.firstPart(r)
	if e == nil || part.Len != r.Len || e.len() != r.Len {
		return nil
	}
	return e
}

// insert adds an entry for one of the ranges that gaps returns.
func (s *Set) insert(r Range, e entry) {
	key := keyOf(r)
	g := s.regions[key]
	if g == nil {
		g = &region{regionKey: key}
		s.regions[key] = g
	}
	e.from, e.to = uint32(r.Offset-g.start), uint32(r.End()-g.start)
	g.entries = slices.Insert(g.entries, g.search(r.Offset), e)
	if e.slab == nil {
		s.countUncopied(g, +1)
	} else {
		e.slab.addRegion(g)
	}
	s.account(e, +1)
	s.version++
}

// removeIfIn drops the entry for exactly a range, if its copy is in a slab. A nil slab stands for no copy.
func (s *Set) removeIfIn(r Range, b *slab) {
	e := s.find(r)
	if e == nil || e.slab != b {
		return
	}
	g := s.regions[keyOf(r)]
	if b == nil {
		s.countUncopied(g, -1)
	}
	s.account(*e, -1)
	i := g.search(r.Offset)
	g.entries = slices.Delete(g.entries, i, i+1)
	s.dropIfEmpty(g)
}

func (s *Set) countUncopied(g *region, change int) {
	g.uncopied += change
	s.uncopied += change
}

func (s *Set) dropIfEmpty(g *region) {
	if len(g.entries) == 0 {
		g.entries = nil // A slab may still point to the region.
		delete(s.regions, g.regionKey)
	}
}

// sortedRegions returns the regions that match, in order of offset.
func (s *Set) sortedRegions(match func(*region) bool) (regions []*region) {
	for _, g := range s.regions {
		if match(g) {
			regions = append(regions, g)
		}
	}
	slices.SortFunc(regions, func(a, b *region) int {
		return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.epoch, b.epoch), cmp.Compare(a.lane, b.lane),
			cmp.Compare(a.account, b.account))
	})
	return regions
}
