package compare

import (
	"github.com/coppicefs/coppice/internal/disk/advice"
)

// This file merges a path of the base that both sides have vacated. By path they agree. But if one has renamed the file
// and the other has removed it, or renamed it to something else, that is a conflict, which goes by the old path.

func isVacated(at position) bool {
	return at.base.exists() && at.ours.exists() == at.theirs.exists() &&
		!sameKind(at.base, at.ours) && !sameKind(at.base, at.theirs)
}

// decideVacated plans what the base had at and under a position.
func (m *merger) decideVacated(at position) error {
	class, err := m.classOf(m.Base, at.base)
	if class == advice.Cache || err != nil {
		return err
	}
	if class == advice.Ordinary && at.base.IsDir() {
		return m.decideVacatedDir(at)
	}
	group, err := m.groupOf(m.Base, at.base)
	if group != nil && group[0] != at.base.Name || err != nil { // A log goes wherever its database does.
		return err
	}
	ours, err := m.ourRenames.find(at.base)
	if err != nil {
		return err
	}
	theirs, err := m.theirRenames.find(at.base)
	if !ours.exists() && !theirs.exists() || err != nil {
		return err
	}
	if ours.exists() && theirs.exists() && ours.path.equal(theirs.path) {
		return m.shareBase(at.base, ours, theirs)
	}
	if agreed, err := m.bothHaveEither(ours.node, theirs.node); agreed || err != nil {
		return err
	}
	loser, renames := theirs, m.theirRenames
	if theirsWins := m.conflict(position{base: at.base, path: at.path}, ""); theirsWins {
		loser, renames = ours, m.ourRenames
	}
	if !loser.exists() || loser.ambiguous || m.Conflicts[len(m.Conflicts)-1].Winner == "" {
		return nil
	}
	return m.discardGroup(renames, loser.node)
}

func (m *merger) decideVacatedDir(dir position) error {
	conflicts := len(m.Conflicts)
	err := m.eachName(m.theirChanges, dir.base, node{}, func(name string) (err error) {
		at := position{path: dir.path.join(name)}
		if at.base, err = m.Base.childAt(dir.base, at.path); !at.base.exists() || err != nil {
			return err
		}
		return m.decideVacated(at)
	})
	if len(m.Conflicts) == conflicts || err != nil {
		return err
	}
	if err := m.discardIfEmptied(m.ourRenames, dir.base); err != nil {
		return err
	}
	return m.discardIfEmptied(m.theirRenames, dir.base)
}

// bothHaveEither reports whether the sides are alike at the path of either node. One of them has then made the other's
// rename in a way that could not be traced.
func (m *merger) bothHaveEither(renamed ...node) (bool, error) {
	for _, n := range renamed {
		if !n.exists() {
			continue
		}
		ours, err := m.resolve(n.path)
		if err != nil {
			return false, err
		}
		theirs, err := m.Theirs.nodeAt(n.path)
		if err != nil {
			return false, err
		}
		if alike, err := m.sides.alike(ours, theirs); alike || err != nil {
			return alike, err
		}
	}
	return false, nil
}

// shareBase has a file that both sides have given the same new path merged there, against its version in the base.
func (m *merger) shareBase(base node, ours, theirs rename) error {
	if m.WholeFiles || m.sharedBases[theirs.Dentry].exists() {
		return nil
	}
	if can, err := m.canFollow(base, m.Ours, ours); !can || err != nil {
		return err
	}
	if can, err := m.canFollow(base, m.Theirs, theirs); !can || err != nil {
		return err
	}
	if alike, err := m.sides.alike(ours.node, theirs.node); alike || err != nil {
		return err
	}
	m.sharedBases[theirs.Dentry], m.planAgain = base, true
	return m.Spend(nodeBytes)
}

// discardGroup discards a node, together with those that belong with it.
func (m *merger) discardGroup(side *renameFinder, n node) error {
	group, err := m.groupOf(side.b, n)
	if err != nil {
		return err
	}
	if group == nil {
		return m.discard(side, n)
	}
	for _, name := range group {
		member, err := side.b.nodeAt(n.path.parent.join(name))
		if member.exists() && err == nil {
			err = m.discard(side, member)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// discard leaves a side's node out of the result. If the other side has used that path too, the path's own conflict
// decides it instead.
func (m *merger) discard(side *renameFinder, n node) error {
	other := m.Ours
	if side == m.ourRenames {
		other = m.Theirs
	}
	if used, err := other.nodeAt(n.path); sameKind(used, n) || err != nil {
		return err
	}
	isNew := !side.discarded[n.Dentry]
	side.discarded[n.Dentry] = true
	if side == m.theirRenames {
		m.planAgain = m.planAgain || isNew
		return nil
	}
	ours, err := m.resolve(n.path)
	if err != nil {
		return err
	}
	return m.take(position{ours: ours, path: n.path})
}

// discardIfEmptied discards what a side has renamed a directory to, if all that is in it has been discarded.
func (m *merger) discardIfEmptied(side *renameFinder, was node) error {
	dir, err := side.find(was)
	if !dir.exists() || err != nil {
		return err
	}
	names, discarded := 0, 0
	err = side.b.list(dir.node, true, func(name string) error {
		child, err := side.b.child(dir.node, name)
		names++
		if side.discarded[child.Dentry] {
			discarded++
		}
		return err
	})
	if discarded == 0 || discarded < names || err != nil {
		return err
	}
	return m.discard(side, dir.node)
}
