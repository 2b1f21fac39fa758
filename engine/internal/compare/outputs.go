package compare

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file orders the times of a merge of two sides, neither of which built with the other's changes. Their changed
// files get the merge's time, in the order of these ranks. Intermediate files and our programs keep their times, and
// so are older still.
//
// No order suits two files of one role, since either may have been built from the other. Each such tie is broken as
// git breaks it: git brings no ignored file, and makes every file that it does bring the newest.
const (
	theirOutputRank = iota // their programs and ignored files
	ourOutputRank          // our libraries and ignored files, any of which may be a prebuilt input
	theirLibraryRank
	ourSourceRank
	theirSourceRank
	rankCount
)

func (s *Stamp) rank() int {
	switch {
	case s.ours && s.role == sourceFile:
		return ourSourceRank
	case s.ours:
		return ourOutputRank
	case s.role == sourceFile:
		return theirSourceRank
	case s.role == libraryFile:
		return theirLibraryRank
	}
	return theirOutputRank
}

// stampTheirs gives a step the stamp for a file that it takes from theirs, and notes whether that is build output.
func (m *merger) stampTheirs(s *step, at position) (err error) {
	if m.DryRun {
		return nil
	}
	s.stamp, err = m.theirRoles.stampFor(at.theirs.Attr, at.theirs.Dentry)
	if s.stamp == nil || s.stamp.role != sourceFile {
		m.bringsOutput = true
	}
	if s.stamp == nil || err != nil {
		return err
	}
	return m.noteBaseTime(s.stamp, at.base)
}

// noteBaseTime takes what the base has at the path of a stamp's file.
func (m *merger) noteBaseTime(s *Stamp, base node) (err error) {
	if s.role == sourceFile && base.exists() && !base.IsDir() {
		s.inBase, err = m.Base.originalTime(base.Attr)
	}
	return err
}

// planTimes finds which of our own files need the merge's time, and gives all stamps their delays.
func (m *merger) planTimes() error {
	theirs := stampsOf(m.steps)
	if len(m.steps) == 0 || len(theirs) == 0 && !m.bringsOutput {
		return nil
	}
	ours, changedSource, err := m.stepsForOurChanges()
	if err != nil {
		return err
	}
	all := append(stampsOf(ours), theirs...)
	var order timeOrder
	for _, s := range all {
		order.add(s)
	}
	order.sort()
	for _, s := range all {
		s.Delay = order.delay(s)
	}
	if changedSource {
		putInputsLast(all)
	}
	if !m.bringsOutput { // A file of ours that is to be older than all of theirs is so already.
		first := slices.MinFunc(theirs, byDelay)
		ours = slices.DeleteFunc(ours, func(s step) bool { return s.stamp.Delay < first.Delay })
	}
	// Our steps come first, so that one which takes the same file from theirs overrules them.
	m.steps = append(ours, m.steps...)
	return nil
}

func stampsOf(steps []step) (stamps []*Stamp) {
	for _, s := range steps {
		if s.stamp != nil {
			stamps = append(stamps, s.stamp)
		}
	}
	return stamps
}

func byDelay(a, b *Stamp) int { return cmp.Compare(a.Delay, b.Delay) }

// putInputsLast deals with generated files that nothing marks as such, and that therefore count as sources. In the
// base, such a file is newer than its inputs, or has not been made yet. So the sources that the base has go last, in
// the reverse of their order there. A generated file is then older than each of them that it was made from, whichever
// side changed which.
func putInputsLast(stamps []*Stamp) {
	last := slices.MaxFunc(stamps, byDelay).Delay
	inputs := slices.DeleteFunc(slices.Clone(stamps), func(s *Stamp) bool { return s.inBase.IsZero() })
	slices.SortStableFunc(inputs, func(a, b *Stamp) int { return cmp.Or(b.inBase.Compare(a.inBase), byDelay(a, b)) })
	for i, s := range inputs {
		s.Delay = last + time.Duration(1+i)
	}
}

// stepsForOurChanges returns steps that stamp the files that we have changed since the base, and reports whether any
// source is among those files. Programs and intermediate files get no step. Unless the merge brings build output, only
// the sources that the base has get one.
func (m *merger) stepsForOurChanges() (steps []step, changedSource bool, err error) {
	inBase := map[*Path]node{}
	err = m.eachChangedFile(m.Base, m.Ours, func(file filesys.Attr, at filesys.Dentry) error {
		dir, err := m.Ours.pathTo(at.Dir)
		if err != nil {
			return err
		}
		ours := node{file, at, dir.join(at.Name)}
		base, err := m.Base.resolve(ours.path, inBase)
		if err != nil || changedSource && !base.exists() && !m.bringsOutput {
			return err
		}
		stamp, err := m.stampOurs(base, ours)
		if stamp == nil || err != nil {
			return err
		}
		changedSource = changedSource || stamp.role == sourceFile
		if stamp.inBase.IsZero() && !m.bringsOutput {
			return nil
		}
		steps = append(steps, step{stamp: stamp})
		return m.Spend(stepBytes / 2)
	})
	return steps, changedSource, err
}

// stampOurs returns nil for a file that keeps its time. That includes one which only an earlier merge has stamped.
func (m *merger) stampOurs(base, ours node) (*Stamp, error) {
	if unchanged, err := m.isUnchanged(base, ours); unchanged || err != nil {
		return nil, err
	}
	stamp, err := m.ourRoles.stampFor(ours.Attr, ours.Dentry)
	if stamp == nil || stamp.role == programFile || err != nil {
		return nil, err
	}
	stamp.ours = true
	return stamp, m.noteBaseTime(stamp, base)
}

// isUnchanged compares the times first, which spares it from reading the bytes of a file that has been written.
func (m *merger) isUnchanged(base, ours node) (bool, error) {
	if !base.exists() {
		return false, nil
	}
	if same, err := m.ourChanges.sameTime(base, ours); !same || err != nil {
		return false, err
	}
	return m.ourChanges.alike(base, ours)
}

// applyToOurs stamps a file of ours. The plan does not depend on that file, so it may have been written or removed.
func (s *Stamp) applyToOurs(t *filesys.Txn) error {
	file, err := t.Stat(s.File)
	isOldVersion := err == nil && file.Type() == 0
	if isOldVersion || errors.Is(err, errs.ErrStale) {
		return nil
	}
	if err != nil {
		return err
	}
	original, err := t.OriginalTime(file)
	if err != nil {
		return err
	}
	return t.Stamp(s.File, t.Now.Add(s.Delay), original)
}
