package engine

import (
	"errors"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// A start never waits for a tenant's own bucket, which may be down. Where replay would need a node from
// there, the entry keeps its edits instead, and commits store them beside its tree. They are applied
// in the background, or when somebody first needs the tree.

// deferredError is for an entry whose tree is not up to date. warming puts that right.
type deferredError struct{ d *entry }

func (deferredError) Error() string { return ErrCold.Error() }
func (deferredError) Unwrap() error { return ErrCold }

// ready fails unless the tree may be used. It needs entry.mu or Engine.mu.
func (d *entry) ready() error {
	if len(d.deferred) > 0 {
		return deferredError{d}
	}
	return nil
}

// mayDefer reports whether an edit that could not be prepared is one to keep for later.
func (d *entry) mayDefer(err error) bool {
	cold, isCold := errors.AsType[tree.Cold](err)
	return isCold && d.account.e.store.HasTenantBucket(cold.Node.Account.Home()) || errors.Is(err, deferredError{d})
}

func (d *entry) deferEdit(edit *record.Edit) {
	d.deferred = append(d.deferred, edit.GetBatch())
	d.noteEdit(edit)
	if edit.GetTotals() != nil {
		d.totals = decodeTotals(edit.GetTotals())
	}
}

// applyDeferred needs no record, since it changes nothing that anyone can see.
func (e *Engine) applyDeferred(d *entry) error {
	for more := true; more; {
		err := e.warming(func(bool) error {
			d.mu.Lock()
			defer d.mu.Unlock()
			e.mu.Lock()
			defer e.mu.Unlock()
			if more = len(d.deferred) > 0 && !d.removed; !more {
				return nil
			}
			e.catalog.markChanged(d.id())
			batch := tree.Batch(d.deferred[0])
			if err := d.tree.Prepare(batch); err != nil {
				return err
			}
			d.tree.Apply(batch)
			d.deferred = slices.Clip(d.deferred[1:])
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
