package control

import (
	"cmp"
	"context"
	"fmt"

	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

// This file removes disks and checkpoints, and restores or purges them.

func (s diskService) Remove(ctx context.Context, r *coppicev1.RemoveRequest) (*coppicev1.RemoveResponse, error) {
	ref, err := engine.ParseRef(r.GetRef())
	if err != nil {
		return nil, err
	}
	// The store's format never goes down, so what the response promises still holds at the removal.
	response := removeResponse(ctx, r)
	defer watchImages(ctx)()
	opts := engine.RemoveOptions{Force: r.GetForce(), Purge: r.GetPurge(), NoWait: r.GetNoWait()}
	return response, caller(ctx).RemoveWithin(ctx, ref, opts, func(remove func() error) error {
		return whenFree(func() error { return s.node.Removing(caller(ctx).Tenant(), ref, remove) })
	})
}

func removeResponse(ctx context.Context, r *coppicev1.RemoveRequest) *coppicev1.RemoveResponse {
	return &coppicev1.RemoveResponse{Restorable: !r.GetPurge() && caller(ctx).KeepsDeleted()}
}

func (diskService) ListDeleted(
	ctx context.Context, r *coppicev1.ListDeletedRequest,
) (*coppicev1.ListDeletedResponse, error) {
	list, err := caller(ctx).ListDeleted(ctx)
	if err != nil {
		return nil, err
	}
	// One of the two is set. A page takes its share of both lists, in the order of deletion.
	type item struct {
		engine.DeletedInfo
		disk       *coppicev1.Disk
		checkpoint *coppicev1.Checkpoint
	}
	var items []item
	for _, d := range list.Disks {
		if d.Labels.Match(r.GetLabels()...) {
			items = append(items, item{DeletedInfo: d.DeletedInfo, disk: diskMessage(d.Disk)})
		}
	}
	for _, c := range list.Checkpoints {
		if c.Labels.Match(r.GetLabels()...) {
			items = append(items, item{DeletedInfo: c.DeletedInfo, checkpoint: checkpointMessage(c.Checkpoint)})
		}
	}
	items, next, err := rpc.Page(items, r, func(i item) string {
		return fmt.Sprintf("%020d %d", i.Deleted.UnixNano(), i.ID)
	})
	response := &coppicev1.ListDeletedResponse{NextCursor: next}
	for _, i := range items {
		deletion := deletionMessage(i.DeletedInfo)
		if i.disk != nil {
			response.Disks = append(response.Disks, &coppicev1.DeletedDisk{Disk: i.disk, Deletion: deletion})
		} else {
			response.Checkpoints = append(response.Checkpoints,
				&coppicev1.DeletedCheckpoint{Checkpoint: i.checkpoint, Deletion: deletion})
		}
	}
	return response, err
}

func deletionMessage(d engine.DeletedInfo) *coppicev1.Deletion {
	return &coppicev1.Deletion{
		Id: d.ID, Deleted: timestamppb.New(d.Deleted), RestorableUntil: timestamppb.New(d.RestorableUntil),
	}
}

func (diskService) Restore(ctx context.Context, r *coppicev1.RestoreRequest) (*coppicev1.RestoreResponse, error) {
	ref, err := engine.ParseRef(r.GetRef())
	if err != nil {
		return nil, err
	}
	if err := caller(ctx).Restore(ctx, ref, engine.RestoreOptions{ID: r.GetId(), Name: r.GetName()}); err != nil {
		return nil, err
	}
	return describeRestored(ctx, r)
}

// describeRestored answers a request that has taken effect.
func describeRestored(ctx context.Context, r *coppicev1.RestoreRequest) (*coppicev1.RestoreResponse, error) {
	ref, err := engine.ParseRef(r.GetRef())
	if err != nil {
		return nil, err
	}
	if ref.Checkpoint == "" {
		disk, err := caller(ctx).Disk(ctx, cmp.Or(r.GetName(), ref.Disk))
		return &coppicev1.RestoreResponse{Restored: &coppicev1.RestoreResponse_Disk{Disk: diskMessage(disk)}}, err
	}
	ref.Checkpoint = cmp.Or(r.GetName(), ref.Checkpoint)
	checkpoint, err := caller(ctx).DescribeCheckpoint(ctx, ref)
	restored := &coppicev1.RestoreResponse_Checkpoint{Checkpoint: checkpointMessage(checkpoint)}
	return &coppicev1.RestoreResponse{Restored: restored}, err
}

func (diskService) Purge(ctx context.Context, r *coppicev1.PurgeRequest) (*coppicev1.PurgeResponse, error) {
	ref, err := engine.ParseRef(r.GetRef())
	if err != nil {
		return nil, err
	}
	return &coppicev1.PurgeResponse{}, caller(ctx).Purge(ctx, ref, r.GetId())
}
