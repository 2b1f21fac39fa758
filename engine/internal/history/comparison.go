package history

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/links"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// comparison is one diff or merge. It pins the states that it compares, and bounds its memory.
type comparison struct {
	compare.Host
	history *History
	ctx     context.Context
	done    func()
	budget  compare.Budget
	pins    []*volume.Volume
}

func (h *History) beginComparison(ctx context.Context) (c *comparison, err error) {
	c = &comparison{history: h, budget: compare.Budget{Limit: h.ComparisonBytes, Large: h.largeComparisons}}
	c.Host = compare.Host{Trees: h.Store.Trees(), Spend: c.spend, Advisor: h.Advisor}
	c.ctx, c.done, err = h.life.BeginCall(ctx)
	return c, err
}

func (c *comparison) spend(bytes int64) error {
	err := c.budget.Spend(c.ctx, bytes)
	if errors.Is(err, errs.ErrTooLarge) {
		return err
	}
	return c.history.life.Check(c.ctx) // This also says why a wait for memory has ended.
}

func (c *comparison) end() {
	for _, pinned := range c.pins {
		c.history.Catalog.Unpin(pinned)
	}
	c.budget.Release()
	c.done()
}

// pinnedState is a state to compare, with its catalog record from the moment at which it was pinned.
type pinnedState struct {
	*compare.State
	info *record.Entry
}

// pin returns the state of a frozen copy of an entry.
func (c *comparison) pin(e *catalog.Entry) (pinnedState, error) { return c.pinState(e, false) }

// pinState pins an entry's tree. With live set, the state reads the entry itself, and only its Root is frozen.
func (c *comparison) pinState(e *catalog.Entry, live bool) (pinnedState, error) {
	if err := e.AwaitReplays(c.ctx); err != nil {
		return pinnedState{}, err
	}
	if err := e.Leases.Drain(c.ctx); err != nil {
		return pinnedState{}, err
	}
	pinned, err := c.history.pinTreeOf(e, !live)
	if err != nil {
		return pinnedState{}, err
	}
	c.pins = append(c.pins, pinned.Copy)
	if live {
		return pinnedState{c.stateOf(e.Volume, pinned.Root), pinned.Info}, nil
	}
	return pinnedState{c.stateOf(pinned.Copy, pinned.Root), pinned.Info}, nil
}

// pinTreeOf is catalog.PinTree, but waits for whatever the tree lacks.
func (h *History) pinTreeOf(e *catalog.Entry, keepLink bool) (pinned catalog.PinnedTree, err error) {
	err = h.Catalog.Volumes.RetryCold(func(bool) (err error) {
		pinned, err = h.Catalog.PinTree(e, keepLink)
		return err
	})
	return pinned, err
}

// stateOf returns a state that reads a volume as a session would, and so imports from its linked bucket.
func (c *comparison) stateOf(v *volume.Volume, root tree.Ref) *compare.State {
	reader, info := v.Reader(c.ctx), v.Info()
	state := &compare.State{
		Root: root, Link: info.GetLinkedTo(), AsOf: info.GetAsOf(),
		Data: c.history.Store.Reader(store.WaitForBucket), Read: reader.ReadTree, ReadFile: reader.ReadFileAt,
	}
	if view := links.ViewOf(v); view != nil {
		state.History = view.ReadHistory
	}
	return state
}

// inMemory returns the state of a tree that is in no entry. Its nodes and its data must be new, or those of pinned
// trees.
func (c *comparison) inMemory(root tree.Ref) *compare.State {
	return c.Frozen(root, c.history.Store.Reader(store.WaitForBucket))
}
