package compare

import (
	"slices"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// route is a path that shares all but its last name with its parent, so that a walk holds memory in proportion
// to its depth, and not to the square of that. The root's is nil.
type route struct {
	parent *route
	name   string
	depth  int64
	length int // that of its text
}

func (r *route) join(name string) *route {
	if r == nil {
		return &route{name: name, depth: 1, length: len(name)}
	}
	return &route{parent: r, name: name, depth: r.depth + 1, length: r.length + 1 + len(name)}
}

func (r *route) String() string {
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

func (r *route) equal(other *route) bool {
	for ; r != other; r, other = r.parent, other.parent {
		if r == nil || other == nil || r.length != other.length || r.name != other.name {
			return false
		}
	}
	return true
}

// routeTo returns a directory's route. It remembers those on the way, so each is looked up once.
func (s *State) routeTo(dir ino) (*route, error) {
	if s.routes == nil {
		s.routes = map[ino]*route{filesys.Root: nil}
	}
	type step struct {
		dir  ino
		name string
	}
	var unknown []step
	r, known := s.routes[dir]
	for !known {
		dentries, err := s.dentries(dir)
		if err != nil {
			return nil, err
		}
		if len(dentries) == 0 {
			return nil, errs.ErrNotFound
		}
		unknown, dir = append(unknown, step{dir, dentries[0].Name}), dentries[0].Dir
		r, known = s.routes[dir]
	}
	for _, next := range slices.Backward(unknown) {
		r = r.join(next.name)
		s.routes[next.dir] = r
	}
	return r, nil
}
