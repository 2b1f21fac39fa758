package compare

import (
	"cmp"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file decides a merge, path by path. A side that has changed a path wins over one that has not. A change of
// time alone never conflicts. Directories are merged name by name, unless one side has something else at that path.

// PlannedChange is what a merge does to one path. Unlike a Change it holds no path as text, since a plan keeps all of
// its changes at once.
type PlannedChange struct {
	Kind Kind
	// Path is the new path, or the old one if it is removed. From is nil unless the Kind is Renamed.
	Path, From *Path
	Aspects    Aspects
	// Old and New are zero where the path does not exist.
	Old, New filesys.Attr
	// Combined is set for a file that has the changes of both sides.
	Combined bool
}

// Merge describes a three-way merge.
type Merge struct {
	Base, Ours, Theirs *State
	// Choices decide conflicts. The plan has no steps if any is left undecided.
	Choices
	// WholeFiles never combines two sides' changes to one file.
	WholeFiles bool
	// PathsOnly, with WholeFiles, takes each rename for a removal and an addition.
	PathsOnly bool
	// OurName and TheirName are those of the two disks.
	OurName, TheirName string
	// DryRun leaves the steps out.
	DryRun bool
	// IsOpen reports whether one of our files is open. Such a file is replaced and not rewritten, so that its
	// readers keep its old content.
	IsOpen func(filesys.Ino) bool
}

// position is what each state has at one path.
type position struct {
	base, ours, theirs node
	path               *Path
	in                 *resultDir
	// contested is set if one side has removed the directory that it is in.
	contested bool
	// key is the path's key in a linked bucket, if theirs and the base may have imported different things there.
	key string
}

// resultDir is a directory of the merged tree.
type resultDir struct {
	ino ino // zero for a new one, until the plan is applied
	// missing is set until a step makes the directory.
	missing *position
}

type merger struct {
	Merge
	*Plan
	theirChanges, ourChanges, sides *pair

	// Additions are planned before removals, since a directory that is in both can be moved.
	newDirs, removals, purges, newFiles []position
	toRemove, movedDirs                 map[ino]bool
	removing                            bool

	// These are for finding an inode of ours to stand for each file of theirs.
	inodeFor  map[ino]*ino // by their inode
	used      map[ino]bool
	namesLost map[ino]uint32
	kept      []filesys.Dentry // names that need not be detached after all
	removed   map[filesys.Dentry]PlannedChange
	resolved  map[*Path]node // what we have at the paths of the base and of theirs

	combined map[ino]*combination // by their inode
	groups   map[groupKey]bool    // true if the group has been decided as one
	chosen   map[string]bool      // the paths of Choices that have decided a conflict

	renameMemory
	planAgain  bool // This plan has learned something that it needed earlier.
	followed   []followedRename
	vacated    map[int]position // by index, the conflicts at which some side has nothing of the base's kind
	movedFiles map[ino]position // by their inode, the files of ours that only take its name

	baseRoles, ourRoles, theirRoles roleFinder

	bringsOutput bool // A step takes a file of theirs that must be older than our changes.
	movedNames   int  // how many names stampMovedDir has visited
}

// Plan works out a merge. It costs what the two sides have changed since the base.
func (h Host) Plan(merge Merge) (*Plan, error) {
	memory := renameMemory{
		ourRenames: h.newRenameFinder(merge, merge.Ours), theirRenames: h.newRenameFinder(merge, merge.Theirs),
		unfollowed: map[ino]bool{}, sharedBases: map[filesys.Dentry]node{},
		stranded: strandedFiles{winners: map[filesys.Dentry]Side{}, ways: map[ino]map[string]bool{}},
	}
	for {
		m := h.newMerger(merge, memory)
		if err := m.planPaths(); err != nil {
			return nil, err
		}
		m.checkRenames()
		if m.planAgain {
			continue
		}
		if err := m.explainRenames(); err != nil {
			return nil, err
		}
		if err := m.requireChoicesUsed(); err != nil {
			return nil, err
		}
		return m.Plan, m.finish()
	}
}

func (h Host) newMerger(merge Merge, memory renameMemory) *merger {
	return &merger{
		Merge: merge, renameMemory: memory, vacated: map[int]position{}, movedFiles: map[ino]position{},
		Plan: &Plan{
			Host: h, detached: map[filesys.Dentry]ino{},
			plannedOn: merge.Ours.Root, namesRead: map[filesys.Dentry]bool{}, inodesRead: map[ino]bool{},
		},
		toRemove: map[ino]bool{}, movedDirs: map[ino]bool{},
		inodeFor: map[ino]*ino{}, used: map[ino]bool{}, namesLost: map[ino]uint32{},
		removed: map[filesys.Dentry]PlannedChange{}, resolved: map[*Path]node{},
		baseRoles:  roleFinder{state: merge.Base, advisor: h.Advisor},
		ourRoles:   roleFinder{state: merge.Ours, advisor: h.Advisor},
		theirRoles: roleFinder{state: merge.Theirs, advisor: h.Advisor},
		combined:   map[ino]*combination{}, groups: map[groupKey]bool{}, chosen: map[string]bool{},
		theirChanges: &pair{Host: h, a: merge.Base, b: merge.Theirs},
		ourChanges:   &pair{Host: h, a: merge.Base, b: merge.Ours},
		sides:        &pair{Host: h, a: merge.Ours, b: merge.Theirs},
	}
}

func (m *merger) planPaths() error {
	base, err := m.Base.root()
	if err != nil {
		return err
	}
	ours, err := m.Ours.root()
	if err != nil {
		return err
	}
	theirs, err := m.Theirs.root()
	if err != nil {
		return err
	}
	if err := m.theirChanges.mark(); err != nil {
		return err
	}
	m.resolved[nil] = ours
	return m.planFrom(position{base: base, ours: ours, theirs: theirs})
}

// planFrom walks down from the root, and then plans what that walk has queued.
func (m *merger) planFrom(root position) error {
	if _, err := m.decide(root); err != nil {
		return err
	}
	if err := drain(&m.newDirs, m.addDir); err != nil {
		return err
	}
	m.removing = true
	err := drain(&m.removals, func(at position) error {
		_, err := m.removeDir(at)
		return err
	})
	if err != nil {
		return err
	}
	if err := drain(&m.purges, m.purge); err != nil {
		return err
	}
	return drain(&m.newFiles, m.addFile)
}

// drain plans each position in a queue, which may grow meanwhile.
func drain(queue *[]position, plan func(position) error) (err error) {
	for err == nil && len(*queue) > 0 {
		next := (*queue)[0]
		*queue = (*queue)[1:]
		err = plan(next)
	}
	return err
}

// enter returns the position of a name in a directory.
func (m *merger) enter(dir position, in *resultDir, name string) (at position, err error) {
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
	if m.movedDirs[at.ours.Ino] {
		at.base, at.ours = node{}, node{}
	}
	at.key, err = m.keyIn(dir, name)
	return at, err
}

// ourChild returns what we have at a name, and records that the plan depends on it.
func (m *merger) ourChild(dir node, name string) (node, error) {
	n, err := m.Ours.child(dir, name)
	if err != nil {
		return n, err
	}
	n, err = m.Ours.withRealAttrs(n) // Any change to the inode would need them.
	if err != nil {
		return n, err
	}
	m.namesRead[n.Dentry] = true
	if n.exists() && !n.IsDir() {
		m.inodesRead[n.Ino] = false
	}
	return n, m.Spend(markBytes + int64(len(name)))
}

// decide plans the merge of one position. If theirs has nothing there, it reports whether ours will still have
// anything.
func (m *merger) decide(at position) (remains bool, err error) {
	if winner := m.stranded.winners[at.base.Dentry]; winner != "" {
		return m.keepStranded(at, winner)
	}
	effect, err := m.bucketEffectAt(at)
	switch {
	case err != nil || effect == onlyImported:
		return at.ours.exists(), err
	case effect == otherBase:
		return m.resolveBothChanged(at)
	}
	advised, err := m.advise(at)
	if err != nil {
		return false, err
	}
	if advised.Rule != advice.Usual {
		return m.follow(at, advised)
	}
	if isVacated(at) && !m.PathsOnly {
		if err := m.decideVacated(at); err != nil {
			return false, err
		}
	}
	return m.decideUsual(at, effect)
}

// decideUsual is decide for a position that the advisor has no rule for.
func (m *merger) decideUsual(at position, effect bucketEffect) (remains bool, err error) {
	switch {
	case at.theirs.IsDir() && at.ours.IsDir():
		return true, m.mergeDirs(at)
	case at.theirs.IsDir() && !at.ours.exists() && (at.base.IsDir() || effect == importedFolder):
		return false, m.restoreDir(at)
	case !at.theirs.exists() && at.ours.IsDir() && at.base.IsDir() && m.removing:
		return m.removeDir(at)
	case !at.theirs.exists() && at.ours.IsDir() && at.base.IsDir():
		m.toRemove[at.ours.Ino], m.removals = true, append(m.removals, at)
		return true, nil
	case at.contested && !at.base.exists():
		return m.resolveBothChanged(at)
	}
	return m.decideWhole(at)
}

// decideWhole plans a position as a unit: the result has all of ours there, or all of theirs.
func (m *merger) decideWhole(at position) (remains bool, err error) {
	if base, renamedByBoth := m.sharedBases[at.theirs.Dentry]; renamedByBoth {
		at.base = base
	}
	theirsUnchanged, err := m.theirChanges.alike(at.base, at.theirs)
	if err != nil {
		return false, err
	}
	if theirsUnchanged {
		return at.ours.exists(), m.carryTime(at)
	}
	canTake, err := m.ourChanges.alike(at.base, at.ours)
	if canTake && err == nil {
		canTake, err = m.importedAll(at)
	}
	if err != nil {
		return false, err
	}
	if canTake {
		return false, m.take(at)
	}
	if combined, err := m.combine(at); combined || err != nil {
		return true, err
	}
	if followed, err := m.followRename(at); followed || err != nil {
		return false, err
	}
	return m.resolveBothChanged(at)
}

// carryTime takes a file whose time alone they have changed, unless we have changed it in any way.
func (m *merger) carryTime(at position) error {
	if !at.base.exists() || at.base.IsDir() || !at.ours.exists() || at.ours.IsDir() {
		return nil
	}
	if differs, err := m.theirChanges.aspects(at.base, at.theirs); differs == 0 || err != nil {
		return err
	}
	if differs, err := m.ourChanges.aspects(at.base, at.ours); differs != 0 || err != nil {
		return err
	}
	return m.take(at)
}

// resolveBothChanged plans a position that both sides have changed, perhaps in the same way.
func (m *merger) resolveBothChanged(at position) (remains bool, err error) {
	agreed, err := m.sides.alike(at.ours, at.theirs)
	if err != nil {
		return false, err
	}
	if agreed {
		m.Agreed = true
		return at.ours.exists(), nil
	}
	theirsWins := m.conflict(at, explainSize(at))
	if err := m.findStranded(at); !theirsWins || err != nil {
		return at.ours.exists(), err
	}
	return false, m.take(at)
}

// dirsDiffer compares two directories' own attributes. It is true if either node is not a directory.
func dirsDiffer(p *pair, a, b node) (bool, error) {
	if !a.IsDir() || !b.IsDir() {
		return true, nil
	}
	differs, err := p.aspects(a, b)
	return differs != 0, err
}

// mergeDirs plans a directory that both sides have.
func (m *merger) mergeDirs(at position) error {
	if err := m.mergeDirAttrs(at); err != nil {
		return err
	}
	return m.decideTheirChanges(at, &resultDir{ino: at.ours.Ino})
}

// mergeDirAttrs plans the mode, owner and extended attributes of a directory that both sides have.
func (m *merger) mergeDirAttrs(at position) error {
	theirsChanged, err := dirsDiffer(m.theirChanges, at.base, at.theirs)
	if err != nil || !theirsChanged {
		return err
	}
	sidesDiffer, err := dirsDiffer(m.sides, at.ours, at.theirs)
	if err != nil {
		return err
	}
	if !sidesDiffer {
		m.Agreed = true
		return nil
	}
	oursChanged, err := dirsDiffer(m.ourChanges, at.base, at.ours)
	if err != nil {
		return err
	}
	if oursChanged {
		theirsWins := m.conflict(at, "")
		if !theirsWins {
			return nil
		}
	}
	return m.copyDirAttrs(at)
}

// restoreDir plans a directory that we have removed. It comes back only if theirs wins something in it.
func (m *merger) restoreDir(at position) error {
	dir := &resultDir{missing: &at}
	differs, err := dirsDiffer(m.theirChanges, at.base, at.theirs)
	if err != nil {
		return err
	}
	theirsWins := false
	if differs && at.base.IsDir() {
		theirsWins = m.conflict(at, "")
	}
	if theirsWins {
		if err := m.ensureDir(dir); err != nil {
			return err
		}
	}
	return m.decideTheirChanges(at, dir)
}

// mergeLevelBytes is what a merge holds on its stack for each directory that it is in, beyond what any walk does.
const mergeLevelBytes = 2 << 10

// eachName is pair.eachName for a visit that may recurse, and so accounts for the stack.
func (m *merger) eachName(p *pair, a, b node, visit func(name string) error) error {
	err := m.Spend(mergeLevelBytes)
	if err == nil {
		err = p.eachName(a, b, visit)
	}
	refundErr := m.Spend(-mergeLevelBytes) // The memory is given back even after a failure.
	return cmp.Or(err, refundErr)
}

func (m *merger) decideTheirChanges(dir position, in *resultDir) error {
	unvisited := maps.Clone(m.stranded.ways[dir.base.Ino])
	visit := func(name string) error {
		delete(unvisited, name)
		if decided, err := m.decideGroup(dir, in, name); decided || err != nil {
			return err
		}
		at, err := m.enter(dir, in, name)
		if err == nil {
			_, err = m.decide(at)
		}
		return err
	}
	if err := m.eachName(m.theirChanges, dir.base, dir.theirs, visit); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(unvisited)) {
		if err := visit(name); err != nil {
			return err
		}
	}
	return nil
}

// removeDir plans a directory that they have removed. It stays only if we win something in it.
func (m *merger) removeDir(dir position) (remains bool, err error) {
	if m.movedDirs[dir.ours.Ino] {
		return false, nil
	}
	m.inodesRead[dir.ours.Ino] = true
	oursChanged, err := dirsDiffer(m.ourChanges, dir.base, dir.ours)
	if err != nil {
		return false, err
	}
	if oursChanged {
		theirsWins := m.conflict(dir, "")
		remains = !theirsWins
	}
	// The base's names count too, since we may have renamed what they have removed.
	err = m.eachNameOfEither(dir, func(name string) error {
		stays, err := m.decideInRemovedDir(dir, name)
		remains = remains || stays
		return err
	})
	if remains || err != nil {
		return remains, err
	}
	return false, m.remove(dir)
}

// eachNameOfEither visits the names that we have in a directory, and then those that only the base has there.
func (m *merger) eachNameOfEither(dir position, visit func(name string) error) error {
	if err := m.ourChanges.mark(); err != nil {
		return err
	}
	if err := m.eachName(m.sides, dir.ours, node{}, visit); err != nil || m.PathsOnly {
		return err
	}
	return m.eachName(m.ourChanges, dir.base, dir.ours, func(name string) error {
		if ours, err := m.Ours.child(dir.ours, name); ours.exists() || err != nil {
			return err
		}
		return visit(name)
	})
}

// decideInRemovedDir plans a name in a directory that they have removed, and reports whether we keep anything there.
func (m *merger) decideInRemovedDir(dir position, name string) (remains bool, err error) {
	at, err := m.enter(dir, nil, name)
	if err != nil {
		return false, err
	}
	if m.ourChanges.identical(dir.base, dir.ours) && m.ourChanges.changedNames[dir.ours.Ino] == nil {
		return m.decide(at) // We have changed no group here.
	}
	decided, err := m.decideGroup(dir, nil, name)
	if decided || err != nil {
		_, removed := m.detached[at.ours.Dentry]
		return at.ours.exists() && !removed, err
	}
	return m.decide(at)
}
