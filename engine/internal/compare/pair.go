package compare

import (
	"cmp"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
)

// pair is two states, and what is known of where they differ.
type pair struct {
	Host
	a, b *State

	// These are nil until mark has run. They are only of inodes that both trees have.
	changed map[ino]extentEnds
	leads   map[ino]map[string]struct{} // the names in a directory that differ, or lead to something that does

	moved map[ino]moves // by a's inode, for files with several names
}

// extentEnds are the least and the greatest end of the extents that differ, or zero.
type extentEnds struct{ least, greatest int64 }

func (p *pair) mark() error {
	if p.changed != nil {
		return nil
	}
	p.changed, p.leads = map[ino]extentEnds{}, map[ino]map[string]struct{}{}
	a, b := p.frozenView(p.a.Root), p.frozenView(p.b.Root)
	var owner ino
	var shared bool
	return p.Trees.Diff(p.a.Root, p.b.Root, func(key []byte) (err error) {
		if next := filesys.Owner(key); next != owner {
			owner = next
			shared, err = a.Has(owner)
			if shared && err == nil {
				shared, err = b.Has(owner)
			}
			if shared && err == nil {
				err = p.markWayTo(b, owner)
			} else if err == nil {
				err = p.Spend(0) // which ends a call that has been given up
			}
		}
		if name, isName := filesys.Name(key); !shared || err != nil {
			return err
		} else if isName {
			return p.markName(filesys.Dentry{Dir: owner, Name: name})
		}
		ends := p.changed[owner]
		if end, isExtent := filesys.ExtentEnd(key); isExtent {
			ends = extentEnds{cmp.Or(ends.least, end), end}
		}
		p.changed[owner] = ends
		return nil
	})
}

func (p *pair) markName(at filesys.Dentry) error {
	if p.leads[at.Dir] == nil {
		p.leads[at.Dir] = map[string]struct{}{}
	}
	p.leads[at.Dir][at.Name] = struct{}{}
	return p.Spend(markBytes + int64(len(at.Name)))
}

// markWayTo stops at a directory that has a mark, since the way to that is marked already.
func (p *pair) markWayTo(b filesys.View, changed ino) error {
	for pending := []ino{changed}; len(pending) > 0; pending = pending[1:] {
		dentries, err := b.Dentries(pending[0])
		if err != nil {
			return err
		}
		for _, at := range dentries {
			if p.leads[at.Dir] == nil {
				pending = append(pending, at.Dir)
			}
			if err := p.markName(at); err != nil {
				return err
			}
		}
	}
	return nil
}

// identical is true only if the marks show that two nodes are one inode, which has not changed.
func (p *pair) identical(a, b node) bool {
	_, changed := p.changed[a.Ino]
	return p.changed != nil && a.Ino == b.Ino && !changed
}

func (p *pair) sameLink() bool { return p.a.Link != 0 && p.a.Link == p.b.Link }

// sameView is true if neither state can have changed what the other finds in their bucket.
func (p *pair) sameView() bool { return p.sameLink() && p.a.AsOf != 0 && p.a.AsOf == p.b.AsOf }

// eachName visits, in order, the names under two nodes that may differ. Either may be nothing, or no directory.
func (p *pair) eachName(a, b node, visit func(name string) error) error {
	names, held, err := p.namesUnder(a, b, false)
	if err == nil {
		held += stackBytes
		err = p.Spend(stackBytes)
	}
	for i := 0; i < len(names) && err == nil; i++ {
		err = visit(names[i])
	}
	refundErr := p.Spend(-held) // The memory is given back even after a failure.
	return cmp.Or(err, refundErr)
}

// namesUnder returns the names that eachName visits. With all, it leaves out none for being the same. It has
// spent the bytes that it returns, even if it fails.
func (p *pair) namesUnder(a, b node, all bool) (sorted []string, spent int64, err error) {
	names := map[string]struct{}{}
	add := func(name string) error {
		if _, has := names[name]; has {
			return nil
		}
		names[name] = struct{}{}
		return p.Spend(markBytes)
	}
	if all {
		err = p.listBoth(a, b, true, add)
	} else {
		err = p.candidates(a, b, add)
	}
	return slices.Sorted(maps.Keys(names)), markBytes * int64(len(names)), err
}

// children returns what each side has at a name under two nodes.
func (p *pair) children(a, b node, name string) (x, y node, err error) {
	inA := a.path.join(name)
	inB := inA // Sharing the route makes it quick to compare.
	if b.path != a.path {
		inB = b.path.join(name)
	}
	if x, err = p.a.childAt(a, inA); err != nil {
		return x, y, err
	}
	y, err = p.b.childAt(b, inB)
	return x, y, err
}

func (p *pair) candidates(a, b node, add func(string) error) error {
	if !a.IsDir() || !b.IsDir() {
		return p.listBoth(a, b, true, add)
	} else if err := p.mark(); err != nil || p.identical(a, b) && p.leads[a.Ino] == nil {
		return err
	}
	x, err := p.a.originOf(a)
	if err != nil {
		return err
	}
	y, err := p.b.originOf(b)
	if err != nil {
		return err
	}
	folder, lazyA := x.folder()
	other, lazyB := y.folder()
	switch oneFolder := lazyA && lazyB && p.sameLink() && folder == other; {
	case a.Ino == b.Ino && (p.identical(a, b) || p.wasWhole(p.a, a) && p.wasWhole(p.b, b)):
		for name := range p.leads[a.Ino] {
			if err := add(name); err != nil {
				return err
			}
		}
		return nil
	case oneFolder && x.unentered() && y.unentered():
		return nil
	case oneFolder && p.sameView(): // a name that neither has met is the same in both
		if err := p.listBoth(a, b, false, add); err != nil {
			return err
		}
		if err := p.a.listMet(folder, add); err != nil {
			return err
		}
		return p.b.listMet(folder, add)
	}
	return p.listBoth(a, b, true, add)
}

func (p *pair) listBoth(a, b node, all bool, add func(string) error) error {
	if err := p.a.list(a, all, add); err != nil {
		return err
	}
	return p.b.list(b, all, add)
}

// wasWhole reports whether a directory had all of its names when the marks' tree was frozen.
func (p *pair) wasWhole(s *State, dir node) bool {
	if s.Link == 0 {
		return true
	}
	source, err := linkfs.Source(p.frozenView(s.Root), dir.Ino)
	return err == nil && (source == nil || source.GetListed())
}
