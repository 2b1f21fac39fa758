package hot

import (
	"encoding/binary"
	"hash/crc32"
	"math"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/wire"
)

// A slab is copies, end to end, and then an index that lists their ranges in the same order:
//
//	slab   = copy* index length crc32c          the last two are of the index, in four little-endian bytes each
//	copy   = ( block crc32c )*                  a block is 4 KiB, or what is left of the range
//	index  = history ranges                     a history is a counted string
//	ranges = ( head ( epoch account lane )? gap )*           all varints
//
// A head is twice the range's length, plus one if an epoch, an account and a lane follow. Otherwise they are those of
// the range before. A gap is signed, and counts from the end of the range before.
const (
	blockSize   = 4 << 10
	sumSize     = 4
	trailerSize = 8
	maxOffset   = 1 << 61
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// storedSize returns the size of the copy of n bytes.
func storedSize(n int64) int64 { return n + (n+blockSize-1)/blockSize*sumSize }

// checksum covers a block's address, so that bytes from any other place do not verify.
func checksum(block []byte, addr address.Addr) uint32 {
	const mix = 0x9e3779b97f4a7c15
	seed := (uint64(addr.Epoch)*mix + uint64(addr.Offset)) * mix
	return crc32.Update(uint32(seed>>32), castagnoli, block)
}

func appendCopy(buf, data []byte, addr address.Addr) []byte {
	for block := range slices.Chunk(data, blockSize) {
		buf = binary.LittleEndian.AppendUint32(append(buf, block...), checksum(block, addr))
		addr.Offset += blockSize
	}
	return buf
}

// openBlocks fills p from skip bytes into some blocks of a copy, the first of which is at addr. It reports whether they
// all verify.
func openBlocks(p, stored []byte, addr address.Addr, skip int64) bool {
	for framed := range slices.Chunk(stored, blockSize+sumSize) {
		block, sum := framed[:len(framed)-sumSize], framed[len(framed)-sumSize:]
		if checksum(block, addr) != binary.LittleEndian.Uint32(sum) {
			return false
		}
		p = p[copy(p, block[skip:]):]
		addr.Offset, skip = addr.Offset+blockSize, 0
	}
	return true
}

// rangeList encodes ranges.
type rangeList struct {
	encoded []byte
	last    Range
}

func (l *rangeList) add(r Range) {
	if r.Epoch == l.last.Epoch && r.Account == l.last.Account && r.Lane == l.last.Lane {
		l.encoded = wire.AppendSize(l.encoded, 2*r.Len)
	} else {
		l.encoded = wire.AppendSize(l.encoded, 2*r.Len+1)
		for _, n := range [...]uint64{uint64(r.Epoch), uint64(r.Account), uint64(r.Lane)} {
			l.encoded = binary.AppendUvarint(l.encoded, n)
		}
	}
	l.encoded, l.last = binary.AppendVarint(l.encoded, r.Offset-l.last.End()), r
}

// decodeRanges reads to the end of its input.
func decodeRanges(in *wire.Reader) (ranges []Range) {
	for last := (Range{}); in.More(); {
		r, head := last, in.Size(2*MaxRange+1)
		if head%2 == 1 {
			r.Epoch, r.Account = address.Epoch(in.Uint()), address.Account(in.Uint())
			r.Lane = record.Lane(in.Size(int64(len(record.Lanes) - 1)))
		}
		r.Offset, r.Len = last.End()+in.Int(), head/2
		if in.Require(r.Len > 0 && r.Offset >= 0 && r.Offset < maxOffset) {
			ranges, last = append(ranges, r), r
		}
	}
	return ranges
}

func appendIndex(copies, history []byte, ranges rangeList) []byte {
	buf := append(wire.AppendBytes(copies, history), ranges.encoded...)
	index := buf[len(copies):]
	buf = binary.LittleEndian.AppendUint32(buf, uint32(len(index)))
	return binary.LittleEndian.AppendUint32(buf, crc32.Checksum(index, castagnoli))
}

// readIndex returns the index of a slab of the given size, and reports whether it is sound.
func readIndex(size int64, read func(p []byte, offset int64) error) (history []byte, ranges []Range, ok bool) {
	trailer := make([]byte, trailerSize)
	if size <= trailerSize || size > math.MaxUint32 || read(trailer, size-trailerSize) != nil {
		return nil, nil, false
	}
	copiesEnd := size - trailerSize - int64(binary.LittleEndian.Uint32(trailer))
	if copiesEnd <= 0 {
		return nil, nil, false
	}
	index := make([]byte, size-trailerSize-copiesEnd)
	if read(index, copiesEnd) != nil || crc32.Checksum(index, castagnoli) != binary.LittleEndian.Uint32(trailer[4:]) {
		return nil, nil, false
	}
	in := wire.NewReader(index)
	history = in.Bytes(int64(len(index)))
	ranges = decodeRanges(&in)
	for _, r := range ranges {
		copiesEnd -= storedSize(r.Len)
	}
	return history, ranges, in.Finish("a slab's index") == nil && copiesEnd == 0
}
