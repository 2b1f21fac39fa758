package volume

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/vfs"
)

// This file is how a volume's tree changes.

// NewTxn begins an operation on the tree. Wait is as for View.
func (v *Volume) NewTxn(wait bool) *filesys.Txn {
	t := &filesys.Txn{View: v.View(wait), Data: v.tenant, Totals: v.totals, Now: v.group.Now(), InUse: v.InUse}
	if !v.IsBlock() {
		t.Limit = v.Info().GetSize()
	}
	return t
}

// edit runs one of a session's operations, and journals and applies its edits. It needs the volume locked for writing.
func (s *Session) edit(t *filesys.Txn, priority journal.Priority, operate func(*filesys.Txn) error) error {
	v := s.volume
	if s.cache != nil { // An inode that loses its last name stays until the cache forgets it.
		t.InUse = func(vfs.Ino) bool { return true }
	}
	t.Queues = v.IsLinkedDisk()
	if err := s.request.BeginEdit(t); err != nil {
		return err
	}
	if err := operate(t); err != nil {
		return err
	}
	edit := v.finishEdit(t, false)
	if len(edit.GetBatch()) == 0 {
		return nil
	}
	edit.Step = s.request.Step(t)

	v.group.Barrier.RLock()
	defer v.group.Barrier.RUnlock()
	if s.transient {
		if err := v.AdmitRequest(s.tryKeys); err != nil {
			return err
		}
		if err := v.AdmitOutsideWriter(); err != nil {
			return err
		}
	}
	if err := v.storeEdit(t, edit, priority, true); err != nil {
		return err
	}
	s.request.EndEdit(t)
	v.defrag.noteEdit(t)
	s.keepUnlinked(t.Orphaned)
	v.Invalidate(edit.GetBatch(), s)
	v.noteUnseen(t.Replaced, s)
	if t.Queues {
		v.Link().Wake()
	}
	return nil
}

// Maintain runs an operation whose edits no user can notice, and journals and applies them. It needs the volume locked
// for writing. Wait is as for View.
func (v *Volume) Maintain(priority journal.Priority, wait bool, operate func(*filesys.Txn) error) error {
	t := v.NewTxn(wait)
	if err := operate(t); err != nil {
		return err
	}
	edit := v.finishEdit(t, true)
	if len(edit.GetBatch()) == 0 {
		return nil
	}
	v.group.Barrier.RLock()
	defer v.group.Barrier.RUnlock()
	return v.storeEdit(t, edit, priority, true)
}

// finishEdit returns the record of an operation's edits. Upkeep says that no user can notice them.
func (v *Volume) finishEdit(t *filesys.Txn, upkeep bool) *record.Edit {
	edit := &record.Edit{Disk: v.ID(), Batch: t.Finish(), Upkeep: upkeep}
	if !upkeep {
		edit.UnixNano = t.Now.UnixNano()
	}
	if t.Totals != v.totals {
		edit.Totals = EncodeTotals(t.Totals)
	}
	return edit
}

// storeEdit appends an edit to the journal, if it is to be journaled, and applies it.
func (v *Volume) storeEdit(t *filesys.Txn, edit *record.Edit, priority journal.Priority, journaled bool) error {
	if err := v.prepareToStore(t, edit); err != nil {
		return err
	}
	if journaled {
		end, err := v.group.Store.AppendOp(&record.Op{Edit: edit}, priority)
		if err != nil {
			return err
		}
		defer v.lastWrite.Store(end.Byte)
	}
	v.applyPrepared(edit)
	v.tenant.NoteChange(len(edit.GetBatch()))
	return nil
}

// prepareToStore does everything that can fail before an edit is appended to the journal.
func (v *Volume) prepareToStore(t *filesys.Txn, edit *record.Edit) error {
	lockorder.AssertHeld[lockorder.Volume]()
	if err := v.group.life.Check(context.Background()); err != nil {
		return err
	}
	if v.Removed() {
		return ErrRemoved
	}
	if err := v.RequireNoCommitSince(t.Fresh); err != nil {
		return err
	}
	return v.PrepareBatch(edit.GetBatch())
}

// RequireNoCommitSince fails, so that RetryCold tries again, if a commit has taken some new data for garbage because no
// tree held it yet. The range may be empty. It needs the barrier.
func (v *Volume) RequireNoCommitSince(fresh journal.Range) error {
	if fresh.Len > 0 && fresh.Compare(v.group.frozenAt) < 0 {
		return errCommitCameFirst
	}
	return nil
}

// PrepareBatch loads and copies the nodes that some edits will change, so that applying the edits cannot fail.
func (v *Volume) PrepareBatch(batch tree.Batch) error {
	lockorder.AssertHeld[lockorder.Barrier]()
	v.group.MarkChanged(v.ID()) // Even if the edits are never applied, the next commit must write the copied nodes.
	return v.tree.Prepare(batch)
}

// PrepareEdit is PrepareBatch for an edit that was read from the journal, and may be damaged. It also succeeds if
// ApplyEdit would defer the edit.
func (v *Volume) PrepareEdit(edit *record.Edit) error {
	_, err := v.prepareOrDefer(edit)
	return err
}

func (v *Volume) prepareOrDefer(edit *record.Edit) (deferred bool, err error) {
	if err := tree.Batch(edit.GetBatch()).Check(); err != nil {
		return false, err
	}
	if len(v.deferred) > 0 {
		return true, nil
	}
	err = v.tree.Prepare(edit.GetBatch())
	if cold, ok := errors.AsType[tree.Cold](err); ok && v.group.Store.HasTenantBucket(cold.Node.Account.Home()) {
		return true, nil
	}
	return false, err
}

// ApplyEdit applies an edit that is in the journal, as part of a change to the catalog or of a replay.
func (v *Volume) ApplyEdit(edit *record.Edit) error {
	deferred, err := v.prepareOrDefer(edit)
	if err != nil {
		return err
	}
	if deferred {
		v.deferred = append(v.deferred, edit.GetBatch())
		v.noteEdit(edit)
	} else {
		v.applyPrepared(edit)
	}
	v.group.MarkChanged(v.ID())
	return nil
}

func (v *Volume) applyPrepared(edit *record.Edit) {
	v.tree.Apply(edit.GetBatch())
	v.noteEdit(edit)
	v.touchContent()
}

// noteEdit updates what is kept beside the tree.
func (v *Volume) noteEdit(edit *record.Edit) {
	if edit.GetTotals() != nil {
		v.totals = DecodeTotals(edit.GetTotals())
	}
	v.leases.NoteEdit(edit)
	if !edit.GetUpkeep() && !v.IsCheckpoint() {
		v.edited.Store(true)
		v.noteWriteTime(edit)
	}
}

// LockWriter makes the caller the volume's one writer until UnlockWriter. The writer is a remote client, or nil for
// anyone in this process. Readers go on meanwhile.
//
// If the previous writer was another, LockWriter first syncs. So whatever a crash takes from a volume is all one
// writer's, and that writer can replay it on the very state that it first met.
func (v *Volume) LockWriter(writer Remote) error {
	v.writerMu.Lock()
	if v.lastWriter == writer {
		return nil
	}
	if err := v.group.Store.Sync(v.LastWrite()); err != nil {
		v.writerMu.Unlock()
		return err
	}
	v.lastWriter = writer
	return nil
}

// UnlockWriter follows a LockWriter that succeeded.
func (v *Volume) UnlockWriter() { v.writerMu.Unlock() }
