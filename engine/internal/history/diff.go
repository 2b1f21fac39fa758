package history

import (
	"cmp"
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// PathChange is one path that differs between two states. The root's path is ".".
type PathChange struct {
	Kind compare.Kind
	// Path is the new path, or the old one if it was removed. From is the old path, if that is different.
	Path, From string
	// Differs names what differs besides the path: "type", "content", "mode", "owner", "xattrs", "metadata" or "mtime".
	Differs []string
	// Old and New are zero where the path does not exist.
	Old, New vfs.Attr

	// The rest are set as DiffOptions ask. Binary means that a side is not UTF-8 text, or is over MaxTextSize.
	Binary                   bool
	LinesAdded, LinesRemoved int
	Patch                    string
}

// DiffOptions adjust Diff.
type DiffOptions struct {
	// Lines counts the lines that each text file gained and lost.
	Lines bool
	// Patch gives the hunks of a unified diff too. As in any patch, each file in a renamed directory is then a change
	// of its own, and a change of type is a removal and an addition.
	Patch bool
	// Named are clean paths. Each that has moved with its directory is a change of its own.
	Named []string
}

// DiffVisitor receives a diff. An error from it ends the diff. Any of its functions may be nil.
type DiffVisitor struct {
	// Start is called first. The sizes are those of block disks.
	Start func(kind catalog.Kind, oldSize, size int64) error
	// Trees is called next for files disks. Its trees can be read until Diff returns.
	Trees func(older, newer *advice.Tree)
	// Select sees each change before its lines are compared. It may alter the change, or report false to skip it.
	Select func(*PathChange) (bool, error)
	// Change is called for files disks, directory by directory in order of name.
	Change func(PathChange) error
	// Range is called for block disks. It gets, in order, each range that has been written or discarded.
	Range func(offset, length int64) error
	// End is called last.
	End func() error
}

// Diff visits what differs between two states of one kind.
func (h *History) Diff(
	ctx context.Context, caller *auth.Caller, from, to vfs.Ref, opts DiffOptions, visit DiffVisitor,
) error {
	older, err := h.Catalog.LookUp(ctx, caller, from, auth.MayRead)
	if err != nil {
		return err
	}
	newer, err := h.Catalog.LookUp(ctx, caller, to, auth.MayRead)
	if err != nil {
		return err
	}
	if err := requireOneKind(from, to, older, newer); err != nil {
		return err
	}
	return h.diff(ctx, older, newer, opts, visit)
}

func requireOneKind(aRef, bRef vfs.Ref, a, b *catalog.Entry) error {
	if a.IsBlock() != b.IsBlock() {
		return errs.New(errs.ErrInvalid, "%s is a %s disk, and %s a %s disk",
			aRef, catalog.KindOf(a.Info()), bRef, catalog.KindOf(b.Info()))
	}
	return nil
}

func (h *History) diff(ctx context.Context, from, to *catalog.Entry, opts DiffOptions, visit DiffVisitor) error {
	c, err := h.beginComparison(ctx)
	if err != nil {
		return err
	}
	defer c.end()
	older, err := c.pin(from)
	if err != nil {
		return err
	}
	newer, err := c.pin(to)
	if err != nil {
		return err
	}
	if err := h.Store.Confirm(); err != nil {
		return err
	}
	if from.IsBlock() {
		err = c.diffBlocks(older, newer, visit)
	} else {
		err = c.diffFiles(older.State, newer.State, opts, visit)
	}
	if err == nil && visit.End != nil {
		err = visit.End()
	}
	if err != nil {
		return cmp.Or(lifetime.Cause(h.life), err)
	}
	return nil
}

func (c *comparison) diffBlocks(older, newer pinnedState, visit DiffVisitor) error {
	if visit.Start != nil {
		if err := visit.Start(catalog.KindBlock, older.info.GetSize(), newer.info.GetSize()); err != nil {
			return err
		}
	}
	if visit.Range == nil {
		return nil
	}
	return c.Ranges(older.State, newer.State, volume.ImageIno, visit.Range)
}

func (c *comparison) diffFiles(older, newer *compare.State, opts DiffOptions, visit DiffVisitor) error {
	if visit.Start != nil {
		if err := visit.Start(catalog.KindFiles, 0, 0); err != nil {
			return err
		}
	}
	if visit.Trees != nil {
		visit.Trees(older.Tree(), newer.Tree())
	}
	if visit.Change == nil {
		return nil
	}
	report := func(found compare.Change) error {
		change := PathChange{
			Kind: found.Kind, Path: found.Path, From: found.From,
			Differs: found.Aspects.Names(), Old: found.Old, New: found.New,
		}
		if visit.Select != nil {
			if selected, err := visit.Select(&change); !selected || err != nil {
				return err
			}
			found.Kind, found.Old, found.New = change.Kind, change.Old, change.New
		}
		if opts.Lines || opts.Patch {
			lines, err := compare.DiffLines(older, newer, found)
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
		return c.DiffForPatch(older, newer, report)
	}
	return c.Diff(older, newer, report, opts.Named...)
}
