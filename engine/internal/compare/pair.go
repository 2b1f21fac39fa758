package compare

import (
	"cmp"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// pair is two states, and what is known of where they differ.
type pair struct {
	Host
	a, b *State

	// The next two maps are the marks. They are nil until mark has run, and cover only inodes that both trees have.
	changed      map[ino]extentEnds          // the inodes that differ
	changedNames map[ino]map[string]struct{} // by directory, the names that differ or lead to something that does

	moved map[ino]moves // caches movesOf for files with several names, by their inode in a
}

// extentEnds are the least and the greatest end of the extents that differ, or zero.
type extentEnds struct{ least, greatest int64 }

// mark finds the inodes and names that differ between the two trees, unless it has done so already.
func (p *pair) mark() error {
	if p.changed != nil {
		return nil
	}
	p.changed, p.changedNames = map[ino]extentEnds{}, map[ino]map[string]struct{}{}
	a, b := p.frozenView(p.a.Root), p.frozenView(p.b.Root)
	var owner ino
	var inBoth bool
	return p.Trees.Diff(p.a.Root, p.b.Root, func(key []byte) (err error) {
		if filesys.Owner(key) != owner {
			owner = filesys.Owner(key)
			inBoth, err = p.markInode(a, b, owner)
		}
		if err != nil || !inBoth {
			return err
		}
		if name, isName := filesys.Name(key); isName {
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

// markInode reports whether both trees have an inode that differs, and if so marks the names that lead to it.
func (p *pair) markInode(a, b filesys.View, changed ino) (inBoth bool, err error) {
	for _, v := range [...]filesys.View{a, b} {
		has, err := v.Has(changed)
		if err != nil {
			return false, err
		}
		if !has {
			return false, p.Spend(0) // This fails if the caller has given up.
		}
	}
	return true, p.markAncestors(b, changed)
}

func (p *pair) markName(at filesys.Dentry) error {
	if p.changedNames[at.Dir] == nil {
		p.changedNames[at.Dir] = map[string]struct{}{}
	}
	p.changedNames[at.Dir][at.Name] = struct{}{}
	return p.Spend(markBytes + int64(len(at.Name)))
}

// markAncestors marks the names that lead to an inode. It stops at a directory that has a mark, since the names that
// lead there are marked already.
func (p *pair) markAncestors(b filesys.View, changed ino) error {
	for pending := []ino{changed}; len(pending) > 0; pending = pending[1:] {
		dentries, err := b.Dentries(pending[0])
		if err != nil {
			return err
		}
		for _, at := range dentries {
			if p.changedNames[at.Dir] == nil {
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

// sameView reports whether both states see one linked bucket as of one tick, so that they import the same things.
func (p *pair) sameView() bool { return p.sameLink() && p.a.AsOf != 0 && p.a.AsOf == p.b.AsOf }

// eachName visits, in order, the names under two nodes that may differ. Either node may be missing, or not a
// directory.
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

// namesUnder returns the names that eachName visits, or with all set every name. It also returns the memory that it
// has spent, even if it fails.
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

// candidates passes to add every name under two nodes that may differ.
func (p *pair) candidates(a, b node, add func(string) error) error {
	if !a.IsDir() || !b.IsDir() {
		return p.listBoth(a, b, true, add)
	}
	if err := p.mark(); err != nil || p.identical(a, b) && p.changedNames[a.Ino] == nil {
		return err
	}
	x, err := p.a.provenanceOf(a)
	if err != nil {
		return err
	}
	y, err := p.b.provenanceOf(b)
	if err != nil {
		return err
	}
	folder, lazyA := x.folder()
	other, lazyB := y.folder()
	switch oneFolder := lazyA && lazyB && p.sameLink() && folder == other; {
	case a.Ino == b.Ino && (p.identical(a, b) || p.wasListed(p.a, a) && p.wasListed(p.b, b)):
		for name := range p.changedNames[a.Ino] {
			if err := add(name); err != nil {
				return err
			}
		}
		return nil
	case oneFolder && x.nothingImported() && y.nothingImported():
		return nil
	case oneFolder && p.sameView(): // A name that neither state has seen is the same in both.
		if err := p.listBoth(a, b, false, add); err != nil {
			return err
		}
		if err := p.a.listKnown(folder, add); err != nil {
			return err
		}
		return p.b.listKnown(folder, add)
	}
	return p.listBoth(a, b, true, add)
}

func (p *pair) listBoth(a, b node, all bool, add func(string) error) error {
	if err := p.a.list(a, all, add); err != nil {
		return err
	}
	return p.b.list(b, all, add)
}

// wasListed reports whether a directory had imported all of its names when the comparison began.
func (p *pair) wasListed(s *State, dir node) bool {
	if s.Link == 0 {
		return true
	}
	source, err := linkfs.Source(p.frozenView(s.Root), dir.Ino)
	return err == nil && (source == nil || source.GetListed())
}
