package journal

import (
	"cmp"
	"fmt"
	"math"
)

// ID tells one store's journal from every other. It is drawn at random when the store is created,
// and a take-over keeps it, so a store's addresses only ever rise.
type ID uint32

// Epoch names one run of one journal: the ID in the high half, and in the low half a number that
// rises at every start.
type Epoch uint64

func makeEpoch(id ID, number uint32) Epoch { return Epoch(id)<<32 | Epoch(number) }

func (e Epoch) id() ID         { return ID(e >> 32) }
func (e Epoch) number() uint32 { return uint32(e) }

// Addr names a byte for life. A cut tail's offsets are written again, but under a later epoch.
type Addr struct {
	Epoch  Epoch
	Offset int64
}

// Last is past every address.
var Last = Addr{math.MaxUint64, math.MaxInt64}

// Compare orders addresses by epoch, then by offset.
func (a Addr) Compare(b Addr) int {
	return cmp.Or(cmp.Compare(a.Epoch, b.Epoch), cmp.Compare(a.Offset, b.Offset))
}

func (a Addr) String() string {
	return fmt.Sprintf("%08x.%d+%d", a.Epoch.id(), a.Epoch.number(), a.Offset)
}

// Range is Len consecutive bytes. The zero Range holds nothing.
type Range struct {
	Addr
	Len int64
}

// End is the offset just past the range.
func (r Range) End() int64 { return r.Offset + r.Len }

// Next is the address just past the range.
func (r Range) Next() Addr { return Addr{r.Epoch, r.End()} }

// Clip returns the part of r from one address up to another. Its Len is zero if there is none.
func (r Range) Clip(from, to Addr) Range {
	if r.Next().Compare(from) <= 0 || r.Compare(to) >= 0 {
		return Range{}
	}
	start, end := r.Offset, r.End()
	if from.Epoch == r.Epoch {
		start = max(start, from.Offset)
	}
	if to.Epoch == r.Epoch {
		end = min(end, to.Offset)
	}
	return r.Slice(start-r.Offset, max(0, end-start))
}

// Slice returns the n bytes that start skip bytes into r.
func (r Range) Slice(skip, n int64) Range {
	return Range{Addr{r.Epoch, r.Offset + skip}, n}
}

// Overlaps reports whether the ranges share a byte.
func (r Range) Overlaps(o Range) bool {
	return r.Epoch == o.Epoch && r.Offset < o.End() && o.Offset < r.End()
}

// Position is a boundary between records, from which a scan can start.
type Position struct {
	Epoch Epoch
	Byte  int64  // bytes before it in the segment files, framing included
	Ops   uint64 // operation records before it
}

// Addr is past every record before the position, and not past any after it.
func (p Position) Addr() Addr {
	return Addr{p.Epoch, offsetOf(max(p.Byte, p.Byte-p.Byte%blockSize+headerSize))}
}
