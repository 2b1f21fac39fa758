package compare

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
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
	if err := m.require(at.in); err != nil {
		return err
	}
	return m.spend(stepBytes)
}

func (m *merger) remove(at position) error {
	m.detach(at.ours)
	m.removed[at.ours.Dentry] = Change{Kind: Removed, Path: m.text(at.path), Old: at.ours.Attr}
	return m.spend(stepBytes / 2)
}

func (m *merger) detach(n node) {
	if _, done := m.detached[n.Dentry]; !done {
		m.detached[n.Dentry], m.held[n.Ino] = n.Ino, n.IsDir()
		m.namesLost[n.Ino]++
	}
}

// purge removes a directory with all that is in it.
func (m *merger) purge(dir position) error {
	if m.claimed[dir.ours.Ino] {
		return nil
	}
	err := m.eachName(m.sides, dir.ours, node{}, func(name string) error {
		child, err := m.ourChild(dir.ours, name)
		if err != nil || !child.exists() {
			return err
		}
		return m.purge(position{ours: child, path: dir.path.join(name)})
	})
	if err != nil {
		return err
	}
	return m.remove(dir)
}

// require plans to make a directory, and those above it, unless the result has it already.
func (m *merger) require(dir *folder) error {
	at := dir.missing
	if at == nil {
		return nil
	}
	if at.path.depth > filesys.MaxDepth {
		return fmt.Errorf("%.200q: %w", at.path, filesys.ErrTooDeep)
	}
	dir.missing, m.deepest = nil, max(m.deepest, at.path.depth)
	if err := m.require(at.in); err != nil {
		return err
	}
	m.Changes = append(m.Changes, Change{Kind: Added, Path: m.text(at.path), New: at.theirs.Attr})
	m.steps = append(m.steps, step{
		in: at.in, name: at.path.name, inode: &dir.ino, differs: Content, theirs: at.theirs.Ino,
	})
	return m.spend(0)
}

func (m *merger) restyleDir(at position) error {
	differs, err := m.sides.aspects(at.ours, at.theirs)
	if _, held := m.held[at.ours.Ino]; !held {
		m.held[at.ours.Ino] = false
	}
	m.Changes = append(m.Changes, Change{
		Kind: Modified, Path: m.text(at.path), Aspects: differs, Old: at.ours.Attr, New: at.theirs.Attr,
	})
	m.steps = append(m.steps, step{inode: new(at.ours.Ino), differs: differs, ours: at.ours.Attr, theirs: at.theirs.Ino})
	return err
}

func (m *merger) addDir(at position) error {
	base, ours, err := m.movableDir(at.theirs)
	if err != nil {
		return err
	} else if ours.exists() {
		if err := m.noteMove(ours, at); err != nil {
			return err
		}
		m.claimed[ours.Ino] = true
		m.detach(ours)
		m.Changes = append(m.Changes, Change{
			Kind: Renamed, Path: m.text(at.path), From: m.text(ours.path), Old: ours.Attr, New: at.theirs.Attr,
		})
		m.steps = append(m.steps, step{in: at.in, name: at.path.name, inode: new(ours.Ino)})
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
		return m.take(position{theirs: child, path: at.path.join(name), in: dir})
	})
}

// noteMove is for a directory of ours that moves to where theirs has it, with the same directories in it.
func (m *merger) noteMove(ours node, to position) error {
	if to.path.depth > max(ours.path.depth, filesys.MaxDepth) {
		return fmt.Errorf("%.200q: %w", to.path, filesys.ErrTooDeep)
	}
	bound, err := get(m.Theirs, filesys.View.DepthBound)
	m.deepest = max(m.deepest, bound)
	return err
}

// movableDir finds what a directory of theirs was, if we have that unchanged where it is about to be removed.
func (m *merger) movableDir(theirs node) (base, ours node, err error) {
	was, err := m.Theirs.counterpart(theirs.Ino, m.Base)
	if was == 0 {
		return base, ours, err
	}
	dentries, err := m.Base.dentries(was)
	if len(dentries) == 0 {
		return base, ours, err
	} else if base, err = m.Base.at(dentries[0]); err != nil {
		return base, ours, err
	}
	ours, err = m.resolve(base.path)
	doomed := m.isDoomed(base.path)
	if doomed && err == nil {
		doomed, err = m.ourChanges.alike(base, ours)
	}
	if !doomed {
		return base, node{}, err
	}
	return base, ours, err
}

// resolve returns what we have at a route of another state. It looks each directory up once.
func (m *merger) resolve(at *route) (n node, err error) {
	var unknown []*route
	for ; at != nil; at = at.parent {
		if _, known := m.resolved[at]; known {
			break
		}
		unknown = append(unknown, at)
	}
	n = m.resolved[at]
	for _, next := range slices.Backward(unknown) {
		if n, err = m.ourChild(n, next.name); err != nil {
			return n, err
		}
		if n.IsDir() || next != unknown[0] {
			m.resolved[next] = n
			if err := m.spend(nodeBytes); err != nil {
				return n, err
			}
		}
	}
	return n, nil
}

// isDoomed reports whether what we have at a resolved route is about to be removed, and has not been moved away.
func (m *merger) isDoomed(at *route) bool {
	for ; at != nil; at = at.parent {
		if inode := m.resolved[at].Ino; m.claimed[inode] || m.doomed[inode] {
			return !m.claimed[inode]
		}
	}
	return false
}

// addFile gives a name to anything but a directory.
func (m *merger) addFile(at position) (err error) {
	if at.theirs, err = m.Theirs.whole(at.theirs); err != nil {
		return err
	}
	s := step{in: at.in, name: at.path.name, inode: m.placed[at.theirs.Ino]}
	var twin node
	var differs Aspects
	if s.inode == nil {
		if twin, differs, err = m.twin(at); err != nil {
			return err
		}
		s.inode, m.used[twin.Ino] = new(twin.Ino), true
		m.placed[at.theirs.Ino] = s.inode
	}
	if twin.exists() && at.ours.exists() && twin.Dentry == at.ours.Dentry { // it keeps its name
		s.in = nil
		m.kept = append(m.kept, twin.Dentry)
	}
	s.differs, s.ours, s.theirs = differs, twin.Attr, at.theirs.Ino
	if s.in != nil || differs != 0 {
		if s.stamp, err = m.products.stampFor(at.theirs.Attr, at.theirs.Dentry); err != nil {
			return err
		}
	}
	m.steps = append(m.steps, s)
	return m.noteFile(at, twin, differs)
}

func (m *merger) noteFile(at position, twin node, differs Aspects) (err error) {
	c := Change{Kind: Added, Path: m.text(at.path), New: at.theirs.Attr}
	if _, freed := m.removed[twin.Dentry]; at.ours.exists() && !at.ours.IsDir() {
		delete(m.removed, at.ours.Dentry)
		if c.Kind, c.Old, c.Aspects = Modified, at.ours.Attr, differs; twin.Ino != at.ours.Ino {
			c.Aspects, err = m.sides.aspects(at.ours, at.theirs)
		}
	} else if freed {
		delete(m.removed, twin.Dentry)
		c.Kind, c.From, c.Old, c.Aspects = Renamed, m.text(twin.path), twin.Attr, differs
	}
	m.Changes = append(m.Changes, c)
	if err != nil {
		return err
	}
	return m.spend(0)
}

// twin finds an inode of ours to stand for one of theirs, and says how it must change. That is one which has the
// same content under a name that they share, or one that is losing all its names. With none, all of it is new.
func (m *merger) twin(at position) (node, Aspects, error) {
	paths, err := m.pathsOf(at.theirs)
	for i := 0; i <= len(paths) && err == nil; i++ {
		ours, shared := at.ours, false
		if i < len(paths) {
			ours, err = m.resolve(paths[i].path)
			shared = paths[i].current
		}
		_, losesName := m.detached[ours.Dentry]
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
	path    *route
	current bool // theirs has the inode under that name still
}

// pathsOf returns those of a file of theirs in the base, and then its own if it has several.
func (m *merger) pathsOf(theirs node) (paths []formerPath, err error) {
	add := func(s *State, of ino, lost []filesys.Dentry) error {
		dentries, err := s.dentries(of)
		for i := 0; i < len(dentries) && err == nil; i++ {
			var n node
			n, err = s.at(dentries[i])
			paths = append(paths, formerPath{n.path, !slices.Contains(lost, dentries[i])})
		}
		return err
	}
	was, err := m.Theirs.counterpart(theirs.Ino, m.Base)
	if was != 0 && err == nil {
		var moved moves
		moved, err = m.theirChanges.movesOf(was, theirs.Ino)
		if err != nil {
			return nil, err
		}
		err = add(m.Base, was, moved.lost)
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
	m.orderStamps()
	for i := 0; i < len(m.steps) && err == nil; i++ {
		if s := &m.steps[i]; s.differs != 0 {
			err = m.readSource(s)
		}
	}
	return err
}

// readSource gives a step all that it copies from their inode.
func (m *merger) readSource(s *step) (err error) {
	s.pattern, err = m.pattern(s.ours, s.theirs, s.differs)
	if err != nil {
		return err
	}
	return m.Theirs.Read(func(v filesys.View) (err error) {
		s.template, err = objectfs.TemplateOf(v, s.theirs)
		return err
	})
}

func (m *merger) pattern(ours filesys.Attr, theirs ino, differs Aspects) (*filesys.Pattern, error) {
	var p filesys.Pattern
	err := m.Theirs.Read(func(v filesys.View) (err error) {
		p, err = v.Pattern(theirs)
		return err
	})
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
		return m.Theirs.Read(func(v filesys.View) error { return linkfs.RequireLocal(v, theirs, e.From, e.To) })
	})
	if ours.Size > p.Size {
		p.To = filesys.MaxFileSize
	}
	for from, more := p.From, p.From < p.To; more && err == nil; {
		var extents []filesys.Extent
		extents, err = m.Theirs.extents(theirs, from, p.To, page)
		if err != nil {
			return nil, err
		}
		for _, e := range extents {
			p.Extents, from = append(p.Extents, e.Clip(p.From, p.To)), e.To
		}
		more = len(extents) == page && from < p.To
		err = m.spend(extentBytes * int64(len(extents)))
	}
	return &p, err
}
