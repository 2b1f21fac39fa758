package volume

import (
	"slices"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file fills a nameless volume with a tree that comes from another store.

// ErrOvertaken says that what a push was building on has changed. Another attempt starts from what is there now.
var ErrOvertaken = errs.New(errs.ErrUnavailable,
	"another push of the same state is under way, or a checkpoint that this one builds on was just removed")

// ReceivedEdit puts an item, or deletes its key.
type ReceivedEdit struct {
	tree.Item
	Deletes bool
	// Bytes, if there are any, are stored and become the item's Data.
	Bytes []byte
}

// Receive makes some edits as one op, and returns the new tree. It fails with ErrOvertaken unless the tree is still
// was, and the volumes from which the edits' Data came are still there to keep it alive. The caller holds no lock.
func (v *Volume) Receive(was tree.Ref, edits []ReceivedEdit, sources []*Volume) (is tree.Ref, err error) {
	var size int64
	for _, e := range edits {
		size += int64(len(e.Key) + len(e.Value) + len(e.Bytes))
	}
	if err := v.tenant.AdmitWrite(journal.UserData, size); err != nil {
		return is, err
	}
	var t *filesys.Txn
	appendData := func() (err error) {
		t, err = v.appendReceived(edits)
		return err
	}
	if err := appendData(); err != nil {
		return is, err
	}
	store := func() error {
		v.Lock()
		defer v.Unlock()
		v.group.Barrier.RLock()
		defer v.group.Barrier.RUnlock()
		if v.Removed() || !v.tree.Freeze().Same(was) || slices.ContainsFunc(sources, (*Volume).Removed) {
			return ErrOvertaken
		}
		err := v.storeEdit(t, &record.Edit{Disk: v.ID(), Batch: t.Batch, Upkeep: true}, journal.UserData, true)
		is = v.tree.Freeze()
		return err
	}
	err = v.group.RetryCold(func(bool) error { return v.group.retryIfCommitCameFirst(appendData, store) })
	return is, err
}

// appendReceived appends the edits' bytes to the journal, and returns a transaction with only a Batch and Fresh.
func (v *Volume) appendReceived(edits []ReceivedEdit) (_ *filesys.Txn, err error) {
	t := &filesys.Txn{}
	for _, e := range edits {
		if e.Deletes {
			t.Batch.Delete(e.Key)
			continue
		}
		if len(e.Bytes) > 0 {
			e.Data, err = v.tenant.PutBulk(e.Bytes)
			if err != nil {
				return nil, err
			}
			if t.Fresh.Len == 0 {
				t.Fresh = e.Data
			}
		}
		t.Batch.Put(e.Item)
	}
	return t, nil
}

// Adopt gives the volume a source's tree, and what another store kept beside that tree. The source may be the volume
// itself. It counts as a change of both. The caller must call MarkUnswept once any clients have their sessions.
func (v *Volume) Adopt(source *Volume, state *record.State) {
	v.tree, v.deferred = v.group.trees.Open(source.tree.Freeze()), slices.Clip(source.deferred)
	v.totals, v.resume = DecodeTotals(state.GetTotals()), state.GetResume()
	v.edited.Store(state.GetEdited())
	v.defrag.inherit(v.Used())
	source.defrag.shares.Add(1)
}

// Root returns the tree as it is now, once it has any deferred edits. The caller holds no lock.
func (v *Volume) Root() (root tree.Ref, err error) {
	err = v.group.RetryCold(func(bool) error {
		v.Lock()
		defer v.Unlock()
		v.group.Barrier.RLock()
		defer v.group.Barrier.RUnlock()
		root = v.tree.Freeze()
		return v.Ready()
	})
	return root, err
}

// HasTreeOf reports whether two volumes are known to have the same tree. It needs the exclusive barrier.
func (v *Volume) HasTreeOf(other *Volume) bool {
	return v.Ready() == nil && other.Ready() == nil && v.tree.Freeze().Same(other.tree.Freeze())
}
