package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/history"
)

type (
	// ChangeKind is what happened to a path.
	ChangeKind = compare.Kind
	// PathChange is one Path that differs between two states: the Kind of change, the path that it was renamed From,
	// what else Differs, its Old and New attributes, and any Patch.
	PathChange = history.PathChange
	// DiffOptions ask for the Lines that each text file gained and lost, or for a Patch.
	DiffOptions = history.DiffOptions
	// DiffVisitor is a struct of functions that receive a diff. Start is called first. Then Change is called with each
	// PathChange of a files disk that Select accepts, or Range with each offset and length of a block disk. End is
	// last.
	DiffVisitor = history.DiffVisitor

	// Tally counts paths that were Added, Removed, Modified or Renamed, and their Bytes.
	Tally = history.Tally

	// MergeOptions name the Base, and decide conflicts: At some paths, with Markers, or for the side to Prefer. They
	// can keep the merge to WholeFiles, or make it a DryRun.
	MergeOptions = history.MergeOptions
	// Merge says whether a disk was Merged or took a FastForward, from which Base, where it was Saved first, and with
	// what Changes and Conflicts.
	Merge = history.Merge
	// Side is one of the two in a merge.
	Side = compare.Side
	// MergePath is a path in the outcome of a merge. It points to its directory's path, and String builds its text.
	MergePath = compare.Path
	// MergeChange is what a merge does to a Path: its Kind, the path that it is renamed From, the Aspects that differ,
	// and its Old and New attributes.
	MergeChange = compare.PlannedChange
	// MergeConflict is a Path that both sides have changed, and what Ours and Theirs each did to it.
	MergeConflict = compare.Conflict
)

// The kinds of change.
const (
	Added    = compare.Added
	Removed  = compare.Removed
	Modified = compare.Modified
	Renamed  = compare.Renamed
)

// Ours is the disk that is merged into, and Theirs is the source.
const (
	Ours   = compare.Ours
	Theirs = compare.Theirs
)

// Diff visits what differs between two states of one kind, as they are at the call. For states with a common ancestor,
// its cost depends on what changed. A renamed directory is one change, and an added or removed one is a change for each
// path in it.
func (a *Access) Diff(ctx context.Context, from, to Ref, opts DiffOptions, visit DiffVisitor) (err error) {
	defer a.auditRefusal(&err, "diff", from)
	return a.engine.history.Diff(ctx, a.caller, from, to, opts, visit)
}

// Merge gives a disk what another state has changed since their base, in one step that shares the data. Text files
// merge line by line. If any conflict is left undecided, it changes nothing and returns the conflicts with no error. A
// block disk only fast-forwards. The files that the merge changes get its time. If it replaces a file that is open for
// writing, that handle fails with ErrStale.
func (a *Access) Merge(ctx context.Context, source Ref, disk string, opts MergeOptions) (Merge, error) {
	done, err := a.engine.history.Merge(ctx, a.caller, source, disk, opts)
	if done.Saved != (Ref{}) {
		a.audit(&err, "merge", disk, "source", source.String())
	} else {
		a.auditRefusal(&err, "merge", disk)
	}
	return done, err
}
