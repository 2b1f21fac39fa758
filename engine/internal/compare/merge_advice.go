package compare

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file merges the paths for which the advisor has rules of its own.

// Note is something that the advisor has to say about a directory.
type Note struct {
	Path *Path
	Text string
}

func (m *merger) placeOf(at position) advice.Place {
	dir, name := at.path.Split()
	_, dirName := dir.Split()
	return advice.Place{
		Name: name, DirName: dirName, Source: m.TheirName, Base: m.Base.Tree().Node(at.base.Attr),
		Ours: m.Ours.Tree().Node(at.ours.Attr), Theirs: m.Theirs.Tree().Node(at.theirs.Attr),
	}
}

// adviceErr returns the first error of the advisor's reads.
func (m *merger) adviceErr() error {
	return cmp.Or(m.Base.Tree().Err(), m.Ours.Tree().Err(), m.Theirs.Tree().Err())
}

func (m *merger) advise(at position) (_ advice.Advice, err error) {
	if m.Advisor == nil {
		return advice.Advice{}, nil
	}
	place := m.placeOf(at)
	place.BothChanged = func() (both bool) {
		both, err = m.bothChanged(at)
		return both
	}
	place.TheyChanged = func(matches func(string) bool) (found bool) {
		if !at.theirs.IsDir() || !at.ours.IsDir() {
			return false
		}
		err = m.theirChanges.candidates(at.base, at.theirs, func(name string) error {
			found = found || matches(name)
			return nil
		})
		return found && err == nil
	}
	place.IsTracked = func() (tracked bool) {
		tracked, err = m.eitherSays(at, advice.Scope.Tracks)
		return tracked
	}
	advised := m.Advisor.Advise(place)
	return advised, cmp.Or(err, m.adviceErr())
}

// eitherSays asks each side's version control about a position, if that side has anything there.
func (m *merger) eitherSays(at position, ask func(advice.Scope, string) bool) (bool, error) {
	for roles, n := range map[*roleFinder]node{&m.ourRoles: at.ours, &m.theirRoles: at.theirs} {
		if !n.exists() || at.path == nil {
			continue
		}
		scope, name, err := roles.scopeOf(n.Dentry)
		if err != nil || scope != nil && ask(scope, name) {
			return true, cmp.Or(err, m.adviceErr())
		}
	}
	return false, m.adviceErr()
}

// bothChanged reports whether each side has changed any of some positions.
func (m *merger) bothChanged(positions ...position) (bool, error) {
	ours, theirs := false, false
	for _, at := range positions {
		if at.contested && !at.base.exists() {
			return true, nil
		}
		theirsAlike, err := m.theirChanges.alike(at.base, at.theirs)
		if err != nil {
			return false, err
		}
		oursAlike, err := m.ourChanges.alike(at.base, at.ours)
		if err != nil {
			return false, err
		}
		ours, theirs = ours || !oursAlike, theirs || !theirsAlike
	}
	return ours && theirs, nil
}

// follow is decide for a position that has a rule other than the usual one.
func (m *merger) follow(at position, advised advice.Advice) (remains bool, err error) {
	m.Agreed = true // The base must move even if ours stays as it is.
	if choice := m.choiceAt(at.path); choice != "" && advised.Rule == advice.Either {
		m.chosen[choice] = true
		if m.At[choice] == Theirs {
			return false, m.mirror(at)
		}
	}
	for _, text := range advised.Notes {
		m.Notes = append(m.Notes, Note{at.path, text})
	}
	switch advised.Rule {
	case advice.KeepOurs, advice.Either:
		return at.ours.exists(), nil
	case advice.TakeTheirs:
		return false, m.mirror(at)
	case advice.Whole:
		taken, err := m.decideAsOne(advised.Why, at)
		return at.ours.exists() && !taken, err
	}
	m.inodesRead[at.ours.Ino] = true
	for _, name := range slices.Sorted(maps.Keys(advised.Files)) {
		if err := m.writeFile(at, name, advised.Files[name]); err != nil {
			return true, err
		}
	}
	return true, m.followBelow(at, ".", advised)
}

// followBelow applies the rules for the names in a directory, whose path from the advised one is given.
func (m *merger) followBelow(dir position, relative string, advised advice.Advice) error {
	return m.eachDiffering(dir, func(at position) (err error) {
		below := path.Join(relative, at.path.name)
		switch rule := advised.Below(below); {
		case rule == advice.KeepOurs:
		case rule == advice.TakeTheirs:
			err = m.mirror(at)
		case rule == advice.Whole:
			_, err = m.decideAsOne("", at)
		case rule == advice.Union:
			err = m.union(at)
		case rule == advice.ByName && at.ours.IsDir() && at.theirs.IsDir():
			err = m.followBelow(at, below, advised)
		default:
			_, err = m.decide(at)
		}
		return err
	})
}

// eachDiffering visits the names at which the two sides of a directory may differ, whatever the base has there.
func (m *merger) eachDiffering(dir position, visit func(position) error) error {
	in := &resultDir{ino: dir.ours.Ino}
	return m.eachName(m.sides, dir.ours, dir.theirs, func(name string) error {
		at, err := m.enter(dir, in, name)
		if err != nil {
			return err
		}
		return visit(at)
	})
}

// mirror plans to make ours the same as theirs. Unlike take, it leaves alone what is the same already.
func (m *merger) mirror(at position) error {
	if !at.ours.IsDir() || !at.theirs.IsDir() {
		if alike, err := m.sides.alike(at.ours, at.theirs); alike || err != nil {
			return err
		}
		return m.take(at)
	}
	differ, err := dirsDiffer(m.sides, at.ours, at.theirs)
	if differ && err == nil {
		err = m.copyDirAttrs(at)
	}
	if err != nil {
		return err
	}
	m.inodesRead[at.ours.Ino] = true
	return m.eachDiffering(at, m.mirror)
}

// union plans to add what only theirs has.
func (m *merger) union(at position) error {
	switch {
	case at.ours.IsDir() && at.theirs.IsDir():
		return m.eachDiffering(at, m.union)
	case !at.ours.exists():
		return m.take(at)
	}
	return nil
}

// decideAsOne plans some positions as one conflict, which goes by the first one's path. It reports whether theirs wins.
func (m *merger) decideAsOne(why string, positions ...position) (taken bool, err error) {
	allAlike := true
	for _, at := range positions {
		alike, err := m.sides.alike(at.ours, at.theirs)
		if err != nil {
			return false, err
		}
		allAlike = allAlike && alike
	}
	m.Agreed = true
	if allAlike {
		return false, nil
	}
	theirsWins := m.conflict(positions[0], why)
	if err := m.findStranded(positions...); !theirsWins || err != nil {
		return false, err
	}
	for _, at := range positions {
		if err := m.mirror(at); err != nil {
			return false, err
		}
	}
	return true, nil
}

// groupKey is a group's directory and its first name.
type groupKey struct {
	dir  *Path
	name string
}

// decideGroup plans a name together with those that belong with it, if both sides have changed any of them. It reports
// whether the name needs nothing more.
func (m *merger) decideGroup(dir position, in *resultDir, name string) (decided bool, err error) {
	if m.Advisor == nil {
		return false, nil
	}
	names := m.Advisor.Group(m.placeOf(dir), name)
	if err := m.adviceErr(); err != nil || names == nil {
		return false, err
	}
	first := groupKey{dir.path, names[0]}
	if decided, seen := m.groups[first]; seen {
		return decided, nil
	}
	members := make([]position, len(names))
	for i, member := range names {
		if members[i], err = m.enter(dir, in, member); err != nil {
			return false, err
		}
	}
	decided, err = m.bothChanged(members...)
	m.groups[first] = decided
	if !decided || err != nil {
		return false, err
	}
	_, err = m.decideAsOne("it is a database, together with its logs", members...)
	return true, err
}

// writeFile plans to write a file of the advisor's, at a path from a directory.
func (m *merger) writeFile(dir position, relative, content string) error {
	w := &fileWrite{top: dir.ours.Attr, names: strings.Split(relative, "/"), content: content}
	at := dir.path
	for _, name := range w.names {
		at = at.join(name)
	}
	change := PlannedChange{Kind: Added, Path: at, New: filesys.Attr{Mode: w.mode(), Size: int64(len(content))}}
	if old := m.Ours.Tree().Node(dir.ours.Attr).Find(relative); old.Exists() {
		change.Kind, change.Old, change.Aspects = Modified, old.Attr, Content
	}
	m.Changes, m.writes = append(m.Changes, change), append(m.writes, w)
	m.NewBytes += int64(len(content))
	return cmp.Or(m.adviceErr(), m.Spend(stepBytes+int64(len(content))))
}
