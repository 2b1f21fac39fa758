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

const (
	writeBackInterval = time.Second
	// pruneInterval is longer, since pruning reads all of a link's past.
	pruneInterval = 30 * time.Second
	// lastWriteBackTime is what a shutdown spends on changes that are pending.
	lastWriteBackTime = 10 * time.Second
)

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

// wake starts the link's worker, which runs only while it has something to do.
func (o *origin) wake() {
	if !o.wanted.Load() {
		o.wanted.Store(true)
	}
	if !o.working.Load() && o.e.linkWorkersEnabled.Load() && o.working.CompareAndSwap(false, true) {
		o.Go(o.work)
	}
}

func (o *origin) work() {
	var pruned time.Time
	for busy, failing := true, false; busy || o.wanted.Load(); {
		select {
		case <-time.After(writeBackInterval):
		case <-o.Ended().Done():
			return
		}
		o.wanted.Store(false)
		pending, err := o.WriteBack()
		if err == nil && time.Since(pruned) >= pruneInterval {
			pruned, err = time.Now(), o.tidy(o.Ended())
		}
		busy, err = pending || o.IsUntidy() && o.deletedDisk.Load() == nil, errors.Join(err, o.Fault())
		if err != nil && !failing && !store.IsEnding(err) && o.Ended().Err() == nil {
			o.e.opts.Log.Error("a linked bucket is failing, and will be tried again", "bucket", o.past.info.Load().GetName(), "error", err)
		}
		failing = err != nil
	}
	if o.working.Store(false); o.wanted.Load() {
		o.wake()
	}
}

// tidy drops what no state needs of the link's past, or the link itself once nothing shows its bucket.
func (o *origin) tidy(ctx context.Context) error {
	e := o.e
	e.mu.Lock()
	if o.deletedDisk.Load() != nil { // The disk may need any of the past once it is restored.
		e.mu.Unlock()
		return nil
	}
	if ticks, _ := o.Ticks(); len(ticks) > 0 || o.disk.Load() != nil {
		e.mu.Unlock()
		return o.Prune(ctx)
	}
	defer e.mu.Unlock()
	if err := e.life.Check(ctx); err != nil || o.past.removed {
		return err
	}
	op := &record.Op{Removes: []uint64{o.past.id()}}
	if _, err := e.store.AppendOp(op, journal.Freeing); err != nil {
		return err
	}
	return e.catalog.apply(op)
}

func (e *Engine) tidyLinks(ctx context.Context) (err error) {
	for _, o := range e.allOrigins() {
		err = errors.Join(err, o.tidy(ctx))
	}
	return err
}

// lastWriteBack is the start of Close. In a cluster, the next leader does it.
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
			v := d.visitor.Load()
			err := v.origin.Flush(ctx)
			if s, unknown := v.Status(); err != nil && (s.Pending > 0 || unknown != nil) {
				failures[i] = errs.New(ErrBucket, "%d changes are pending for the linked bucket of disk %q; they are kept, and sent after the next start: %w",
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
