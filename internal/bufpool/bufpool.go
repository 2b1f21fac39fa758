// Package bufpool recycles byte buffers, in sizes that are powers of two.
package bufpool

import (
	"math/bits"
	"sync"
	"unsafe"
)

// Pool is a set of free buffers. Its zero value is ready to use, and it is safe for concurrent use.
type Pool struct {
	// Headroom is added to the size of every buffer. With it, a header and a power of two of data fit in a buffer
	// that is not twice as large as they are. It must not change once the pool is in use.
	Headroom int

	// Element i holds buffers with room for 1<<i bytes of data. Each is kept as a pointer to its first byte, because
	// putting a slice in a sync.Pool allocates.
	classes [bits.UintSize]sync.Pool
}

// Get returns a buffer of Headroom+n bytes, or nil if that is zero. The buffer holds whatever its last user left.
func (p *Pool) Get(n int) []byte {
	if p.Headroom+n == 0 {
		return nil
	}
	class := classOf(n)
	capacity := p.Headroom + 1<<class
	if first, ok := p.classes[class].Get().(*byte); ok {
		return unsafe.Slice(first, capacity)[:p.Headroom+n]
	}
	return make([]byte, p.Headroom+n, capacity)
}

// Put takes back a buffer that Get returned, which the caller must not use again.
// It ignores a buffer whose capacity is not one that Get gives.
func (p *Pool) Put(b []byte) {
	class := classOf(cap(b) - p.Headroom)
	if cap(b) == p.Headroom+1<<class {
		p.classes[class].Put(unsafe.SliceData(b))
	}
}

// RoundUp returns how many bytes of data fit in the buffer that Get returns for n.
func RoundUp(n int) int { return 1 << classOf(n) }

func classOf(n int) int { return bits.Len(uint(max(n, 1) - 1)) }

var shared Pool

// Get returns a buffer of n bytes from a pool that the whole process shares.
func Get(n int) []byte { return shared.Get(n) }

// Put takes back a buffer that Get returned.
func Put(b []byte) { shared.Put(b) }

// Grow returns a buffer with the content of b, and with room to append n bytes. If that is not b, it takes b back.
func Grow(b []byte, n int) []byte {
	if cap(b)-len(b) >= n {
		return b
	}
	larger := append(Get(len(b) + n)[:0], b...)
	Put(b)
	return larger
}

// OfSize lends shared buffers of one size. It is an httputil.BufferPool.
type OfSize int

// Get returns a buffer.
func (size OfSize) Get() []byte { return Get(int(size)) }

// Put takes back a buffer.
func (OfSize) Put(b []byte) { Put(b) }
