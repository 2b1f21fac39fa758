package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// This file does, a share at a time between commits, the counting that commits put off.

func (e *Engine) updateIndex(share func() (index.Progress, error)) (index.Progress, error) {
	e.commitMu.Lock()
	defer e.commitMu.Unlock()
	return share()
}

// drainLocal releases what was deleted, as far as it can without the bucket, until a commit is due.
func (e *Engine) drainLocal() error {
	for {
		progress, err := e.updateIndex(func() (index.Progress, error) { return e.index.Drain(e.trees, e.homeIsDown) })
		if err != nil || !progress.Moved || e.commitsDue() > 0 || e.closing.Err() != nil {
			return err
		}
	}
}

// finishCounting counts what a take-over or a rebuild left, and releases all that was deleted, except
// in tenants' buckets that are down.
func (e *Engine) finishCounting(ctx context.Context) error {
	// A node that is being deleted, and cannot be read, only leaves its children counted for ever.
	nodes := excusing{e.trees, map[journal.Range]bool{}}
	err := e.untilDone(ctx, func() (index.Progress, error) { return e.index.Drain(nodes, e.homeIsDown) }, func(node journal.Range) error {
		if e.homeIsDown(node.Account.Home()) {
			return nil
		}
		err := e.trees.Fetch(node)
		if errors.Is(err, ErrDamaged) && e.group != nil { // a leader that was ahead of this index has cleaned it away
			_, err = e.updateIndex(func() (index.Progress, error) { return index.Progress{}, e.index.Reset() })
			return cmp.Or(err, errRecount)
		} else if errors.Is(err, ErrDamaged) {
			nodes.lost[node] = true
			e.opts.Log.Error("references held by a damaged tree node are not released", "error", err)
		} else if !e.homeIsDown(node.Account.Home()) {
			return err
		}
		return nil
	})
	if err != nil && !errors.Is(err, errRecount) {
		return err
	}
	if err = e.countDownTo(ctx, journal.Addr{}); errors.Is(err, ErrDamaged) {
		return fmt.Errorf("nothing is cleaned until a disk's damaged map is restored or deleted, and check names it: %w", err)
	}
	return err
}

var errRecount = errors.New("the index must be counted again")

func (e *Engine) countDownTo(ctx context.Context, addr journal.Addr) error {
	return e.untilDone(ctx, func() (index.Progress, error) { return e.index.Count(e.trees, addr) }, e.trees.Fetch)
}

// untilDone repeats a share of work, and between shares fetches the nodes that it waits for.
func (e *Engine) untilDone(ctx context.Context, share func() (index.Progress, error), fetch func(journal.Range) error) error {
	for ctx.Err() == nil {
		progress, err := e.updateIndex(share)
		if err != nil || !progress.Moved && len(progress.Cold) == 0 {
			return err
		}
		e.activity.Add(1) // so that the caches it fills are let go of afterwards
		for _, node := range progress.Cold {
			if err := fetch(node); err != nil {
				return err
			}
		}
	}
	return context.Cause(ctx)
}

// excusing is the trees, but takes the lost nodes to refer to nothing.
type excusing struct {
	*tree.Store
	lost map[journal.Range]bool
}

func (x excusing) Refs(node journal.Range, wait bool, child, data func(journal.Range)) error {
	if x.lost[node] {
		return nil
	}
	return x.Store.Refs(node, wait, child, data)
}
