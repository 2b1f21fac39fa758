package compare

import (
	"cmp"
	"errors"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// Plan is a merge that has been worked out, with no lock held.
type Plan struct {
	Host
	// Changes and Conflicts are in order of path.
	Changes   []PlannedChange
	Conflicts []Conflict
	// Agreed is set if both sides have made the same change somewhere, which needs no step.
	Agreed bool
	Notes  []Note
	// NewBytes is how much data the plan must store, besides what it shares.
	NewBytes int64

	detached   map[filesys.Dentry]ino // the names to remove before any step
	steps      []step
	writes     []*fileWrite // These follow the steps.
	mistakable []timeStep
	deepest    int64 // a bound on the depth of the directories that it adds or moves, or zero if there are none

	// The rest is what the plan depends on in our tree.
	plannedOn  tree.Ref
	namesRead  map[filesys.Dentry]bool
	inodesRead map[ino]bool // true for a directory if the plan depends on everything under it
}

// step edits one inode. It creates the inode if ours is zero, links it as name if in is set, and copies the aspects
// in differs from pattern and template. A step with no inode only stamps a file of ours.
type step struct {
	in    *resultDir
	name  string
	inode *ino

	differs  Aspects
	ours     filesys.Attr
	theirs   ino
	pattern  *filesys.Pattern
	template *objectfs.Template // nil unless the source file was stored as an object
	stamp    *Stamp
	combined *combination // replaces the content and the mode of the pattern
}

// ErrOvertaken means that our tree has changed in a part that the plan depends on.
var ErrOvertaken = errors.New("the disk changed during the merge")

// Check fails with ErrOvertaken unless the plan holds for our tree as it now is. It costs what has changed since.
func (p *Plan) Check(now tree.Ref) error {
	v := p.frozenView(now)
	var last ino
	checked := map[ino]bool{}
	return p.Trees.Diff(p.plannedOn, now, func(key []byte) error {
		owner := filesys.Owner(key)
		if name, isName := filesys.Name(key); isName && p.namesRead[filesys.Dentry{Dir: owner, Name: name}] {
			return ErrOvertaken
		}
		if _, read := p.inodesRead[owner]; read {
			return ErrOvertaken
		}
		if owner == last {
			return nil
		}
		last = owner
		return p.checkAbove(v, owner, checked)
	})
}

// checkAbove fails if an inode is under a directory on whose whole content the plan depends. It skips directories
// that have been checked.
func (p *Plan) checkAbove(v filesys.View, changed ino, checked map[ino]bool) error {
	for pending := []ino{changed}; len(pending) > 0; pending = pending[1:] {
		dentries, err := v.Dentries(pending[0])
		if err != nil {
			return err
		}
		for _, at := range dentries {
			if p.inodesRead[at.Dir] {
				return ErrOvertaken
			}
			if !checked[at.Dir] {
				checked[at.Dir], pending = true, append(pending, at.Dir)
			}
		}
	}
	return nil
}

// RewritesAny reports whether the plan changes, in place, the bytes of a file that matches.
func (p *Plan) RewritesAny(match func(filesys.Ino) bool) bool {
	return slices.ContainsFunc(p.steps, func(s step) bool { return s.rewrites() && match(s.ours.Ino) })
}

func (s step) rewrites() bool { return s.ours.Ino != 0 && s.differs&Content != 0 }

// Edits are what a plan has done to a tree.
type Edits struct {
	// Batch makes the same change, in one step, to the tree as it was before.
	Batch  tree.Batch
	Totals filesys.Totals
	// Replaced are the inodes that are gone, or whose bytes have changed.
	Replaced []filesys.Ino
	// Fresh is the first range that was added to the journal, if any.
	Fresh address.Range
}

// ApplyTo carries the plan out on a private copy of our tree. Each step's transaction begins as a copy of like. After
// a failure, the plan can be applied to a fresh copy of the tree.
func (p *Plan) ApplyTo(scratch *tree.Tree, like filesys.Txn) (edits Edits, err error) {
	edits.Totals = like.Totals
	edits.Replaced, err = p.apply(func(operate func(*filesys.Txn) error) error {
		t := like
		t.View, t.Totals = filesys.View{Tree: scratch}, edits.Totals
		if err := operate(&t); err != nil {
			return err
		}
		batch := t.Finish()
		if err := scratch.Prepare(batch); err != nil {
			return err
		}
		scratch.Apply(batch)
		edits.Batch, edits.Totals = append(edits.Batch, batch...), t.Totals
		edits.Fresh = cmp.Or(edits.Fresh, t.Fresh)
		return nil
	})
	return edits, err
}

// apply passes each of the plan's operations to run, which must let it see what the earlier ones did.
func (p *Plan) apply(run func(func(*filesys.Txn) error) error) (replaced []filesys.Ino, err error) {
	names := slices.SortedFunc(maps.Keys(p.detached), func(a, b filesys.Dentry) int {
		return cmp.Or(cmp.Compare(a.Dir, b.Dir), cmp.Compare(a.Name, b.Name))
	})
	for _, at := range names {
		if err := run(func(t *filesys.Txn) error { return t.Detach(at) }); err != nil {
			return nil, err
		}
	}
	for _, s := range p.steps {
		if err := s.apply(run); err != nil {
			return nil, err
		}
		if s.rewrites() {
			replaced = append(replaced, s.ours.Ino)
		}
	}
	for _, w := range p.writes {
		if err := w.apply(run); err != nil {
			return nil, err
		}
	}
	if p.deepest > 0 {
		if err := run(func(t *filesys.Txn) error { return t.NoteDepth(p.deepest) }); err != nil {
			return nil, err
		}
	}
	for _, nameless := range slices.Compact(slices.Sorted(maps.Values(p.detached))) {
		if err := run(func(t *filesys.Txn) error {
			gone, err := t.Discard(nameless)
			if gone {
				replaced = append(replaced, nameless)
			}
			return err
		}); err != nil {
			return nil, err
		}
	}
	return replaced, nil
}

func (s step) apply(run func(func(*filesys.Txn) error) error) error {
	return run(func(t *filesys.Txn) error {
		if s.inode == nil {
			return s.stamp.applyToOurs(t)
		}
		if err := s.edit(t); err != nil || s.stamp == nil {
			return err
		}
		stamp := t.Now.Add(s.stamp.Delay)
		if s.combined != nil { // Neither side has had these bytes.
			return t.Stamp(*s.inode, stamp, stamp)
		}
		return t.Stamp(*s.inode, stamp, s.stamp.Original)
	})
}

// edit gives the step's inode its name, its pattern and its metadata as an object.
func (s step) edit(t *filesys.Txn) (err error) {
	if s.combined != nil {
		if s.pattern, err = s.combined.store(t, *s.pattern); err != nil {
			return err
		}
		return s.editInode(t) // Any ETag of theirs would be wrong.
	}
	if err := s.editInode(t); err != nil || s.pattern == nil {
		return err
	}
	if s.differs&Metadata != 0 || s.pattern.Content && s.template != nil {
		return objectfs.ApplyTemplate(t, *s.inode, s.template)
	}
	return nil
}

func (s step) editInode(t *filesys.Txn) (err error) {
	if s.pattern != nil && s.ours.Ino == 0 {
		*s.inode, err = t.MakeFromPattern(filesys.Dentry{Dir: s.in.ino, Name: s.name}, *s.pattern)
		return err
	}
	if s.in != nil {
		if err := t.Attach(*s.inode, filesys.Dentry{Dir: s.in.ino, Name: s.name}); err != nil {
			return err
		}
	}
	if s.pattern == nil {
		return nil
	}
	return t.ApplyPattern(*s.inode, *s.pattern)
}
