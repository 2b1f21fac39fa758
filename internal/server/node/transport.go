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
)

// handOverTimeout is how long a leader that has been replaced may take to finish its answers.
const handOverTimeout = 200 * time.Millisecond

// leaderTransport sends a request to the current leader. It sends the request again to the next leader if that is safe:
// the first attempt had no effect, the request only reads, or its id keeps it from taking effect twice.
type leaderTransport struct {
	*member
	hasRequestIDs bool // every request carries a request id
	http1, http2  *http.Transport
}

type leaderKey struct{}

func newLeaderTransport(
	m *member, hasRequestIDs bool, dial func(ctx context.Context, name, address string) (net.Conn, error),
) *leaderTransport {
	t := &leaderTransport{member: m, hasRequestIDs: hasRequestIDs, http1: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return dial(ctx, ctx.Value(leaderKey{}).(string), address)
		},
		DisableCompression:    true,
		MaxIdleConnsPerHost:   64,
		IdleConnTimeout:       30 * time.Second,
		ExpectContinueTimeout: leaderTimeout,
	}}
	t.http2 = t.http1.Clone()
	t.http2.Protocols = new(http.Protocols)
	t.http2.HTTP2 = &http.HTTP2Config{
		SendPingTimeout: 5 * time.Second, PingTimeout: 5 * time.Second,
	}
	t.http2.Protocols.SetUnencryptedHTTP2(true)
	context.AfterFunc(m.life, t.http1.CloseIdleConnections)
	context.AfterFunc(m.life, t.http2.CloseIdleConnections)
	return t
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
		again := harmless && a.withdraw() && r.Context().Err() == nil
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
	return t.idempotent(r) && 0 <= r.ContentLength && r.ContentLength <= maxBufferedBody &&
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

// attempt is one sending of a request. It wraps the request's body, so that another attempt can use the body if this
// one has read none of it.
type attempt struct {
	body      io.Reader
	sent      atomic.Bool
	bodyState atomic.Int32
}

// These are the states of an attempt's body.
const (
	bodyUnread = iota
	bodyRead
	bodyWithdrawn
)

func (a *attempt) Read(p []byte) (int, error) {
	a.bodyState.CompareAndSwap(bodyUnread, bodyRead)
	if a.bodyState.Load() == bodyWithdrawn {
		return 0, errNoLeader
	}
	return a.body.Read(p)
}

// withdraw takes the body back from the attempt, and reports whether it was still unread.
func (a *attempt) withdraw() bool { return a.bodyState.CompareAndSwap(bodyUnread, bodyWithdrawn) }

func (t *leaderTransport) try(in *http.Request, l engine.Leader, a *attempt) (_ *http.Response, err error) {
	ctx, cancel := context.WithCancelCause(context.WithValue(in.Context(), leaderKey{}, l.Name))
	go t.cancelIfReplaced(ctx, l, cancel)
	r := in.Clone(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn: func(httptrace.GotConnInfo) { a.sent.Store(true) },
	}))
	r.URL.Scheme, r.URL.Host = "http", l.Address
	updateAge(r)
	if r.GetBody != nil {
		r.Header.Del("Expect")
		if r.Body, err = r.GetBody(); err != nil {
			return nil, err
		}
	} else if r.Body != nil && r.Body != http.NoBody {
		a.body, r.Body = r.Body, io.NopCloser(a)
		r.Header.Set("Expect", "100-continue") // A node that does not lead then refuses before it reads the body.
	}
	transport := t.http1
	if r.ProtoMajor == 2 {
		transport = t.http2
	}
	response, err := transport.RoundTrip(r)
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
