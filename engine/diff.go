package engine

import (
	"bytes"
	"cmp"
	"context"
	"strings"
	"syscall"
	"unicode/utf8"

	textdiff "github.com/rogpeppe/go-internal/diff"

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
const MaxTextSize = 1 << 20

// PathChange is one path that differs between two states. The root's is ".".
type PathChange struct {
	Kind ChangeKind
	// Path is the new one, or the old if it was removed. From is the old if that is another.
	Path, From string
	// Differs names what does, besides the path: "type", "content", "mode", "owner", "xattrs", "metadata" or "mtime".
	Differs []string
	// Either is zero where it does not exist.
	Old, New Attr

	// These are set as DiffOptions ask. Binary means that a side is not UTF-8 text, or is over MaxTextSize.
	Binary                   bool
	LinesAdded, LinesRemoved int
	Patch                    string
}

// DiffOptions adjust Diff.
type DiffOptions struct {
	// Lines counts those that each text file gained and lost.
	Lines bool
	// Patch gives the hunks of a unified diff too. As a patch must, it makes a change of each file in a renamed directory,
	// and a removal and an addition of a change of type.
	Patch bool
}

// DiffVisitor is told of a diff. An error from it ends that. Any of its functions may be nil.
type DiffVisitor struct {
	// Start comes first. The sizes are those of block disks.
	Start func(kind Kind, oldSize, size int64) error
	// Change is for files disks, directory by directory in order of name.
	Change func(PathChange) error
	// Range is for block disks: in order, each that has been written or discarded.
	Range func(offset, length int64) error
}

// Diff visits what differs between two states of one kind, as they are at the call. Between relatives it costs what changed.
// A directory that was renamed is one change, and one that was added or removed is one for each path.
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
		return errs.New(ErrInvalid, "%s is a %s disk, and %s a %s disk", a, kindOf(x.info.Load()), b, kindOf(y.info.Load()))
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
	if visit.Start != nil && from.isBlock() {
		err = visit.Start(KindBlock, a.info.GetSize(), b.info.GetSize())
	} else if visit.Start != nil {
		err = visit.Start(KindFiles, 0, 0)
	}
	switch {
	case err == nil && from.isBlock() && visit.Range != nil:
		err = c.Ranges(a.State, b.State, imageIno, visit.Range)
	case err == nil && !from.isBlock() && visit.Change != nil:
		tell := func(found compare.Change) error {
			change := describeChange(found)
			if (opts.Lines || opts.Patch) && (found.Aspects&compare.Content != 0 || found.Kind == Added || found.Kind == Removed) {
				if err := change.compareLines(a.State, b.State, opts.Patch); err != nil {
					return err
				}
			}
			return visit.Change(change)
		}
		err = c.Diff(a.State, b.State, opts.Patch, func(found compare.Change) error {
			if !opts.Patch || found.Aspects&compare.Type == 0 {
				return tell(found)
			} else if err := tell(compare.Change{Kind: Removed, Path: cmp.Or(found.From, found.Path), Old: found.Old}); err != nil {
				return err
			}
			return tell(compare.Change{Kind: Added, Path: found.Path, New: found.New})
		})
	}
	if err != nil {
		return cmp.Or(causeOf(e.life), err)
	}
	return nil
}

func describeChange(c compare.Change) PathChange {
	return PathChange{Kind: c.Kind, Path: c.Path, From: c.From, Differs: c.Aspects.Names(), Old: c.Old, New: c.New}
}

func (c *PathChange) compareLines(a, b *compare.State, withPatch bool) error {
	large := func(attr Attr) bool { return attr.Type() == syscall.S_IFREG && attr.Size > MaxTextSize }
	if c.Binary = large(c.Old) || large(c.New); c.Binary {
		return nil
	}
	before, err := a.Text(c.Old)
	if err != nil {
		return err
	}
	after, err := b.Text(c.New)
	if err != nil {
		return err
	}
	isText := func(p []byte) bool { return utf8.Valid(p) && bytes.IndexByte(p, 0) < 0 }
	c.Binary = !isText(before) || !isText(after)
	if c.Binary {
		return nil
	}
	_, hunks, _ := strings.Cut(string(textdiff.Diff("a", before, "b", after)), "+++ b\n")
	if c.LinesAdded, c.LinesRemoved = strings.Count(hunks, "\n+"), strings.Count(hunks, "\n-"); withPatch {
		c.Patch = hunks
	}
	return nil
}
