package compare

import (
	"syscall"
)

// This file merges a file that one side has renamed, or moved with its directory, and the other has changed. The
// change goes to the new name. That is decided at the old name, before it is known what becomes of the new one. So each
// such rename is checked at the end, and if it has not held, the merge is planned again with a conflict in its place.

// followedRename is a file that has its new name at a position.
type followedRename struct {
	to       position
	byTheirs bool
}

// followRename plans a file that only one side still has at a position. It reports false if that is a conflict.
func (m *merger) followRename(at position) (followed bool, err error) {
	isPlain := func(n node) bool { return n.Type() == syscall.S_IFREG && n.Links == 1 }
	switch {
	case m.WholeFiles || !isPlain(at.base) || m.unfollowed[at.base.Ino]:
		return false, nil
	case !at.ours.exists() && isPlain(at.theirs):
		return m.followOurRename(at)
	case !at.theirs.exists() && isPlain(at.ours):
		return m.followTheirRename(at)
	}
	return false, nil
}

// renamedIn returns what a side has made of a file of the base, if it still has that very inode, under one name.
func (m *merger) renamedIn(side *State, file node) (node, error) {
	now, err := m.Base.counterpart(file.Ino, side)
	if now == 0 || err != nil {
		return node{}, err
	}
	names, err := side.dentries(now)
	if len(names) != 1 || err != nil {
		return node{}, err
	}
	renamed, err := side.at(names[0])
	if err != nil {
		return node{}, err
	}
	return side.withRealAttrs(renamed)
}

// isFreeIn reports whether some states all have nothing at a path.
func isFreeIn(at *Path, states ...*State) (bool, error) {
	for _, s := range states {
		if n, err := s.resolve(at, map[*Path]node{}); n.exists() || err != nil {
			return false, err
		}
	}
	return true, nil
}

// destination returns the node to which one side has renamed a file, unless the base or the other side has used that
// path for something else.
func (m *merger) destination(file node, side, other *State) (node, error) {
	renamed, err := m.renamedIn(side, file)
	if !renamed.exists() || err != nil {
		return node{}, err
	}
	if free, err := isFreeIn(renamed.path, m.Base, other); !free || err != nil {
		return node{}, err
	}
	return renamed, nil
}

// followOurRename applies their change to the file that we have renamed.
func (m *merger) followOurRename(from position) (followed bool, err error) {
	renamed, err := m.destination(from.base, m.Ours, m.Theirs)
	if !renamed.exists() || err != nil {
		return false, err
	}
	to := position{base: from.base, theirs: from.theirs, path: renamed.path, in: &resultDir{ino: renamed.Dir}}
	if to.ours, err = m.resolve(to.path); err != nil {
		return false, err
	}
	agreed, err := m.sides.alike(to.ours, to.theirs)
	if err != nil {
		return false, err
	}
	onlyRenamed, err := m.ourChanges.alike(to.base, to.ours)
	switch {
	case err != nil:
		return false, err
	case agreed:
		m.Agreed = true
	case onlyRenamed:
		err = m.take(to)
	default:
		var c *combination
		if c, err = m.combinationFor(to, from.path); c == nil || err != nil {
			return false, err
		}
		err = m.takeCombination(to, c)
	}
	m.followed = append(m.followed, followedRename{to: to})
	return true, err
}

// followTheirRename takes the old name from the file that we have changed, and leaves addFile to give it the new one.
func (m *merger) followTheirRename(from position) (followed bool, err error) {
	renamed, err := m.destination(from.base, m.Theirs, m.Ours)
	if !renamed.exists() || err != nil {
		return false, err
	}
	to := position{base: from.base, ours: from.ours, theirs: renamed, path: renamed.path}
	keepOurs, err := m.theirChanges.alike(to.base, to.theirs)
	if err == nil && !keepOurs {
		keepOurs, err = m.sides.alike(to.ours, to.theirs)
	}
	if err != nil {
		return false, err
	}
	if keepOurs {
		m.movedFiles[renamed.Ino], m.used[from.ours.Ino] = to, true
	} else {
		c, err := m.combinationFor(to, from.path)
		if c == nil || err != nil {
			return false, err
		}
		if err := m.keepCombination(renamed, c); err != nil {
			return false, err
		}
	}
	m.noteTimeStep(to)
	m.followed = append(m.followed, followedRename{to: to, byTheirs: true})
	return true, m.remove(from)
}

// moveFile plans to give a file of ours, as it is, the name at a position.
func (m *merger) moveFile(moved, at position) (err error) {
	s := step{in: at.in, name: at.path.name, inode: new(moved.ours.Ino)}
	m.inodeFor[at.theirs.Ino] = s.inode
	if err := m.stampTheirs(&s, moved); err != nil {
		return err
	}
	if s.stamp != nil {
		s.stamp.Original, err = m.Ours.originalTime(moved.ours.Attr)
	}
	m.steps = append(m.steps, s)
	delete(m.removed, moved.ours.Dentry)
	m.Changes = append(m.Changes, PlannedChange{
		Kind: Renamed, Path: at.path, From: moved.ours.path, Old: moved.ours.Attr, New: moved.ours.Attr,
	})
	return err
}

// checkRenames reports whether the plan keeps the new name of each rename that it has followed. It adds the others to
// unfollowed.
func (m *merger) checkRenames() (allHeld bool) {
	allHeld = true
	for _, r := range m.followed {
		held := m.inodeFor[r.to.theirs.Ino] != nil
		if !r.byTheirs {
			held = !m.willBeRemoved(r.to.path)
		}
		if !held {
			m.unfollowed[r.to.base.Ino], allHeld = true, false
		}
	}
	return allHeld
}
