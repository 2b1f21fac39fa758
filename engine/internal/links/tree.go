package links

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// linkedTree adapts a volume to linked.Tree and linked.Disk, which document its methods.
type linkedTree struct {
	table  *Table
	volume *volume.Volume
}

func (l linkedTree) Read(read func(filesys.View) error) error { return l.volume.Read(read) }

func (l linkedTree) Edit(ctx context.Context, c linked.Change, operate func(*filesys.Txn) error) error {
	priority := journal.Metadata
	if c.Bytes > 0 {
		priority = journal.UserData
	}
	if err := l.admit(ctx, c, priority); err != nil {
		return err
	}
	return l.volume.EditForLink(volume.LinkEdit{Effect: c.Effect, Priority: priority, Applied: l.noteClock}, operate)
}

func (l linkedTree) admit(ctx context.Context, c linked.Change, priority journal.Priority) error {
	t := l.table
	if err := t.Store.Lifetime().Check(ctx); err != nil {
		return err
	}
	if c.Effect != linked.Bookkeeping {
		if err := l.volume.AwaitReplays(ctx); err != nil {
			return err
		}
	}
	switch {
	case c.Effect == linked.Import && t.Store.IsReadOnlyUntilClaimed(): // It is part of a read.
		return nil
	case !t.ReadOnly:
		return l.volume.Tenant().AdmitWrite(priority, c.Bytes)
	case c.Bytes > 0:
		return store.ErrReadOnlyServer
	case t.Store.Trees().Dirtied() > t.Memory:
		return errs.New(errs.ErrNoSpace,
			"a read-only server keeps in memory all that it has seen of linked buckets, and has no more room")
	}
	return nil
}

// noteClock follows each edit. If the volume is a link's history, it tells the link which tick the history has reached.
func (l linkedTree) noteClock() {
	if l.volume.Info().GetKind() != record.Kind_KIND_LINK {
		return
	}
	if link := l.table.find(l.volume.ID()); link != nil {
		link.snapshots.SetClock(linkfs.Clock(l.volume.Totals()))
	}
}

func (l linkedTree) Freeze() (_ linked.Tree, release func(), err error) {
	t := l.table
	t.Volumes.Barrier.Lock()
	defer t.Volumes.Barrier.Unlock()
	pinned, err := t.Catalog.Pin(l.volume, false)
	if err != nil {
		return nil, nil, err
	}
	return linkedTree{t, pinned}, func() { t.Catalog.Unpin(pinned) }, nil
}

func (l linkedTree) LastInode() vfs.Ino {
	l.volume.RLock()
	defer l.volume.RUnlock()
	return l.volume.Totals().NextIno - 1
}
