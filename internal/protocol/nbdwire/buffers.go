package nbdwire

import (
	"context"
	"math/bits"
	"sync"

	"golang.org/x/sync/semaphore"
)

// BufferPool lends large buffers within one budget.
type BufferPool struct {
	budget *semaphore.Weighted
	size   int64                    // the budget's; a larger buffer takes all of it
	bySize [bits.UintSize]sync.Pool // by power of two
}

// NewBufferPool takes that budget, in bytes.
func NewBufferPool(size int64) *BufferPool {
	return &BufferPool{budget: semaphore.NewWeighted(size), size: size}
}

// Lend returns a buffer of n bytes, waiting for room if need be.
func (p *BufferPool) Lend(ctx context.Context, n int) (_ []byte, giveBack func(), err error) {
	class := bits.Len(uint(max(n, 1) - 1))
	weight := min(1<<class, p.size)
	if err := p.budget.Acquire(ctx, weight); err != nil {
		return nil, nil, err
	}
	buf, _ := p.bySize[class].Get().(*[]byte)
	if buf == nil {
		buf = new(make([]byte, 1<<class))
	}
	return (*buf)[:n], func() {
		p.bySize[class].Put(buf)
		p.budget.Release(weight)
	}, nil
}

// Borrow runs use with a buffer that is lent for that long.
func (p *BufferPool) Borrow(ctx context.Context, n int, use func([]byte) error) error {
	buf, giveBack, err := p.Lend(ctx, n)
	if err != nil {
		return err
	}
	defer giveBack()
	return use(buf)
}
