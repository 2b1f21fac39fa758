package journal

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"

	"github.com/coppicefs/coppice/internal/disk/address"
)

// The journal is a stream of 4 KiB blocks. A record is cut into fragments so that none crosses a
// block, and so any range can be verified by reading only the blocks that it touches.
//
//	0         4         8        10       11        12
//	+---------+---------+--------+--------+---------+---------+
//	| CRC-32C | epoch   | length | flags  | version | payload |
//	+---------+---------+--------+--------+---------+---------+
//
// The checksum covers the rest of the fragment, and is seeded with the journal's ID and the
// fragment's file offset, so bytes that were misplaced or left by an earlier use never verify.
const (
	blockSize     = address.BlockSize
	headerSize    = address.HeaderSize
	blockCapacity = address.BlockCapacity
	versionOffset = 11
	frameVersion  = 1

	flagFirst = 0x80
	flagLast  = 0x40
	kindMask  = 0x0f
)

// Kind says what a record holds.
type Kind uint8

const (
	// Data is bytes that something else refers to by address. Recovery skips it.
	Data Kind = iota + 1
	// Op is an operation to replay. Ops are numbered, so a lost one is always noticed.
	Op
	// Commit records the result of the ops before some position. If one is lost, recovery only replays more ops.
	Commit
	// mark says how far the journal had been synced when it was written.
	mark
	// seal ends a batch, in a cluster.
	seal
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// padding is the gap to leave at fileOffset when its block has no room for another fragment.
func padding(fileOffset int64) int64 {
	if left := blockSize - fileOffset%blockSize; left <= headerSize {
		return left
	}
	return 0
}

// framedSize returns an upper bound on the space that a payload of n bytes takes in the files.
func framedSize(n int) int64 {
	return int64(n + (n/blockCapacity+3)*headerSize)
}

func checksum(id ID, fileOffset int64, body []byte) uint32 {
	return crc32.Update(uint32(id)^uint32(fileOffset)^uint32(fileOffset>>32)*0x9e3779b1, castagnoli, body)
}

// appendRecord frames payload onto buf, whose end lies at fileOffset. It also returns the payload's range.
func appendRecord(buf []byte, fileOffset int64, epoch Epoch, kind Kind, payload []byte) ([]byte, Range) {
	pad := padding(fileOffset)
	buf, fileOffset = append(buf, make([]byte, pad)...), fileOffset+pad
	stored := Range{
		Addr: Addr{Epoch: epoch, Offset: address.FromFileOffset(fileOffset + headerSize)}, Len: int64(len(payload)),
	}

	for flags := byte(kind) | flagFirst; flags&flagLast == 0; flags &^= flagFirst {
		n := min(len(payload), int(blockCapacity-fileOffset%blockSize))
		if n == len(payload) {
			flags |= flagLast
		}
		start := len(buf)
		buf = binary.LittleEndian.AppendUint32(buf, 0)
		buf = binary.LittleEndian.AppendUint32(buf, epoch.Number())
		buf = binary.LittleEndian.AppendUint16(buf, uint16(n))
		buf = append(buf, flags, frameVersion)
		buf = append(buf, payload[:n]...)
		binary.LittleEndian.PutUint32(buf[start:], checksum(epoch.ID(), fileOffset, buf[start+4:]))
		payload, fileOffset = payload[n:], fileOffset+int64(headerSize+n)
	}
	return buf, stored
}

// fragment is a header and its payload, not yet verified.
type fragment []byte

// cutFragment returns the fragment at the start of rest, or nil if its length is impossible.
func cutFragment(rest []byte) fragment {
	if len(rest) <= headerSize {
		return nil
	}
	size := headerSize + int(binary.LittleEndian.Uint16(rest[8:]))
	if size == headerSize || size > len(rest) {
		return nil
	}
	return rest[:size]
}

func (f fragment) epoch(id ID) Epoch { return address.MakeEpoch(id, binary.LittleEndian.Uint32(f[4:])) }
func (f fragment) kind() Kind        { return Kind(f[10] & kindMask) }
func (f fragment) first() bool       { return f[10]&flagFirst != 0 }
func (f fragment) last() bool        { return f[10]&flagLast != 0 }
func (f fragment) version() uint64   { return uint64(f[versionOffset]) }
func (f fragment) payload() []byte   { return f[headerSize:] }

func (f fragment) intact(id ID, fileOffset int64) bool {
	return binary.LittleEndian.Uint32(f) == checksum(id, fileOffset, f[4:])
}

// nextIntact returns the first fragment that verifies in rest, and its offset in rest, which is the remainder of a
// block and lies at fileOffset. Since a damaged length cannot be followed, it tries every later offset at which a
// header would have the right version.
func nextIntact(id ID, rest []byte, fileOffset int64) (fragment, int) {
	for at := 0; len(rest)-at > headerSize; {
		if f := cutFragment(rest[at:]); f != nil && f.intact(id, fileOffset+int64(at)) {
			return f, at
		}
		skipped := bytes.IndexByte(rest[at+1+versionOffset:], frameVersion)
		if skipped < 0 {
			break
		}
		at += 1 + skipped
	}
	return nil, 0
}
