package node

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/proxy"
)

// handOverTimeout is how long a leader that has been replaced may take to finish its answers.
const handOverTimeout = 200 * time.Millisecond

// leaderTransport sends a request to the current leader. It sends the request again to the next leader if that is safe:
// the first attempt had no effect, the request only reads, or its id keeps it from taking effect twice.
type leaderTransport struct {
	*member
	hasRequestIDs bool // every request carries a request id
	connections   proxy.Transport
}

type leaderKey struct{}

func newLeaderTransport(
	m *member, hasRequestIDs bool, dial func(ctx context.Context, name, address string) (net.Conn, error),
) *leaderTransport {
	return &leaderTransport{m, hasRequestIDs, proxy.NewTransport(m.life, leaderTimeout,
		func(ctx context.Context, address string) (net.Conn, error) {
			return dial(ctx, ctx.Value(leaderKey{}).(string), address)
		})}
}

func (t *leaderTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	var failed context.Context
	for deadline := time.Now().Add(leaderTimeout); ; {
		l, err := t.awaitLeader(r.Context(), deadline, failed)
		if err != nil {
			return nil, err
		}
		a := &attempt{}
		response, err := t.try(r, l, a)
		refused := err == nil && response.StatusCode == http.StatusMisdirectedRequest
		cutShort := err == nil && response.StatusCode == http.StatusServiceUnavailable && endsSoon(l.Current)
		if err == nil && !refused && !cutShort {
			return response, nil
		}
		harmless := refused || !a.sent.Load() || t.idempotent(r)
		again := harmless && a.Withdraw() && r.Context().Err() == nil
		if !again && !refused {
			return response, err
		}
		if response != nil && response.Body.Close() != nil || !again {
			return nil, errNoLeader
		}
		failed = l.Current
		if failed.Err() != nil {
			deadline = time.Now().Add(leaderTimeout)
		}
	}
}

func (t *leaderTransport) idempotent(r *http.Request) bool {
	return t.hasRequestIDs || r.Method == http.MethodGet || r.Method == http.MethodHead
}

// repeatable reports whether a request can be sent again after it has been read.
func (t *leaderTransport) repeatable(r *http.Request) bool {
	return t.idempotent(r) && 0 <= r.ContentLength && r.ContentLength <= proxy.MaxBufferedBody &&
		r.Header.Get("Upgrade") == ""
}

// endsSoon reports whether a leader's term ends within handOverTimeout.
func endsSoon(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return true
	case <-time.After(handOverTimeout):
		return false
	}
}

// attempt is one sending of a request.
type attempt struct {
	proxy.Attempt
	sent atomic.Bool
}

func (t *leaderTransport) try(in *http.Request, l engine.Leader, a *attempt) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(context.WithValue(in.Context(), leaderKey{}, l.Name))
	go t.cancelIfReplaced(ctx, l, cancel)
	r := a.BeginRemote(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn: func(httptrace.GotConnInfo) { a.sent.Store(true) },
	}), in)
	r.URL.Scheme, r.URL.Host = "http", l.Address
	response, err := t.connections.RoundTrip(r)
	if err != nil {
		cancel(err)
	} else if conn, upgraded := response.Body.(io.ReadWriteCloser); upgraded {
		context.AfterFunc(ctx, func() { _ = conn.Close() })
	}
	return response, err
}

var errReplaced = errors.New("the node no longer leads the cluster")

// cancelIfReplaced calls cancel shortly after another node takes the lead. The old leader may be paused or cut off, and
// so never answer.
func (m *member) cancelIfReplaced(ctx context.Context, l engine.Leader, cancel context.CancelCauseFunc) {
	for name := l.Name; l.Name == name; l, _ = m.awaitLeader(ctx, time.Now().Add(leaderTimeout/4), nil) {
		select {
		case <-l.Current.Done():
		case <-ctx.Done():
			return
		case <-m.life.Done():
			time.AfterFunc(shutdownTimeout, func() { cancel(errReplaced) })
			return
		}
	}
	time.AfterFunc(handOverTimeout, func() { cancel(errReplaced) })
}
