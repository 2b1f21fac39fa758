package compare

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/filesys"
)

// This file turns what a merge has decided into steps. It uses our own inodes wherever it can, so that hard links
// stay links, and a rename moves what it names whatever the size of that.

// take plans to replace whatever we have at a position with whatever theirs has.
func (m *merger) take(at position) (err error) {
	if at.ours.IsDir() {
		m.doomed[at.ours.Ino], m.purges = true, append(m.purges, at)
	} else if at.ours.exists() {
		err = m.remove(at)
	}
	switch {
	case err != nil || !at.theirs.exists():
		return err
	case at.theirs.IsDir():
		m.newDirs = append(m.newDirs, at)
	default:
		m.newFiles = append(m.newFiles, at)
	}
	return cmp.Or(m.require(at.in), m.Spend(stepBytes))
}

func (m *merger) remove(at position) error {
	m.detach(at.ours)
	m.removed[at.ours.Place] = Change{Kind: Removed, Path: at.path, Old: at.ours.Attr}
	return m.Spend(stepBytes / 2)
}

func (m *merger) detach(n node) {
	if _, done := m.detached[n.Place]; !done {
		m.detached[n.Place], m.held[n.Ino] = n.Ino, n.IsDir()
		m.namesLost[n.Ino]++
	}
}

// purge removes a directory with all that is in it.
func (m *merger) purge(dir position) error {
	if m.claimed[dir.ours.Ino] {
		return nil
	}
	err := m.sides.eachName(dir.ours, node{}, func(name string) error {
		child, err := m.ourChild(dir.ours, name)
		if err != nil || !child.exists() {
			return err
		}
		return m.purge(position{ours: child, path: path.Join(dir.path, name)})
	})
	return cmp.Or(err, m.remove(dir))
}

// require plans to make a directory, and those above it, unless the result has it already.
func (m *merger) require(dir *folder) error {
	at := dir.missing
	if at == nil {
		return nil
	}
	dir.missing = nil
	if err := m.require(at.in); err != nil {
		return err
	}
	m.Changes = append(m.Changes, Change{Kind: Added, Path: at.path, New: at.theirs.Attr})
	m.steps = append(m.steps, step{in: at.in, name: path.Base(at.path), inode: &dir.ino, differs: Content, theirs: at.theirs.Ino})
	return nil
}

func (m *merger) restyleDir(at position) error {
	differs, err := m.sides.aspects(at.ours, at.theirs)
	if _, held := m.held[at.ours.Ino]; !held {
		m.held[at.ours.Ino] = false
	}
	m.Changes = append(m.Changes, Change{Kind: Modified, Path: at.path, Aspects: differs, Old: at.ours.Attr, New: at.theirs.Attr})
	m.steps = append(m.steps, step{inode: new(at.ours.Ino), differs: differs, ours: at.ours.Attr, theirs: at.theirs.Ino})
	return err
}

func (m *merger) addDir(at position) error {
	base, ours, err := m.movableDir(at.theirs)
	if err != nil {
		return err
	} else if ours.exists() {
		m.claimed[ours.Ino] = true
		m.detach(ours)
		m.Changes = append(m.Changes, Change{Kind: Renamed, Path: at.path, From: ours.path, Old: ours.Attr, New: at.theirs.Attr})
		m.steps = append(m.steps, step{in: at.in, name: path.Base(at.path), inode: new(ours.Ino)})
		return m.mergeDirs(position{base: base, ours: ours, theirs: at.theirs, path: at.path})
	}
	dir := &folder{missing: &at}
	if err := m.require(dir); err != nil {
		return err
	}
	return m.sides.eachName(node{}, at.theirs, func(name string) error {
		child, err := m.Theirs.child(at.theirs, name)
		if err != nil {
			return err
		}
		return m.take(position{theirs: child, path: path.Join(at.path, name), in: dir})
	})
}

// movableDir finds what a directory of theirs was, if we have that unchanged where it is about to be removed.
func (m *merger) movableDir(theirs node) (base, ours node, err error) {
	was, err := m.Theirs.counterpart(theirs.Ino, m.Base)
	if was == 0 {
		return base, ours, err
	}
	places, err := m.Base.places(was)
	if len(places) == 0 {
		return base, ours, err
	} else if base, err = m.Base.at(places[0]); err != nil {
		return base, ours, err
	}
	doomed := false
	ours, err = m.resolve(base.path, func(on node) { doomed = (doomed || m.doomed[on.Ino]) && !m.claimed[on.Ino] })
	if doomed && err == nil {
		doomed, err = m.ourChanges.alike(base, ours)
	}
	if !doomed {
		return base, node{}, err
	}
	return base, ours, err
}

// resolve returns what we have at a path, and shows each node on the way.
func (m *merger) resolve(at string, pass func(node)) (node, error) {
	n, err := m.Ours.root()
	for name := range strings.SplitSeq(at, "/") {
		if err == nil {
			n, err = m.ourChild(n, name)
			pass(n)
		}
	}
	return n, err
}

// addFile gives a name to anything but a directory.
func (m *merger) addFile(at position) (err error) {
	if at.theirs, err = m.Theirs.whole(at.theirs); err != nil {
		return err
	}
	s := step{in: at.in, name: path.Base(at.path), inode: m.placed[at.theirs.Ino]}
	var twin node
	var differs Aspects
	if s.inode == nil {
		if twin, differs, err = m.twin(at); err != nil {
			return err
		}
		s.inode, m.used[twin.Ino] = new(twin.Ino), true
		m.placed[at.theirs.Ino] = s.inode
	}
	if twin.exists() && at.ours.exists() && twin.Place == at.ours.Place { // it keeps its name
		s.in = nil
		m.kept = append(m.kept, twin.Place)
	}
	s.differs, s.ours, s.theirs = differs, twin.Attr, at.theirs.Ino
	m.steps = append(m.steps, s)
	return m.noteFile(at, twin, differs)
}

func (m *merger) noteFile(at position, twin node, differs Aspects) (err error) {
	c := Change{Kind: Added, Path: at.path, New: at.theirs.Attr}
	if _, freed := m.removed[twin.Place]; at.ours.exists() && !at.ours.IsDir() {
		delete(m.removed, at.ours.Place)
		if c.Kind, c.Old, c.Aspects = Modified, at.ours.Attr, differs; twin.Ino != at.ours.Ino {
			c.Aspects, err = m.sides.aspects(at.ours, at.theirs)
		}
	} else if freed {
		delete(m.removed, twin.Place)
		c.Kind, c.From, c.Old, c.Aspects = Renamed, twin.path, twin.Attr, differs
	}
	m.Changes = append(m.Changes, c)
	return err
}

// twin finds an inode of ours to stand for one of theirs, and says how it must change. That is one which has the
// same content under a name that they share, or one that is losing all its names. With none, all of it is new.
func (m *merger) twin(at position) (node, Aspects, error) {
	paths, err := m.pathsOf(at.theirs)
	for i := 0; i <= len(paths) && err == nil; i++ {
		ours, shared := at.ours, false
		if i < len(paths) {
			ours, err = m.resolve(paths[i].path, func(node) {})
			shared = paths[i].current
		}
		_, losesName := m.detached[ours.Place]
		if err != nil || !ours.exists() || ours.Type() != at.theirs.Type() || m.used[ours.Ino] || !losesName && !shared {
			continue
		}
		differs, err := m.sides.aspects(ours, at.theirs)
		rewritable := ours.Type() == syscall.S_IFREG && differs&Content != 0 && !m.IsOpen(ours.Ino)
		switch free := m.namesLost[ours.Ino] == ours.Links; {
		case err != nil, free && (differs&Content == 0 || rewritable):
			return ours, differs, err
		case differs == 0, differs == Time && !losesName:
			return ours, 0, nil
		}
	}
	return node{}, Content, err
}

type formerPath struct {
	path    string
	current bool // theirs has the inode under that name still
}

// pathsOf returns those of a file of theirs in the base, and then its own if it has several.
func (m *merger) pathsOf(theirs node) (paths []formerPath, err error) {
	add := func(s *State, of ino, lost []filesys.Place) error {
		places, err := s.places(of)
		for i := 0; i < len(places) && err == nil; i++ {
			var n node
			n, err = s.at(places[i])
			paths = append(paths, formerPath{n.path, !slices.Contains(lost, places[i])})
		}
		return err
	}
	was, err := m.Theirs.counterpart(theirs.Ino, m.Base)
	if was != 0 && err == nil {
		moves, failure := m.theirChanges.movesOf(was, theirs.Ino)
		err = cmp.Or(failure, add(m.Base, was, moves.lost))
	}
	if theirs.Links > 1 && err == nil {
		err = add(m.Theirs, theirs.Ino, nil)
	}
	return paths, err
}

// finish reads what the steps need of theirs, if they are to be taken.
func (m *merger) finish() (err error) {
	for _, at := range m.kept {
		delete(m.detached, at)
	}
	m.Changes = append(slices.Collect(maps.Values(m.removed)), m.Changes...)
	slices.SortStableFunc(m.Changes, func(a, b Change) int { return strings.Compare(a.Path, b.Path) })
	slices.SortFunc(m.Conflicts, func(a, b Conflict) int { return strings.Compare(a.Path, b.Path) })
	if m.DryRun || len(m.Conflicts) > 0 && m.Prefer == "" {
		m.steps, m.detached = nil, nil
	}
	for i := 0; i < len(m.steps) && err == nil; i++ {
		if s := &m.steps[i]; s.differs != 0 {
			s.pattern, err = m.pattern(s.ours, s.theirs, s.differs)
		}
	}
	return err
}

func (m *merger) pattern(ours filesys.Attr, theirs ino, differs Aspects) (*filesys.Pattern, error) {
	var p filesys.Pattern
	err := m.Theirs.Read(func(v filesys.View) (err error) {
		p, err = v.Pattern(theirs)
		return err
	})
	p.Metadata = differs&Metadata != 0
	if p.Content = differs&Content != 0 && p.Type() == syscall.S_IFREG; !p.Content || err != nil {
		return &p, err
	}
	p.From, p.To = p.Size, p.Size
	first := true
	err = m.sides.differing(ours.Ino, theirs, 0, p.Size, func(_, e filesys.Extent) error {
		if p.To = e.To; first {
			p.From, first = e.From, false
		}
		if !e.Remote {
			return nil
		}
		return m.Theirs.Read(func(v filesys.View) error { return v.RequireLocal(theirs, e.From, e.To) })
	})
	if ours.Size > p.Size {
		p.To = filesys.MaxFileSize
	}
	for from, more := p.From, p.From < p.To; more && err == nil; {
		var extents []filesys.Extent
		extents, err = m.Theirs.extents(theirs, from, p.To, page)
		for _, e := range extents {
			p.Extents, from = append(p.Extents, e.Clip(p.From, p.To)), e.To
		}
		more, err = len(extents) == page && from < p.To, cmp.Or(err, m.Spend(extentBytes*int64(len(extents))))
	}
	return &p, err
}
