package links

import (
	"context"
	"sync/atomic"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/volume"
)

// link is one linked bucket and the volumes that show it. It is the linked.Host and the linked.WorkerHost, and those
// interfaces document its exported methods.
type link struct {
	*linked.Link
	table     *Table
	worker    *linked.Worker
	history   *volume.Volume // the link's own catalog entry
	snapshots linked.Snapshots

	disk        atomic.Pointer[volume.Volume] // the linked disk, or nil once that is deleted
	deletedDisk atomic.Pointer[volume.Volume] // the linked disk, while it is deleted but can be restored
}

func (l *link) settings() *record.Link { return l.history.Info().GetLink() }

// setDisk gives the link its disk. A deleted disk neither follows the bucket nor writes back to it.
func (l *link) setDisk(disk *volume.Volume) {
	if disk.Info().IsDeleted() {
		l.deletedDisk.Store(disk)
		l.disk.Store(nil)
	} else {
		l.disk.Store(disk)
		l.deletedDisk.Store(nil)
	}
}

// untie is for a volume that no longer shows the bucket.
func (l *link) untie(v *volume.Volume) {
	l.disk.CompareAndSwap(v, nil)
	l.deletedDisk.CompareAndSwap(v, nil)
	l.snapshots.Remove(v)
	l.RequestPrune()
	l.worker.Wake()
}

func (l *link) ReadAt(p []byte, addr journal.Addr) error {
	return l.table.Store.Reader(store.WaitForBucket).ReadAt(p, addr)
}

func (l *link) Open() (backends.Origin, error) {
	return l.table.openBucket(l.history.Tenant(), l.settings(), false)
}

func (l *link) History() linked.Tree { return linkedTree{l.table, l.history} }

func (l *link) Disk() linked.Disk {
	if disk := l.disk.Load(); disk != nil {
		return linkedTree{l.table, disk}
	}
	return nil
}

func (l *link) Ticks() (asOf []uint64, clock uint64) { return l.snapshots.Ticks() }

func (l *link) Sync() error {
	if err := l.table.Store.SyncAll(); err != nil {
		return err
	}
	if err := l.history.Tenant().Bucket.TakenOver(); err != nil {
		return err
	}
	return l.table.Store.Confirm()
}

func (l *link) MayWork() bool { return l.table.workersEnabled.Load() }

// KeepsHistory is true while the linked disk is deleted, since the disk may need any of the history once it is
// restored.
func (l *link) KeepsHistory() bool { return l.deletedDisk.Load() != nil }

func (l *link) ReportFailure(err error) {
	if !store.IsEnding(err) {
		l.table.Log.Error("a linked bucket is failing, and will be tried again",
			"bucket", l.history.Name(), "error", err)
	}
}

func (l *link) Tidy(ctx context.Context) error {
	prune, err := l.removeIfUnused(ctx)
	if err != nil || !prune {
		return err
	}
	return l.Prune(ctx)
}

// removeIfUnused removes the link if no volume shows it. Otherwise it reports whether the history may be pruned.
func (l *link) removeIfUnused(ctx context.Context) (prune bool, err error) {
	t := l.table
	t.Volumes.Barrier.Lock()
	defer t.Volumes.Barrier.Unlock()
	if l.KeepsHistory() {
		return false, nil
	}
	if ticks, _ := l.Ticks(); len(ticks) > 0 || l.disk.Load() != nil {
		return true, nil
	}
	if err := t.Store.Lifetime().Check(ctx); err != nil || l.history.Removed() {
		return false, err
	}
	return false, t.Catalog.RemoveLink(l.history.ID())
}
