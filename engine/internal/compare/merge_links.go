package compare

import (
	"slices"
)

// This file keeps hard links whole where one side has linked a file, and the other has changed it in place.

// sharedOrigin returns the base's version of a file, if both sides still have that very inode. Otherwise it is zero.
func (m *merger) sharedOrigin(ours, theirs node) (node, error) {
	was, err := m.Theirs.counterpart(theirs.Ino, m.Base)
	if was == 0 || err != nil || m.WholeFiles {
		return node{}, err
	}
	if oursWas, err := m.Ours.counterpart(ours.Ino, m.Base); oursWas != was || err != nil {
		return node{}, err
	}
	for side, file := range map[*State]node{m.Ours: ours, m.Theirs: theirs} {
		if grouped, err := m.isLinkedIntoGroup(side, file); grouped || err != nil {
			return node{}, err
		}
	}
	attr, err := m.Base.stat(was)
	return node{Attr: attr}, err
}

// isLinkedIntoGroup reports whether a file with several names has one that is only valid together with other files.
// The other side's change must not reach that name, since it could put one database with the log of another.
func (m *merger) isLinkedIntoGroup(side *State, file node) (bool, error) {
	if file.Links == 1 {
		return false, nil
	}
	names, err := side.dentries(file.Ino)
	if err != nil {
		return false, err
	}
	for _, name := range names {
		if group, err := m.groupOf(side, node{Dentry: name}); group != nil || err != nil {
			return true, err
		}
	}
	return false, nil
}

// mayRewrite reports whether an inode of ours may take the content of one of theirs. That is so if it is losing all of
// its names, or all but the links that we have added since the base.
func (m *merger) mayRewrite(ours, theirs node) (bool, error) {
	lost := m.namesLost[ours.Ino]
	if lost == ours.Links || lost == 0 {
		return lost > 0, nil
	}
	base, err := m.sharedOrigin(ours, theirs)
	if !base.exists() {
		return false, err
	}
	moved, err := m.ourChanges.movesOf(base.Ino, ours.Ino)
	if err != nil || len(moved.lost) > 0 {
		return false, err
	}
	names, err := m.Ours.dentries(ours.Ino)
	for _, name := range names {
		if _, detached := m.detached[name]; !detached && !slices.Contains(moved.gained, name) {
			return false, err
		}
	}
	return true, err
}

// onlyLinkedByThem reports whether they have left a file as it was, so that their new names for it can lead to ours.
func (m *merger) onlyLinkedByThem(ours, theirs node) (bool, error) {
	base, err := m.sharedOrigin(ours, theirs)
	if !base.exists() {
		return false, err
	}
	return m.theirChanges.alike(base, theirs)
}
