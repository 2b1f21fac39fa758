package engine

import (
	"context"
	"errors"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// lentTree is an entry as package linked uses it.
type lentTree struct{ d *entry }

func (l lentTree) Read(read func(filesys.View) error) error {
	d, e := l.d, l.d.account.e
	return e.warming(func(wait bool) error {
		d.mu.RLock()
		defer d.mu.RUnlock()
		if e.isRemoved(d) {
			return errRemoved
		} else if err := d.ready(); err != nil {
			return err
		}
		return read(e.view(&d.tree, wait))
	})
}

// Edit counts any but an unseen one as another author's, so that a client's replay still meets the state that it
// first met. What is learnt is synced at once, since clients then know its inode numbers.
func (l lentTree) Edit(ctx context.Context, c linked.Change, operate func(*filesys.Txn) error) error {
	d, e := l.d, l.d.account.e
	priority := journal.Adjusting
	if c.Bytes > 0 {
		priority = journal.Ordinary
	}
	if err := l.admit(ctx, c, priority); err != nil {
		return err
	}
	var edit *record.Edit
	err := e.warming(func(wait bool) error {
		return e.outrunningCommits(nil, func() (err error) {
			edit, err = l.editOnce(c.Effect, priority, wait, operate)
			return err
		})
	})
	if err != nil || c.Effect != linked.Learnt || len(edit.GetBatch()) == 0 || l.unrecorded() {
		return err
	}
	return e.store.Sync(d.lastWrite.Load())
}

// unrecorded is true of a tree that no restart will see.
func (l lentTree) unrecorded() bool {
	return l.d.account.e.opts.ReadOnly || l.d.info.Load().GetName() == ""
}

func (l lentTree) admit(ctx context.Context, c linked.Change, priority journal.Priority) error {
	e := l.d.account.e
	if err := e.life.Check(ctx); err != nil {
		return err
	} else if c.Effect != linked.Unseen {
		if err := l.d.awaitGrace(ctx); err != nil {
			return err
		}
	}
	switch {
	case !e.opts.ReadOnly:
		return l.d.account.admit(priority, c.Bytes)
	case c.Bytes > 0:
		return store.ErrReadOnlyServer
	case e.trees.Dirtied() > e.opts.Memory:
		return errs.New(ErrNoSpace, "a read-only server keeps in memory all that it has seen of linked buckets, and has no more room")
	}
	return nil
}

func (l lentTree) editOnce(effect linked.Effect, priority journal.Priority, wait bool, operate func(*filesys.Txn) error) (*record.Edit, error) {
	d, e := l.d, l.d.account.e
	if effect != linked.Unseen {
		if err := d.takeTurn(nil); err != nil {
			return nil, err
		}
		defer d.turn.Unlock()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.ready(); err != nil {
		return nil, err
	}
	t, info := e.newTxn(d, wait), d.info.Load()
	t.Queues, t.BeingWritten = effect == linked.Made, d.beingWritten
	if info.GetDisk() != 0 || info.GetName() == "" {
		t.ImportingCheckpoint = d.id()
	}
	if e.opts.ReadOnly {
		t.Data = unwritable{t.Data}
	}
	if err := operate(t); err != nil {
		return nil, err
	}
	edit := d.finishEdit(t, effect == linked.Unseen)
	if len(edit.GetBatch()) == 0 {
		return edit, nil
	}

	locker := e.mu.RLocker()
	if info.GetDisk() != 0 { // others read a checkpoint's tree without its own lock
		locker = &e.mu
	}
	locker.Lock()
	defer locker.Unlock()
	err := e.storeEdit(t, d, edit, priority, !l.unrecorded())
	if o := e.catalog.origins[d.id()]; o != nil {
		o.clock.Store(linkfs.Clock(d.totals))
	} else if err == nil && effect == linked.Made {
		d.invalidate(edit.GetBatch(), nil)
	}
	return edit, err
}

type unwritable struct{ filesys.Reader }

func (unwritable) Put([]byte) (journal.Range, error) { return journal.Range{}, store.ErrReadOnlyServer }

// beingWritten takes every inode to be, while a client has yet to say which files it has open. It needs entry.mu.
func (d *entry) beingWritten(ino Ino) bool {
	return slices.ContainsFunc(d.open[ino], (*File).Writable) || len(d.leases.away) > 0
}

func (l lentTree) Freeze() (_ linked.Tree, release func(), err error) {
	e := l.d.account.e
	e.mu.Lock()
	defer e.mu.Unlock()
	if l.d.removed {
		return nil, nil, errRemoved
	}
	pinned, err := e.pin(l.d, false)
	return lentTree{pinned}, func() { e.dropNameless(pinned) }, err
}

func (l lentTree) LastInode() Ino {
	l.d.mu.RLock()
	defer l.d.mu.RUnlock()
	return l.d.totals.NextIno - 1
}

// visiting is warming for an operation of a session. If the session's tree shows a linked bucket, whatever the
// operation lacks of that is fetched with no lock held, and it starts again.
func (s *Files) visiting(alive context.Context, replay bool, operate func(wait bool, guard filesys.ImportGuard) error) error {
	v := s.d.visitor.Load()
	if v == nil {
		return s.e.warming(func(wait bool) error { return operate(wait, nil) })
	}
	visit := v.Begin()
	visit.Replay = replay
	guard := linkfs.Guard{Freshness: visit}
	const mostRepeats = 8
	for last, repeats := (filesys.NotImported{}), 0; ; {
		err := s.e.warming(func(wait bool) error { return operate(wait, guard) })
		need, lacking := errors.AsType[filesys.NotImported](err)
		if !lacking {
			return err
		} else if repeats++; need != last {
			last, repeats = need, 0
		} else if repeats > mostRepeats {
			return errs.New(ErrDamaged, "inode %d cannot be given what it lacks of its linked bucket", need.Ino)
		}
		if err := visit.Provide(alive, need); err != nil {
			return err
		}
	}
}
