package engine

import (
	"context"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/history"
	"github.com/coppicefs/coppice/internal/errs"
)

type (
	// Checkpoint describes a checkpoint: its Ref, Parent, Message and Labels, whether it is Good, Automatic or an
	// Image, and when it was Created and Expires.
	Checkpoint = catalog.Checkpoint
	// CheckpointOptions give a new checkpoint its Name, Message, Good mark, Labels and TTL. With IfChanged, the
	// previous checkpoint is returned if nothing has changed since.
	CheckpointOptions = history.CheckpointOptions
	// BranchOptions give new branches their Labels and TTL, and say whether the source is an Image.
	BranchOptions = history.BranchOptions
	// RollbackOptions can Force a block disk back under its writers, whose handles then fail with ErrStale.
	RollbackOptions = history.RollbackOptions
	// Rollback is the checkpoint that a disk was returned To, and the one in which its state was Saved first.
	Rollback = history.Rollback
)

// MaxBranches is the most branches that one call makes.
const MaxBranches = history.MaxBranches

// Checkpoint saves a disk's present state. The checkpoint holds every write that returned before the call.
func (a *Access) Checkpoint(ctx context.Context, disk string, opts CheckpointOptions) (Checkpoint, error) {
	made, err := a.engine.history.Checkpoint(ctx, a.caller, disk, opts)
	if made.Reused {
		a.auditRefusal(&err, "checkpoint", made.Ref)
	} else {
		a.audit(&err, "checkpoint", Ref{Disk: disk, Checkpoint: made.Ref.Checkpoint})
	}
	return made, err
}

// Checkpoints lists a disk's checkpoints, oldest first. With no name it lists all that the caller may see, disk by
// disk.
func (a *Access) Checkpoints(ctx context.Context, disk string) (_ []Checkpoint, err error) {
	defer a.auditAnswer(&err, "list checkpoints", disk)
	return a.engine.catalog.Checkpoints(ctx, a.caller, disk)
}

// DescribeCheckpoint describes one checkpoint.
func (a *Access) DescribeCheckpoint(ctx context.Context, ref Ref) (_ Checkpoint, err error) {
	defer a.auditAnswer(&err, "describe", ref)
	c := a.engine.catalog
	c.RLock()
	defer c.RUnlock()
	checkpoint, err := c.Find(ctx, a.caller, ref, auth.MayRead)
	if err != nil {
		return Checkpoint{}, err
	}
	if !checkpoint.IsCheckpoint() {
		return Checkpoint{}, errs.New(ErrInvalid, "%s is a disk, and not a checkpoint", ref)
	}
	return c.DescribeCheckpoint(a.caller, checkpoint), nil
}

// Branch makes a disk for each name, all or none, that starts as the source. If the source is a disk, it is
// checkpointed first.
func (a *Access) Branch(ctx context.Context, source Ref, names ...string) ([]Disk, error) {
	return a.BranchWith(ctx, source, BranchOptions{}, names...)
}

// BranchWith is Branch with options.
func (a *Access) BranchWith(
	ctx context.Context, source Ref, opts BranchOptions, names ...string,
) (_ []Disk, err error) {
	action, first := "branch", strings.Join(names[:min(1, len(names))], "")
	if opts.Image {
		action = "branch image"
	}
	defer a.audit(&err, action, source, "first", first, "count", len(names))
	return a.engine.history.Branch(ctx, a.caller, source, opts, names)
}

// Rollback returns a disk to one of its checkpoints, or to its last good one if ref names none. Sessions go on, and
// open files that changed fail with ErrStale. A block disk that is being written is refused, since its writer's cache
// would corrupt the older image.
func (a *Access) Rollback(ctx context.Context, ref Ref, opts RollbackOptions) (_ Rollback, err error) {
	defer a.audit(&err, "rollback", ref)
	return a.engine.history.Rollback(ctx, a.caller, ref, opts)
}

// Share makes a checkpoint of the default tenant an image, which every tenant may branch, or stops it being one. A
// branch gets the checkpoint's files, without its old versions, delete markers or uploads. Branches that were made stay
// whole. Nothing else crosses tenants.
//
// Ending an image waits for the bucket as RevokeToken does.
func (a *Access) Share(ctx context.Context, ref Ref, shared bool) (err error) {
	if shared {
		defer a.audit(&err, "share", ref)
		return a.engine.history.Share(ctx, a.caller, ref)
	}
	defer a.confirmWithdrawal(ctx, &err, ref.String()+" is no longer an image")
	defer a.audit(&err, "unshare", ref)
	return a.engine.history.Unshare(ctx, a.caller, ref)
}

// Images lists the images, in order of name.
func (a *Access) Images(ctx context.Context) (_ []Checkpoint, err error) {
	defer a.auditAnswer(&err, "list images", "")
	if err := a.caller.RequireWholeTenant(ctx); err != nil {
		return nil, err
	}
	return a.engine.catalog.Images(a.caller), nil
}
