package compare

import (
	"slices"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// Path is a path that shares all but its last name with its parent. The paths of N nested directories so take memory
// in proportion to N, and not to its square. The root's path is nil.
type Path struct {
	parent *Path
	name   string
	depth  int64
	length int // the length of String
}

func (r *Path) join(name string) *Path {
	if r == nil {
		return &Path{name: name, depth: 1, length: len(name)}
	}
	return &Path{parent: r, name: name, depth: r.depth + 1, length: r.length + 1 + len(name)}
}

// Split returns the path of the directory that holds a path, and its name there. The root's name is ".".
func (r *Path) Split() (dir *Path, name string) {
	if r == nil {
		return nil, "."
	}
	return r.parent, r.name
}

// String builds the whole path. The root's is ".".
func (r *Path) String() string {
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

func (r *Path) equal(other *Path) bool {
	for ; r != other; r, other = r.parent, other.parent {
		if r == nil || other == nil || r.length != other.length || r.name != other.name {
			return false
		}
	}
	return true
}

// pathTo returns a directory's path. It remembers the paths of the directories above, so each is looked up once.
func (s *State) pathTo(dir ino) (*Path, error) {
	if s.paths == nil {
		s.paths = map[ino]*Path{filesys.Root: nil}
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
