package engine

import (
	"cmp"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is the merge that gives a disk all of another state, as a rollback does.

var errChanged = errors.New("it has changed")

func (s mergeStates) blocksChanged(in lent) (bool, error) {
	err := s.Ranges(s.base.State, in.State, imageIno, func(int64, int64) error { return errChanged })
	if errors.Is(err, errChanged) {
		return true, nil
	}
	return in.info.GetSize() != s.base.info.GetSize(), err
}

func (m *merging) mergeBlocks(s mergeStates, done *Merge) error {
	if changed, err := s.blocksChanged(s.theirs); !changed || err != nil {
		done.Merged = !m.opts.DryRun
		return cmp.Or(err, m.a.e.confirm())
	} else if changed, err := s.blocksChanged(s.ours); err != nil {
		return err
	} else if changed {
		return errs.New(ErrWouldLose, "%s has changed since the base too, and a block disk can only fast-forward, since mixing "+
			"two sides' blocks would corrupt what they hold; roll it back to the base first, or keep the branch", m.into)
	}
	return m.fastForward(s, done)
}

// mayFastForward reports whether a files disk is its base, with nothing that the source's tree could not stand for.
// It must not have used an inode number since, which the source may have too.
func (m *merging) mayFastForward(s mergeStates, base *entry) bool {
	d := m.disk
	m.a.e.mu.Lock() // which stands for each entry's own
	defer m.a.e.mu.Unlock()
	versioned := s.ours.info.GetVersionedUnixNano() != 0 || s.theirs.info.GetVersionedUnixNano() != 0
	fits := s.ours.info.GetSize() == 0 || s.theirs.Root.Mapped() <= s.ours.info.GetSize()
	return s.ours.Root.Same(s.base.Root) && d.totals.NextIno == base.totals.NextIno && !d.isLinkedDisk() && !versioned && fits
}

func (m *merging) fastForward(s mergeStates, done *Merge) error {
	d := m.disk
	if done.FastForward = true; m.opts.DryRun {
		return m.a.e.confirm()
	}
	source, err := m.keepSource(s)
	if err != nil {
		return err
	}
	var swapped treeSwap
	err = m.a.changeCatalog(s.ctx, mayWrite, journal.Ordinary, d, func(c *catalogChange) error {
		if writer := d.writer(); writer != nil && d.isBlock() {
			return errs.New(ErrBusy, "%s is being written by %s", m.into, writer.holder)
		} else if source.removed {
			return errs.New(ErrNotFound, "%s was just removed", m.from)
		} else if !d.tree.Freeze().Same(s.ours.Root) {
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
