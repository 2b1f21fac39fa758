package journal

import (
	"slices"

	"github.com/coppicefs/coppice/internal/disk/address"
)

// A span is a range of addresses that may cover several records, and the headers between them. This file lets a replica
// take spans from another, for the part of the journal that lies before its own log.

// BlocksOf returns the file offsets between which lie the blocks that a span touches.
func BlocksOf(span Range) (from, to int64) {
	first, last := address.ToFileOffset(span.Offset), address.ToFileOffset(span.End()-1)
	return first - first%blockSize, last - last%blockSize + blockSize
}

// Adopt has the journal serve whatever its files hold of a span, and returns the parts of it that do not verify.
func (c *Copy) Adopt(span Range) (lacking []Range, err error) {
	from, to := BlocksOf(span)
	blocks := make([]byte, to-from)
	if err := c.Read(blocks, from); err != nil {
		return nil, err
	}
	sound, lacking := c.verifySpan(span, blocks)
	for _, e := range sound {
		c.files.keep(e)
	}
	return lacking, nil
}

// Fill is given another replica's blocks of a span. It durably stores what verifies of the span, and returns the other
// parts.
func (c *Copy) Fill(span Range, blocks []byte) (lacking []Range, err error) {
	from, _ := BlocksOf(span)
	sound, lacking := c.verifySpan(span, blocks)
	for _, e := range sound {
		c.files.keep(e) // This comes first, since the key of a segment that is not kept may be forgotten.
		if err := c.Mend(blocks[e.from-from:e.to-from], e.from); err != nil {
			return nil, err
		}
	}
	return lacking, nil
}

// extent is the bytes from one file offset up to another.
type extent struct{ from, to int64 }

// verifySpan returns the whole fragments in which a span verifies, and the parts of the span that do not.
func (c *Copy) verifySpan(span Range, blocks []byte) (sound []extent, lacking []Range) {
	for i, part := range span.Blocks() {
		e, ok := c.fragmentsOf(part, blocks[i*blockSize:][:blockSize])
		switch {
		case ok && len(sound) > 0 && sound[len(sound)-1].to == e.from:
			sound[len(sound)-1].to = e.to
		case ok:
			sound = append(sound, e)
		case len(lacking) > 0 && lacking[len(lacking)-1].End() == part.Offset:
			lacking[len(lacking)-1].Len += part.Len
		default:
			lacking = append(lacking, part)
		}
	}
	return sound, lacking
}

// fragmentsOf finds the fragments that cover a part of one block. They must all verify, and be of the part's epoch.
func (c *Copy) fragmentsOf(part Range, block []byte) (covered extent, ok bool) {
	first := address.ToFileOffset(part.Offset)
	blockStart := first - first%blockSize
	covered = extent{first, first}
	for at := blockStart; covered.to < first+part.Len; {
		f, skipped := nextIntact(c.opts.ID, block[at-blockStart:], at)
		if f == nil {
			return covered, false
		}
		start := at + int64(skipped)
		at = start + int64(len(f))
		if at <= first {
			continue
		}
		if start > covered.to || f.epoch(c.opts.ID) != part.Epoch {
			return covered, false
		}
		covered = extent{min(covered.from, start), at + padding(at)}
	}
	return covered, true
}

// keep adds the segments that an extent touches to the kept ones, where it lies below the floor.
func (s *segments) keep(e extent) {
	s.trimMu.Lock()
	defer s.trimMu.Unlock()
	for start := e.from - e.from%s.size; start < min(e.to, s.floor.Load()); start += s.size {
		s.undeleted = slices.DeleteFunc(s.undeleted, func(other int64) bool { return other == start })
		kept := *s.kept.Load()
		if at, found := slices.BinarySearch(kept, start); !found {
			s.kept.Store(new(slices.Insert(slices.Clone(kept), at, start)))
		}
	}
}
