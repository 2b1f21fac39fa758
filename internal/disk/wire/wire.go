// Package wire reads and writes the varints and counted strings that compact formats are made of.
package wire

import (
	"encoding/binary"
	"math"

	"github.com/coppicefs/coppice/internal/errs"
)

// AppendBytes appends b after its length.
func AppendBytes(buf, b []byte) []byte {
	return append(binary.AppendUvarint(buf, uint64(len(b))), b...)
}

// AppendSize appends a number that is not negative.
func AppendSize[T int | int64](buf []byte, n T) []byte { return binary.AppendUvarint(buf, uint64(n)) }

// Reader consumes a buffer. After a fault it returns zeros, so callers check once, with Finish.
type Reader struct {
	rest   []byte
	broken bool
}

// NewReader returns a Reader whose results alias b.
func NewReader(b []byte) Reader { return Reader{rest: b} }

// More reports whether anything is left to read.
func (r *Reader) More() bool { return len(r.rest) > 0 }

// Require marks the input as malformed unless ok, and reports whether it is still sound.
func (r *Reader) Require(ok bool) bool {
	if !ok {
		r.rest, r.broken = nil, true
	}
	return !r.broken
}

// Uint reads an unsigned varint.
func (r *Reader) Uint() uint64 {
	v, n := binary.Uvarint(r.rest)
	if !r.Require(n > 0) {
		return 0
	}
	r.rest = r.rest[n:]
	return v
}

// Int reads a signed varint.
func (r *Reader) Int() int64 {
	v, n := binary.Varint(r.rest)
	if !r.Require(n > 0) {
		return 0
	}
	r.rest = r.rest[n:]
	return v
}

// Size reads an unsigned varint of at most limit.
func (r *Reader) Size(limit int64) int64 {
	v := r.Uint()
	if !r.Require(v <= uint64(limit)) {
		return 0
	}
	return int64(v)
}

// Uint32 reads an unsigned varint that fits 32 bits.
func (r *Reader) Uint32() uint32 { return uint32(r.Size(math.MaxUint32)) }

// Bytes reads what AppendBytes wrote, which may be at most limit bytes.
func (r *Reader) Bytes(limit int64) []byte {
	n := r.Size(limit)
	if !r.Require(n <= int64(len(r.rest))) {
		return nil
	}
	b := r.rest[:n:n]
	r.rest = r.rest[n:]
	return b
}

// Finish reports a fault, or bytes left over, as damage to what.
func (r *Reader) Finish(what string) error {
	if !r.Require(!r.More()) {
		return errs.New(errs.ErrDamaged, "%s is malformed", what)
	}
	return nil
}
