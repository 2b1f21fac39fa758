package engine

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// comparison is one diff or merge. It pins the states that it compares, and bounds its memory.
type comparison struct {
	compare.Host
	e      *Engine
	ctx    context.Context
	done   func()
	budget compare.Budget
	pins   []*entry
}

func (e *Engine) beginComparison(ctx context.Context) (c *comparison, err error) {
	c = &comparison{e: e, budget: compare.Budget{Limit: e.opts.comparisonBytes, Large: e.largeComparisons}}
	c.Host = compare.Host{Trees: e.trees, Spend: c.spend}
	c.ctx, c.done, err = e.life.BeginCall(ctx)
	return c, err
}

func (c *comparison) spend(bytes int64) error {
	err := c.budget.Spend(c.ctx, bytes)
	if errors.Is(err, ErrTooLarge) {
		return err
	}
	return c.e.life.Check(c.ctx) // This also says why a wait for memory has ended.
}

func (c *comparison) end() {
	for _, pinned := range c.pins {
		c.e.dropNameless(pinned)
	}
	c.budget.Release()
	c.done()
}

// pinnedState is a state to compare, with its catalog entry from the moment at which it was pinned.
type pinnedState struct {
	*compare.State
	info *record.Entry
}

// pin returns the state of a frozen copy of an entry.
func (c *comparison) pin(d *entry) (pinnedState, error) { return c.pinState(d, false) }

// pinState pins an entry's tree. With live set, the state reads the entry itself, and only its Root is frozen.
func (c *comparison) pinState(d *entry, live bool) (pinnedState, error) {
	if err := d.awaitGrace(c.ctx); err != nil {
		return pinnedState{}, err
	}
	var pinned *entry
	var info *record.Entry
	var root tree.Ref
	err := c.e.warming(func(bool) (err error) {
		c.e.mu.Lock()
		defer c.e.mu.Unlock()
		if err := d.ready(); err != nil {
			return err
		}
		if d.removed {
			return errRemoved
		}
		pinned, err = c.e.pin(d, !live)
		if err != nil {
			return err
		}
		c.pins = append(c.pins, pinned)
		info, root = d.info.Load(), pinned.tree.Freeze()
		return nil
	})
	if err != nil {
		return pinnedState{}, err
	}
	if live {
		return pinnedState{c.stateOf(d, root), info}, nil
	}
	return pinnedState{c.stateOf(pinned, root), info}, nil
}

// stateOf returns a state that reads an entry as a session would, and so imports from its linked bucket.
func (c *comparison) stateOf(d *entry, root tree.Ref) *compare.State {
	s, info := c.e.transientSession(c.ctx, d, nil), d.info.Load()
	s.readOnly, s.frozen = true, true
	state := &compare.State{
		Root: root, Link: info.GetLinkedTo(), AsOf: info.GetAsOf(), Data: c.e.store.Reader(store.WaitForBucket),
		Read: func(read func(filesys.View) error) error { return s.readTree(c.ctx, read) },
		ReadFile: func(ino Ino, p []byte, offset int64) error {
			_, err := (&File{s: s, ino: ino, ended: c.ctx}).ReadAt(p, offset)
			return err
		},
	}
	if v := d.loader.Load(); v != nil {
		state.History = v.origin.History().Read
	}
	return state
}

// inMemory returns the state of a tree that is in no entry. Its nodes and its data must be new, or those of pinned
// trees.
func (c *comparison) inMemory(root tree.Ref) *compare.State {
	return c.Frozen(root, c.e.store.Reader(store.WaitForBucket))
}
