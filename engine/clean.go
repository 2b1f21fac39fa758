package engine

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/packs"
)

// cleanRetryPause is long, since cleaning is never urgent and may read a lot before it fails.
const cleanRetryPause = 30 * time.Second

// cleaner lets one cleaning or check run at a time.
type cleaner struct {
	turn    *semaphore.Weighted
	wanted  chan struct{}
	failure atomic.Pointer[error] // the last one's in the background
}

func (c *cleaner) init() {
	c.turn, c.wanted = semaphore.NewWeighted(1), make(chan struct{}, 1)
	c.failure.Store(new(error))
}

// GCOptions adjust GC.
type GCOptions struct {
	// Grace, if set, replaces Options.Grace for this call. Zero also purges every deleted disk and checkpoint.
	Grace *time.Duration
}

// Collected is the outcome of a GC, in bytes of the bucket.
type Collected struct {
	// Rewritten is the new packs that replaced sparse ones.
	Rewritten int64
	Deleted   int64
	// Waiting is no longer used, and is deleted once its grace period is over.
	Waiting int64
}

// GC flushes, then gives back all the space that it can, in the bucket and in the journal. Writers go
// on meanwhile. A lighter cleaning happens by itself.
func (a *Access) GC(ctx context.Context, opts GCOptions) (_ Collected, err error) {
	defer a.audit(&err, "gc", "")
	if err := a.require(ctx, mayAdminister); err != nil {
		return Collected{}, err
	}
	e := a.e
	ctx, done, err := e.beginLongCall(ctx)
	if err != nil {
		return Collected{}, err
	}
	defer done()
	if e.opts.ReadOnly {
		return Collected{}, errReadOnlyEngine
	} else if err := e.cleaner.turn.Acquire(ctx, 1); err != nil {
		return Collected{}, e.usable(ctx)
	}
	defer e.cleaner.turn.Release(1)
	if opts.Grace != nil && *opts.Grace <= 0 {
		if err := e.purgeDeletedBefore(math.MaxInt64, "garbage is being collected with no grace period"); err != nil {
			return Collected{}, err
		}
	}
	if err := e.tidyLinks(ctx); err != nil {
		return Collected{}, cmp.Or(e.usable(ctx), err)
	}
	collected, err := e.clean(ctx, packs.Thorough, *cmp.Or(opts.Grace, &e.opts.Grace))
	if err == nil {
		e.fitHost(false)
		e.noteCleaning(nil)
	}
	return collected, cmp.Or(e.usable(ctx), err)
}

// clean needs the cleaner's turn. It stops at the first failure, before it has deleted anything more.
func (e *Engine) clean(ctx context.Context, effort packs.Effort, grace time.Duration) (c Collected, err error) {
	if err := e.sweep(true); err != nil {
		return c, err
	} else if effort != packs.Routine {
		if err := e.commit(); err != nil {
			return c, err
		}
	}
	if err := e.finishCounting(ctx); err != nil {
		return c, err
	} else if err := e.packs.FindLeftovers(ctx, effort == packs.Thorough); err != nil {
		return c, err
	}
	deleteGarbage := func() error {
		deleted, err := e.packs.DeleteGarbage(ctx, grace)
		c.Deleted, c.Waiting = c.Deleted+deleted, e.packs.GarbageBytes()
		return err
	}
	if effort != packs.Routine || e.packs.WorthCleaning(e.flusher.state().live) {
		if c.Rewritten, err = e.repack(ctx, effort, deleteGarbage); err != nil {
			return c, err
		}
	}
	if err = deleteGarbage(); err == nil && effort != packs.Pressed {
		err = e.cleanHomes(ctx, effort, grace, &c)
	}
	return c, err
}

func (e *Engine) repack(ctx context.Context, effort packs.Effort, deleteGarbage func() error) (written int64, err error) {
	cleanBy := func(commit *index.Snapshot) error {
		n, err := e.packs.Clean(ctx, commit, effort, func() error {
			e.activity.Add(1)
			if e.inFolder() { // the next step may need the room
				return deleteGarbage()
			}
			return nil
		})
		written += n
		return errors.Join(err, commit.Close())
	}
	commit, err := e.flush(ctx)
	if e.folderIsFull(err) {
		err = e.inFlushTurn(ctx, func() (err error) {
			if err = e.cleanAheadOfFlush(cleanBy); err == nil || e.folderIsFull(err) {
				commit, err = e.upload(ctx)
			}
			return err
		})
	}
	if err == nil {
		err = cleanBy(commit)
	}
	return written, err
}

// cleanAheadOfFlush is for a folder with no room for the flush that would free some. It goes by the last
// commit, which is safe only there: the journal beside it has that commit, and shares its fate.
func (e *Engine) cleanAheadOfFlush(cleanBy func(*index.Snapshot) error) error {
	if free, _ := e.hostFreeBytes(); free < e.dir.ballast.Size/32 { // not even for a manifest
		e.dir.ballast.Spare()
	}
	commit, _, err := e.snapshot()
	if err != nil {
		return err
	}
	return cleanBy(commit)
}

// noteCleaning keeps for Status how a cleaning ended, and logs the first of a run of failures.
func (e *Engine) noteCleaning(err error) {
	if last := e.cleaner.failure.Swap(&err); err != nil && *last == nil && !isEnding(err) && e.closing.Err() == nil {
		e.opts.Log.Error("cleaning failed, and will be retried", "error", err)
	}
}

func (e *Engine) cleanInBackground() {
	for e.await(nil, e.cleaner.wanted) && e.cleaner.turn.Acquire(e.closing, 1) == nil {
		effort := packs.Routine
		if e.folderIsFull(e.flusher.state().failure) {
			effort = packs.Pressed
		}
		_, err := e.clean(e.closing, effort, e.opts.Grace)
		e.cleaner.turn.Release(1)
		e.noteCleaning(err)
		if err != nil && !e.folderIsFull(err) {
			e.await(time.After(cleanRetryPause), nil)
		}
	}
}
