package control

import (
	"cmp"
	"context"
	"errors"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

type nodeService struct{ node Node }

func (s nodeService) GetStatus(
	ctx context.Context, _ *coppicev1.GetStatusRequest,
) (*coppicev1.GetStatusResponse, error) {
	store, err := caller(ctx).Status(ctx)
	status := statusMessage(store)
	status.Tenant, status.Admin, status.Limited = caller(ctx).Tenant(), caller(ctx).Admin(), caller(ctx).Limited()
	status.StandingCopies = standingCopyTotalsMessage(store.StandingCopies)
	s.node.Describe(status)
	return status, err
}

func (s nodeService) Mount(ctx context.Context, r *coppicev1.MountRequest) (*coppicev1.MountResponse, error) {
	wanted, response := cmp.Or(r.GetMount(), &coppicev1.Mount{}), &coppicev1.MountResponse{}
	wanted.Tenant = caller(ctx).Tenant()
	return response, caller(ctx).Administer(ctx, "mount", wanted.GetRef(), func() error {
		return whenFree(func() (err error) {
			response.Mount, err = s.node.Mount(ctx, wanted)
			return err
		})
	})
}

func (s nodeService) Unmount(ctx context.Context, r *coppicev1.UnmountRequest) (*coppicev1.UnmountResponse, error) {
	response := &coppicev1.UnmountResponse{}
	return response, caller(ctx).Administer(ctx, "unmount", r.GetDir(), func() (err error) {
		response.Mount, err = s.node.Unmount(r.GetDir(), r.GetForce())
		return err
	})
}

func (s nodeService) Flush(ctx context.Context, r *coppicev1.FlushRequest) (*coppicev1.FlushResponse, error) {
	began := timestamppb.Now()
	err := caller(ctx).WriteBack(ctx, r.GetDisk())
	// If a linked bucket or a client failed, flush all the same, so that what the store has is safe in its bucket.
	isPartial := errors.Is(err, engine.ErrBucket) || errors.Is(err, engine.ErrBusy) ||
		errors.Is(err, engine.ErrNotDrained)
	if err == nil || isPartial {
		err = errors.Join(err, caller(ctx).Flush(ctx))
	}
	return &coppicev1.FlushResponse{Flushed: began}, err
}

func (s nodeService) CollectGarbage(
	ctx context.Context, r *coppicev1.CollectGarbageRequest,
) (*coppicev1.CollectGarbageResponse, error) {
	var opts engine.GCOptions
	if r.GetGrace() != nil {
		opts.Grace = new(r.GetGrace().AsDuration())
	}
	c, err := caller(ctx).GC(ctx, opts)
	return &coppicev1.CollectGarbageResponse{
		RewrittenBytes: c.Rewritten, DeletedBytes: c.Deleted, WaitingBytes: c.Waiting,
	}, err
}

func (s nodeService) Check(
	ctx context.Context, r *coppicev1.CheckRequest, stream *connect.ServerStream[coppicev1.CheckResponse],
) error {
	sometimes := rate.Sometimes{Interval: 100 * time.Millisecond}
	found, err := caller(ctx).Check(ctx, engine.CheckOptions{Deep: r.GetDeep(), Progress: func(done, total int64) {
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
