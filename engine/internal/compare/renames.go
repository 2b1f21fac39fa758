package compare

import (
	"slices"
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file finds where one side of a merge has put something that is no longer at its path in the base.

// rename is where a side has something of the base. Its node is zero if the side has removed that.
type rename struct {
	node
	// ambiguous is set if it was found by content, and another file might have been chosen as well.
	ambiguous bool
}

// renameFinder finds one side's renames. Its pair is the base and that side.
type renameFinder struct {
	pair
	similar *similarityFinder // nil if files are known only by their inodes
	found   map[filesys.Dentry]rename
	// discarded are the new names that have lost a conflict.
	discarded map[filesys.Dentry]bool
}

func (h Host) newRenameFinder(merge Merge, side *State) *renameFinder {
	f := &renameFinder{
		pair:  pair{Host: h, a: merge.Base, b: side},
		found: map[filesys.Dentry]rename{}, discarded: map[filesys.Dentry]bool{},
	}
	if !merge.PathsOnly && merge.Base.Link == 0 && side.Link == 0 { // Reading a linked file may download it.
		f.similar = h.newSimilarityFinder(merge.Base, side)
	}
	return f
}

// find takes a node of the base that the side no longer has at its path.
func (f *renameFinder) find(was node) (to rename, err error) {
	if to, known := f.found[was.Dentry]; known {
		return to, nil
	}
	if to.node, err = f.byInode(was); err != nil {
		return to, err
	}
	if !to.exists() && f.similar != nil {
		if to, err = f.similar.find(was); err != nil {
			return to, err
		}
	}
	if !to.exists() {
		return to, nil
	}
	to.node, err = f.b.withRealAttrs(to.node)
	f.found[was.Dentry] = to
	if err != nil {
		return to, err
	}
	return to, f.Spend(nodeBytes)
}

// byInode returns the name that has taken the place of one in the base. As in git, a move over another file of the base
// is a change to that file, and no rename.
func (f *renameFinder) byInode(was node) (node, error) {
	now, err := f.a.counterpart(was.Ino, f.b)
	if now == 0 || err != nil {
		return node{}, err
	}
	moved, err := f.movesOf(was.Ino, now)
	if err != nil {
		return node{}, err
	}
	name, renamed := matchingName(was.Dentry, moved.lost, moved.gained)
	if !renamed {
		if slices.Contains(moved.lost, was.Dentry) {
			return node{}, nil
		}
		name = was.Dentry // A directory above it has moved.
		if name.Dir, err = f.a.counterpart(was.Dir, f.b); err != nil {
			return node{}, err
		}
	}
	to, err := f.b.at(name)
	if err != nil {
		return node{}, err
	}
	if replaced, err := f.a.nodeAt(to.path); sameKind(replaced, to) || err != nil {
		return node{}, err
	}
	return to, nil
}

// originsOf returns what a node of the side may have been in the base. It takes what the base has at the node's path.
func (f *renameFinder) originsOf(n, base node) (origins []node, err error) {
	was, err := f.b.counterpart(n.Ino, f.a)
	if err != nil {
		return nil, err
	}
	var names []filesys.Dentry
	if was != 0 {
		if names, err = f.a.dentries(was); err != nil {
			return nil, err
		}
	}
	for _, name := range names {
		origin, err := f.a.at(name)
		if err != nil {
			return nil, err
		}
		origins = append(origins, origin)
	}
	if f.similar == nil {
		return origins, nil
	}
	copied, err := f.similar.originOf(n, append(origins, base))
	if copied.exists() {
		origins = append(origins, copied)
	}
	return origins, err
}

// sameKind reports whether two nodes exist, and both or neither are directories.
func sameKind(a, b node) bool { return a.exists() && b.exists() && a.IsDir() == b.IsDir() }

// classOf asks the advisor what a node of a state is.
func (h Host) classOf(s *State, n node) (advice.Class, error) {
	if h.Advisor == nil {
		return advice.Ordinary, nil
	}
	class := h.Advisor.Classify(n.Name, s.Tree().Node(n.Attr))
	return class, s.Tree().Err()
}

// isOrdinary reports whether the advisor has no rule for a node, nor for any directory above it but the root.
func (h Host) isOrdinary(s *State, n node) (bool, error) {
	known := map[*Path]node{n.path: n}
	for at := n.path; at != nil; at = at.parent {
		above, err := s.resolve(at, known)
		if err != nil {
			return false, err
		}
		if class, err := h.classOf(s, above); class != advice.Ordinary || err != nil {
			return false, err
		}
	}
	return true, nil
}

// groupOf returns the names that a state's file is only valid together with, or nil.
func (h Host) groupOf(s *State, file node) ([]string, error) {
	if h.Advisor == nil {
		return nil, nil
	}
	dir := s.Tree().Node(filesys.Attr{Ino: file.Dir, Mode: syscall.S_IFDIR})
	names := h.Advisor.Group(advice.Place{Ours: dir}, file.Name)
	return names, s.Tree().Err()
}
