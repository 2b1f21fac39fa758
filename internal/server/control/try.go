package control

import (
	"context"
	"errors"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

func (s diskService) BeginTry(
	ctx context.Context, r *coppicev1.BeginTryRequest, stream *connect.ServerStream[coppicev1.BeginTryResponse],
) error {
	opts := engine.TryOptions{Command: r.GetCommand(), Machine: machineOf(ctx, r.GetMachine())}
	var try engine.Try
	var ended <-chan engine.Try
	err := whenFree(func() (err error) {
		try, ended, err = caller(ctx).BeginTry(ctx, r.GetDisk(), opts)
		return err
	})
	if err != nil {
		return err
	}
	if err := stream.Send(&coppicev1.BeginTryResponse{Try: tryMessage(&try), Key: try.Key}); err != nil {
		return err
	}
	select {
	case over, ok := <-ended:
		if !ok {
			return connect.NewError(connect.CodeAborted, errors.New("the server is stopping, or the disk was removed"))
		}
		return stream.Send(&coppicev1.BeginTryResponse{Try: tryMessage(&over)})
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s diskService) EndTry(ctx context.Context, r *coppicev1.EndTryRequest) (*coppicev1.EndTryResponse, error) {
	result := engine.TryResult{Outcome: engine.Outcome(r.GetOutcome()), Detail: r.GetDetail(), Good: r.GetGood()}
	try, err := caller(ctx).EndTry(ctx, r.GetDisk(), r.GetId(), result)
	return &coppicev1.EndTryResponse{Try: tryMessage(&try)}, err
}

func tryMessage(t *engine.Try) *coppicev1.Try {
	if t == nil {
		return nil
	}
	return &coppicev1.Try{
		Id:         t.ID,
		Command:    t.Command,
		BeganAt:    optionalTime(t.BeganAt),
		Before:     t.Before.String(),
		Outcome:    string(t.Outcome),
		Detail:     t.Detail,
		EndedAt:    optionalTime(t.EndedAt),
		RolledBack: t.RolledBack,
		After:      t.After.String(),
	}
}
