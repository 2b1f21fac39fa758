package e2b

import (
	"cmp"
	"context"
	"net/http"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

// This file has the routes that take a sandbox's access token.

const filesPath = "/files"

// visit is a request to one sandbox.
type visit struct {
	*client.Client
	gateway *gateway
	grant   grant
	sandbox *coppicev1.Sandbox
	user    string
}

type visitKey struct{}

func visitOf(ctx context.Context) *visit { return ctx.Value(visitKey{}).(*visit) }

func (g *gateway) envdRoutes() *http.ServeMux {
	const process, filesystem = "/process.Process/", "/filesystem.Filesystem/"
	mux := http.NewServeMux()
	handleStream(mux, process+"Start", (*visit).start)
	handleStream(mux, process+"Connect", (*visit).join)
	handleUnary(mux, process+"List", (*visit).listProcesses)
	handleUnary(mux, process+"Update", (*visit).resize)
	handleUnary(mux, process+"SendInput", (*visit).sendInput)
	handleUnary(mux, process+"SendSignal", (*visit).signal)
	handleUnary(mux, process+"CloseStdin", (*visit).closeStdin)
	mux.Handle(process+"StreamInput",
		connect.NewClientStreamHandlerSimple(process+"StreamInput", streamInput, rpcOptions))
	handleUnary(mux, filesystem+"Stat", (*visit).stat)
	handleUnary(mux, filesystem+"MakeDir", (*visit).makeDir)
	handleUnary(mux, filesystem+"Move", (*visit).move)
	handleUnary(mux, filesystem+"ListDir", (*visit).listDir)
	handleUnary(mux, filesystem+"Remove", (*visit).remove)
	handleStream(mux, filesystem+"WatchDir", (*visit).watchDir)
	handleUnary(mux, filesystem+"CreateWatcher", (*visit).createWatcher)
	handleUnary(mux, filesystem+"GetWatcherEvents", (*visit).watcherEvents)
	handleUnary(mux, filesystem+"RemoveWatcher", (*visit).removeWatcher)
	mux.HandleFunc("GET /health", serveHealth)
	mux.HandleFunc("GET "+filesPath, download)
	mux.HandleFunc("POST "+filesPath, upload)
	mux.HandleFunc("/", refuseRoute)
	return mux
}

var rpcOptions = connect.WithHandlerOptions(
	connect.WithReadMaxBytes(16<<20), connect.WithCompressMinBytes(64<<10),
	connect.WithInterceptors(rpc.MapErrors(func(_ context.Context, err error) error { return forSDK(err) })))

// forSDK returns an error of Coppice's API as one of the gateway's own.
func forSDK(err error) error {
	if err == nil {
		return nil
	}
	if connect.CodeOf(err) == connect.CodeAborted {
		return notRunning("the sandbox was killed or reached its end of life, or was paused: " + messageOf(err))
	}
	return failure(connect.CodeOf(err), "%s", messageOf(err))
}

func handleUnary[Request, Response any](
	mux *http.ServeMux, procedure string, answer func(*visit, context.Context, *Request) (*Response, error),
) {
	mux.Handle(procedure, connect.NewUnaryHandlerSimple(procedure,
		func(ctx context.Context, r *Request) (*Response, error) { return answer(visitOf(ctx), ctx, r) }, rpcOptions))
}

func handleStream[Request, Response any](
	mux *http.ServeMux, procedure string,
	answer func(*visit, context.Context, *Request, *connect.ServerStream[Response]) error,
) {
	mux.Handle(procedure, connect.NewServerStreamHandlerSimple(procedure,
		func(ctx context.Context, r *Request, stream *connect.ServerStream[Response]) error {
			return answer(visitOf(ctx), ctx, r, stream)
		}, rpcOptions))
}

func (g *gateway) serveEnvd(w http.ResponseWriter, r *http.Request, name string) {
	v, err := g.beginVisit(r, name)
	switch {
	case err == nil:
		defer v.Close()
		g.envd.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), visitKey{}, v)))
	case strings.Contains(r.URL.Path, "."): // Only a procedure's path has a dot.
		_ = connect.NewErrorWriter().Write(w, r, forSDK(err)) // A failure means that the client has gone.
	default:
		writeError(w, err)
	}
}

func (g *gateway) beginVisit(r *http.Request, name string) (v *visit, err error) {
	v = &visit{gateway: g}
	accessToken := r.Header.Get("X-Access-Token")
	if accessToken == "" && r.URL.Path == filesPath && r.URL.Query().Has("signature") {
		v.grant, err = g.signer(r, name)
	} else if v.grant, err = g.unseal(r.Context(), accessToken, name, forEnvd); err == nil {
		g.issued.Add(accessToken, v.grant, 1)
	}
	if err != nil {
		return nil, err
	}
	if v.Client, v.sandbox, err = g.redeem(r.Context(), v.grant); err != nil {
		return nil, err
	}
	named, _, _ := r.BasicAuth()
	if r.URL.Path == filesPath { // A signature covers only the query's user.
		named = r.URL.Query().Get("username")
	}
	v.user = cmp.Or(named, v.sandbox.GetSettings().GetUser(), "user,root")
	return v, nil
}

// serveHealth is the one route that does not resume a paused sandbox.
func serveHealth(w http.ResponseWriter, r *http.Request) {
	if state := visitOf(r.Context()).sandbox.GetState(); state != stateRunning {
		writeError(w, notRunning("its state is "+state))
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

// keepAlive returns a function that sends on a stream. Until stop is called, it also sends a ping from time to time, so
// that no proxy takes the stream for idle.
func keepAlive[T any](stream *connect.ServerStream[T], ping *T) (send func(*T) error, stop func()) {
	const interval = 30 * time.Second
	var mu sync.Mutex
	send = func(message *T) error {
		mu.Lock()
		defer mu.Unlock()
		return stream.Send(message)
	}
	stopped := make(chan struct{})
	var pinging sync.WaitGroup
	pinging.Go(func() {
		for tick := time.Tick(interval); ; {
			select {
			case <-tick:
				_ = send(ping) // The next message fails too.
			case <-stopped:
				return
			}
		}
	})
	return send, func() {
		close(stopped)
		pinging.Wait()
	}
}
