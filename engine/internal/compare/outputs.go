package compare

import (
	"errors"

	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file orders the times of a merge of two sides, neither of which built with the other's changes. Their changed
// files get the merge's time, in the order of these ranks. Intermediate files, our programs and our remade files keep
// their times, and so are older still.
//
// No order suits two files of one role, since either may have been built from the other. Each such tie is broken as
// git breaks it: git brings no ignored file, and makes every file that it does bring the newest.
const (
	theirOutputRank  = iota // their programs and ignored files
	ourOutputRank           // our libraries, generated files and ignored files, any of which may be an input
	theirLibraryRank        // their libraries and generated files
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
	case s.role == libraryFile || s.role == generatedFile:
		return theirLibraryRank
	}
	return theirOutputRank
}

// stampTheirs gives a step the stamp for a file of theirs, and notes whether that must be older than our changes.
func (m *merger) stampTheirs(s *step, theirs node) (err error) {
	if m.DryRun {
		return nil
	}
	s.stamp, err = m.theirRoles.stampFor(theirs.Attr, theirs.Dentry)
	if s.stamp == nil || s.stamp.role != sourceFile && s.stamp.role != remadeFile {
		m.bringsOutput = true
	}
	return err
}

// maxMovedNames bounds the names that a merge visits in order to stamp what is in renamed directories.
const maxMovedNames = 10_000

// stampMovedDir stamps the files in a directory of ours that they have renamed, if a build may find them there.
func (m *merger) stampMovedDir(ours, theirs node) error {
	scope, _, err := m.theirRoles.scopeOf(theirs.Dentry)
	if m.DryRun || scope == nil || !scope.HasBuild() || err != nil {
		return err
	}
	if class, err := m.classOf(m.Theirs, theirs); class != advice.Ordinary || err != nil {
		return err
	}
	for _, name := range m.Theirs.Tree().Node(theirs.Attr).FirstNames(maxMovedNames - m.movedNames) {
		m.movedNames++
		if err := m.stampMoved(ours, theirs, name); err != nil {
			return err
		}
	}
	return m.Theirs.Tree().Err()
}

func (m *merger) stampMoved(ourDir, theirDir node, name string) error {
	ours, err := m.Ours.child(ourDir, name)
	if err != nil {
		return err
	}
	theirs, err := m.Theirs.child(theirDir, name)
	if !sameKind(ours, theirs) || err != nil {
		return err
	}
	if ours.IsDir() {
		return m.stampMovedDir(ours, theirs)
	}
	var s step
	if err := m.stampTheirs(&s, theirs); s.stamp == nil || err != nil {
		return err
	}
	s.stamp.File = ours.Ino
	m.steps = append(m.steps, s)
	return m.Spend(stepBytes / 2)
}

// planTimes finds which of our own files need the merge's time, and gives all stamps their delays.
func (m *merger) planTimes() error {
	if len(m.steps) > 0 && m.bringsOutput {
		ours, err := m.stepsForOurChanges()
		if err != nil {
			return err
		}
		// Our steps come first, so that one which takes the same file from theirs overrules them.
		m.steps = append(ours, m.steps...)
	}
	stamps := stampsOf(m.steps)
	var order timeOrder
	for _, s := range stamps {
		order.add(s)
	}
	order.sort()
	for _, s := range stamps {
		s.Delay = order.delay(s)
	}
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

// stepsForOurChanges returns steps that stamp the files that we have changed since the base.
func (m *merger) stepsForOurChanges() (steps []step, err error) {
	err = m.eachChangedFile(m.Base, m.Ours, func(file filesys.Attr, at filesys.Dentry) error {
		dir, err := m.Ours.pathTo(at.Dir)
		if err != nil {
			return err
		}
		ours := node{file, at, dir.join(at.Name)}
		base, err := m.Base.nodeAt(ours.path)
		if err != nil {
			return err
		}
		stamp, err := m.stampOurs(base, ours)
		if stamp == nil || err != nil {
			return err
		}
		steps = append(steps, step{stamp: stamp})
		return m.Spend(stepBytes / 2)
	})
	return steps, err
}

// stampOurs returns nil for a file that keeps its time. That includes one which only an earlier merge has stamped.
func (m *merger) stampOurs(base, ours node) (*Stamp, error) {
	if unchanged, err := m.isUnchanged(base, ours); unchanged || err != nil {
		return nil, err
	}
	stamp, err := m.ourRoles.stampFor(ours.Attr, ours.Dentry)
	if stamp == nil || stamp.role == programFile || stamp.role == remadeFile || err != nil {
		return nil, err
	}
	stamp.ours = true
	return stamp, nil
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
