package engine

import (
	"cmp"
	"context"

	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/internal/errs"
)

// ChangeKind is what happened to a path.
type ChangeKind = compare.Kind

// The kinds of change.
const (
	Added    = compare.Added
	Removed  = compare.Removed
	Modified = compare.Modified
	Renamed  = compare.Renamed
)

// MaxTextSize is the largest file whose lines are compared.
const MaxTextSize = compare.MaxTextSize

// PathChange is one path that differs between two states. The root's is ".".
type PathChange struct {
	Kind ChangeKind
	// Path is the new path, or the old one if it was removed. From is the old path, if that is different.
	Path, From string
	// Differs names what differs besides the path: "type", "content", "mode", "owner", "xattrs", "metadata" or
	// "mtime".
	Differs []string
	// Old and New are zero where the path does not exist.
	Old, New Attr

	// These are set as DiffOptions ask. Binary means that a side is not UTF-8 text, or is over MaxTextSize.
	Binary                   bool
	LinesAdded, LinesRemoved int
	Patch                    string
}

// DiffOptions adjust Diff.
type DiffOptions struct {
	// Lines counts the lines that each text file gained and lost.
	Lines bool
	// Patch gives the hunks of a unified diff too. As in any patch, each file in a renamed directory is then a
	// change of its own, and a change of type is a removal and an addition.
	Patch bool
}

// DiffVisitor receives a diff. An error from it ends the diff. Any of its functions may be nil.
type DiffVisitor struct {
	// Start comes first. The sizes are those of block disks.
	Start func(kind Kind, oldSize, size int64) error
	// Change is for files disks, directory by directory in order of name.
	Change func(PathChange) error
	// Range is for block disks. It gets, in order, each range that has been written or discarded.
	Range func(offset, length int64) error
}

// Diff visits what differs between two states of one kind, as they are at the call. For states with a common
// ancestor, its cost depends on what changed. A renamed directory is one change, and an added or removed one is a
// change for each path in it.
func (a *Access) Diff(ctx context.Context, from, to Ref, opts DiffOptions, visit DiffVisitor) (err error) {
	defer a.auditRead(&err, "diff", from)
	older, err := a.lookUp(ctx, from, mayRead)
	if err != nil {
		return err
	}
	newer, err := a.lookUp(ctx, to, mayRead)
	if err != nil {
		return err
	}
	if err := requireOneKind(from, to, older, newer); err != nil {
		return err
	}
	return a.e.diff(ctx, older, newer, opts, visit)
}

func requireOneKind(a, b Ref, x, y *entry) error {
	if x.isBlock() != y.isBlock() {
		return errs.New(ErrInvalid, "%s is a %s disk, and %s a %s disk",
			a, kindOf(x.info.Load()), b, kindOf(y.info.Load()))
	}
	return nil
}

func (e *Engine) diff(ctx context.Context, from, to *entry, opts DiffOptions, visit DiffVisitor) error {
	c, err := e.beginComparison(ctx)
	if err != nil {
		return err
	}
	defer c.end()
	a, err := c.pin(from)
	if err != nil {
		return err
	}
	b, err := c.pin(to)
	if err != nil {
		return err
	}
	if err := e.confirm(); err != nil {
		return err
	}
	if from.isBlock() {
		err = c.diffBlocks(a, b, visit)
	} else {
		err = c.diffFiles(a.State, b.State, opts, visit)
	}
	if err != nil {
		return cmp.Or(causeOf(e.life), err)
	}
	return nil
}

func (c *comparison) diffBlocks(a, b pinnedState, visit DiffVisitor) error {
	if visit.Start != nil {
		if err := visit.Start(KindBlock, a.info.GetSize(), b.info.GetSize()); err != nil {
			return err
		}
	}
	if visit.Range == nil {
		return nil
	}
	return c.Ranges(a.State, b.State, imageIno, visit.Range)
}

func (c *comparison) diffFiles(a, b *compare.State, opts DiffOptions, visit DiffVisitor) error {
	if visit.Start != nil {
		if err := visit.Start(KindFiles, 0, 0); err != nil {
			return err
		}
	}
	if visit.Change == nil {
		return nil
	}
	report := func(found compare.Change) error {
		change := describeChange(found)
		if opts.Lines || opts.Patch {
			lines, err := compare.DiffLines(a, b, found)
			if err != nil {
				return err
			}
			change.Binary, change.LinesAdded, change.LinesRemoved = lines.Binary, lines.Added, lines.Removed
			if opts.Patch {
				change.Patch = lines.Hunks
			}
		}
		return visit.Change(change)
	}
	if opts.Patch {
		return c.DiffForPatch(a, b, report)
	}
	return c.Diff(a, b, report)
}

func describeChange(c compare.Change) PathChange {
	return PathChange{Kind: c.Kind, Path: c.Path, From: c.From, Differs: c.Aspects.Names(), Old: c.Old, New: c.New}
}
