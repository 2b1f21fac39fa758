package compare

import "github.com/coppicefs/coppice/internal/disk/filesys"

// This file keeps a file that neither side has removed. If one side has renamed it, and its new path loses a conflict,
// the other half of the rename would leave it with no name. So the merge is planned again, without that half.

// strandedFiles are the names of the base that stay as the winner of a conflict has them.
type strandedFiles struct {
	winners map[filesys.Dentry]Side
	// ways are the names that lead to those which only theirs has, by the base's directory. A merge would not visit
	// them otherwise, since theirs has not changed them.
	ways map[ino]map[string]bool
}

// contest is the two sides of a conflict that has been decided.
type contest struct {
	side          Side // the winner's
	winner, loser *pair
	renames       *renameFinder // the loser's
}

// findStranded takes the positions of the conflict that has just been recorded.
func (m *merger) findStranded(positions ...position) error {
	side := m.Conflicts[len(m.Conflicts)-1].Winner
	if side == "" || m.PathsOnly {
		return nil
	}
	for _, at := range positions {
		c, lost := contest{side, m.ourChanges, m.theirChanges, m.theirRenames}, at.theirs
		if side == Theirs {
			c, lost = contest{side, m.theirChanges, m.ourChanges, m.ourRenames}, at.ours
		}
		if err := m.findStrandedIn(c, at.base, lost); err != nil {
			return err
		}
	}
	return nil
}

// findStrandedIn looks at and under a node that the result will lack, wherever that differs from a node of the base.
func (m *merger) findStrandedIn(c contest, base, lost node) error {
	if !lost.exists() {
		return nil
	}
	origins, err := c.renames.originsOf(lost, base)
	if err != nil {
		return err
	}
	for _, origin := range origins {
		kept, err := m.keepGroupAt(c, origin)
		if err != nil {
			return err
		}
		if kept {
			base = origin
		}
	}
	if !lost.IsDir() {
		return nil
	}
	if err := c.loser.mark(); err != nil {
		return err
	}
	return m.eachName(c.loser, base, lost, func(name string) error {
		was, err := m.Base.child(base, name)
		if err != nil {
			return err
		}
		is, err := c.loser.b.child(lost, name)
		if err != nil {
			return err
		}
		return m.findStrandedIn(c, was, is)
	})
}

// keepGroupAt is keepAt for a node of the base, together with those that belong with it.
func (m *merger) keepGroupAt(c contest, origin node) (kept bool, err error) {
	if kept, err = m.keepAt(c, origin); !kept || err != nil {
		return false, err
	}
	group, err := m.groupOf(m.Base, origin)
	if err != nil {
		return false, err
	}
	for _, name := range group {
		member, err := m.Base.nodeAt(origin.path.parent.join(name))
		if member.exists() && err == nil {
			_, err = m.keepAt(c, member)
		}
		if err != nil {
			return false, err
		}
	}
	return true, nil
}

// keepAt has a node of the base stay, if the loser has nothing at its path and the winner has left it as it was. A
// change by the winner would be a conflict of its own.
func (m *merger) keepAt(c contest, origin node) (kept bool, err error) {
	if free, err := isFreeIn(origin.path, c.loser.b); !free || err != nil {
		return false, err
	}
	now, err := c.winner.b.nodeAt(origin.path)
	if err != nil {
		return false, err
	}
	if alike, err := c.winner.alike(origin, now); !alike || err != nil {
		return false, err
	}
	if m.stranded.winners[origin.Dentry] != "" {
		return true, nil
	}
	m.stranded.winners[origin.Dentry], m.planAgain = c.side, true
	for at := origin.path; at != nil && c.side == Theirs; at = at.parent {
		dir, err := m.Base.nodeAt(at.parent)
		if err != nil {
			return false, err
		}
		if names := m.stranded.ways[dir.Ino]; names != nil {
			names[at.name] = true
			break
		}
		m.stranded.ways[dir.Ino] = map[string]bool{at.name: true}
	}
	return true, m.Spend(nodeBytes)
}

// keepStranded plans a position of the base that stays as one side has it.
func (m *merger) keepStranded(at position, winner Side) (remains bool, err error) {
	m.Notes = append(m.Notes, Note{at.path, "It stays here, since the path to which it was moved has lost a conflict."})
	if winner == Ours {
		return at.ours.exists(), nil
	}
	return false, m.take(at)
}
