// Package address names the bytes of a journal. Trees hold only addresses, so code that works on trees needs this
// package and not the journal itself.
package address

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

// MakeEpoch returns the epoch with a number in one journal.
func MakeEpoch(id ID, number uint32) Epoch { return Epoch(id)<<32 | Epoch(number) }

// ID returns the ID of the epoch's journal.
func (e Epoch) ID() ID { return ID(e >> 32) }

// Number returns the low half of the epoch, which rises at every start of the journal.
func (e Epoch) Number() uint32 { return uint32(e) }

// Addr is the permanent name of a byte. The offsets of a torn tail are written again, but under a later epoch.
type Addr struct {
	Epoch  Epoch
	Offset int64
	// Account is stored with the address wherever a tree points to it. Compare ignores it.
	Account Account
}

// Account is the tenant that wrote a byte: its id times two, plus one if it has a bucket of its own.
type Account uint64

// Home is the bucket that a byte belongs in: a tenant's id, or zero for the server's.
type Home uint64

// NewAccount returns a tenant's Account.
func NewAccount(tenant uint64, ownBucket bool) Account {
	if ownBucket {
		return Account(tenant<<1 | 1)
	}
	return Account(tenant << 1)
}

// Tenant returns the tenant's id.
func (a Account) Tenant() uint64 { return uint64(a >> 1) }

// Home returns the bucket in which the account's bytes belong.
func (a Account) Home() Home { return Home(a >> 1 * (a & 1)) }

// Last is past every address.
var Last = Addr{Epoch: math.MaxUint64, Offset: math.MaxInt64}

// Compare orders addresses by epoch, then by offset.
func (a Addr) Compare(b Addr) int {
	return cmp.Or(cmp.Compare(a.Epoch, b.Epoch), cmp.Compare(a.Offset, b.Offset))
}

func (a Addr) String() string {
	return fmt.Sprintf("%08x.%d+%d", a.Epoch.ID(), a.Epoch.Number(), a.Offset)
}

// Range is Len consecutive bytes. The zero Range holds nothing.
type Range struct {
	Addr
	Len int64
}

// End returns the offset just past the range.
func (r Range) End() int64 { return r.Offset + r.Len }

// Next returns the address just past the range.
func (r Range) Next() Addr { return Addr{r.Epoch, r.End(), r.Account} }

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
	return Range{Addr{r.Epoch, r.Offset + skip, r.Account}, n}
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

// Addr returns an address that is past every record before the position, and not past any record after it.
func (p Position) Addr() Addr {
	return Addr{Epoch: p.Epoch, Offset: FromFileOffset(max(p.Byte, p.Byte-p.Byte%BlockSize+HeaderSize))}
}

// The journal's files are blocks, each of which opens with a header. Addresses skip those headers, so a record's
// payload is one unbroken range of addresses, however many blocks hold it.
const (
	BlockSize     = 4096
	HeaderSize    = 12
	BlockCapacity = BlockSize - HeaderSize
)

// FromFileOffset converts a payload byte's offset in the journal's files to the Offset of its address.
func FromFileOffset(fileOffset int64) int64 {
	return fileOffset/BlockSize*BlockCapacity + fileOffset%BlockSize - HeaderSize
}

// ToFileOffset is the inverse of FromFileOffset.
func ToFileOffset(offset int64) int64 {
	return offset/BlockCapacity*BlockSize + offset%BlockCapacity + HeaderSize
}

// Blocks splits a range where it crosses blocks, so that each part verifies or fails by itself.
func (r Range) Blocks() (parts []Range) {
	for r.Len > 0 {
		n := min(r.Len, BlockCapacity-r.Offset%BlockCapacity)
		parts, r = append(parts, r.Slice(0, n)), r.Slice(n, r.Len-n)
	}
	return parts
}
