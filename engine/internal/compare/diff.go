package compare

import (
	"cmp"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/filesys"
)

// Kind is what happened to a path.
type Kind string

// The kinds.
const (
	Added    Kind = "added"
	Removed  Kind = "removed"
	Modified Kind = "modified"
	Renamed  Kind = "renamed"
)

// Change is one path that differs. The root's is ".".
type Change struct {
	Kind Kind
	// Path is the new one, or the old if it was removed. From is the old if that is another, or if it stayed behind when its directory was renamed.
	Path, From string
	Aspects    Aspects
	// Either is zero where it does not exist.
	Old, New filesys.Attr
}

// Diff visits what differs from a to b, directory by directory in order of name. Everything in a directory that was
// added or removed is a change too. What is in one that was renamed is so only if it has changed, or with eachFile.
func (h Host) Diff(a, b *State, eachFile bool, visit func(Change) error) error {
	d := differ{&pair{Host: h, a: a, b: b}, eachFile, visit}
	x, errA := a.root()
	y, errB := b.root()
	if err := cmp.Or(errA, errB, d.mark()); err != nil {
		return err
	}
	return d.follow(x, y, false)
}

type differ struct {
	*pair
	eachFile bool
	visit    func(Change) error
}

// compare is given what each state has at one name.
func (d differ) compare(a, b node) error {
	if a.exists() && a.Ino == b.Ino && a.Place == b.Place && a.IsDir() == b.IsDir() && a.Born.Equal(b.Born) && (a.IsDir() || a.Links+b.Links == 2) {
		return d.follow(a, b, false) // it has no other name to have moved from
	}
	away, errA := d.movedAway(a)
	source, errB := d.movedFrom(b)
	if err := cmp.Or(errA, errB); err != nil {
		return err
	} else if source.exists() && source.Place == a.Place { // its directory has been replaced by another
		return d.follow(a, b, false)
	} else if away {
		a = node{}
	}
	if a.exists() && b.exists() && !source.exists() && a.IsDir() == b.IsDir() {
		return d.follow(a, b, false)
	} else if a.exists() {
		if err := d.oneSided(a, node{}); err != nil {
			return err
		}
	}
	switch {
	case source.exists():
		return d.follow(source, b, true)
	case b.exists():
		return d.oneSided(node{}, b)
	}
	return nil
}

func (d differ) oneSided(a, b node) error {
	kind, at := Added, b.path
	if a.exists() {
		kind, at = Removed, a.path
	}
	if err := d.report(Change{Kind: kind, Path: at.String()}, a, b); err != nil {
		return err
	}
	return d.eachChild(a, b, false, d.compare)
}

// follow compares two nodes, of which one has taken the other's place.
func (d differ) follow(a, b node, moved bool) error {
	elsewhere := moved || !a.path.equal(b.path)
	if err := d.reportPair(a, b, elsewhere, moved || elsewhere && d.eachFile && !b.IsDir()); err != nil {
		return err
	}
	return d.eachChild(a, b, d.eachFile && elsewhere, d.compare)
}

// reportPair reports two nodes if they differ, or count as renamed.
func (d differ) reportPair(a, b node, elsewhere, renamed bool) error {
	aspects, err := d.aspects(a, b)
	if err != nil || aspects == 0 && !renamed {
		return err
	}
	c := Change{Kind: Modified, Path: b.path.String(), Aspects: aspects}
	if renamed {
		c.Kind = Renamed
	}
	if elsewhere {
		c.From = a.path.String()
	}
	return d.report(c, a, b)
}

func (d differ) report(c Change, a, b node) error {
	a, errA := d.a.whole(a)
	b, errB := d.b.whole(b)
	if c.Old, c.New = a.Attr, b.Attr; errA != nil || errB != nil {
		return cmp.Or(errA, errB)
	}
	return d.visit(c)
}

// Text returns a file's bytes or a link's target, or nothing for any other inode.
func (s *State) Text(of filesys.Attr) ([]byte, error) {
	switch of.Type() {
	case syscall.S_IFLNK:
		return s.value(of.Ino, filesys.View.Readlink)
	case syscall.S_IFREG:
		text := make([]byte, of.Size)
		return text, s.ReadFile(of.Ino, text, 0)
	}
	return nil, nil
}
