package control

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

const maxRequestID = 128

type requestIDKey struct{}

type requestID struct {
	id  string
	age time.Duration
}

// RequestID returns what a handler's request is given to engine.Access.Once, or no id if it has none.
func RequestID(ctx context.Context) (id string, age time.Duration) {
	r, _ := ctx.Value(requestIDKey{}).(requestID)
	return r.id, r.age
}

// deduplicate keeps a request with an id from taking effect twice. Two requests count as the same only if their ids,
// procedures and bodies all match.
func deduplicate(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (response connect.AnyResponse, err error) {
		id := request.Header().Get(coppicev1.RequestIDHeader)
		if id == "" {
			return next(ctx, request)
		}
		if len(id) > maxRequestID {
			return nil, fmt.Errorf("%w: %s is at most %d bytes",
				engine.ErrInvalid, coppicev1.RequestIDHeader, maxRequestID)
		}
		body, err := proto.MarshalOptions{Deterministic: true}.Marshal(request.Any().(proto.Message))
		if err != nil {
			return nil, err
		}
		age, err := rpc.RequestAge(request.Header())
		if err != nil {
			return nil, err
		}
		key := requestID{fmt.Sprintf("%q %s %s", id, request.Spec().Procedure, body), age}
		receipt, err := caller(ctx).Once(ctx, key.id, key.age, func(ctx context.Context) (err error) {
			response, err = next(context.WithValue(ctx, requestIDKey{}, key), request)
			return err
		})
		if receipt == nil || err != nil {
			return response, err
		}
		if mayWithdrawAccess(request.Any()) { // The first attempt may have ended before its change reached the bucket.
			if err := caller(ctx).ConfirmWithdrawal(ctx); err != nil {
				return nil, err
			}
		}
		return responseFromReceipt(ctx, request.Any(), receipt)
	}
}

// mayWithdrawAccess reports whether a request may take access away. Such a request succeeds only once its change is in
// the bucket.
func mayWithdrawAccess(request any) bool {
	switch r := request.(type) {
	case *coppicev1.RevokeTokenRequest, *coppicev1.RemoveTenantRequest, *coppicev1.PurgeRequest:
		return true
	case *coppicev1.SetImageRequest:
		return !r.GetShared()
	case *coppicev1.SetTenantRequest:
		return TenantOptions(r.GetSettings()).LinkCredentialsFile != nil
	case *coppicev1.RemoveRequest: // It may have ended a token or an image.
		return true
	}
	return false
}

// responseFromReceipt rebuilds the response to a request that has already taken effect.
func responseFromReceipt(ctx context.Context, request any, receipt *engine.Receipt) (connect.AnyResponse, error) {
	disk := func(name string) *coppicev1.Disk {
		return diskMessage(append(receipt.Disks, engine.Disk{Name: name})[0])
	}
	switch r := request.(type) {
	case *coppicev1.CreateDiskRequest:
		return connect.NewResponse(&coppicev1.CreateDiskResponse{Disk: disk(r.GetName())}), nil
	case *coppicev1.ResizeDiskRequest:
		return connect.NewResponse(&coppicev1.ResizeDiskResponse{Disk: disk(r.GetName())}), nil
	case *coppicev1.RemoveRequest:
		return connect.NewResponse(removeResponse(ctx, r)), nil
	case *coppicev1.RestoreRequest:
		response, err := describeRestored(ctx, r)
		return connect.NewResponse(response), err
	case *coppicev1.PurgeRequest:
		return connect.NewResponse(&coppicev1.PurgeResponse{}), nil
	case *coppicev1.CreateCheckpointRequest:
		receipt.Checkpoint.Ref = cmp.Or(receipt.Checkpoint.Ref, engine.Ref{Disk: r.GetDisk(), Checkpoint: r.GetName()})
		response, err := finishCheckpoint(ctx, r, receipt.Checkpoint)
		return connect.NewResponse(response), err
	case *coppicev1.CreateBranchRequest:
		return connect.NewResponse(&coppicev1.CreateBranchResponse{Disks: messages(receipt.Disks, diskMessage)}), nil
	case *coppicev1.RollbackRequest:
		return connect.NewResponse(&coppicev1.RollbackResponse{
			To: checkpointMessage(receipt.Target), Saved: checkpointMessage(receipt.Checkpoint),
		}), nil
	case *coppicev1.UpdateRequest:
		ref, _ := engine.ParseRef(r.GetRef()) // The first attempt has already validated the ref.
		response, err := describeUpdated(ctx, ref)
		return connect.NewResponse(response), err
	case *coppicev1.MergeRequest:
		return connect.NewResponse(&coppicev1.MergeResponse{Merged: true, Saved: receipt.Checkpoint.Ref.String()}), nil
	case *coppicev1.EndTryRequest:
		response, err := diskService{}.EndTry(ctx, r)
		return connect.NewResponse(response), err
	case *coppicev1.CreateTenantRequest:
		return connect.NewResponse(&coppicev1.CreateTenantResponse{Tenant: TenantMessage(receipt.Tenant)}), nil
	case *coppicev1.SetTenantRequest:
		return connect.NewResponse(&coppicev1.SetTenantResponse{Tenant: TenantMessage(receipt.Tenant)}), nil
	case *coppicev1.RemoveTenantRequest:
		return connect.NewResponse(&coppicev1.RemoveTenantResponse{}), nil
	case *coppicev1.CreateTokenRequest:
		if receipt.Token.ID == "" {
			return nil, fmt.Errorf("the token that this request made has been revoked, so it was %w",
				engine.ErrNotFound)
		}
		// The first secret was never stored, and a caller that retries did not receive it, so issue a new one.
		secret, err := caller(ctx).ReissueToken(ctx, receipt.Token.ID)
		if secret != "" { // Nobody has the first secret, so there is no need to wait until the bucket forgets it.
			err = nil
		}
		return connect.NewResponse(tokenResponse(receipt.Token, secret)), err
	case *coppicev1.RevokeTokenRequest:
		return connect.NewResponse(&coppicev1.RevokeTokenResponse{}), nil
	case *coppicev1.SetImageRequest:
		return connect.NewResponse(&coppicev1.SetImageResponse{}), nil
	case *coppicev1.StopStandingCopiesRequest:
		return connect.NewResponse(&coppicev1.StopStandingCopiesResponse{}), nil
	}
	return nil, fmt.Errorf("this request has already taken effect, so its id %w", engine.ErrExists)
}
