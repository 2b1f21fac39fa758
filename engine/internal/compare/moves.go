package compare

import (
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file follows an inode from one state to another.

// counterpart returns the inode of another state that corresponds to one of this state, or zero.
func (s *State) counterpart(of ino, other *State) (ino, error) {
	there, err := s.guessCounterpart(of, other)
	if there == 0 || there == of || err != nil {
		return there, err
	}
	back, err := other.guessCounterpart(there, s)
	if back != of {
		return 0, err
	}
	return there, err
}

// guessCounterpart matches inodes by number and birth time. Inodes that each state imported from one linked bucket
// are matched by their object's key.
func (s *State) guessCounterpart(of ino, other *State) (ino, error) {
	here, err := s.stat(of)
	if err != nil {
		return 0, err
	}
	there, err := other.stat(of)
	if err != nil {
		return 0, err
	}
	if of == filesys.Root || there.Ino != 0 && there.Born.Equal(here.Born) && there.IsDir() == here.IsDir() {
		return of, nil
	}
	if s.Link != other.Link {
		return 0, nil
	}
	o, err := s.provenanceOf(node{Attr: here})
	if o.known == nil {
		return 0, err
	}
	known, err := other.importKey(o.known.GetObject().GetKey())
	if !sameObject(o.known, known) {
		return 0, err
	}
	there, err = other.stat(ino(known.GetInode()))
	return there.Ino, err
}

// moves are the names that an inode has lost and gained. The first lost name counts as renamed to the first gained
// one, and so on.
type moves struct{ lost, gained []filesys.Dentry }

func (p *pair) movesOf(a, b ino) (m moves, err error) {
	if m, cached := p.moved[a]; cached || a == 0 || b == 0 {
		return m, nil
	}
	before, err := p.a.dentries(a)
	if err != nil {
		return m, err
	}
	after, err := p.b.dentries(b)
	if err != nil {
		return m, err
	}
	unmatched := map[filesys.Dentry]bool{}
	for _, at := range after {
		unmatched[at] = true
	}
	for _, at := range before {
		dir, err := p.a.counterpart(at.Dir, p.b)
		if err != nil {
			return m, err
		}
		there := filesys.Dentry{Dir: dir, Name: at.Name}
		if unmatched[there] {
			delete(unmatched, there)
		} else {
			m.lost = append(m.lost, at)
		}
	}
	for _, at := range after {
		if unmatched[at] {
			m.gained = append(m.gained, at)
		}
	}
	if len(before)+len(after) <= 2 {
		return m, nil
	}
	if p.moved == nil {
		p.moved = map[ino]moves{}
	}
	p.moved[a] = m
	return m, p.Spend(markBytes * int64(1+len(m.lost)+len(m.gained)))
}

// matchingName finds a name in one list, and returns the name at the same index in the other.
func matchingName(at filesys.Dentry, these, those []filesys.Dentry) (filesys.Dentry, bool) {
	for i := range min(len(these), len(those)) {
		if these[i] == at {
			return those[i], true
		}
	}
	return filesys.Dentry{}, false
}

// movedAway reports whether a's node has another name in b.
func (p *pair) movedAway(a node) (bool, error) {
	if !a.exists() {
		return false, nil
	}
	b, err := p.a.counterpart(a.Ino, p.b)
	if err != nil {
		return false, err
	}
	m, err := p.movesOf(a.Ino, b)
	_, moved := matchingName(a.Dentry, m.lost, m.gained)
	return moved, err
}

// movedFrom returns what b's node was in a, if it had another name there.
func (p *pair) movedFrom(b node) (node, error) {
	if !b.exists() {
		return node{}, nil
	}
	a, err := p.b.counterpart(b.Ino, p.a)
	if err != nil {
		return node{}, err
	}
	m, err := p.movesOf(a, b.Ino)
	from, moved := matchingName(b.Dentry, m.gained, m.lost)
	if !moved || err != nil {
		return node{}, err
	}
	return p.a.at(from)
}
