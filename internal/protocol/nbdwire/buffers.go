package nbdwire

import (
	"context"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/internal/bufpool"
)

// BufferBudget lends buffers, and bounds the bytes that are lent at once.
type BufferBudget struct {
	free *semaphore.Weighted
	size int64
}

// NewBufferBudget returns a budget of size bytes. A buffer that is larger than that takes all of it.
func NewBufferBudget(size int64) *BufferBudget {
	return &BufferBudget{free: semaphore.NewWeighted(size), size: size}
}

// Lend returns a buffer of n bytes, once the budget allows it. The caller must call release when it is done.
func (b *BufferBudget) Lend(ctx context.Context, n int) (_ []byte, release func(), err error) {
	weight := min(int64(bufpool.RoundUp(n)), b.size)
	if err := b.free.Acquire(ctx, weight); err != nil {
		return nil, nil, err
	}
	buf := bufpool.Get(n)
	return buf, func() {
		bufpool.Put(buf)
		b.free.Release(weight)
	}, nil
}

// Borrow calls use with a buffer of n bytes, and releases the buffer when use returns.
func (b *BufferBudget) Borrow(ctx context.Context, n int, use func([]byte) error) error {
	buf, release, err := b.Lend(ctx, n)
	if err != nil {
		return err
	}
	defer release()
	return use(buf)
}
