package node

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine"
)

// handOverGrace is how long a leader that has been replaced may take to finish its answers.
const handOverGrace = 200 * time.Millisecond

// leaderTransport sends a request to whoever leads. It sends it again to the next leader if that is safe:
// it had no effect, or it has none, or it carries an id that keeps it from being repeated.
type leaderTransport struct {
	*member
	identified   bool // every request has such an id
	http1, http2 *http.Transport
}

type leaderKey struct{}

func newLeaderTransport(m *member, identified bool, dial func(ctx context.Context, name, address string) (net.Conn, error)) *leaderTransport {
	t := &leaderTransport{member: m, identified: identified, http1: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return dial(ctx, ctx.Value(leaderKey{}).(string), address)
		},
		DisableCompression: true, MaxIdleConnsPerHost: 64, IdleConnTimeout: 30 * time.Second, ExpectContinueTimeout: leaderTimeout,
	}}
	t.http2 = t.http1.Clone()
	t.http2.Protocols, t.http2.HTTP2 = new(http.Protocols), &http.HTTP2Config{SendPingTimeout: 5 * time.Second, PingTimeout: 5 * time.Second}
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
	return t.identified || r.Method == http.MethodGet || r.Method == http.MethodHead
}

// repeatable reports whether a request can be sent again after it has been read.
func (t *leaderTransport) repeatable(r *http.Request) bool {
	return t.idempotent(r) && 0 <= r.ContentLength && r.ContentLength <= maxKeptBody && r.Header.Get("Upgrade") == ""
}

func endsSoon(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return true
	case <-time.After(handOverGrace):
		return false
	}
}

// attempt is one sending of a request. It lends the request's body, so that another may follow if none
// of that was read.
type attempt struct {
	body io.Reader
	sent atomic.Bool
	fate atomic.Int32
}

const unread, read, withdrawn = 0, 1, 2

func (a *attempt) Read(p []byte) (int, error) {
	a.fate.CompareAndSwap(unread, read)
	if a.fate.Load() == withdrawn {
		return 0, errNoLeader
	}
	return a.body.Read(p)
}

func (a *attempt) withdraw() bool { return a.fate.CompareAndSwap(unread, withdrawn) }

func (t *leaderTransport) try(in *http.Request, l engine.Leader, a *attempt) (_ *http.Response, err error) {
	ctx, cancel := context.WithCancelCause(context.WithValue(in.Context(), leaderKey{}, l.Name))
	go t.cancelIfReplaced(ctx, l, cancel)
	r := in.Clone(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { a.sent.Store(true) }}))
	r.URL.Scheme, r.URL.Host = "http", l.Address
	updateAge(r)
	if r.GetBody != nil {
		r.Header.Del("Expect")
		if r.Body, err = r.GetBody(); err != nil {
			return nil, err
		}
	} else if r.Body != nil && r.Body != http.NoBody {
		a.body, r.Body = r.Body, io.NopCloser(a)
		r.Header.Set("Expect", "100-continue") // so that a node which does not lead says so first
	}
	way := t.http1
	if r.ProtoMajor == 2 {
		way = t.http2
	}
	response, err := way.RoundTrip(r)
	if err != nil {
		cancel(err)
	} else if conn, upgraded := response.Body.(io.ReadWriteCloser); upgraded {
		context.AfterFunc(ctx, func() { _ = conn.Close() })
	}
	return response, err
}

var errReplaced = errors.New("it no longer leads")

// cancelIfReplaced ends a wait for a leader that may be paused or cut off, and so never answer.
func (m *member) cancelIfReplaced(ctx context.Context, l engine.Leader, cancel context.CancelCauseFunc) {
	for name := l.Name; l.Name == name; l, _ = m.awaitLeader(ctx, time.Now().Add(leaderTimeout/4), nil) {
		select {
		case <-l.Current.Done():
		case <-ctx.Done():
			return
		case <-m.life.Done():
			time.AfterFunc(requestGrace, func() { cancel(errReplaced) })
			return
		}
	}
	time.AfterFunc(handOverGrace, func() { cancel(errReplaced) })
}

type copyBuffers struct{ pool sync.Pool }

func (b *copyBuffers) Put(buf []byte) { b.pool.Put(&buf) }

func (b *copyBuffers) Get() []byte {
	if buf, ok := b.pool.Get().(*[]byte); ok {
		return *buf
	}
	return make([]byte, 64<<10)
}
