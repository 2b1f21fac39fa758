package compare

import (
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file turns what a merge has decided into steps. It uses our own inodes wherever it can, so that hard links
// stay links, and a rename moves what it names whatever the size of that.

// take plans to replace whatever we have at a position with whatever theirs has.
func (m *merger) take(at position) (err error) {
	if m.theirRenames.discarded[at.theirs.Dentry] {
		at.theirs = node{}
	}
	m.noteTimeStep(at)
	if at.ours.IsDir() {
		m.toRemove[at.ours.Ino], m.purges = true, append(m.purges, at)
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
	if err := m.ensureDir(at.in); err != nil {
		return err
	}
	return m.Spend(stepBytes + int64(len(at.path.name)))
}

func (m *merger) remove(at position) error {
	m.detach(at.ours)
	m.removed[at.ours.Dentry] = PlannedChange{Kind: Removed, Path: at.path, Old: at.ours.Attr}
	return m.Spend(stepBytes / 2)
}

func (m *merger) detach(n node) {
	if _, done := m.detached[n.Dentry]; !done {
		m.detached[n.Dentry], m.inodesRead[n.Ino] = n.Ino, n.IsDir()
		m.namesLost[n.Ino]++
	}
}

// purge plans to remove whatever we have at a position, with all that is under it.
func (m *merger) purge(dir position) error {
	if m.movedDirs[dir.ours.Ino] {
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

// ensureDir plans to make a directory, and those above it, unless the result has it already.
func (m *merger) ensureDir(dir *resultDir) error {
	at := dir.missing
	if at == nil {
		return nil
	}
	if at.path.depth > filesys.MaxDepth {
		return fmt.Errorf("%.200q: %w", at.path, filesys.ErrTooDeep)
	}
	dir.missing, m.deepest = nil, max(m.deepest, at.path.depth)
	if err := m.ensureDir(at.in); err != nil {
		return err
	}
	m.Changes = append(m.Changes, PlannedChange{Kind: Added, Path: at.path, New: at.theirs.Attr})
	m.steps = append(m.steps, step{
		in: at.in, name: at.path.name, inode: &dir.ino, differs: Content, theirs: at.theirs.Ino,
	})
	return nil
}

func (m *merger) copyDirAttrs(at position) error {
	differs, err := m.sides.aspects(at.ours, at.theirs)
	if _, held := m.inodesRead[at.ours.Ino]; !held {
		m.inodesRead[at.ours.Ino] = false
	}
	m.Changes = append(m.Changes, PlannedChange{
		Kind: Modified, Path: at.path, Aspects: differs, Old: at.ours.Attr, New: at.theirs.Attr,
	})
	m.steps = append(m.steps, step{
		inode: new(at.ours.Ino), differs: differs, ours: at.ours.Attr, theirs: at.theirs.Ino,
	})
	return err
}

func (m *merger) addDir(at position) error {
	base, ours, err := m.movableDir(at.theirs)
	if err != nil {
		return err
	}
	if ours.exists() {
		if err := m.noteMove(ours, at); err != nil {
			return err
		}
		m.movedDirs[ours.Ino] = true
		m.detach(ours)
		m.Changes = append(m.Changes, PlannedChange{
			Kind: Renamed, Path: at.path, From: ours.path, Old: ours.Attr, New: at.theirs.Attr,
		})
		m.steps = append(m.steps, step{in: at.in, name: at.path.name, inode: new(ours.Ino)})
		if err := m.stampMovedDir(ours, at.theirs); err != nil {
			return err
		}
		return m.mergeDirs(position{base: base, ours: ours, theirs: at.theirs, path: at.path})
	}
	dir := &resultDir{missing: &at}
	if err := m.ensureDir(dir); err != nil {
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

// noteMove checks and records the depth of a directory of ours that moves to where theirs has it.
func (m *merger) noteMove(ours node, to position) error {
	if to.path.depth > max(ours.path.depth, filesys.MaxDepth) {
		return fmt.Errorf("%.200q: %w", to.path, filesys.ErrTooDeep)
	}
	bound, err := get(m.Theirs, filesys.View.DepthBound)
	m.deepest = max(m.deepest, bound)
	return err
}

// movableDir finds a directory of ours that can be moved to stand for one that they renamed. That is the one at its
// path in the base, if we have not changed it and the merge is about to remove it.
func (m *merger) movableDir(theirs node) (base, ours node, err error) {
	was, err := m.Theirs.counterpart(theirs.Ino, m.Base)
	if was == 0 {
		return base, ours, err
	}
	dentries, err := m.Base.dentries(was)
	if len(dentries) == 0 {
		return base, ours, err
	}
	if base, err = m.Base.at(dentries[0]); err != nil {
		return base, ours, err
	}
	ours, err = m.resolve(base.path)
	movable := m.willBeRemoved(base.path)
	if movable && err == nil {
		movable, err = m.ourChanges.alike(base, ours)
	}
	if !movable {
		return base, node{}, err
	}
	return base, ours, err
}

// resolve returns what we have at a path of another state. It looks each directory up once.
func (m *merger) resolve(at *Path) (n node, err error) {
	var unknown []*Path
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
			if err := m.Spend(nodeBytes); err != nil {
				return n, err
			}
		}
	}
	return n, nil
}

// willBeRemoved reports whether what we have at a resolved path is about to be removed, and has not been moved away.
func (m *merger) willBeRemoved(at *Path) bool {
	for ; at != nil; at = at.parent {
		if inode := m.resolved[at].Ino; m.movedDirs[inode] || m.toRemove[inode] {
			return !m.movedDirs[inode]
		}
	}
	return false
}

// addFile plans to give us a file, or any other inode of theirs that is not a directory.
func (m *merger) addFile(at position) (err error) {
	if at.theirs, err = m.Theirs.withRealAttrs(at.theirs); err != nil {
		return err
	}
	if moved, found := m.movedFiles[at.theirs.Ino]; found {
		return m.moveFile(moved, at)
	}
	s := step{in: at.in, name: at.path.name, inode: m.inodeFor[at.theirs.Ino]}
	var reused node
	var differs Aspects
	if s.inode == nil {
		if s.combined = m.combined[at.theirs.Ino]; s.combined != nil {
			differs = Content
			reused, err = m.inodeToCombineIn(s.combined, at.theirs)
		} else {
			reused, differs, err = m.reusableInode(at)
		}
		if err != nil {
			return err
		}
		s.inode, m.used[reused.Ino] = new(reused.Ino), true
		m.inodeFor[at.theirs.Ino] = s.inode
	}
	if reused.exists() && at.ours.exists() && reused.Dentry == at.ours.Dentry { // The inode keeps its name.
		s.in = nil
		m.kept = append(m.kept, reused.Dentry)
	}
	s.differs, s.ours, s.theirs = differs, reused.Attr, at.theirs.Ino
	if s.in != nil || differs != 0 {
		if err := m.stampTheirs(&s, at.theirs); err != nil {
			return err
		}
	}
	m.steps = append(m.steps, s)
	return m.noteFile(at, reused, differs)
}

func (m *merger) noteFile(at position, reused node, differs Aspects) (err error) {
	c := PlannedChange{Kind: Added, Path: at.path, New: at.theirs.Attr}
	_, freed := m.removed[reused.Dentry]
	if at.ours.exists() && !at.ours.IsDir() {
		delete(m.removed, at.ours.Dentry)
		c.Kind, c.Old, c.Aspects = Modified, at.ours.Attr, differs
		if reused.Ino != at.ours.Ino {
			c.Aspects, err = m.sides.aspects(at.ours, at.theirs)
		}
	} else if freed {
		delete(m.removed, reused.Dentry)
		c.Kind, c.From, c.Old, c.Aspects = Renamed, reused.path, reused.Attr, differs
	}
	if combined := m.combined[at.theirs.Ino]; combined != nil {
		c.Combined, c.New.Mode, c.New.Size = true, combined.mode, int64(len(combined.content))
		c.Aspects = when(c.Kind != Added, Content|when(c.Old.Mode != c.New.Mode, Mode))
	}
	m.Changes = append(m.Changes, c)
	return err
}

// reusableInode finds an inode of ours to stand for one of theirs, and says how it must change. That is one which has
// the same content under a name that they share, or one that is losing all its names. If there is none, the node is
// zero and all of the content is new.
func (m *merger) reusableInode(at position) (node, Aspects, error) {
	paths, err := m.pathsOf(at.theirs)
	for i := 0; i <= len(paths) && err == nil; i++ {
		ours, shared := at.ours, false
		if i < len(paths) {
			ours, shared, err = m.oursAt(paths[i], at.theirs)
		}
		_, losesName := m.detached[ours.Dentry]
		available := ours.exists() && ours.Type() == at.theirs.Type() && !m.used[ours.Ino]
		if err != nil || !available || !losesName && !shared {
			continue
		}
		if differs, usable, err := m.canStandFor(ours, at.theirs, losesName); usable || err != nil {
			return ours, differs, err
		}
	}
	return node{}, Content, err
}

// oursAt returns what we have at one of the paths of their file, and whether the result is to share that name with
// theirs. It is not if they have renamed a directory on the way, and we keep ours where it was.
func (m *merger) oursAt(at formerPath, theirs node) (ours node, shared bool, err error) {
	if ours, err = m.resolve(at.path); !at.current || !ours.exists() || err != nil {
		return ours, false, err
	}
	for dir := at.path; dir != nil; dir = dir.parent {
		if m.movedDirs[m.resolved[dir].Ino] {
			return ours, true, nil
		}
	}
	there, err := m.Theirs.nodeAt(at.path)
	return ours, there.Ino == theirs.Ino, err
}

// canStandFor reports whether an inode of ours can become one of theirs, and how it must change.
func (m *merger) canStandFor(ours, theirs node, losesName bool) (differs Aspects, usable bool, err error) {
	differs, err = m.sides.aspects(ours, theirs)
	if err != nil {
		return 0, false, err
	}
	free, err := m.mayRewrite(ours, theirs)
	rewritable := ours.Type() == syscall.S_IFREG && differs&Content != 0 && !m.IsOpen(ours.Ino)
	switch {
	case err != nil, free && (differs&Content == 0 || rewritable):
		return differs, true, err
	case differs == 0, differs == Time && !losesName:
		return 0, true, nil
	case losesName:
		return 0, false, nil
	}
	usable, err = m.onlyLinkedByThem(ours, theirs)
	return 0, usable, err
}

type formerPath struct {
	path    *Path
	current bool // theirs has the inode under that name still
}

// pathsOf returns the paths that a file of theirs had in the base, and then its present paths if it is hard-linked.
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

// finish sorts the outcome. If the steps are to be taken, it also reads what they copy from theirs.
func (m *merger) finish() (err error) {
	for _, at := range m.kept {
		delete(m.detached, at)
	}
	m.Changes = append(slices.Collect(maps.Values(m.removed)), m.Changes...)
	m.Changes = sortByPath(m.Changes, func(c PlannedChange) *Path { return c.Path })
	m.Conflicts = sortByPath(m.Conflicts, func(c Conflict) *Path { return c.Path })
	if m.DryRun || m.IsBlocked() {
		m.steps, m.writes, m.detached = nil, nil, nil
	}
	err = m.planTimes()
	for i := 0; i < len(m.steps) && err == nil; i++ {
		if s := &m.steps[i]; s.differs != 0 {
			err = m.readSource(s)
		}
	}
	return err
}

// readSource gives a step all that it copies from their inode.
func (m *merger) readSource(s *step) (err error) {
	s.pattern, err = m.pattern(s.ours, s.theirs, when(s.combined == nil, s.differs))
	if err != nil {
		return err
	}
	return m.Theirs.Read(func(v filesys.View) (err error) {
		s.template, err = objectfs.TemplateOf(v, s.theirs)
		return err
	})
}

// pattern returns what makes our inode like theirs. Of a file's content, it covers only the span that differs.
func (m *merger) pattern(ours filesys.Attr, theirs ino, differs Aspects) (*filesys.Pattern, error) {
	var p filesys.Pattern
	err := m.Theirs.Read(func(v filesys.View) (err error) {
		p, err = v.Pattern(theirs)
		return err
	})
	p.Content = differs&Content != 0 && p.Type() == syscall.S_IFREG
	if !p.Content || err != nil {
		return &p, err
	}
	p.From, p.To = p.Size, p.Size
	first := true
	err = m.sides.differing(ours.Ino, theirs, 0, p.Size, func(_, e filesys.Extent) error {
		p.To = e.To
		if first {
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
		extents, err = m.Theirs.extents(theirs, from, p.To, pageSize)
		if err != nil {
			return nil, err
		}
		for _, e := range extents {
			p.Extents, from = append(p.Extents, e.Clip(p.From, p.To)), e.To
		}
		more = len(extents) == pageSize && from < p.To
		err = m.Spend(extentBytes * int64(len(extents)))
	}
	return &p, err
}
