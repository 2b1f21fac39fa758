package hot

import (
	"encoding/binary"

	"github.com/coppicefs/coppice/internal/disk/wire"
)

// This file tells one Set what is hot in another, a page at a time:
//
//	page   = cursor ranges          a cursor is a counted string, and ranges are as in a slab's index
//	cursor = version offset         varints
//
// The pages of one pass go through the regions in order of offset. A cursor has the offset of the next, and the version
// of the Set when the pass began. While the Set still has that version, a new pass has nothing to say.

const (
	// A page ends at the first new offset after pageBytes. Past MaxPage, it leaves ranges out.
	pageBytes = 128 << 10
	// MaxPage is the size of the largest page.
	MaxPage = 2 * pageBytes
	// maxPageOverhead is more than a cursor and one range take.
	maxPageOverhead = 128
)

// Page lists the hot ranges that follow a cursor. An empty cursor starts a pass. Ranges that are not ready are left for
// a later pass.
func (s *Set) Page(cursor []byte, ready func(Range) bool) []byte {
	in := wire.NewReader(cursor)
	version, from := in.Uint(), in.Size(maxOffset)
	s.mu.Lock()
	defer s.mu.Unlock()
	if from == 0 && version == s.version {
		return encodePage(version, 0, rangeList{})
	}
	if from == 0 {
		version = s.version
	}
	var list rangeList
	for _, g := range s.sortedRegions(func(g *region) bool { return g.start >= from }) {
		if len(list.encoded) >= pageBytes && g.start > from {
			return encodePage(version, g.start, list)
		}
		from = g.start
		for _, e := range g.entries {
			if r := g.rangeOf(e); !ready(r) {
				version = 0
			} else if len(list.encoded) < MaxPage-maxPageOverhead {
				list.add(r)
			}
		}
	}
	return encodePage(version, 0, list)
}

func encodePage(version uint64, next int64, list rangeList) []byte {
	cursor := wire.AppendSize(binary.AppendUvarint(nil, version), next)
	return append(wire.AppendBytes(nil, cursor), list.encoded...)
}

// Learn marks the ranges in another Set's page, and returns the cursor for the next.
func (s *Set) Learn(page []byte) (cursor []byte, err error) {
	in := wire.NewReader(page)
	cursor = append(cursor, in.Bytes(maxPageOverhead)...)
	ranges := decodeRanges(&in)
	if err := in.Finish("a list of hot ranges"); err != nil {
		return nil, err
	}
	for _, r := range ranges {
		s.Mark(r)
	}
	return cursor, nil
}
