package volume

import (
	"context"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

// This file is what differs for a volume that shows a linked bucket. Package links has the other half.

// Link is one volume's view of its linked bucket. linked.Loader documents the first five methods.
type Link interface {
	Run(ctx context.Context, replay bool, operate func(filesys.ImportGuard) error) error
	BeforeOpen(ctx context.Context, ino vfs.Ino) error
	BeforeWrite(ctx context.Context, ino vfs.Ino) error
	ReadRemote(
		ctx context.Context, stream *linked.Stream, ino vfs.Ino, object *record.Plain, p []byte, offset int64,
		extents []filesys.Extent,
	) error
	ReadCached(object *record.Plain, p []byte) bool
	// CacheTime returns how long a kernel may keep an answer.
	CacheTime() time.Duration
	// ReadOnly reports whether the bucket may not be written.
	ReadOnly() bool
	// Wake says that there may be changes to write back.
	Wake()
}

// Link returns the volume's view of its linked bucket, or nil if it shows none.
func (v *Volume) Link() Link {
	if link := v.link.Load(); link != nil {
		return *link
	}
	return nil
}

// SetLink sets what Link returns.
func (v *Volume) SetLink(link Link) { v.link.Store(&link) }

// IsLinkedDisk reports whether the volume follows its linked bucket and writes back to it. The checkpoints and branches
// of such a disk only show the bucket as it was.
func (v *Volume) IsLinkedDisk() bool {
	info := v.Info()
	return info.GetLinkedTo() != 0 && info.GetAsOf() == 0
}

// LinkIsReadOnly reports whether the volume is a linked disk that may not write its bucket.
func (v *Volume) LinkIsReadOnly() bool {
	link := v.Link()
	return link != nil && v.IsLinkedDisk() && link.ReadOnly()
}

// Read runs a read of the tree outside any session. It fetches the nodes that the read needs, but imports nothing from
// a linked bucket. The caller holds no lock.
func (v *Volume) Read(read func(filesys.View) error) error {
	return v.group.RetryCold(func(wait bool) error {
		v.RLock()
		defer v.RUnlock()
		if v.Removed() {
			return ErrRemoved
		}
		if err := v.Ready(); err != nil {
			return err
		}
		return read(v.View(wait))
	})
}

// LinkEdit describes an edit that a link makes to a tree.
type LinkEdit struct {
	Effect   linked.Effect
	Priority journal.Priority
	// Applied is called after the edit, before any checkpoint or commit can see it.
	Applied func()
}

// EditForLink runs one of a link's operations, which may be run more than once. The caller holds no lock.
//
// Every edit that a client could notice counts as another writer's, so that a client's replay meets the same state as
// its first attempt did. An import is synced at once, since clients then know its inode numbers.
func (v *Volume) EditForLink(how LinkEdit, operate func(*filesys.Txn) error) error {
	var edited bool
	err := v.group.RetryCold(func(wait bool) error {
		return v.group.retryIfCommitCameFirst(nil, func() (err error) {
			edited, err = v.editForLinkOnce(how, wait, operate)
			return err
		})
	})
	if err != nil || !edited || how.Effect != linked.Import || !v.survivesRestart() {
		return err
	}
	return v.group.Store.Sync(v.LastWrite())
}

// survivesRestart reports whether a later run will see the tree. If none will, its edits need not be journaled.
func (v *Volume) survivesRestart() bool { return !v.group.ReadOnly && v.Name() != "" }

func (v *Volume) editForLinkOnce(how LinkEdit, wait bool, operate func(*filesys.Txn) error) (edited bool, err error) {
	if how.Effect != linked.Bookkeeping {
		if err := v.LockWriter(nil); err != nil {
			return false, err
		}
		defer v.UnlockWriter()
	}
	v.Lock()
	defer v.Unlock()
	if err := v.Ready(); err != nil {
		return false, err
	}
	t := v.NewTxn(wait)
	t.Queues, t.BeingWritten = how.Effect == linked.LocalChange, v.beingWritten
	if v.IsCheckpoint() || v.Name() == "" {
		t.ImportingCheckpoint = v.ID()
	}
	if v.group.ReadOnly {
		t.Data = unwritable{t.Data}
	}
	if err := operate(t); err != nil {
		return false, err
	}
	edit := v.finishEdit(t, how.Effect == linked.Bookkeeping)
	if len(edit.GetBatch()) == 0 {
		return false, nil
	}

	if v.IsCheckpoint() { // Others read a checkpoint's tree without its lock.
		v.group.Barrier.Lock()
		defer v.group.Barrier.Unlock()
	} else {
		v.group.Barrier.RLock()
		defer v.group.Barrier.RUnlock()
	}
	if err := v.storeEdit(t, edit, how.Priority, v.survivesRestart()); err != nil {
		return false, err
	}
	how.Applied()
	if how.Effect == linked.LocalChange {
		v.Invalidate(edit.GetBatch(), nil)
	}
	return true, nil
}

// unwritable is a tenant's data on a read-only server.
type unwritable struct{ filesys.Reader }

func (unwritable) Put([]byte) (journal.Range, error) { return journal.Range{}, store.ErrReadOnlyServer }

// beingWritten reports whether an inode is open for writing. Until every reconnecting client has reopened its files,
// all inodes count as such. It needs the volume's lock.
func (v *Volume) beingWritten(ino vfs.Ino) bool {
	return slices.ContainsFunc(v.open[ino], (*File).Writable) || len(v.reconnecting) > 0
}
