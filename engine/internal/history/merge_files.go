package history

import (
	"errors"
	"io"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file is the merge of a files disk, path by path.

var errReplacedByMerge = errs.New(errs.ErrStale, "a merge has replaced the file")

func (m *merger) mergeFiles(s mergeStates, done *Merge) error {
	plan, err := s.Plan(compare.Merge{
		Base: s.base.State, Ours: s.ours.State, Theirs: s.theirs.State, Choices: m.choices, DryRun: m.opts.DryRun,
		WholeFiles: m.opts.WholeFiles, OurName: m.into.Disk, TheirName: m.from.Disk, IsOpen: m.mustReplace,
	})
	if err != nil {
		return m.explainFailedPlan(s, err)
	}
	done.Changes, done.Conflicts, done.Notes = plan.Changes, plan.Conflicts, plan.Notes
	// A change that both sides made alike must move the base too. Otherwise a later undoing of it would look like no
	// change.
	nothingToDo := len(plan.Changes)+len(plan.Conflicts) == 0 && !plan.Agreed
	if !nothingToDo && !plan.IsBlocked() && !m.opts.DryRun {
		time.Sleep(plan.Delay(m.Now()))
		return m.applyPlan(s, plan, done)
	}
	done.Merged = nothingToDo && !m.opts.DryRun
	now, err := s.pinState(m.disk, true)
	if err != nil {
		return err
	}
	if err := plan.Check(now.Root); err != nil {
		return err
	}
	return m.Store.Confirm()
}

// mustReplace reports whether a changed file must get a new inode, so that its readers go on reading the old one.
func (m *merger) mustReplace(ino vfs.Ino) bool {
	m.disk.RLock()
	defer m.disk.RUnlock()
	return m.replaceFiles || m.disk.InUse(ino)
}

// explainFailedPlan returns ErrOvertaken if planning may have failed only because the disk changed meanwhile.
func (m *merger) explainFailedPlan(s mergeStates, planErr error) error {
	vanished := errors.Is(planErr, errs.ErrStale) || errors.Is(planErr, errs.ErrNotFound) ||
		errors.Is(planErr, errs.ErrNotDir) || errors.Is(planErr, io.EOF)
	if !vanished {
		return planErr
	}
	now, err := s.pinState(m.disk, true)
	if err == nil && !now.Root.Same(s.ours.Root) {
		return compare.ErrOvertaken
	}
	return planErr
}

func (m *merger) applyPlan(s mergeStates, plan *compare.Plan, done *Merge) error {
	disk := m.disk
	if err := disk.Tenant().RequireQuota(journal.UserData, plan.NewBytes); err != nil {
		return err
	}
	source, err := m.checkpointSource(s)
	if err != nil {
		return err
	}
	var edits compare.Edits
	var before, after tree.Ref
	request := catalog.Request{Right: auth.MayWrite, Priority: journal.UserData, Disk: disk}
	request.Prepare = func() (err error) {
		edits, before, err = m.rehearse(plan)
		return err
	}
	err = m.Catalog.Change(s.ctx, m.caller, request, func(ch *catalog.Change) error {
		if err := disk.RequireNoCommitSince(edits.Fresh); err != nil {
			return err
		}
		saved, _, err := m.beginOp(ch, s, source)
		if err != nil {
			return err
		}
		if len(edits.Batch) > 0 {
			ch.Op.Edit = &record.Edit{
				Disk: disk.ID(), Batch: edits.Batch, Totals: volume.EncodeTotals(edits.Totals), UnixNano: ch.Now,
			}
		}
		ch.After = func() {
			done.Merged, done.Saved = true, m.Catalog.RefOf(saved.GetId())
			after = disk.FreezeTree()
			for _, ino := range edits.Replaced {
				disk.EndWriters(ino, errReplacedByMerge)
			}
			disk.MarkUnswept()
			if disk.IsLinkedDisk() {
				disk.Link().Wake()
			}
		}
		return disk.PrepareBatch(edits.Batch)
	})
	if err != nil {
		return err
	}
	return disk.InvalidateDiff(before, after)
}

// rehearse carries a plan out on a copy of the disk's tree, and returns the edits and the tree that they apply to. It
// needs the disk locked for writing, and holds up no other disk.
func (m *merger) rehearse(plan *compare.Plan) (edits compare.Edits, before tree.Ref, err error) {
	disk := m.disk
	if plan.RewritesAny(disk.InUse) {
		m.replaceFiles = true
		return edits, before, compare.ErrOvertaken
	}
	m.Catalog.Lock()
	before = disk.FreezeTree()
	m.Catalog.Unlock()
	if err := disk.Ready(); err != nil {
		return edits, before, err
	}
	if err := plan.Check(before); err != nil {
		return edits, before, err
	}
	scratch := m.Store.Trees().Open(before)
	edits, err = plan.ApplyTo(&scratch, filesys.Txn{
		Data: disk.Tenant(), Totals: disk.Totals(), Now: m.Now(), InUse: disk.InUse, Queues: disk.IsLinkedDisk(),
	})
	if size := disk.Info().GetSize(); err == nil && size > 0 && scratch.Mapped() > max(size, before.Mapped()) {
		err = errs.New(errs.ErrNoSpace, "the merge would take disk %q past its size; resize it first", disk.Name())
	}
	return edits, before, err
}
