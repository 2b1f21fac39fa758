package engine

import (
	"context"

	"github.com/dustin/go-humanize"

	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// comparison is one diff or merge: the states that it has been lent, and the memory that it has taken.
type comparison struct {
	compare.Host
	e    *Engine
	ctx  context.Context
	done func()

	pins  []*entry
	spent int64
	large bool // it has the turn of those
}

// One comparison at a time may take more than smallComparison, up to a quarter of the memory budget.
const smallComparison = 2 << 20

func (e *Engine) beginComparison(ctx context.Context) (c *comparison, err error) {
	c = &comparison{e: e}
	c.Host = compare.Host{Trees: e.trees, Spend: c.spend}
	c.ctx, c.done, err = e.life.BeginCall(ctx)
	return c, err
}

func (c *comparison) spend(bytes int64) error {
	if c.spent += bytes; c.spent > c.e.opts.comparisonBytes {
		return errs.New(ErrTooLarge, "that is more changes than fit in a quarter of the server's memory budget, %s",
			humanize.IBytes(uint64(c.e.opts.comparisonBytes)))
	} else if c.spent > smallComparison && !c.large {
		c.large = c.e.comparing.Acquire(c.ctx, 1) == nil
	}
	return c.e.life.Check(c.ctx)
}

func (c *comparison) end() {
	for _, pinned := range c.pins {
		c.e.dropNameless(pinned)
	}
	if c.large {
		c.e.comparing.Release(1)
	}
	c.done()
}

// lent is an entry's state at one moment.
type lent struct {
	*compare.State
	info *record.Entry
}

// pin lends a frozen copy of an entry.
func (c *comparison) pin(d *entry) (lent, error) { return c.lend(d, false) }

// lend with live set reads the disk itself, and pins it only to keep its Root.
func (c *comparison) lend(d *entry, live bool) (l lent, err error) {
	e, s := c.e, &Files{e: c.e, d: d, guest: true, readOnly: true, frozen: true, ended: c.ctx}
	if err := d.awaitGrace(c.ctx); err != nil {
		return l, err
	}
	var root tree.Ref
	if err := e.warming(func(bool) error {
		e.mu.Lock()
		defer e.mu.Unlock()
		if err := d.ready(); err != nil {
			return err
		} else if d.removed {
			return errRemoved
		}
		pinned, err := e.pin(d, !live)
		if err != nil {
			return err
		} else if c.pins, l.info, root = append(c.pins, pinned), d.info.Load(), pinned.tree.Freeze(); !live {
			s.d = pinned
		}
		return nil
	}); err != nil {
		return l, err
	}
	l.State = &compare.State{
		Root: root, Link: s.d.info.Load().GetLinkedTo(), AsOf: s.d.info.Load().GetAsOf(), Data: e.store.Reader(store.WaitForBucket),
		Read: func(read func(filesys.View) error) error {
			_, err := readUnconfirmed(c.ctx, s, func(v filesys.View) (any, error) { return nil, read(v) })
			return err
		},
		ReadFile: func(ino Ino, p []byte, offset int64) error {
			_, err := (&File{s: s, ino: ino, ended: c.ctx}).ReadAt(p, offset)
			return err
		},
	}
	if v := s.d.visitor.Load(); v != nil {
		l.History = v.origin.Past().Read
	}
	return l, nil
}
