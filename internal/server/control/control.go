// Package control serves the control API, whose schema and clients are in api/v1. It translates
// requests, and holds no storage logic and no locks.
package control

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

// MaxMessage is the largest size of a request message, in bytes.
const MaxMessage = 4 << 20

// Node is the running server, as the API needs it.
type Node interface {
	// Describe fills in the facts about the server that the engine lacks. Most are shown only if status.Admin is set.
	Describe(status *coppicev1.GetStatusResponse)
	// NBDSocket returns the path of the NBD socket.
	NBDSocket() string
	Mount(ctx context.Context, m *coppicev1.Mount) (*coppicev1.Mount, error)
	Unmount(dir string, force bool) (*coppicev1.Mount, error)
	// Removing runs remove. If that succeeds, it unmounts the tenant's mounts of ref, or all of them if ref is zero.
	Removing(tenant string, ref engine.Ref, remove func() error) error
}

// Guard is a Node that has rules of its own about disks.
type Guard interface {
	// Vet is called before each request that is not a stream, and may refuse it or amend it.
	Vet(ctx context.Context, caller *engine.Access, request connect.AnyRequest) error
}

// Handler serves every service over Connect, gRPC and gRPC-Web. It treats a request with no token as the operator's, so
// it is only for a socket that nobody else can open.
func Handler(e *engine.Engine, node Node) http.Handler { return authenticator{e, true, services(node)} }

// RemoteHandler is like Handler, but every request needs a token.
func RemoteHandler(e *engine.Engine, node Node) http.Handler {
	return authenticator{e, false, services(node)}
}

func services(node Node) http.Handler {
	options := connect.WithHandlerOptions(connect.WithReadMaxBytes(MaxMessage),
		connect.WithInterceptors(errorCodes, connect.UnaryInterceptorFunc(deduplicate), vettedBy(node)),
		connect.WithCompression("gzip", nil, nil), rpc.KnownFields())
	mux := http.NewServeMux()
	mux.Handle(coppicev1.NewDiskServiceHandler(diskService{node}, options))
	mux.Handle(coppicev1.NewNodeServiceHandler(nodeService{node}, options))
	mux.Handle(coppicev1.NewFileServiceHandler(fileService{}, options))
	mux.Handle(coppicev1.NewClusterServiceHandler(clusterService{}, options))
	mux.Handle(coppicev1.NewAccessServiceHandler(accessService{node}, options))
	mux.Handle(coppicev1.NewFleetServiceHandler(fleetService{}, options))
	mux.HandleFunc("GET "+coppicev1.MountPath, serveMount)
	mux.Handle(coppicev1.NewPushServiceHandler(pushService{}, options))
	mux.HandleFunc("GET "+coppicev1.PushPath, receivePush)
	return mux
}

func vettedBy(node Node) connect.UnaryInterceptorFunc {
	return func(next connect.UnaryFunc) connect.UnaryFunc {
		guard, isGuard := node.(Guard)
		if !isGuard {
			return next
		}
		return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
			if err := guard.Vet(ctx, caller(ctx), request); err != nil {
				return nil, err
			}
			return next(ctx, request)
		}
	}
}

var codes = []struct {
	kind error
	code connect.Code
}{
	{engine.ErrBadToken, connect.CodeUnauthenticated},
	{engine.ErrDenied, connect.CodePermissionDenied},
	{engine.ErrRetained, connect.CodePermissionDenied},
	{engine.ErrUnreadable, connect.CodePermissionDenied},
	{engine.ErrDamaged, connect.CodeDataLoss},
	{engine.ErrNoSpace, connect.CodeResourceExhausted},
	{engine.ErrQuota, connect.CodeResourceExhausted},
	{engine.ErrWrongKey, connect.CodeInvalidArgument},
	{engine.ErrUnavailable, connect.CodeUnavailable},
	{engine.ErrTryRunning, connect.CodeUnavailable},
	{engine.ErrNotDrained, connect.CodeUnavailable},
	{engine.ErrFenced, connect.CodeUnavailable},
	{engine.ErrBucket, connect.CodeUnavailable},
	{engine.ErrTooLarge, connect.CodeResourceExhausted},
	{engine.ErrInvalid, connect.CodeInvalidArgument},
	{engine.ErrNameTooLong, connect.CodeInvalidArgument},
	{engine.ErrWouldLose, connect.CodeOutOfRange},
	{engine.ErrNoBase, connect.CodeOutOfRange},
	{engine.ErrNotFound, connect.CodeNotFound},
	{engine.ErrExists, connect.CodeAlreadyExists},
	{engine.ErrBusy, connect.CodeFailedPrecondition},
	{engine.ErrReadOnly, connect.CodePermissionDenied},
	{engine.ErrNotDir, connect.CodeInvalidArgument},
	{engine.ErrIsDir, connect.CodeInvalidArgument},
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
	coded := connect.NewError(code, errors.New(strings.ToValidUTF8(engine.Redact(err.Error()), "?")))
	if errors.Is(err, engine.ErrBucket) || errors.Is(err, engine.ErrTryRunning) ||
		errors.Is(err, engine.ErrNotDrained) {
		coded.Meta().Set(coppicev1.FinalHeader, "1")
	}
	if errors.Is(err, engine.ErrNoBase) {
		coded.Meta().Set(coppicev1.NoBaseHeader, "1")
	}
	return coded
}

// withCause replaces a cancellation with its cause, which distinguishes a request that the server cut short from one
// that its client gave up on. Once the caller's tenant has moved, that is the cause of any error.
func withCause(ctx context.Context, err error) error {
	if a, ok := ctx.Value(callerKey{}).(*engine.Access); ok && err != nil && errors.Is(a.Err(), engine.ErrMoved) {
		return engine.ErrMoved
	}
	if errors.Is(err, context.Canceled) && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// errorCodes gives every handler's error its Connect code.
var errorCodes = rpc.MapErrors(func(ctx context.Context, err error) error {
	return withCode(withLargest(ctx, withCause(ctx, err)))
})
