package api

import (
	"context"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

type nodeService struct {
	engine *engine.Engine
	node   Node
}

func (s nodeService) GetStatus(ctx context.Context, _ *coppicev1.GetStatusRequest) (*coppicev1.GetStatusResponse, error) {
	store, err := s.engine.Status(ctx)
	status := statusMessage(store)
	s.node.Describe(status)
	return status, err
}

func (s nodeService) Mount(ctx context.Context, r *coppicev1.MountRequest) (*coppicev1.MountResponse, error) {
	var mount *coppicev1.Mount
	err := whenFree(func() (err error) {
		mount, err = s.node.Mount(ctx, r.GetMount())
		return err
	})
	return &coppicev1.MountResponse{Mount: mount}, err
}

func (s nodeService) Unmount(_ context.Context, r *coppicev1.UnmountRequest) (*coppicev1.UnmountResponse, error) {
	mount, err := s.node.Unmount(r.GetDir(), r.GetForce())
	return &coppicev1.UnmountResponse{Mount: mount}, err
}

func (s nodeService) Flush(ctx context.Context, r *coppicev1.FlushRequest) (*coppicev1.FlushResponse, error) {
	if r.GetDisk() != "" {
		if _, err := s.engine.Disk(ctx, r.GetDisk()); err != nil {
			return nil, err
		}
	}
	began := timestamppb.Now()
	return &coppicev1.FlushResponse{Flushed: began}, s.engine.Flush(ctx)
}

func (s nodeService) CollectGarbage(ctx context.Context, r *coppicev1.CollectGarbageRequest) (*coppicev1.CollectGarbageResponse, error) {
	var opts engine.GCOptions
	if r.GetGrace() != nil {
		opts.Grace = new(r.GetGrace().AsDuration())
	}
	c, err := s.engine.GC(ctx, opts)
	return &coppicev1.CollectGarbageResponse{RewrittenBytes: c.Rewritten, DeletedBytes: c.Deleted, WaitingBytes: c.Waiting}, err
}

func (s nodeService) Check(
	ctx context.Context, r *coppicev1.CheckRequest, stream *connect.ServerStream[coppicev1.CheckResponse],
) error {
	sometimes := rate.Sometimes{Interval: 100 * time.Millisecond}
	found, err := s.engine.Check(ctx, engine.CheckOptions{Deep: r.GetDeep(), Progress: func(done, total int64) {
		sometimes.Do(func() {
			progress := &coppicev1.CheckResponse_Progress{Done: done, Total: total}
			// If the client has gone, ctx ends the check.
			_ = stream.Send(&coppicev1.CheckResponse{Step: &coppicev1.CheckResponse_Progress_{Progress: progress}})
		})
	}})
	if err != nil {
		return err
	}
	report := &coppicev1.CheckResponse_Report{
		Disks: int32(found.Disks), Checkpoints: int32(found.Checkpoints), Bytes: found.Bytes,
		Damage: messages(found.Damage, damageMessage),
	}
	return stream.Send(&coppicev1.CheckResponse{Step: &coppicev1.CheckResponse_Report_{Report: report}})
}
