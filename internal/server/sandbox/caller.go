package sandbox

import (
	"context"
	"net/http"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/socket"
)

// maxMessage is the largest size of a request message, in bytes.
const maxMessage = 4 << 20

// Handler serves the SandboxService. It treats a request with no token as the operator's, so it is only for a socket
// that nobody else can open.
func (h *Host) Handler() http.Handler { return h.handler(true) }

// RemoteHandler is like Handler, but every request needs a token.
func (h *Host) RemoteHandler() http.Handler { return h.handler(false) }

func (h *Host) handler(trusted bool) http.Handler {
	services := http.NewServeMux()
	services.Handle(coppicev1.NewSandboxServiceHandler(service{h}, connect.WithReadMaxBytes(maxMessage),
		connect.WithInterceptors(errorCodes), connect.WithCompression("gzip", nil, nil), rpc.KnownFields()))
	services.HandleFunc("GET "+coppicev1.PortPath+"/{name}/{port}", h.servePort)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		stopReading := func() { _ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(time.Second)) }
		c, err := h.authenticate(r, trusted)
		if err != nil {
			stopReading()
			_ = connect.NewErrorWriter().Write(w, r, withCode(err)) // A failure means that the client has gone.
			return
		}
		defer c.Close()
		// It holds a lock while it reads, which must not delay Close.
		if r.URL.Path == coppicev1.SandboxServiceCreateSandboxProcedure {
			once := sync.OnceFunc(stopReading)
			defer func(stop func() bool) {
				if !stop() {
					once() // This waits for the callback, which uses w.
				}
			}(context.AfterFunc(h.closing, once))
		}
		services.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callerKey{}, c)))
	})
}

type callerKey struct{}

// caller is a client that carries a request's token, with the server's description of that token's rights.
type caller struct {
	*client.Client
	status *coppicev1.GetStatusResponse
}

func callerOf(ctx context.Context) caller { return ctx.Value(callerKey{}).(caller) }

func (h *Host) authenticate(r *http.Request, trusted bool) (c caller, err error) {
	opts := h.opts.Server
	opts.Tenant = r.Header.Get(coppicev1.TenantHeader)
	if token, given := socket.BearerToken(r); given || !trusted {
		opts.Token = token
		if opts.Token == "" {
			return c, failure(connect.CodeUnauthenticated, "this request needs a token")
		}
	}
	if c.Client, err = client.New(opts); err != nil {
		return c, connect.NewError(connect.CodeUnauthenticated, err)
	}
	if c.status, err = c.GetStatus(r.Context(), &coppicev1.GetStatusRequest{}); err != nil {
		c.Close()
		return c, err
	}
	if _, isHeld := h.movingTenants.Load(c.status.GetTenant()); isHeld {
		c.Close()
		return c, errMoving
	}
	return c, nil
}

// A right is something that a caller may have over a sandbox. Each includes those before it.
type right int

const (
	mayRead right = iota
	mayWrite
	mayManage // Managing is separate, so that the token of an agent's own disk cannot lift its restrictions.
	mayAdminister
)

func (c caller) require(want right, what string) error {
	switch s := c.status; {
	case want >= mayWrite && s.GetReadOnly():
		return failure(connect.CodePermissionDenied, "the token or the server is read-only")
	case want >= mayAdminister && !s.GetAdmin():
		return failure(connect.CodePermissionDenied, "%s needs an administrator", what)
	case want >= mayManage && s.GetLimited():
		return failure(connect.CodePermissionDenied, "%s needs a token for the whole tenant", what)
	}
	return nil
}

func (c caller) key(name string) key { return key{c.status.GetTenant(), name} }

// authorize returns a sandbox's root disk, if the caller has the wanted right over it.
func (c caller) authorize(ctx context.Context, name string, want right) (*coppicev1.GetDiskResponse, error) {
	if err := engine.CheckName(name); err != nil {
		return nil, err
	}
	if err := c.require(want, "changing egress"); err != nil {
		return nil, err
	}
	root, err := c.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: name})
	if isCode(err, connect.CodeNotFound) {
		return nil, errNoSandbox(name)
	}
	return root, err
}

// visibleSettings leaves the variables out for a read-only token, since they may hold credentials.
func (c caller) visibleSettings(s *coppicev1.SandboxSettings) *coppicev1.SandboxSettings {
	s = proto.CloneOf(s)
	if c.status.GetReadOnly() && s != nil {
		s.Env = nil
	}
	return s
}

func errNoSandbox(name string) error {
	return failure(connect.CodeNotFound, "there is no sandbox %q", name)
}
