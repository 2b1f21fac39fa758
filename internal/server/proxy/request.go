// Package proxy holds what a node needs in order to try a request in more than one place: on its own engine, on its
// cluster's leader, or on another cluster of its fleet.
package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

const (
	// MaxBufferedBody is the size of the largest body that is held in memory so that its request can be sent again.
	MaxBufferedBody = 64 << 10
	// BodyTimeout is how long a sender that has not been authenticated may take over such a body.
	BodyTimeout = 30 * time.Second
)

// BufferBody reads a small body into memory, so that the request can be sent more than once. If the body ends early,
// it answers the request and returns false.
func BufferBody(w http.ResponseWriter, r *http.Request) bool {
	if r.GetBody != nil || r.ContentLength <= 0 || r.ContentLength > MaxBufferedBody {
		return true
	}
	conn := http.NewResponseController(w)
	_ = conn.SetReadDeadline(time.Now().Add(BodyTimeout))
	body := make([]byte, r.ContentLength)
	if _, err := io.ReadFull(r.Body, body); err != nil {
		http.Error(w, "the request's body ended early", http.StatusBadRequest)
		return false
	}
	_, _ = io.Copy(io.Discard, r.Body) // Reading to EOF tells net/http that the body is finished.
	_ = conn.SetReadDeadline(time.Time{})
	r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	r.Body, _ = r.GetBody()
	return true
}

// Attempt is one try at a request. It wraps a body that is not in memory, so that another attempt can use the body if
// this one has read none of it.
type Attempt struct {
	body      io.Reader
	bodyState atomic.Int32
}

// These are the states of an attempt's body.
const (
	bodyUnread = iota
	bodyRead
	bodyWithdrawn
)

// Begin returns a copy of a request for this attempt to serve or send.
func (a *Attempt) Begin(ctx context.Context, in *http.Request) *http.Request {
	r := in.Clone(ctx)
	UpdateAge(r)
	if r.GetBody != nil {
		r.Body, _ = r.GetBody() // The body is in memory.
	} else if r.Body != nil && r.Body != http.NoBody && r.ContentLength != 0 {
		a.body, r.Body = r.Body, io.NopCloser(a)
	}
	return r
}

// BeginRemote is Begin for a request that goes to another node, which can then refuse it before its body is read.
func (a *Attempt) BeginRemote(ctx context.Context, in *http.Request) *http.Request {
	r := a.Begin(ctx, in)
	if a.Streams() {
		r.Header.Set("Expect", "100-continue")
	} else if r.GetBody != nil {
		r.Header.Del("Expect")
	}
	return r
}

// Streams reports whether the request has a body that is not in memory.
func (a *Attempt) Streams() bool { return a.body != nil }

func (a *Attempt) Read(p []byte) (int, error) {
	a.bodyState.CompareAndSwap(bodyUnread, bodyRead)
	if a.bodyState.Load() == bodyWithdrawn {
		return 0, errors.New("the request's body has gone to a later attempt")
	}
	return a.body.Read(p)
}

// Withdraw takes the body back from the attempt, and reports whether another attempt can use it.
func (a *Attempt) Withdraw() bool { return a.bodyState.CompareAndSwap(bodyUnread, bodyWithdrawn) }

type firstSentKey struct{}

// NoteAge lets UpdateAge count the time for which a control request waits at this node.
func NoteAge(r *http.Request) *http.Request {
	age, err := rpc.RequestAge(r.Header)
	if err != nil { // Whoever serves the request refuses a malformed age.
		return r
	}
	return r.WithContext(context.WithValue(r.Context(), firstSentKey{}, time.Now().Add(-age)))
}

// UpdateAge brings the header with a request's age up to date.
func UpdateAge(r *http.Request) {
	if firstSent, ok := r.Context().Value(firstSentKey{}).(time.Time); ok {
		rpc.SetRequestAge(r.Header, firstSent)
	}
}

// Transport sends each request to another node in the version of HTTP in which it came.
type Transport struct{ http1, http2 *http.Transport }

// NewTransport returns a Transport whose connections come from dial, which is given the request's context. A request
// that expects "100 Continue" waits for that for as long as continueTimeout.
func NewTransport(
	life context.Context, continueTimeout time.Duration,
	dial func(ctx context.Context, address string) (net.Conn, error),
) Transport {
	t := Transport{http1: &http.Transport{
		DialContext:           func(ctx context.Context, _, to string) (net.Conn, error) { return dial(ctx, to) },
		DisableCompression:    true,
		MaxIdleConnsPerHost:   64,
		IdleConnTimeout:       30 * time.Second,
		ExpectContinueTimeout: continueTimeout,
	}}
	t.http2 = t.http1.Clone()
	t.http2.Protocols = new(http.Protocols)
	t.http2.HTTP2 = &http.HTTP2Config{SendPingTimeout: 5 * time.Second, PingTimeout: 5 * time.Second}
	t.http2.Protocols.SetUnencryptedHTTP2(true)
	context.AfterFunc(life, t.http1.CloseIdleConnections)
	context.AfterFunc(life, t.http2.CloseIdleConnections)
	return t
}

// RoundTrip is part of http.RoundTripper.
func (t Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.ProtoMajor == 2 {
		return t.http2.RoundTrip(r)
	}
	return t.http1.RoundTrip(r)
}
