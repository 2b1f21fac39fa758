package control

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"strings"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/server/push"
)

// receivePush hands the connection over to the engine, which takes another server's push from it.
func receivePush(w http.ResponseWriter, r *http.Request) {
	serveUpgraded(w, r, coppicev1.PushProtocol, func(conn net.Conn) error {
		return caller(r.Context()).Receive(r.Context(), push.WithIdleTimeout(conn))
	})
}

type pushService struct{}

func (pushService) Push(
	ctx context.Context, r *coppicev1.PushRequest, stream *connect.ServerStream[coppicev1.PushResponse],
) error {
	ref, err := engine.ParseRef(r.GetRef())
	if err != nil {
		return err
	}
	request := push.Request{
		Ref: ref, To: receiverOf(r.GetTo()), As: r.GetName(), Force: r.GetForce(), Progress: progressSender(stream),
	}
	if r.GetEvery() != nil {
		request.Every = new(r.GetEvery().AsDuration())
	}
	pushed, err := push.Run(ctx, caller(ctx), request)
	if err != nil {
		// A full quota is the receiver's, so the error gets its code here, and no list of this server's largest disks.
		return withCode(withCause(ctx, err))
	}
	return stream.Send(&coppicev1.PushResponse{Step: &coppicev1.PushResponse_Result{Result: &coppicev1.PushResult{
		SentBytes: pushed.SentBytes, SentCheckpoints: int32(pushed.Sent), LeftOut: int32(pushed.LeftOut),
		Checkpoint: pushed.Checkpoint.String(), Name: cmp.Or(r.GetName(), ref.Disk),
	}}})
}

func receiverOf(m *coppicev1.Receiver) engine.Receiver {
	return engine.Receiver{
		URL: m.GetUrl(), Tenant: m.GetTenant(), Token: m.GetToken(), CA: m.GetCa(),
		TokenFile: m.GetTokenFile(), CAFile: m.GetCaFile(), Insecure: m.GetInsecure(),
	}
}

// progressSender sends each interruption, and other progress ten times a second.
func progressSender(stream *connect.ServerStream[coppicev1.PushResponse]) func(engine.PushProgress, error) {
	limit := rate.NewLimiter(rate.Every(100*time.Millisecond), 1)
	return func(p engine.PushProgress, interruption error) {
		if interruption == nil && !limit.Allow() {
			return
		}
		progress := &coppicev1.PushProgress{
			SentBytes: p.SentBytes, SentCheckpoints: int32(p.Sent), TotalCheckpoints: int32(p.Total),
			Interruption: engine.Redact(faultText(interruption)),
		}
		// If the client has gone, the request's context ends the push.
		_ = stream.Send(&coppicev1.PushResponse{Step: &coppicev1.PushResponse_Progress{Progress: progress}})
	}
}

func (pushService) ListStandingCopies(
	ctx context.Context, r *coppicev1.ListStandingCopiesRequest,
) (*coppicev1.ListStandingCopiesResponse, error) {
	copies, err := caller(ctx).StandingCopies(ctx, r.GetDisk())
	if err != nil {
		return nil, err
	}
	copies, next, err := rpc.Page(copies, r, func(c engine.StandingCopy) string {
		return strings.Join([]string{c.Disk, c.URL, c.Tenant, c.As}, " ")
	})
	return &coppicev1.ListStandingCopiesResponse{Copies: messages(copies, standingCopyMessage), NextCursor: next}, err
}

func (pushService) StopStandingCopies(
	ctx context.Context, r *coppicev1.StopStandingCopiesRequest,
) (_ *coppicev1.StopStandingCopiesResponse, err error) {
	filter := engine.Destination{Tenant: r.GetTenant(), As: r.GetName()}
	if r.GetUrl() != "" {
		if filter.URL, err = push.CanonicalURL(r.GetUrl()); err != nil {
			return nil, err
		}
	}
	return &coppicev1.StopStandingCopiesResponse{}, caller(ctx).StopStandingCopies(ctx, r.GetDisk(), filter)
}

func standingCopyMessage(c engine.StandingCopy) *coppicev1.StandingCopy {
	return &coppicev1.StandingCopy{
		Disk: c.Disk, Url: c.URL, Tenant: c.Tenant, Name: c.As, Every: durationpb.New(c.Every),
		Copied: optionalTime(c.Copied), Lag: durationpb.New(c.Lag), Fault: engine.Redact(faultText(c.Fault)),
		TokenFile: c.TokenFile,
	}
}

func standingCopyTotalsMessage(t engine.StandingCopyTotals) *coppicev1.StandingCopyTotals {
	return &coppicev1.StandingCopyTotals{
		Count: int32(t.Count), Failing: int32(t.Failing), LongestLag: durationpb.New(t.LongestLag),
	}
}
