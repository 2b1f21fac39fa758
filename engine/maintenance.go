package engine

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/check"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

type (
	// Collected is the outcome of a GC, in bytes of the bucket. Rewritten is the new packs that replaced sparse ones,
	// and Deleted is what has gone. Waiting is no longer used, and is deleted once its grace period is over.
	Collected = store.Collected
	// CheckOptions can make a check Deep, so that it reads every pack, and can follow its Progress.
	CheckOptions = check.Options
	// Report is what Check found: how many Disks, Checkpoints and sound Bytes there are, and the first thousand faults.
	Report = check.Report
	// Damage is one fault: its Problem, and the Tenant, Ref, Path, Offset and Length that it affects, if those are
	// known.
	Damage = check.Damage
)

// call runs long work, which Close interrupts and waits for. If the work is interrupted, the error says why.
func (e *Engine) call(ctx context.Context, work func(context.Context) error) error {
	life := e.store.Lifetime()
	ctx, done, err := life.BeginCall(ctx)
	if err != nil {
		return err
	}
	defer done()
	err = work(ctx)
	return cmp.Or(life.Check(ctx), err)
}

// GCOptions adjust GC.
type GCOptions struct {
	// Grace, if it is set, replaces Options.Grace for this call. Zero also purges every deleted disk and checkpoint.
	Grace *time.Duration
}

// GC flushes, and then gives back all the space that it can, in the bucket and in the journal. Writers go on meanwhile.
// A lighter cleaning happens by itself.
func (a *Access) GC(ctx context.Context, opts GCOptions) (collected Collected, err error) {
	defer a.audit(&err, "gc", "")
	if err := a.caller.Require(ctx, auth.MayAdminister); err != nil {
		return collected, err
	}
	err = a.engine.call(ctx, func(ctx context.Context) (err error) {
		collected, err = a.engine.collect(ctx, opts.Grace)
		return err
	})
	return collected, err
}

func (e *Engine) collect(ctx context.Context, grace *time.Duration) (Collected, error) {
	if e.opts.ReadOnly {
		return Collected{}, store.ErrReadOnlyServer
	}
	if grace != nil && *grace <= 0 {
		const reason = "garbage is being collected with no grace period"
		if err := e.catalog.PurgeDeletedBefore(math.MaxInt64, reason); err != nil {
			return Collected{}, err
		}
	}
	if err := e.catalog.Links.Tidy(ctx); err != nil {
		return Collected{}, err
	}
	return e.store.Collect(ctx, grace)
}

// Flush returns once the tenant's bucket has every write that returned before the call. That happens by itself within
// seconds. It fails with ErrDamaged if it had to leave damaged data out.
func (a *Access) Flush(ctx context.Context) (err error) {
	defer a.auditRefusal(&err, "flush", "")
	if err := a.caller.Require(ctx, auth.MayWrite); err != nil {
		return err
	}
	e := a.engine
	err = e.store.Flush(ctx, a.caller.Tenant().Bucket)
	if ended := e.store.Lifetime().Check(ctx); ended != nil {
		return ended
	}
	_, inOwnBucket := errors.AsType[store.TenantBucketError](err)
	if err != nil && !inOwnBucket && !a.Admin() && !e.opts.ReadOnly { // The error may name the server's bucket.
		return errs.New(ErrBucket, "the flush failed, and the server's operator can see why")
	}
	return err
}

// Check flushes, verifies that every live byte is stored, recounts every reference, and audits each disk's file system.
// Writers go on meanwhile. Damage is reported, and is not returned as an error.
func (a *Access) Check(ctx context.Context, opts CheckOptions) (report Report, err error) {
	defer a.auditRefusal(&err, "check", "")
	if err := a.caller.Require(ctx, auth.MayAdminister); err != nil {
		return report, err
	}
	err = a.engine.call(ctx, func(ctx context.Context) (err error) {
		report, err = check.Run(ctx, a.engine.store, opts)
		return err
	})
	return report, err
}
