package tree

import (
	"bytes"
	"slices"
	"sort"
)

// Unknown is the error for a read of a partial tree that reaches a key which the tree has not learned.
type Unknown struct{ Key []byte }

func (Unknown) Error() string { return "that part of the tree has not been fetched" }

// KeyRange is the keys that are at least From and less than To.
type KeyRange struct{ From, To []byte }

// Partial is a copy, in memory, of some key ranges of a tree that is elsewhere. Inside those ranges it answers as that
// tree would, and outside them it fails with Unknown. It is not safe for concurrent use.
type Partial struct{ tree Tree }

// NewPartial returns one that knows no key.
func NewPartial() *Partial {
	p := &Partial{NewStore(nil, 0).Open(Ref{})}
	p.tree.known = &keyRanges{}
	return p
}

// Tree returns the tree, for reading. Its Mapped counts only the known items.
func (p *Partial) Tree() *Tree { return &p.tree }

// Ranges returns how many separate ranges are known.
func (p *Partial) Ranges() int { return len(*p.tree.known) }

// Apply makes the edits of a batch. Each key that it puts or deletes is known from then on.
func (p *Partial) Apply(b Batch) {
	for e := range b.Edits() {
		switch {
		case e.Until != nil:
			p.tree.known.add(KeyRange{e.Key, e.Until})
		case p.tree.known.end(e.Key) == nil:
			p.tree.known.add(KeyRange{e.Key, KeyAfter(e.Key)})
		}
	}
	p.apply(b)
}

// Gaps returns the parts of a range that are not known, in order.
func (p *Partial) Gaps(r KeyRange) (gaps []KeyRange) {
	from := r.From
	for _, known := range p.tree.known.touching(r) {
		if bytes.Compare(from, known.From) < 0 {
			gaps = append(gaps, KeyRange{from, known.From})
		}
		from = known.To
	}
	if bytes.Compare(from, r.To) < 0 {
		gaps = append(gaps, KeyRange{from, r.To})
	}
	return gaps
}

// Learn says what a range that is not known holds. The batch puts all of its items.
func (p *Partial) Learn(gap KeyRange, items Batch) {
	p.tree.known.add(gap)
	p.apply(items)
}

func (p *Partial) apply(b Batch) {
	_ = p.tree.Prepare(b) // It fails only if it cannot load a node, and all of this tree's nodes are in memory.
	p.tree.Apply(b)
}

// KeyAfter returns the least key that is greater than a given one.
func KeyAfter(key []byte) []byte { return append(slices.Clip(key), 0) }

// scanKnown is Scan for a partial tree. It fails only if the visitor wants more than is known.
func (t *Tree) scanKnown(from, to []byte, visit func(Item) bool) error {
	if bytes.Compare(from, to) >= 0 {
		return nil
	}
	end := t.known.end(from)
	if end == nil {
		return Unknown{slices.Clone(from)}
	}
	if bytes.Compare(to, end) <= 0 {
		_, err := t.scan(t.root, from, to, visit)
		return err
	}
	wantsMore := true
	_, err := t.scan(t.root, from, end, func(item Item) bool {
		wantsMore = visit(item)
		return wantsMore
	})
	if err == nil && wantsMore {
		return Unknown{end}
	}
	return err
}

// keyRanges is a set of keys, as ranges that are in order and do not touch.
type keyRanges []KeyRange

// end returns the end of the range that has a key, or nil if none has it.
func (rs keyRanges) end(key []byte) []byte {
	i := sort.Search(len(rs), func(i int) bool { return bytes.Compare(rs[i].To, key) > 0 })
	if i == len(rs) || bytes.Compare(rs[i].From, key) > 0 {
		return nil
	}
	return rs[i].To
}

// bounds returns the indexes between which lie the ranges that overlap or touch r.
func (rs keyRanges) bounds(r KeyRange) (first, end int) {
	first = sort.Search(len(rs), func(i int) bool { return bytes.Compare(rs[i].To, r.From) >= 0 })
	end = sort.Search(len(rs), func(i int) bool { return bytes.Compare(rs[i].From, r.To) > 0 })
	return first, end
}

func (rs keyRanges) touching(r KeyRange) []KeyRange {
	first, end := rs.bounds(r)
	return rs[first:end]
}

func (rs *keyRanges) add(r KeyRange) {
	if end := rs.end(r.From); end != nil && bytes.Compare(r.To, end) <= 0 {
		return
	}
	first, end := rs.bounds(r)
	merged := KeyRange{slices.Clone(r.From), slices.Clone(r.To)}
	if first < end && bytes.Compare((*rs)[first].From, merged.From) < 0 {
		merged.From = (*rs)[first].From
	}
	if first < end && bytes.Compare((*rs)[end-1].To, merged.To) > 0 {
		merged.To = (*rs)[end-1].To
	}
	*rs = slices.Replace(*rs, first, end, merged)
}
