package control

import (
	"cmp"
	"context"
	"net/http"
	"sync"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/internal/socket"
)

// closingGrace is how long a request may go on once its token has ended, which is enough to be told why.
const closingGrace = time.Second

type callerKey struct{}

// caller is the only way that a handler has to the engine.
func caller(ctx context.Context) *engine.Access { return ctx.Value(callerKey{}).(*engine.Access) }

type machineKey struct{}

// machineOf is where a caller's own mount would be. Through the socket, that is among the server's.
func machineOf(ctx context.Context, claimed string) string {
	if local, ok := ctx.Value(machineKey{}).(string); ok {
		return local
	}
	return claimed + "/"
}

// identifying finds out who sent each request, before any of its body is read.
type identifying struct {
	engine  *engine.Engine
	trusted bool // a request with no token is the operator's
	next    http.Handler
}

func (h identifying) identify(r *http.Request) (a *engine.Access, err error) {
	a, from := h.engine.Access, r.RemoteAddr
	if h.trusted {
		from = ""
	}
	if token, given := socket.BearerToken(r); given || !h.trusted {
		if a, err = h.engine.Authenticate(token, from); err != nil {
			return nil, err
		}
	}
	return a.In(r.Header.Get(coppicev1.TenantHeader))
}

func (h identifying) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	a, err := h.identify(r)
	if err != nil {
		// Otherwise the server would wait for the rest of the body, for as long as a stranger liked.
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(closingGrace))
		_ = connect.NewErrorWriter().Write(w, r, withCode(err)) // if that fails, the client has gone
		return
	}
	ctx, cancel := context.WithCancelCause(context.WithValue(r.Context(), callerKey{}, a))
	defer cancel(nil)
	ctx = engine.WithinTries(ctx, r.Header.Get(coppicev1.TryHeader))
	if h.trusted {
		ctx = context.WithValue(ctx, machineKey{}, cmp.Or(r.Header.Get(coppicev1.MachineHeader), machine.Server("")))
	}

	var ending sync.WaitGroup // w must not be touched once this returns
	ending.Add(1)
	stop := a.OnEnd(func() {
		defer ending.Done()
		cancel(a.Err())
		control, deadline := http.NewResponseController(w), time.Now().Add(closingGrace)
		_ = control.SetReadDeadline(deadline)
		// A token that revokes itself is owed the outcome.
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
