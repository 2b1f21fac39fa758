package compare

import (
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file merges a file that one side has renamed, or moved with its directory, and the other has changed. The
// change goes to the new name. That is decided at the old name, before it is known what becomes of the new one. So each
// such rename is checked at the end, and if it has not held, the merge is planned again with a conflict in its place.

// renameMemory is what each plan of one merge leaves to the next.
type renameMemory struct {
	ourRenames, theirRenames *renameFinder
	unfollowed               map[ino]bool            // by the base's inode, the files whose renames did not hold
	sharedBases              map[filesys.Dentry]node // by their name, the base of each file that both renamed alike
	stranded                 strandedFiles
}

// followedRename is a file that has its new name at a position.
type followedRename struct {
	to       position
	byTheirs bool
}

// followRename plans a file that only one side still has at a position, if the other has renamed it.
func (m *merger) followRename(at position) (followed bool, err error) {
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

func isPlain(n node) bool { return n.Type() == syscall.S_IFREG && n.Links == 1 }

// canFollow reports whether a change to a file may be taken to its new name. The advisor's rules go by path, so they
// would not see a change that arrives in this way, and it could mix two databases.
func (m *merger) canFollow(was node, side *State, to rename) (bool, error) {
	if !isPlain(was) || !isPlain(to.node) || to.ambiguous {
		return false, nil
	}
	if group, err := m.groupOf(m.Base, was); group != nil || err != nil {
		return false, err
	}
	if group, err := m.groupOf(side, to.node); group != nil || err != nil {
		return false, err
	}
	if hidden, err := m.isPutAside(was, side, to.node); hidden || err != nil {
		return false, err
	}
	return m.isOrdinary(side, to.node)
}

// isPutAside reports whether a file has been moved to where version control no longer sees it, as a backup is.
func (m *merger) isPutAside(was node, side *State, to node) (bool, error) {
	roles := &m.theirRoles
	if side == m.Ours {
		roles = &m.ourRoles
	}
	if ignored, err := roles.ignores(to.Dentry); !ignored || err != nil {
		return false, err
	}
	wasIgnored, err := m.baseRoles.ignores(was.Dentry)
	return !wasIgnored, err
}

// isFreeIn reports whether some states all have nothing at a path.
func isFreeIn(at *Path, states ...*State) (bool, error) {
	for _, s := range states {
		if n, err := s.nodeAt(at); n.exists() || err != nil {
			return false, err
		}
	}
	return true, nil
}

// destination returns the node to which one side has renamed a file, if the other side's change can follow it there.
func (m *merger) destination(file node, side *renameFinder, other *State) (node, error) {
	to, err := side.find(file)
	if err != nil {
		return node{}, err
	}
	if can, err := m.canFollow(file, side.b, to); !can || err != nil {
		return node{}, err
	}
	if free, err := isFreeIn(to.path, m.Base, other); !free || err != nil {
		return node{}, err
	}
	return to.node, nil
}

// followOurRename applies their change to the file that we have renamed.
func (m *merger) followOurRename(from position) (followed bool, err error) {
	renamed, err := m.destination(from.base, m.ourRenames, m.Theirs)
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
		err = m.mergeIntoOurRename(from, to)
	}
	m.followed = append(m.followed, followedRename{to: to})
	return true, err
}

// mergeIntoOurRename plans a file that we have renamed, and that both sides have changed.
func (m *merger) mergeIntoOurRename(from, to position) error {
	c, err := m.combinationFor(to, from.path)
	if err != nil {
		return err
	}
	if c != nil {
		return m.takeCombination(to, c)
	}
	theirsWins := m.conflict(from, "")
	if err := m.findStranded(to); !theirsWins || err != nil {
		return err
	}
	return m.take(to)
}

// followTheirRename takes the old name from the file that we have changed, and leaves addFile to give it the new one.
func (m *merger) followTheirRename(from position) (followed bool, err error) {
	renamed, err := m.destination(from.base, m.theirRenames, m.Ours)
	if !renamed.exists() || err != nil {
		return false, err
	}
	to := position{base: from.base, ours: from.ours, theirs: renamed, path: renamed.path}
	keepOurs, err := m.theirChanges.alike(to.base, to.theirs)
	if err == nil && !keepOurs {
		keepOurs, err = m.sides.alike(to.ours, to.theirs)
	}
	if err == nil && !keepOurs {
		keepOurs, err = m.mergeIntoTheirRename(from, to)
	}
	if err != nil {
		return false, err
	}
	if keepOurs {
		m.movedFiles[renamed.Ino], m.used[from.ours.Ino] = to, true
	}
	m.noteTimeStep(to)
	m.followed = append(m.followed, followedRename{to: to, byTheirs: true})
	return true, m.remove(from)
}

// mergeIntoTheirRename plans the content of a file that they have renamed, and that both sides have changed.
func (m *merger) mergeIntoTheirRename(from, to position) (keepOurs bool, err error) {
	c, err := m.combinationFor(to, from.path)
	if err != nil {
		return false, err
	}
	if c != nil {
		return false, m.keepCombination(to.theirs, c)
	}
	theirsWins := m.conflict(from, "")
	return !theirsWins, m.findStranded(to)
}

// moveFile plans to give a file of ours, as it is, the name at a position.
func (m *merger) moveFile(moved, at position) (err error) {
	s := step{in: at.in, name: at.path.name, inode: new(moved.ours.Ino)}
	m.inodeFor[at.theirs.Ino] = s.inode
	if err := m.stampTheirs(&s, moved.theirs); err != nil {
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

// checkRenames asks for another plan unless this one keeps the new name of each rename that it has followed.
func (m *merger) checkRenames() {
	for _, r := range m.followed {
		held := m.inodeFor[r.to.theirs.Ino] != nil
		if !r.byTheirs {
			held = !m.willBeRemoved(r.to.path)
		}
		if !held {
			m.unfollowed[r.to.base.Ino], m.planAgain = true, true
		}
	}
}
