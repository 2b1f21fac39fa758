package compare

import (
	"errors"

	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// Tree returns the state for an advisor to read.
func (s *State) Tree() *advice.Tree {
	if s.tree == nil {
		s.tree = advice.NewTree(source{s})
	}
	return s.tree
}

// source is a State as an advice.Source.
type source struct{ state *State }

func (s source) Lookup(dir ino, name string, onlyKnown bool) (filesys.Attr, error) {
	return get(s.state, func(v filesys.View) (filesys.Attr, error) {
		if onlyKnown {
			v.Guard = nil
		}
		return v.Lookup(dir, name)
	})
}

var errEnoughNames = errors.New("that is enough names")

func (s source) Names(dir ino, limit int) (names []string, err error) {
	attr, err := s.state.stat(dir)
	if err != nil {
		return nil, err
	}
	err = s.state.list(node{Attr: attr}, true, func(name string) error {
		names = append(names, name)
		if len(names) == limit {
			return errEnoughNames
		}
		return nil
	})
	if errors.Is(err, errEnoughNames) {
		return names, nil
	}
	return names, err
}

func (s source) Readlink(link ino) (string, error) {
	target, err := s.state.value(link, filesys.View.Readlink)
	return string(target), err
}

func (s source) ReadFile(file ino, p []byte, offset int64) error {
	return s.state.ReadFile(file, p, offset)
}
