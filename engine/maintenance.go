package engine

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// GCOptions adjust GC.
type GCOptions struct {
	// Grace, if set, replaces Options.Grace for this call. Zero also purges every deleted disk and checkpoint.
	Grace *time.Duration
}

// Collected is the outcome of a GC, in bytes of the bucket. Rewritten is the new packs that replaced sparse ones, and
// Deleted is what has gone. Waiting is no longer used, and is deleted once its grace period is over.
type Collected = store.Collected

// GC flushes, then gives back all the space that it can, in the bucket and in the journal. Writers go
// on meanwhile. A lighter cleaning happens by itself.
func (a *Access) GC(ctx context.Context, opts GCOptions) (_ Collected, err error) {
	defer a.audit(&err, "gc", "")
	if err := a.require(ctx, mayAdminister); err != nil {
		return Collected{}, err
	}
	e := a.e
	ctx, done, err := e.life.BeginCall(ctx)
	if err != nil {
		return Collected{}, err
	}
	defer done()
	collected, err := e.collect(ctx, opts.Grace)
	return collected, cmp.Or(e.life.Check(ctx), err)
}

func (e *Engine) collect(ctx context.Context, grace *time.Duration) (Collected, error) {
	if e.opts.ReadOnly {
		return Collected{}, store.ErrReadOnlyServer
	}
	if grace != nil && *grace <= 0 {
		if err := e.purgeDeletedBefore(math.MaxInt64, "garbage is being collected with no grace period"); err != nil {
			return Collected{}, err
		}
	}
	if err := e.tidyLinks(ctx); err != nil {
		return Collected{}, err
	}
	return e.store.Collect(ctx, grace)
}

// Flush returns once the tenant's bucket has every write that returned before the call. That happens by
// itself within seconds. It fails with ErrDamaged if it had to leave damaged data out.
func (a *Access) Flush(ctx context.Context) (err error) {
	defer a.auditRead(&err, "flush", "")
	if err := a.require(ctx, mayWrite); err != nil {
		return err
	}
	err = a.e.store.Flush(ctx, a.account.Bucket)
	if ended := a.e.life.Check(ctx); ended != nil {
		return ended
	}
	_, inOwnBucket := errors.AsType[store.TenantBucketError](err)
	if err != nil && !inOwnBucket && !a.Admin() && !a.e.opts.ReadOnly {
		return errs.New(ErrBucket, "the flush failed, and the server's operator can see why")
	}
	return err
}
