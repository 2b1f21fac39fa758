package control

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"sync"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/internal/socket"
)

// closingTimeout is how long a request may continue after its token has ended, which is enough to send it the error.
const closingTimeout = time.Second

type callerKey struct{}

// caller returns the Access of the request's sender. Handlers have no other way to reach the engine.
func caller(ctx context.Context) *engine.Access { return ctx.Value(callerKey{}).(*engine.Access) }

// responseKey leads to the request's *http.ResponseController.
type responseKey struct{}

type machineKey struct{}

// machineOf returns the prefix of the machine names of the caller's own mounts. A caller on the server's socket shares
// the server's mounts, whatever machine it claims.
func machineOf(ctx context.Context, claimed string) string {
	if local, ok := ctx.Value(machineKey{}).(string); ok {
		return local
	}
	return claimed + "/"
}

// authenticator authenticates each request before any of its body is read.
type authenticator struct {
	engine  *engine.Engine
	trusted bool // a request with no token is the operator's
	next    http.Handler
}

func (h authenticator) authenticate(r *http.Request) (a *engine.Access, err error) {
	a, from := h.engine.Access, r.RemoteAddr
	if h.trusted {
		from = r.Header.Get(coppicev1.OriginHeader)
		a = a.From(from)
	}
	if token, given := socket.BearerToken(r); given || !h.trusted {
		if a, err = h.engine.Authenticate(token, from); err != nil {
			return nil, err
		}
	}
	return a.In(r.Header.Get(coppicev1.TenantHeader))
}

func (h authenticator) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	a, err := h.authenticate(r)
	if err != nil {
		if !errors.Is(err, engine.ErrUnavailable) { // This tells a client that a route which it has learnt is stale.
			w.Header().Set("WWW-Authenticate", "Bearer")
		}
		// Without a deadline, the server would wait for the rest of the body for as long as the client liked.
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(closingTimeout))
		_ = connect.NewErrorWriter().Write(w, r, withCode(err)) // A failure means that the client has gone.
		return
	}
	if r.Header.Get(coppicev1.OriginHeader) != "" { // This lets the cluster that forwarded it show the route.
		w.Header().Set(coppicev1.TenantHeader, a.Tenant())
	}
	ctx, cancel := context.WithCancelCause(context.WithValue(r.Context(), callerKey{}, a))
	defer cancel(nil)
	ctx = context.WithValue(ctx, responseKey{}, http.NewResponseController(w))
	ctx = engine.WithinTries(ctx, r.Header.Get(coppicev1.TryHeader))
	if h.trusted {
		ctx = context.WithValue(ctx, machineKey{}, cmp.Or(r.Header.Get(coppicev1.MachineHeader), machine.Server("")))
	}

	var ending sync.WaitGroup // The handler must wait for the callback, which uses w.
	ending.Add(1)
	stop := a.OnEnd(func() {
		defer ending.Done()
		cancel(a.Err())
		control, deadline := http.NewResponseController(w), time.Now().Add(closingTimeout)
		_ = control.SetReadDeadline(deadline)
		// A token that revokes itself must still receive the response.
		if r.URL.Path == coppicev1.AccessServiceRevokeTokenProcedure {
			deadline = deadline.Add(engine.WithdrawalTimeout)
		}
		_ = control.SetWriteDeadline(deadline)
	})
	defer func() {
		if !stop() {
			ending.Wait()
		}
	}()
	h.next.ServeHTTP(w, r.WithContext(ctx))
}
