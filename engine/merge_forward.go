package engine

import (
	"cmp"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is the merge that gives a disk all of another state, as a rollback does.

// blocksChanged reports whether a block disk's state differs from the base.
func (s mergeStates) blocksChanged(side pinnedState) (bool, error) {
	if side.info.GetSize() != s.base.info.GetSize() {
		return true, nil
	}
	return s.AnyRange(s.base.State, side.State, imageIno)
}

func (m *merging) mergeBlocks(s mergeStates, done *Merge) error {
	theirsChanged, err := s.blocksChanged(s.theirs)
	if err != nil {
		return err
	}
	if !theirsChanged {
		done.Merged = !m.opts.DryRun
		return m.a.e.confirm()
	}
	oursChanged, err := s.blocksChanged(s.ours)
	if err != nil {
		return err
	}
	if oursChanged {
		return errs.New(ErrWouldLose, "%s has changed since the base too, and a block disk can only fast-forward, "+
			"since mixing two sides' blocks would corrupt what they hold; roll it back to the base first, or keep "+
			"the branch", m.into)
	}
	return m.fastForward(s, done)
}

// forwardFiles is for a merge whose plan was too large. It returns that error unless the disk is still its base.
func (m *merging) forwardFiles(s mergeStates, base *entry, done *Merge, tooLarge error) error {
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

// stampsPerOp is how many files one op of stampForwarded stamps.
const stampsPerOp = 256

// stampForwarded gives the files that a fast-forward changed the merge's time. They are too many for one op. It
// goes on if the caller leaves, since the merge itself has been made.
func (m *merging) stampForwarded(s mergeStates) error {
	e, now := m.a.e, m.a.e.opts.now()
	disk := e.transientSession(e.life, m.disk, tryKeysOf(s.ctx))
	var stamps []compare.Stamp
	store := func() error {
		defer func() { stamps = stamps[:0] }()
		return disk.change(disk.ended, journal.Metadata, func(t *filesys.Txn) error {
			return compare.ApplyStamps(t, stamps, now)
		})
	}
	theirs := s.inMemory(s.theirs.Root)
	theirs.Link = s.theirs.Link
	err := s.ForwardStamps(s.ours.State, theirs, func(stamp compare.Stamp) error {
		stamps = append(stamps, stamp)
		if len(stamps) < stampsPerOp {
			return nil
		}
		return store()
	})
	if err == nil {
		err = store()
	}
	if err != nil {
		return err
	}
	return disk.Sync()
}

// mayFastForward reports whether a files disk has no setting that the source's tree could not stand for.
// It must not have used an inode number since, which the source may have too.
func (m *merging) mayFastForward(s mergeStates, base *entry) bool {
	d := m.disk
	m.a.e.mu.Lock() // Holding it for writing excludes edits, as each entry's own lock would.
	defer m.a.e.mu.Unlock()
	versioned := s.ours.info.GetVersionedUnixNano() != 0 || s.theirs.info.GetVersionedUnixNano() != 0
	fits := s.ours.info.GetSize() == 0 || s.theirs.Root.Mapped() <= s.ours.info.GetSize()
	return d.totals.NextIno == base.totals.NextIno && !d.isLinkedDisk() && !versioned && fits
}

func (m *merging) fastForward(s mergeStates, done *Merge) error {
	d := m.disk
	done.FastForward = true
	if m.opts.DryRun {
		return m.a.e.confirm()
	}
	source, err := m.keepSource(s)
	if err != nil {
		return err
	}
	var swapped treeSwap
	err = m.a.changeCatalog(s.ctx, mayWrite, journal.UserData, d, func(c *catalogChange) error {
		if writer := d.writer(); writer != nil && d.isBlock() {
			return errs.New(ErrBusy, "%s is being written by %s", m.into, writer.holder)
		}
		if source.removed {
			return errs.New(ErrNotFound, "%s was just removed", m.from)
		}
		if !d.tree.Freeze().Same(s.ours.Root) {
			return compare.ErrOvertaken
		}
		saved, info, err := m.begin(c, s, source)
		if err != nil {
			return err
		}
		swapped, err = c.swapTreeAs(d, info, source, saved)
		c.after = func() {
			done.Merged, done.Saved = true, c.refOf(saved.GetId())
			swapped.endStale()
		}
		return err
	})
	if err != nil {
		return err
	}
	return swapped.tellCaches(d)
}
