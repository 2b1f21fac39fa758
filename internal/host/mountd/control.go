package mountd

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/host/localrpc"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/vfs"
)

// A mount's socket takes these methods, which Record documents, and NodeService's Unmount.
const (
	awaitServerMethod localrpc.Method[struct{}, struct{}] = "/coppice.local.Mount/AwaitServer"
	awaitEndMethod    localrpc.Method[struct{}, struct{}] = "/coppice.local.Mount/AwaitEnd"
	errMethod         localrpc.Method[struct{}, struct{}] = "/coppice.local.Mount/Err"
	settleMethod      localrpc.Method[struct{}, struct{}] = "/coppice.local.Mount/Settle"
	closeMethod       localrpc.Method[struct{}, struct{}] = "/coppice.local.Mount/Close"
)

// serveControl answers other processes until the listener is closed, and the last of them has had its answer.
func (m *Mount) serveControl() (answered <-chan struct{}) {
	server := &localrpc.Server{}
	for method, handle := range map[localrpc.Method[struct{}, struct{}]]func(context.Context) error{
		awaitServerMethod: m.awaitServer,
		awaitEndMethod:    m.awaitEnd,
		errMethod:         func(context.Context) error { return m.Err() },
		settleMethod:      func(context.Context) error { return m.settle() },
		closeMethod:       func(context.Context) error { return m.closeForReplacement() },
	} {
		method.Handle(server, func(ctx context.Context, _ struct{}) (struct{}, error) {
			err := handle(ctx)
			m.hangUpIfHandedOver()
			return struct{}{}, err
		})
	}
	server.HandleHTTP(coppicev1.NewNodeServiceHandler(unmounter{m: m}, rpc.KnownFields()))
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if err := server.Serve(context.Background(), m.listener); err != nil {
			m.log.Error("other processes can no longer ask about this mount", "error", err)
		}
	}()
	return ended
}

// hangUpIfHandedOver ends a call with no answer if the mount has another process now. The caller then calls that one.
func (m *Mount) hangUpIfHandedOver() {
	if m.handedOver.Load() {
		panic(http.ErrAbortHandler)
	}
}

func (m *Mount) awaitServer(ctx context.Context) error {
	m.mu.Lock() // The mount may be about to be closed.
	err := m.Err()
	m.mu.Unlock()
	if err != nil {
		return err
	}
	return m.session.AwaitServer(ctx)
}

func (m *Mount) awaitEnd(ctx context.Context) error {
	select {
	case <-m.live.Done():
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// closeForReplacement is like Close, but waits for no server that is away.
func (m *Mount) closeForReplacement() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.session.Connected() {
		m.session.Detach()
	}
	return m.close()
}

type unmounter struct {
	coppicev1.UnimplementedNodeServiceHandler
	m *Mount
}

func (u unmounter) Unmount(_ context.Context, r *coppicev1.UnmountRequest) (*coppicev1.UnmountResponse, error) {
	err := u.m.unmount(r.GetForce())
	u.m.hangUpIfHandedOver()
	if errors.Is(err, vfs.ErrBusy) {
		return nil, connect.NewError(connect.CodeFailedPrecondition, err)
	}
	if err != nil && u.m.live.Dir() == "" {
		return nil, connect.NewError(
			connect.CodeDataLoss,
			fmt.Errorf("%s is unmounted, but its last writes may not be durable: %w", r.GetDir(), err),
		)
	}
	if err != nil {
		return nil, err
	}
	return &coppicev1.UnmountResponse{Mount: u.m.record.Message()}, nil
}
