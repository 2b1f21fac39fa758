package control

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

// maxRefreshes is how many linked disks one request refreshes at a time.
const maxRefreshes = 32

type diskService struct{ node Node }

func createOptions(r *coppicev1.CreateDiskRequest) engine.CreateOptions {
	opts := engine.CreateOptions{
		Kind: engine.Kind(r.GetKind()), Size: r.GetSize(), Labels: r.GetLabels(), TTL: r.GetTtl().AsDuration(),
	}
	if owner := r.GetOwner(); owner != nil {
		opts.Owner = &engine.Owner{UID: owner.GetUid(), GID: owner.GetGid()}
	}
	if link := r.GetLink(); link != nil {
		opts.Link = &engine.LinkOptions{
			URL: link.GetUrl(), Refresh: link.GetRefresh().AsDuration(), ReadOnly: link.GetReadOnly(),
		}
	}
	return opts
}

func (s diskService) CreateDisk(
	ctx context.Context, r *coppicev1.CreateDiskRequest,
) (*coppicev1.CreateDiskResponse, error) {
	disk, err := caller(ctx).Create(ctx, r.GetName(), createOptions(r))
	return &coppicev1.CreateDiskResponse{Disk: diskMessage(disk)}, err
}

func (s diskService) ListDisks(
	ctx context.Context, r *coppicev1.ListDisksRequest,
) (*coppicev1.ListDisksResponse, error) {
	disks, err := caller(ctx).Disks(ctx)
	if err != nil {
		return nil, err
	}
	disks = slices.DeleteFunc(disks, func(d engine.Disk) bool { return !d.Labels.Match(r.GetLabels()...) })
	disks, next, err := rpc.Page(disks, r, func(d engine.Disk) string { return d.Name })
	return &coppicev1.ListDisksResponse{Disks: messages(disks, diskMessage), NextCursor: next}, err
}

func (s diskService) Update(ctx context.Context, r *coppicev1.UpdateRequest) (*coppicev1.UpdateResponse, error) {
	ref, err := engine.ParseRef(r.GetRef())
	if err != nil {
		return nil, err
	}
	opts := engine.UpdateOptions{
		Labels: r.GetLabels(), RemoveLabels: r.GetRemoveLabels(), Good: r.Good, Message: r.Message,
	}
	if r.GetTtl() != nil {
		opts.TTL = new(r.GetTtl().AsDuration())
	}
	if s := r.GetSchedule(); s != nil {
		opts.Schedule = &engine.Schedule{
			Every: s.GetEvery().AsDuration(), Keep: int(s.GetKeep()), KeepFor: s.GetKeepFor().AsDuration(),
		}
	}
	if err := caller(ctx).Update(ctx, ref, opts); err != nil {
		return nil, err
	}
	return describeUpdated(ctx, ref)
}

func describeUpdated(ctx context.Context, ref engine.Ref) (*coppicev1.UpdateResponse, error) {
	if ref.Checkpoint == "" {
		disk, err := caller(ctx).Disk(ctx, ref.Disk)
		return &coppicev1.UpdateResponse{Updated: &coppicev1.UpdateResponse_Disk{Disk: diskMessage(disk)}}, err
	}
	checkpoint, err := caller(ctx).DescribeCheckpoint(ctx, ref)
	return &coppicev1.UpdateResponse{
		Updated: &coppicev1.UpdateResponse_Checkpoint{Checkpoint: checkpointMessage(checkpoint)},
	}, err
}

func (s diskService) ResizeDisk(
	ctx context.Context, r *coppicev1.ResizeDiskRequest,
) (*coppicev1.ResizeDiskResponse, error) {
	var disk engine.Disk
	err := whenFree(func() (err error) {
		disk, err = caller(ctx).Resize(ctx, r.GetName(), r.GetSize(), engine.ResizeOptions{Shrink: r.GetShrink()})
		return err
	})
	return &coppicev1.ResizeDiskResponse{Disk: diskMessage(disk)}, err
}

// whenFree retries briefly while a disk is busy. The server may notice that a client has exited only after the
// script's next command has arrived.
func whenFree(attempt func() error) error {
	return backoff.Briefly(attempt, func(err error) bool { return errors.Is(err, engine.ErrBusy) })
}

func (s diskService) CreateCheckpoint(
	ctx context.Context, r *coppicev1.CreateCheckpointRequest,
) (*coppicev1.CreateCheckpointResponse, error) {
	if wait := r.GetWait(); wait != "" && wait != "local" && wait != "bucket" {
		return nil, fmt.Errorf(`%w: wait must be "local" or "bucket"`, engine.ErrInvalid)
	}
	opts := engine.CheckpointOptions{
		Name:      r.GetName(),
		Message:   r.GetMessage(),
		Good:      r.GetGood(),
		Labels:    r.GetLabels(),
		TTL:       r.GetTtl().AsDuration(),
		IfChanged: r.GetIfChanged(),
	}
	checkpoint, err := caller(ctx).Checkpoint(ctx, r.GetDisk(), opts)
	if err != nil {
		return nil, err
	}
	return finishCheckpoint(ctx, r, checkpoint)
}

func finishCheckpoint(
	ctx context.Context, r *coppicev1.CreateCheckpointRequest, checkpoint engine.Checkpoint,
) (*coppicev1.CreateCheckpointResponse, error) {
	unchanged := checkpoint.Reused
	if r.GetMaterialize() {
		whole, err := caller(ctx).Materialize(ctx, checkpoint.Ref)
		if err != nil {
			return nil, fmt.Errorf("checkpoint %s was made, but still needs its linked bucket: %w", checkpoint.Ref, err)
		}
		checkpoint = whole
	}
	if r.GetWait() == "bucket" {
		if err := caller(ctx).Flush(ctx); err != nil {
			return nil, fmt.Errorf("checkpoint %s was made, but may not be in the bucket: %w", checkpoint.Ref, err)
		}
		checkpoint.InBucket = caller(ctx).HasBucket()
	}
	return &coppicev1.CreateCheckpointResponse{Checkpoint: checkpointMessage(checkpoint), Unchanged: unchanged}, nil
}

func (s diskService) ListCheckpoints(
	ctx context.Context, r *coppicev1.ListCheckpointsRequest,
) (*coppicev1.ListCheckpointsResponse, error) {
	checkpoints, err := caller(ctx).Checkpoints(ctx, r.GetDisk())
	if err != nil {
		return nil, err
	}
	checkpoints, next, err := rpc.Page(checkpoints, r, checkpointKey)
	return &coppicev1.ListCheckpointsResponse{
		Checkpoints: messages(checkpoints, checkpointMessage), NextCursor: next,
	}, err
}

// checkpointKey sorts by disk, and then oldest first.
func checkpointKey(c engine.Checkpoint) string {
	return fmt.Sprintf("%s %020d %s", c.Ref.Disk, c.Created.UnixNano(), c.Ref.Checkpoint)
}

func (s diskService) CreateBranch(
	ctx context.Context, r *coppicev1.CreateBranchRequest,
) (*coppicev1.CreateBranchResponse, error) {
	source, err := engine.ParseRef(r.GetSource())
	if err != nil {
		return nil, err
	}
	names := []string{r.GetName()}
	count := r.GetCount()
	if count < 0 || count > engine.MaxBranches {
		return nil, fmt.Errorf("%w: one call makes 1 to %d branches", engine.ErrInvalid, engine.MaxBranches)
	}
	if count > 0 {
		names = make([]string, count)
		for i := range names {
			names[i] = fmt.Sprintf("%s-%d", r.GetName(), i+1)
		}
	}
	opts := engine.BranchOptions{Image: r.GetImage(), Labels: r.GetLabels(), TTL: r.GetTtl().AsDuration()}
	disks, err := caller(ctx).BranchWith(ctx, source, opts, names...)
	if f := fleetOf(ctx); f != nil && opts.Image && errors.Is(err, engine.ErrNotFound) {
		if err := f.FetchImage(ctx, source); err != nil {
			return nil, err
		}
		disks, err = caller(ctx).BranchWith(ctx, source, opts, names...)
	}
	return &coppicev1.CreateBranchResponse{Disks: messages(disks, diskMessage)}, err
}

func (s diskService) Rollback(ctx context.Context, r *coppicev1.RollbackRequest) (*coppicev1.RollbackResponse, error) {
	ref, err := engine.ParseRef(r.GetRef())
	if err != nil {
		return nil, err
	}
	var done engine.Rollback
	err = whenFree(func() (err error) {
		done, err = caller(ctx).Rollback(ctx, ref, engine.RollbackOptions{Force: r.GetForce()})
		return err
	})
	return &coppicev1.RollbackResponse{To: checkpointMessage(done.To), Saved: checkpointMessage(done.Saved)}, err
}

func (s diskService) Refresh(ctx context.Context, r *coppicev1.RefreshRequest) (*coppicev1.RefreshResponse, error) {
	names := []string{r.GetDisk()}
	if r.GetDisk() == "" {
		disks, err := caller(ctx).Disks(ctx)
		if err != nil {
			return nil, err
		}
		disks = slices.DeleteFunc(disks, func(d engine.Disk) bool { return d.Link == nil || d.Link.Private })
		names = messages(disks, func(d engine.Disk) string { return d.Name })
	}
	var refreshes errgroup.Group
	refreshes.SetLimit(maxRefreshes)
	for _, name := range names {
		refreshes.Go(func() error { return caller(ctx).Refresh(ctx, name) })
	}
	return &coppicev1.RefreshResponse{Disks: names}, refreshes.Wait()
}
