package compare

import (
	"errors"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file handles a merge that brings build output. Neither side built with the other's changes, so the changed files
// of both get the merge's time, in the order of these ranks. Intermediate files and our programs keep their times, and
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
func (m *merger) stampTheirs(s *step, theirs node) (err error) {
	if m.DryRun {
		return nil
	}
	s.stamp, err = m.theirRoles.stampFor(theirs.Attr, theirs.Dentry)
	if s.stamp == nil || s.stamp.role != sourceFile {
		m.bringsOutput = true
	}
	return err
}

// planTimes finds which of our own files need the merge's time, and gives all stamps their delays.
func (m *merger) planTimes() error {
	ours, err := m.stepsForOurChanges()
	if err != nil {
		return err
	}
	// Our steps come first, so that one which takes the same file from theirs overrules them.
	m.steps = append(ours, m.steps...)
	var order timeOrder
	for _, s := range m.steps {
		if s.stamp != nil {
			order.add(s.stamp)
		}
	}
	order.sort()
	for _, s := range m.steps {
		if s.stamp != nil {
			s.stamp.Delay = order.delay(s.stamp)
		}
	}
	return nil
}

// stepsForOurChanges returns steps that stamp the files that we have changed since the base, apart from programs and
// intermediate files. There are none unless the merge brings build output.
func (m *merger) stepsForOurChanges() (steps []step, err error) {
	if !m.bringsOutput || len(m.steps) == 0 {
		return nil, nil
	}
	err = m.eachChangedFile(m.Base, &roleFinder{state: m.Ours, advisor: m.Advisor}, func(stamp Stamp) error {
		if stamp.role == programFile {
			return nil
		}
		stamp.ours = true
		steps = append(steps, step{stamp: &stamp})
		return m.Spend(stepBytes / 2)
	})
	return steps, err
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
