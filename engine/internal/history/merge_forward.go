package history

import (
	"cmp"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is the fast-forward: a merge that gives a disk all of another state, as a rollback does.

// blocksChanged reports whether a block disk's state differs from the base.
func (s mergeStates) blocksChanged(side pinnedState) (bool, error) {
	if side.info.GetSize() != s.base.info.GetSize() {
		return true, nil
	}
	return s.AnyRange(s.base.State, side.State, volume.ImageIno)
}

func (m *merger) mergeBlocks(s mergeStates, done *Merge) error {
	theirsChanged, err := s.blocksChanged(s.theirs)
	if err != nil {
		return err
	}
	if !theirsChanged {
		done.Merged = !m.opts.DryRun
		return m.Store.Confirm()
	}
	oursChanged, err := s.blocksChanged(s.ours)
	if err != nil {
		return err
	}
	if oursChanged {
		return errs.New(errs.ErrWouldLose,
			"%s has changed since the base too, and a block disk can only fast-forward, "+
				"since mixing two sides' blocks would corrupt what they hold; roll it back to the base first, or keep "+
				"the branch", m.into)
	}
	return m.fastForward(s, done)
}

// forwardFiles is for a merge whose plan was too large. It returns that error unless the disk is still its base.
func (m *merger) forwardFiles(s mergeStates, base *catalog.Entry, done *Merge, tooLarge error) error {
	if !m.mayFastForward(s, base) {
		return tooLarge
	}
	unchanged, err := s.OnlyStamped(s.base.State, s.ours.State)
	if err != nil || !unchanged {
		return cmp.Or(err, tooLarge)
	}
	if err := s.CheckForwardDepth(s.ours.State, s.theirs.State); err != nil {
		return err
	}
	done.Changes, done.Conflicts = nil, nil
	if err := m.fastForward(s, done); err != nil || m.opts.DryRun {
		return err
	}
	if err := m.stampForwarded(s); err != nil {
		return fmt.Errorf("%s has been merged, but some files still have their times from %s, so build afresh: %w",
			m.into, m.from, err)
	}
	return nil
}

// mayFastForward reports whether the source's tree can stand for a files disk, given the disk's settings. The disk must
// also have used no inode number since the base, because the source may have used the same number for another file.
func (m *merger) mayFastForward(s mergeStates, base *catalog.Entry) bool {
	m.Catalog.Lock()
	defer m.Catalog.Unlock()
	versioned := s.ours.info.GetVersionedUnixNano() != 0 || s.theirs.info.GetVersionedUnixNano() != 0
	fits := s.ours.info.GetSize() == 0 || s.theirs.Root.Mapped() <= s.ours.info.GetSize()
	return m.disk.Totals().NextIno == base.Totals().NextIno && !m.disk.IsLinkedDisk() && !versioned && fits
}

func (m *merger) fastForward(s mergeStates, done *Merge) error {
	disk := m.disk
	done.FastForward = true
	if m.opts.DryRun {
		return m.Store.Confirm()
	}
	source, err := m.checkpointSource(s)
	if err != nil {
		return err
	}
	var swap volume.Swap
	request := catalog.Request{Right: auth.MayWrite, Priority: journal.UserData, Disk: disk}
	err = m.Catalog.Change(s.ctx, m.caller, request, func(ch *catalog.Change) error {
		if writer := disk.ImageWriter(); writer != nil {
			return errs.New(errs.ErrBusy, "%s is being written by %s", m.into, writer.Holder())
		}
		if source.Removed() {
			return errs.New(errs.ErrNotFound, "%s was just removed", m.from)
		}
		if !disk.FreezeTree().Same(s.ours.Root) {
			return compare.ErrOvertaken
		}
		saved, next, err := m.beginOp(ch, s, source)
		if err != nil {
			return err
		}
		swap, err = replaceTree(ch, disk, next, source, saved)
		ch.After = func() {
			done.Merged, done.Saved = true, m.Catalog.RefOf(saved.GetId())
			swap.EndStaleFiles()
		}
		return err
	})
	if err != nil {
		return err
	}
	return swap.TellCaches()
}

// StampsPerOp is how many files one op of stampForwarded stamps.
const StampsPerOp = 256

// stampForwarded gives the merge's time to the files that a fast-forward changed. They are too many for one op. It goes
// on if the caller leaves, since the merge itself has been made.
func (m *merger) stampForwarded(s mergeStates) error {
	now, session := m.Now(), m.disk.Transient(m.life, volume.TryKeysOf(s.ctx))
	var stamps []compare.Stamp
	applyStamps := func() error {
		err := session.Change(journal.Metadata, func(t *filesys.Txn) error {
			return compare.ApplyStamps(t, stamps, now)
		})
		stamps = stamps[:0]
		return err
	}
	theirs := s.inMemory(s.theirs.Root)
	theirs.Link = s.theirs.Link
	err := s.ForwardStamps(s.ours.State, theirs, func(stamp compare.Stamp) error {
		stamps = append(stamps, stamp)
		if len(stamps) < StampsPerOp {
			return nil
		}
		return applyStamps()
	})
	if err != nil {
		return err
	}
	if err := applyStamps(); err != nil {
		return err
	}
	return session.Sync()
}
