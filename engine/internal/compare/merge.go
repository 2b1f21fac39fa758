package compare

import (
	"cmp"

	"github.com/coppicefs/coppice/engine/internal/filesys"
)

// This file decides a merge, path by path. A side that has changed a path wins over one that has not, and times
// alone are no change to stand in another's way. Directories are entered, unless the other side has something else there.

// Side is one of the two in a merge. Ours is the one that is changed.
type Side string

// The sides.
const (
	Ours   Side = "ours"
	Theirs Side = "theirs"
)

// Conflict is a path that both sides have changed, each in its own way. To remove a directory is also to remove whatever
// the other side adds to it.
type Conflict struct {
	Path         string
	Ours, Theirs Kind
}

// Merge describes one.
type Merge struct {
	Base, Ours, Theirs *State
	// Prefer decides conflicts. With neither side, the plan has no steps if there are any.
	Prefer Side
	// DryRun leaves the steps out.
	DryRun bool
	// IsOpen reports whether one of our files is. It is then replaced, and its readers keep what it held.
	IsOpen func(filesys.Ino) bool
}

// position is what each state has at one path.
type position struct {
	base, ours, theirs node
	path               *route
	in                 *folder
	// contested is set if one side has removed the directory that it is in.
	contested bool
	// key is its own in a linked bucket, if that matters.
	key string
}

// folder is a directory of the result.
type folder struct {
	ino ino // zero for a new one, until the plan is applied
	// missing is set while no step makes it.
	missing *position
}

type merger struct {
	Merge
	*Plan
	theirChanges, ourChanges, sides *pair

	// Additions are planned before removals, since a directory that is in both can be moved.
	newDirs, removals, purges, newFiles []position
	doomed, claimed                     map[ino]bool
	removing                            bool

	// These are for finding an inode of ours to stand for each file of theirs.
	placed    map[ino]*ino // by theirs
	used      map[ino]bool
	namesLost map[ino]uint32
	kept      []filesys.Dentry // names that were to be detached
	removed   map[filesys.Dentry]Change
	resolved  map[*route]node // what we have at the routes of the base and of theirs

	products productFinder
	// textBytes is the excess length of the paths that the outcome has gained since memory was last counted.
	textBytes int64
}

// Plan works out a merge. It costs what theirs has changed, and if they removed a directory, what ours has too.
func (h Host) Plan(merge Merge) (*Plan, error) {
	m := &merger{
		Merge: merge, doomed: map[ino]bool{}, claimed: map[ino]bool{},
		placed: map[ino]*ino{}, used: map[ino]bool{}, namesLost: map[ino]uint32{}, removed: map[filesys.Dentry]Change{},
		resolved: map[*route]node{}, products: productFinder{state: merge.Theirs},
		Plan:         &Plan{Host: h, began: merge.Ours.Root, detached: map[filesys.Dentry]ino{}, consulted: map[filesys.Dentry]bool{}, held: map[ino]bool{}},
		theirChanges: &pair{Host: h, a: merge.Base, b: merge.Theirs},
		ourChanges:   &pair{Host: h, a: merge.Base, b: merge.Ours},
		sides:        &pair{Host: h, a: merge.Ours, b: merge.Theirs},
	}
	base, err := m.Base.root()
	if err != nil {
		return nil, err
	}
	ours, err := m.Ours.root()
	if err != nil {
		return nil, err
	}
	theirs, err := m.Theirs.root()
	if err != nil {
		return nil, err
	}
	if err := m.theirChanges.mark(); err != nil {
		return nil, err
	}
	m.resolved[nil] = ours
	err = m.mergeDirs(position{base: base, ours: ours, theirs: theirs})
	err = drain(err, &m.newDirs, m.addDir)
	m.removing = true
	err = drain(err, &m.removals, func(at position) error {
		_, err := m.removeDir(at)
		return err
	})
	err = drain(err, &m.purges, m.purge)
	if err = drain(err, &m.newFiles, m.addFile); err != nil {
		return nil, err
	}
	return m.Plan, m.finish()
}

// drain does nothing after an error. The queue may grow meanwhile.
func drain(err error, queue *[]position, plan func(position) error) error {
	for err == nil && len(*queue) > 0 {
		next := (*queue)[0]
		*queue = (*queue)[1:]
		err = plan(next)
	}
	return err
}

// enter returns the position of a name in a directory.
func (m *merger) enter(dir position, in *folder, name string) (at position, err error) {
	contested := dir.base.IsDir() && (!dir.ours.exists() || !dir.theirs.exists())
	at = position{path: dir.path.join(name), in: in, contested: contested}
	at.base, err = m.Base.childAt(dir.base, at.path)
	if err != nil {
		return at, err
	}
	at.ours, err = m.ourChild(dir.ours, name)
	if err != nil {
		return at, err
	}
	at.theirs, err = m.Theirs.childAt(dir.theirs, at.path)
	if err != nil {
		return at, err
	}
	if m.claimed[at.ours.Ino] {
		at.base, at.ours = node{}, node{}
	}
	at.key, err = m.keyIn(dir, name)
	return at, err
}

// ourChild notes that the plan goes by what we have at a name.
func (m *merger) ourChild(dir node, name string) (node, error) {
	n, err := m.Ours.child(dir, name)
	if err == nil {
		n, err = m.Ours.whole(n) // as any change to it would
	}
	if m.consulted[n.Dentry] = true; n.exists() && !n.IsDir() {
		m.held[n.Ino] = false
	}
	if err != nil {
		return n, err
	}
	return n, m.spend(markBytes)
}

// text returns a path for the outcome, whose memory the next call of spend counts.
func (m *merger) text(at *route) string {
	text := at.String()
	m.textBytes += int64(max(0, len(text)-usualPath))
	return text
}

func (m *merger) spend(bytes int64) error {
	bytes, m.textBytes = bytes+pathCopies*m.textBytes, 0
	return m.Spend(bytes)
}

// decide reports whether we have anything at a position afterwards, if theirs has nothing there.
func (m *merger) decide(at position) (remains bool, err error) {
	switch doubt, err := m.doubt(at); {
	case err != nil || doubt == notTheirDoing:
		return at.ours.exists(), err
	case doubt == unknownBase:
		return m.contest(at)
	case at.theirs.IsDir() && at.ours.IsDir():
		return true, m.mergeDirs(at)
	case at.theirs.IsDir() && !at.ours.exists() && (at.base.IsDir() || doubt == bucketsFolder):
		return false, m.reviveDir(at)
	case !at.theirs.exists() && at.ours.IsDir() && at.base.IsDir() && m.removing:
		return m.removeDir(at)
	case !at.theirs.exists() && at.ours.IsDir() && at.base.IsDir():
		m.doomed[at.ours.Ino], m.removals = true, append(m.removals, at)
		return true, nil
	case at.contested && !at.base.exists():
		return m.contest(at)
	}
	return m.decideWhole(at)
}

func (m *merger) decideWhole(at position) (remains bool, err error) {
	if unchanged, err := m.theirChanges.alike(at.base, at.theirs); err != nil {
		return false, err
	} else if unchanged {
		return at.ours.exists(), m.carryTime(at)
	}
	unchanged, err := m.ourChanges.alike(at.base, at.ours)
	if unchanged && err == nil {
		unchanged, err = m.sawAll(at)
	}
	if err != nil {
		return false, err
	} else if unchanged {
		return false, m.take(at)
	}
	return m.contest(at)
}

// carryTime takes a file that theirs has only touched, if ours has not.
func (m *merger) carryTime(at position) error {
	if !at.base.exists() || at.base.IsDir() || !at.ours.exists() || at.ours.IsDir() {
		return nil
	} else if differs, err := m.theirChanges.aspects(at.base, at.theirs); differs == 0 || err != nil {
		return err
	} else if differs, err := m.ourChanges.aspects(at.base, at.ours); differs != 0 || err != nil {
		return err
	}
	return m.take(at)
}

// contest is for a position that both sides have changed, perhaps in the same way.
func (m *merger) contest(at position) (remains bool, err error) {
	if agreed, err := m.sides.alike(at.ours, at.theirs); agreed || err != nil || !m.conflict(at) {
		m.Agreed = m.Agreed || agreed
		return at.ours.exists(), err
	}
	return false, m.take(at)
}

// conflict notes one, and reports whether theirs wins it.
func (m *merger) conflict(at position) bool {
	did := func(n node) Kind {
		switch {
		case !n.exists():
			return Removed
		case !at.base.exists():
			return Added
		}
		return Modified
	}
	m.Conflicts = append(m.Conflicts, Conflict{m.text(at.path), did(at.ours), did(at.theirs)})
	return m.Prefer == Theirs
}

// dirsDiffer compares a directory's own attributes. Anything else differs from one.
func dirsDiffer(p *pair, a, b node) (bool, error) {
	if !a.IsDir() || !b.IsDir() {
		return true, nil
	}
	differs, err := p.aspects(a, b)
	return differs != 0, err
}

// mergeDirs is for a directory that both sides have.
func (m *merger) mergeDirs(at position) error {
	differ, err := dirsDiffer(m.theirChanges, at.base, at.theirs)
	if differ && err == nil {
		differ, err = dirsDiffer(m.sides, at.ours, at.theirs)
		m.Agreed = m.Agreed || !differ
	}
	if differ && err == nil {
		var both bool
		if both, err = dirsDiffer(m.ourChanges, at.base, at.ours); err == nil && (!both || m.conflict(at)) {
			err = m.restyleDir(at)
		}
	}
	if err != nil {
		return err
	}
	return m.decideTheirChanges(at, &folder{ino: at.ours.Ino})
}

// reviveDir is for one that we have removed. It comes back only for what theirs wins in it.
func (m *merger) reviveDir(at position) error {
	dir := &folder{missing: &at}
	if differs, err := dirsDiffer(m.theirChanges, at.base, at.theirs); err != nil {
		return err
	} else if differs && at.base.IsDir() && m.conflict(at) {
		if err := m.require(dir); err != nil {
			return err
		}
	}
	return m.decideTheirChanges(at, dir)
}

// mergeLevelBytes is what a merge holds on its stack for each directory that it is in, beyond what any walk does.
const mergeLevelBytes = 2 << 10

// eachName is that of a pair, for a visit that may enter the directories that it meets.
func (m *merger) eachName(p *pair, a, b node, visit func(name string) error) error {
	err := m.spend(mergeLevelBytes)
	if err == nil {
		err = p.eachName(a, b, visit)
	}
	refundErr := m.spend(-mergeLevelBytes) // The memory is given back even after a failure.
	return cmp.Or(err, refundErr)
}

func (m *merger) decideTheirChanges(dir position, in *folder) error {
	return m.eachName(m.theirChanges, dir.base, dir.theirs, func(name string) error {
		at, err := m.enter(dir, in, name)
		if err == nil {
			_, err = m.decide(at)
		}
		return err
	})
}

// removeDir is for one that theirs has removed. It stays only for what we win in it.
func (m *merger) removeDir(dir position) (remains bool, err error) {
	if m.claimed[dir.ours.Ino] {
		return false, nil
	}
	m.held[dir.ours.Ino] = true
	if remains, err = dirsDiffer(m.ourChanges, dir.base, dir.ours); err != nil {
		return false, err
	}
	remains = remains && !m.conflict(dir)
	err = m.eachName(m.sides, dir.ours, node{}, func(name string) error {
		at, err := m.enter(dir, nil, name)
		if err != nil {
			return err
		}
		stays, err := m.decide(at)
		remains = remains || stays
		return err
	})
	if remains || err != nil {
		return remains, err
	}
	return false, m.remove(dir)
}
