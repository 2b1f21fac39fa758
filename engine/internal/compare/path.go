package compare

import (
	"slices"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// pathNode is a path that shares all but its last name with its parent, so that a walk holds memory in proportion to
// its depth, and not to the square of that. The root's path is nil.
type pathNode struct {
	parent *pathNode
	name   string
	depth  int64
	length int // the length of String
}

func (r *pathNode) join(name string) *pathNode {
	if r == nil {
		return &pathNode{name: name, depth: 1, length: len(name)}
	}
	return &pathNode{parent: r, name: name, depth: r.depth + 1, length: r.length + 1 + len(name)}
}

func (r *pathNode) String() string {
	if r == nil {
		return "."
	}
	text := make([]byte, r.length)
	for ; r != nil; r = r.parent {
		start := r.length - len(r.name)
		copy(text[start:], r.name)
		if start > 0 {
			text[start-1] = '/'
		}
	}
	return string(text)
}

func (r *pathNode) equal(other *pathNode) bool {
	for ; r != other; r, other = r.parent, other.parent {
		if r == nil || other == nil || r.length != other.length || r.name != other.name {
			return false
		}
	}
	return true
}

// pathTo returns a directory's path. It remembers the paths of the directories above, so each is looked up once.
func (s *State) pathTo(dir ino) (*pathNode, error) {
	if s.paths == nil {
		s.paths = map[ino]*pathNode{filesys.Root: nil}
	}
	type step struct {
		dir  ino
		name string
	}
	var unknown []step
	r, known := s.paths[dir]
	for !known {
		dentries, err := s.dentries(dir)
		if err != nil {
			return nil, err
		}
		if len(dentries) == 0 {
			return nil, errs.ErrNotFound
		}
		unknown, dir = append(unknown, step{dir, dentries[0].Name}), dentries[0].Dir
		r, known = s.paths[dir]
	}
	for _, next := range slices.Backward(unknown) {
		r = r.join(next.name)
		s.paths[next.dir] = r
	}
	return r, nil
}
