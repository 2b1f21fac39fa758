package compare

import (
	"context"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/internal/errs"
)

// smallComparison is how much memory a comparison may take without waiting for others.
const smallComparison = 2 << 20

// Budget bounds the memory of one diff or merge. It is for one goroutine.
type Budget struct {
	// Limit is the most that the comparison may take, in bytes.
	Limit int64
	// Large admits one comparison at a time that takes more than smallComparison.
	Large *semaphore.Weighted

	spent      int64
	holdsLarge bool
}

// Spend accounts for memory as Host.Spend does. It waits for Large when the comparison outgrows a small one.
func (b *Budget) Spend(ctx context.Context, bytes int64) error {
	b.spent += bytes
	if b.spent > b.Limit {
		return errs.New(errs.ErrTooLarge,
			"that is more changes than fit in %s, a quarter of the server's memory budget; restart the server "+
				"with a larger --memory, or go through earlier checkpoints in smaller steps",
			humanize.IBytes(uint64(b.Limit)))
	}
	if b.spent <= smallComparison || b.holdsLarge {
		return nil
	}
	if b.Large.Acquire(ctx, 1) != nil {
		return context.Cause(ctx)
	}
	b.holdsLarge = true
	return nil
}

// Release ends the comparison.
func (b *Budget) Release() {
	if b.holdsLarge {
		b.Large.Release(1)
	}
	b.spent, b.holdsLarge = 0, false
}
