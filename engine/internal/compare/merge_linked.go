package compare

import (
	"errors"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// A branch and its base each import from a linked bucket when they first need to, so they may find different things.
// Such a difference was made by someone else in the bucket. Taking it for a change by the branch would delete or
// overwrite what that other writer wrote.

// bucketEffect says how far the linked bucket explains a difference between theirs and the base.
type bucketEffect int

const (
	noEffect       bucketEffect = iota // both imported the same thing, or nothing
	onlyImported                       // theirs has just what it imported, or has never looked
	importedFolder                     // theirs has imported a folder that the base has not
	otherBase                          // theirs has changed something other than what the base imported
)

// keyIn returns the object key of a name in a directory. It returns "" if theirs and the base cannot have imported
// different things there.
func (m *merger) keyIn(dir position, name string) (string, error) {
	publishes := m.Ours.Link == m.Theirs.Link && m.Ours.AsOf == 0
	if !m.theirChanges.sameLink() || !m.theirChanges.sameView() && !publishes {
		return "", nil
	}
	base, err := m.Base.provenanceOf(dir.base)
	if err != nil {
		return "", err
	}
	theirs, err := m.Theirs.provenanceOf(dir.theirs)
	if err != nil {
		return "", err
	}
	for _, o := range []provenance{base, theirs} {
		if folder, lazy := o.folder(); lazy {
			return folder + name, nil
		}
	}
	return "", nil
}

// knownAt returns what a state has seen at a key, as a folder or else as an object.
func (s *State) knownAt(key string) (*record.Known, error) {
	if known, err := s.known(key + "/"); known != nil || err != nil {
		return known, err
	}
	return s.known(key)
}

func (m *merger) bucketEffectAt(at position) (bucketEffect, error) {
	if at.key == "" {
		return noEffect, nil
	}
	base, err := m.Base.knownAt(at.key)
	if err != nil {
		return noEffect, err
	}
	theirs, err := m.Theirs.knownAt(at.key)
	if err != nil {
		return noEffect, err
	}
	o, err := m.Theirs.provenanceOf(at.theirs)
	if err != nil {
		return noEffect, err
	}
	asFound := at.theirs.exists() && ino(theirs.GetInode()) == at.theirs.Ino
	switch {
	case base == nil && theirs == nil, sameObject(base, theirs):
		return noEffect, nil
	case theirs == nil && !at.theirs.exists(), asFound && !at.theirs.IsDir() && o.unchanged():
		return onlyImported, nil
	case at.theirs.IsDir() && (at.ours.IsDir() || asFound && !at.ours.exists()):
		return importedFolder, nil
	}
	return otherBase, nil
}

// importedAll reports whether theirs had imported all that the base has in a directory, before it replaced that
// directory with something else.
func (m *merger) importedAll(at position) (bool, error) {
	var check func(dir position) error
	check = func(dir position) error {
		return m.eachName(m.theirChanges, dir.base, node{}, func(name string) error {
			at, err := m.enter(position{base: dir.base}, nil, name)
			if err != nil {
				return err
			}
			effect, err := m.bucketEffectAt(at)
			if err != nil {
				return err
			}
			if effect != noEffect {
				return errDiffer
			}
			return check(at)
		})
	}
	if at.key == "" {
		return true, nil
	}
	if err := check(at); !errors.Is(err, errDiffer) {
		return true, err
	}
	return false, nil
}
