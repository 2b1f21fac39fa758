package fleet

import (
	"context"
	"net"
	"time"

	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

var errOlder = errs.New(engine.ErrNewerFormat, "the other cluster runs an older release of Coppice; upgrade it")

// ServeConn answers one call from another cluster's Dial, and closes the connection.
func (f *Fleet) ServeConn(conn net.Conn) {
	defer conn.Close()
	if !f.begin() {
		return
	}
	defer f.running.Done()
	defer context.AfterFunc(f.ctx, func() { _ = conn.Close() })()
	ctx, cancel := context.WithTimeout(f.ctx, callTimeout)
	defer cancel()
	_ = conn.SetDeadline(time.Now().Add(callTimeout)) // This fails only on a connection that has ended.

	request := &message.Request{}
	if readMessage(conn, request) != nil {
		return
	}
	respond := func(answer proto.Message, err error) error {
		response := responseWith(answer, err)
		if ours := f.membership.Load().GetView(); ours.Follows(request.GetView()) {
			response.View = ours
		}
		return writeMessage(conn, response)
	}
	// accept tells the caller to go on, and leaves the connection to a stream of the engine's.
	accept := func() (net.Conn, error) {
		if err := respond(&message.Done{}, nil); err != nil {
			return nil, err
		}
		respond = func(proto.Message, error) error { return nil } // The stream carries its own errors.
		return conn, conn.SetDeadline(time.Time{})
	}
	answer, err := f.serve(ctx, request, accept)
	_ = respond(answer, err) // A failure means that the caller has gone.
}

func (f *Fleet) serve(
	ctx context.Context, request *message.Request, accept func() (net.Conn, error),
) (proto.Message, error) {
	call, err := request.GetCall().UnmarshalNew()
	if err != nil || request.GetProtocol() > protocol {
		return nil, errOlder
	}
	if err := f.awaitLoaded(ctx); err != nil {
		return nil, err
	}
	notAdopted := f.adopt(ctx, request.GetView())
	switch call := call.(type) {
	case *message.Inspect:
		return f.inspect(ctx, call)
	case *message.Join:
		return f.join(ctx, call)
	}
	m := f.membership.Load()
	if m.Me() == nil || m.GetView().GetFleet() != request.GetView().GetFleet() || m.GetSelf() != request.GetTo() {
		return nil, errs.New(engine.ErrUnavailable, "the server at the URL of cluster %s is not that member",
			request.GetView().Member(request.GetTo()).GetName())
	}
	switch call := call.(type) {
	case *message.Receive:
		if notAdopted != nil {
			return nil, notAdopted
		}
		return nil, f.receive(call, accept)
	case *message.SendImage:
		return nil, f.sendImage(call, accept)
	}
	return f.answer(ctx, request.GetFrom(), call)
}

// answer carries out a call from a member, which may be this cluster.
func (f *Fleet) answer(ctx context.Context, from uint64, call proto.Message) (proto.Message, error) {
	switch call := call.(type) {
	case *message.Greet:
		if d := f.directory.Load(); d != nil {
			return &message.Done{}, d.noteRegion(ctx, from, call.GetRegion())
		}
		return &message.Done{}, nil
	case *message.Join:
		return f.join(ctx, call)
	case *message.Holds:
		return f.holds(ctx, call.GetTenant())
	case *message.Locate:
		return f.locate(ctx, call), nil
	case *message.Forget:
		f.routes.forgetTenant(call.GetTenant())
		return &message.Done{}, nil
	case *message.ChangeTenant:
		return f.changeTenant(ctx, call)
	case *coppicev1.RevokeTokenRequest:
		return &coppicev1.RevokeTokenResponse{}, f.engine.RevokeToken(ctx, call.GetId())
	case *coppicev1.ListTenantsRequest:
		return f.listOwnTenants(ctx, call)
	case *message.Measure:
		return f.measure(ctx, call)
	case *message.Follow:
		return f.follow(ctx, call)
	case *message.SandboxRecords:
		return &message.Done{}, f.receiveSandboxRecords(ctx, call)
	case *message.ListImages:
		return f.ownImages(ctx)
	case *message.Unshare:
		ref, err := engine.ParseRef(call.GetRef())
		if err != nil {
			return nil, err
		}
		return &message.Done{}, f.unshare(ctx, ref)
	case *message.CheckCopies:
		return &message.Done{}, f.checkCopies(ctx)
	}
	d := f.directory.Load()
	if d == nil {
		return nil, errs.New(engine.ErrUnavailable, "the cluster that should hold the fleet's directory does not")
	}
	return d.answer(ctx, from, call)
}

func (d *directory) answer(ctx context.Context, from uint64, call proto.Message) (proto.Message, error) {
	switch call := call.(type) {
	case *message.Place:
		return d.place(ctx, call)
	case *message.Claim:
		return &message.Done{}, d.claim(ctx, call.GetTenant(), from)
	case *message.Release:
		_, err := d.isTaken(ctx, call.GetTenant())
		return &message.Done{}, err
	case *coppicev1.AddClusterRequest:
		return &coppicev1.AddClusterResponse{}, d.add(ctx, call)
	case *coppicev1.RemoveClusterRequest:
		return &coppicev1.RemoveClusterResponse{}, d.remove(ctx, call)
	case *coppicev1.MoveTenantRequest:
		return d.move(ctx, call)
	case *coppicev1.GetMoveRequest:
		return d.describeMove(ctx, call.GetTenant(), false)
	case *coppicev1.AbandonMoveRequest:
		return d.describeMove(ctx, call.GetTenant(), true)
	}
	return nil, errOlder
}
