package engine

import (
	"context"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// linkedTree adapts an entry to linked.Tree and linked.Disk.
type linkedTree struct{ d *entry }

func (l linkedTree) Read(read func(filesys.View) error) error {
	d, e := l.d, l.d.account.e
	return e.warming(func(wait bool) error {
		d.mu.RLock()
		defer d.mu.RUnlock()
		if e.isRemoved(d) {
			return errRemoved
		}
		if err := d.ready(); err != nil {
			return err
		}
		return read(e.view(&d.tree, wait))
	})
}

// Edit treats every edit that a client could notice as another writer's, so that a client's replay meets the same
// state as its first try did. An import is synced at once, since clients then know its inode numbers.
func (l linkedTree) Edit(ctx context.Context, c linked.Change, operate func(*filesys.Txn) error) error {
	d, e := l.d, l.d.account.e
	priority := journal.Metadata
	if c.Bytes > 0 {
		priority = journal.UserData
	}
	if err := l.admit(ctx, c, priority); err != nil {
		return err
	}
	var edit *record.Edit
	err := e.warming(func(wait bool) error {
		return e.retryIfCommitCameFirst(nil, func() (err error) {
			edit, err = l.editOnce(c.Effect, priority, wait, operate)
			return err
		})
	})
	if err != nil || c.Effect != linked.Import || len(edit.GetBatch()) == 0 || l.unrecorded() {
		return err
	}
	return e.store.Sync(d.lastWrite.Load())
}

// unrecorded reports whether no restart will see the tree, so that its edits need not be journaled.
func (l linkedTree) unrecorded() bool {
	return l.d.account.e.opts.ReadOnly || l.d.info.Load().GetName() == ""
}

func (l linkedTree) admit(ctx context.Context, c linked.Change, priority journal.Priority) error {
	e := l.d.account.e
	if err := e.life.Check(ctx); err != nil {
		return err
	}
	if c.Effect != linked.Bookkeeping {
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
		return errs.New(ErrNoSpace,
			"a read-only server keeps in memory all that it has seen of linked buckets, and has no more room")
	}
	return nil
}

func (l linkedTree) editOnce(
	effect linked.Effect, priority journal.Priority, wait bool, operate func(*filesys.Txn) error,
) (*record.Edit, error) {
	d, e := l.d, l.d.account.e
	if effect != linked.Bookkeeping {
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
	t.Queues, t.BeingWritten = effect == linked.LocalChange, d.beingWritten
	if info.GetDisk() != 0 || info.GetName() == "" {
		t.ImportingCheckpoint = d.id()
	}
	if e.opts.ReadOnly {
		t.Data = unwritable{t.Data}
	}
	if err := operate(t); err != nil {
		return nil, err
	}
	edit := d.finishEdit(t, effect == linked.Bookkeeping)
	if len(edit.GetBatch()) == 0 {
		return edit, nil
	}

	locker := e.mu.RLocker()
	if info.GetDisk() != 0 { // Others read a checkpoint's tree without its own lock.
		locker = &e.mu
	}
	locker.Lock()
	defer locker.Unlock()
	err := e.storeEdit(t, d, edit, priority, !l.unrecorded())
	if o := e.catalog.origins[d.id()]; o != nil {
		o.snapshots.SetClock(linkfs.Clock(d.totals))
	} else if err == nil && effect == linked.LocalChange {
		d.invalidate(edit.GetBatch(), nil)
	}
	return edit, err
}

type unwritable struct{ filesys.Reader }

func (unwritable) Put([]byte) (journal.Range, error) { return journal.Range{}, store.ErrReadOnlyServer }

// beingWritten reports whether an inode is open for writing. Until every reconnecting client has reopened its files,
// all inodes count as such. It needs entry.mu.
func (d *entry) beingWritten(ino Ino) bool {
	return slices.ContainsFunc(d.open[ino], (*File).Writable) || len(d.leases.away) > 0
}

func (l linkedTree) Freeze() (_ linked.Tree, release func(), err error) {
	e := l.d.account.e
	e.mu.Lock()
	defer e.mu.Unlock()
	if l.d.removed {
		return nil, nil, errRemoved
	}
	pinned, err := e.pin(l.d, false)
	return linkedTree{pinned}, func() { e.dropNameless(pinned) }, err
}

func (l linkedTree) LastInode() Ino {
	l.d.mu.RLock()
	defer l.d.mu.RUnlock()
	return l.d.totals.NextIno - 1
}

// visiting is warming for an operation of a session. If the session's tree shows a linked bucket, whatever the
// operation lacks of that is imported with no lock held, and the operation starts again.
func (s *Files) visiting(
	alive context.Context, replay bool, operate func(wait bool, guard filesys.ImportGuard) error,
) error {
	v := s.d.loader.Load()
	if v == nil {
		return s.e.warming(func(wait bool) error { return operate(wait, nil) })
	}
	return v.Run(alive, replay, func(guard filesys.ImportGuard) error {
		return s.e.warming(func(wait bool) error { return operate(wait, guard) })
	})
}
