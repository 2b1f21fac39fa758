// Package api serves the control API, whose schema and clients are in api/v1. It translates
// requests, and holds no storage logic and no locks.
package api

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// MaxMessage is the most bytes in one request message.
const MaxMessage = 4 << 20

// Node is the running server, as the API needs it.
type Node interface {
	// Describe fills in what the engine cannot say about the server.
	Describe(status *coppicev1.GetStatusResponse)
	Mount(ctx context.Context, m *coppicev1.Mount) (*coppicev1.Mount, error)
	Unmount(dir string, force bool) (*coppicev1.Mount, error)
	// Remove removes a disk or a checkpoint, minding its mounts.
	Remove(ctx context.Context, ref engine.Ref, force bool) error
}

// Handler serves both services over Connect, gRPC and gRPC-Web.
func Handler(e *engine.Engine, node Node) http.Handler {
	options := connect.WithHandlerOptions(connect.WithReadMaxBytes(MaxMessage), connect.WithInterceptors(errorCodes{}),
		connect.WithCompression("gzip", nil, nil))
	mux := http.NewServeMux()
	mux.Handle(coppicev1.NewDiskServiceHandler(diskService{e, node}, options))
	mux.Handle(coppicev1.NewNodeServiceHandler(nodeService{e, node}, options))
	return mux
}

var codes = []struct {
	kind error
	code connect.Code
}{
	{engine.ErrDamaged, connect.CodeDataLoss},
	{engine.ErrNoSpace, connect.CodeResourceExhausted},
	{engine.ErrFenced, connect.CodeUnavailable},
	{engine.ErrBucket, connect.CodeUnavailable},
	{engine.ErrTooLarge, connect.CodeResourceExhausted},
	{engine.ErrInvalid, connect.CodeInvalidArgument},
	{engine.ErrNameTooLong, connect.CodeInvalidArgument},
	{engine.ErrWouldLose, connect.CodeOutOfRange},
	{engine.ErrNotFound, connect.CodeNotFound},
	{engine.ErrExists, connect.CodeAlreadyExists},
	{engine.ErrBusy, connect.CodeFailedPrecondition},
	{engine.ErrReadOnly, connect.CodePermissionDenied},
	{engine.ErrNotDir, connect.CodeInvalidArgument},
	{engine.ErrNotEmpty, connect.CodeInvalidArgument},
	{engine.ErrNotPermitted, connect.CodePermissionDenied},
	{engine.ErrStale, connect.CodeAborted},
	{engine.ErrClosed, connect.CodeUnavailable},
	{context.Canceled, connect.CodeCanceled},
	{context.DeadlineExceeded, connect.CodeDeadlineExceeded},
}

func withCode(err error) error {
	if _, coded := errors.AsType[*connect.Error](err); err == nil || coded {
		return err
	}
	code := connect.CodeInternal
	for _, known := range codes {
		if errors.Is(err, known.kind) {
			code = known.code
			break
		}
	}
	return connect.NewError(code, errors.New(strings.ToValidUTF8(err.Error(), "?")))
}

// errorCodes gives every handler's error its Connect code.
type errorCodes struct{}

func (errorCodes) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
		response, err := next(ctx, request)
		return response, withCode(err)
	}
}

func (errorCodes) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error { return withCode(next(ctx, conn)) }
}

func (errorCodes) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}
