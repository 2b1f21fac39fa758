package compare

import (
	"cmp"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// A branch and its base each look in a linked bucket when they first need to, so they may find different things. That
// difference is an outsider's doing. Taking it for the branch's would delete or overwrite what the outsider wrote.

type doubt int

const (
	noDoubt       doubt = iota
	notTheirDoing       // theirs has what it found, or has never looked
	bucketsFolder       // theirs has found a folder that the base has not
	unknownBase         // theirs has changed something other than what the base found
)

// keyIn returns that of a name, or nothing if theirs and the base cannot have found different things there.
func (m *merger) keyIn(dir position, name string) (string, error) {
	publishes := m.Ours.Link == m.Theirs.Link && m.Ours.AsOf == 0
	if !m.theirChanges.sameLink() || !m.theirChanges.sameView() && !publishes {
		return "", nil
	}
	base, err := m.Base.originOf(dir.base)
	if err != nil {
		return "", err
	}
	theirs, err := m.Theirs.originOf(dir.theirs)
	if err != nil {
		return "", err
	}
	for _, o := range []origin{base, theirs} {
		if folder, lazy := o.folder(); lazy {
			return folder + name, nil
		}
	}
	return "", nil
}

// found returns what a state has met at a key, as a folder or else as an object.
func (s *State) found(key string) (*record.Known, error) {
	if known, err := s.known(key + "/"); known != nil || err != nil {
		return known, err
	}
	return s.known(key)
}

func (m *merger) doubt(at position) (doubt, error) {
	if at.key == "" {
		return noDoubt, nil
	}
	base, err := m.Base.found(at.key)
	if err != nil {
		return noDoubt, err
	}
	theirs, err := m.Theirs.found(at.key)
	if err != nil {
		return noDoubt, err
	}
	o, err := m.Theirs.originOf(at.theirs)
	if err != nil {
		return noDoubt, err
	}
	switch asFound := at.theirs.exists() && ino(theirs.GetInode()) == at.theirs.Ino; {
	case base == nil && theirs == nil, sameObject(base, theirs):
		return noDoubt, nil
	case theirs == nil && !at.theirs.exists(), asFound && !at.theirs.IsDir() && o.untouched():
		return notTheirDoing, nil
	case at.theirs.IsDir() && (at.ours.IsDir() || asFound && !at.ours.exists()):
		return bucketsFolder, nil
	}
	return unknownBase, nil
}

// sawAll reports whether theirs had met all that is in a directory which it has replaced with something else.
func (m *merger) sawAll(at position) (bool, error) {
	var check func(dir position) error
	check = func(dir position) error {
		return m.eachName(m.theirChanges, dir.base, node{}, func(name string) error {
			at, err := m.enter(position{base: dir.base}, nil, name)
			if err != nil {
				return err
			} else if doubt, err := m.doubt(at); doubt != noDoubt || err != nil {
				return cmp.Or(err, errDiffer)
			}
			return check(at)
		})
	}
	if at.key == "" {
		return true, nil
	} else if err := check(at); !errors.Is(err, errDiffer) {
		return true, err
	}
	return false, nil
}
