package nbd

import (
	"context"
	"math/bits"
	"sync"

	"golang.org/x/sync/semaphore"
)

// bufferPool lends large buffers within one budget.
type bufferPool struct {
	budget *semaphore.Weighted
	bySize [bits.UintSize]sync.Pool // by power of two
}

// borrow runs use with a buffer of n bytes, waiting for room if need be.
func (p *bufferPool) borrow(ctx context.Context, n int, use func([]byte) error) error {
	class := bits.Len(uint(n - 1))
	if err := p.budget.Acquire(ctx, 1<<class); err != nil {
		return err
	}
	defer p.budget.Release(1 << class)
	buf, _ := p.bySize[class].Get().(*[]byte)
	if buf == nil {
		buf = new(make([]byte, 1<<class))
	}
	defer p.bySize[class].Put(buf)
	return use((*buf)[:n])
}
