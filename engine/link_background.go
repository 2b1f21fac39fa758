package engine

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// lastWriteBackTime is how long a shutdown waits for the changes that are pending for linked buckets.
const lastWriteBackTime = 10 * time.Second

func (e *Engine) allOrigins() []*origin {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return slices.Collect(maps.Values(e.catalog.origins))
}

func (e *Engine) startLinks() {
	e.linkWorkersEnabled.Store(true)
	for _, o := range e.allOrigins() {
		o.wake()
	}
}

// wake tells the link's worker that there may be work.
func (o *origin) wake() { o.worker.Wake() }

// MayWork is part of linked.WorkerHost, as are the next three methods.
func (o *origin) MayWork() bool { return o.e.linkWorkersEnabled.Load() }

// KeepsHistory is true while the linked disk is deleted, since it may need any of the history once it is restored.
func (o *origin) KeepsHistory() bool { return o.deletedDisk.Load() != nil }

func (o *origin) ReportFailure(err error) {
	if !store.IsEnding(err) {
		o.e.opts.Log.Error("a linked bucket is failing, and will be tried again",
			"bucket", o.history.info.Load().GetName(), "error", err)
	}
}

func (o *origin) Tidy(ctx context.Context) error {
	e := o.e
	e.mu.Lock()
	if o.KeepsHistory() {
		e.mu.Unlock()
		return nil
	}
	if ticks, _ := o.Ticks(); len(ticks) > 0 || o.disk.Load() != nil {
		e.mu.Unlock()
		return o.Prune(ctx)
	}
	defer e.mu.Unlock()
	if err := e.life.Check(ctx); err != nil || o.history.removed {
		return err
	}
	op := &record.Op{Removes: []uint64{o.history.id()}}
	if _, err := e.store.AppendOp(op, journal.Freeing); err != nil {
		return err
	}
	return e.catalog.apply(op)
}

func (e *Engine) tidyLinks(ctx context.Context) (err error) {
	for _, o := range e.allOrigins() {
		err = errors.Join(err, o.Tidy(ctx))
	}
	return err
}

// lastWriteBack sends the pending changes of every linked disk, as the first step of Close. In a cluster that is
// left to the next leader.
func (e *Engine) lastWriteBack() error {
	if !e.linkWorkersEnabled.Load() || e.store.InCluster() {
		return nil
	}
	ctx, cancel := context.WithTimeout(e.life, lastWriteBackTime)
	defer cancel()
	var flushes sync.WaitGroup
	disks := e.linkedDisks(true)
	failures := make([]error, len(disks))
	for i, d := range disks {
		flushes.Go(func() {
			v := d.loader.Load()
			err := v.origin.Flush(ctx)
			if err == nil {
				return
			}
			s, statusErr := v.Status()
			if s.Pending > 0 || statusErr != nil {
				failures[i] = errs.New(ErrBucket, "%d changes are pending for the linked bucket of disk %q; "+
					"they are kept, and sent after the next start: %w",
					s.Pending, d.info.Load().GetName(), err)
			}
		})
	}
	flushes.Wait()
	return errors.Join(failures...)
}

func (e *Engine) closeLinks() {
	for _, o := range e.allOrigins() {
		o.Close()
	}
	if e.links != nil { // A start may fail before the catalog is loaded.
		e.links.Close()
	}
}
