package compare

import (
	"slices"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/filesys"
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
	// Path is the new path, or the old one if it was removed. From is the old path, if that is different.
	Path, From string
	Aspects    Aspects
	// Old and New are zero where the path does not exist.
	Old, New filesys.Attr
}

// Diff visits what differs from a to b, directory by directory in order of name. Everything in a directory that was
// added or removed is a change too. What is in a renamed directory is one only if it has changed itself.
// But each of the named paths that has moved with its directory is reported as renamed.
func (h Host) Diff(a, b *State, visit func(Change) error, named ...string) error {
	return differ{pair: &pair{Host: h, a: a, b: b}, named: named, visit: visit}.run()
}

func (d differ) run() error {
	x, err := d.a.root()
	if err != nil {
		return err
	}
	y, err := d.b.root()
	if err != nil {
		return err
	}
	if err := d.mark(); err != nil {
		return err
	}
	return d.walk(match{a: x, b: y})
}

type differ struct {
	*pair
	eachFile bool // Every file in a renamed directory is reported.
	named    []string
	visit    func(Change) error
}

// match is a node of each state that correspond. One of them is missing if the other was added or removed.
type match struct {
	a, b  node
	moved bool
}

// level is a match whose names are being compared.
type level struct {
	match
	names   []string // the names that are left to compare
	pending []match  // the matches at the last name that have not been reported yet
	spent   int64
}

// walk goes depth first. It keeps a stack of its own, which takes much less for each level than recursion would.
func (d differ) walk(root match) error {
	for stack := []*level{{pending: []match{root}}}; len(stack) > 0; {
		var err error
		switch top := stack[len(stack)-1]; {
		case len(top.pending) > 0:
			var below *level
			below, err = d.enter(top.pending[0])
			top.pending, stack = top.pending[1:], append(stack, below)
		case len(top.names) > 0:
			top.pending, err = d.matchesAt(top.match, top.names[0])
			top.names = top.names[1:]
		default:
			stack, err = stack[:len(stack)-1], d.Spend(-top.spent)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// enter reports a match, and finds the names under it.
func (d differ) enter(m match) (*level, error) {
	elsewhere := m.a.exists() && m.b.exists() && (m.moved || !m.a.path.equal(m.b.path))
	if err := d.reportMatch(m, elsewhere); err != nil {
		return nil, err
	}
	names, spent, err := d.namesUnder(m.a, m.b, d.eachFile && elsewhere)
	if err != nil {
		return nil, err
	}
	if elsewhere && len(d.named) > 0 {
		names = slices.Concat(names, d.namesTowardNamed(m.a), d.namesTowardNamed(m.b))
		slices.Sort(names)
		names = slices.Compact(names)
	}
	return &level{match: m, names: names, spent: spent + levelBytes}, d.Spend(levelBytes)
}

// namesTowardNamed returns the names in a directory that lead to any of the named paths.
func (d differ) namesTowardNamed(dir node) (names []string) {
	prefix := dir.path.String() + "/"
	for _, named := range d.named {
		if rest, isBelow := strings.CutPrefix(named, prefix); isBelow {
			name, _, _ := strings.Cut(rest, "/")
			names = append(names, name)
		}
	}
	return names
}

func (d differ) isNamed(n node) bool {
	return len(d.named) > 0 && slices.Contains(d.named, n.path.String())
}

// matchesAt finds the counterparts of what each state has at one name.
func (d differ) matchesAt(dir match, name string) (matches []match, err error) {
	a, b, err := d.children(dir.a, dir.b, name)
	if err != nil {
		return nil, err
	}
	sameInode := a.exists() && a.Ino == b.Ino && a.Dentry == b.Dentry && a.IsDir() == b.IsDir() && a.Born.Equal(b.Born)
	if sameInode && (a.IsDir() || a.Links+b.Links == 2) { // It has no other name to have moved from.
		return []match{{a: a, b: b}}, nil
	}
	away, err := d.movedAway(a)
	if err != nil {
		return nil, err
	}
	source, err := d.movedFrom(b)
	if err != nil {
		return nil, err
	}
	if source.exists() && source.Dentry == a.Dentry { // Its directory has been replaced by another.
		return []match{{a: a, b: b}}, nil
	}
	if a.exists() && !away {
		if b.exists() && !source.exists() && a.IsDir() == b.IsDir() {
			return []match{{a: a, b: b}}, nil
		}
		matches = append(matches, match{a: a})
	}
	if b.exists() {
		matches = append(matches, match{a: source, b: b, moved: source.exists()})
	}
	return matches, nil
}

// reportMatch reports a match as a change, unless its nodes are the same and do not count as renamed. Elsewhere says
// that their paths differ.
func (d differ) reportMatch(m match, elsewhere bool) error {
	a, b := m.a, m.b
	switch {
	case !a.exists():
		return d.report(Change{Kind: Added, Path: b.path.String()}, a, b)
	case !b.exists():
		return d.report(Change{Kind: Removed, Path: a.path.String()}, a, b)
	}
	renamed := m.moved || elsewhere && (d.eachFile && !b.IsDir() || d.isNamed(a) || d.isNamed(b))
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
	a, err := d.a.withRealAttrs(a)
	if err != nil {
		return err
	}
	b, err = d.b.withRealAttrs(b)
	if err != nil {
		return err
	}
	c.Old, c.New = a.Attr, b.Attr
	return d.visit(c)
}
