package wire

import (
	"math/bits"
	"sync"
)

// buffers holds those of each power of two, up to MaxPayload.
var buffers [21]sync.Pool

// Borrow returns a buffer of n bytes, at most MaxPayload, with anything in it.
func Borrow(n int) []byte {
	if n == 0 {
		return nil
	}
	class := bits.Len(uint(n - 1))
	if b, ok := buffers[class].Get().(*[]byte); ok {
		return (*b)[:n]
	}
	return make([]byte, n, 1<<class)
}

// Return takes back what Borrow lent.
func Return(b []byte) {
	if cap(b) > 0 {
		buffers[bits.Len(uint(cap(b)-1))].Put(&b)
	}
}
