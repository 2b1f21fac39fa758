package node

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/socket"
)

const (
	// maxBufferedBody is the size of the largest body that is held in memory so that its request can be sent again.
	maxBufferedBody = 64 << 10
	bodyTimeout     = 30 * time.Second
	retryPause      = 20 * time.Millisecond
	// fromHeader tells the leader who called, for its log.
	fromHeader = "Coppice-From"
)

// forwarder serves one HTTP surface of a cluster's node: locally if the node leads, and otherwise through the leader.
type forwarder struct {
	*member
	service   string
	pick      func(*surfaces) http.Handler
	transport *leaderTransport
	proxy     *httputil.ReverseProxy
}

func newForwarder(m *member, service string, own *socket.Queue, pick func(*surfaces) http.Handler) *forwarder {
	f := &forwarder{member: m, service: service, pick: pick}
	f.transport = newLeaderTransport(m, service != s3Service,
		func(ctx context.Context, name, address string) (net.Conn, error) {
			if name != m.config.Cluster.Node {
				return m.dialer.Dial(ctx, address, service)
			}
			near, far := net.Pipe()
			own.Put(far)
			return near, nil
		})
	f.proxy = &httputil.ReverseProxy{
		Transport: f.transport, ErrorLog: log.New(io.Discard, "", 0), BufferPool: bufpool.OfSize(64 << 10),
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, cause error) {
			f.refuse(w, r, fmt.Errorf("no leader answered, so the request may or may not have taken effect: %w", cause))
		},
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.RawQuery = r.In.URL.RawQuery // An S3 signature covers the query exactly as it was sent.
			r.Out.Header.Set(fromHeader, r.In.RemoteAddr)
		},
		ModifyResponse: func(r *http.Response) error {
			r.Header.Set(coppicev1.ForwardedHeader, "1")
			return nil
		},
	}
	return f
}

func (f *forwarder) fromOperator(r *http.Request) bool {
	return f.service == operatorService && r.Header.Get("Authorization") == ""
}

func (f *forwarder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == coppicev1.ClusterServiceGetClusterProcedure && f.fromOperator(r) && f.replica.Leader().Name == "" {
		control.OwnViewHandler(f.replica).ServeHTTP(w, r)
		return
	}
	if f.service == operatorService {
		r.Header.Set(coppicev1.MachineHeader, machine.Server(f.config.Cluster.Node))
	}
	r = f.noteAge(r)
	l, err := f.awaitLeader(r.Context(), time.Now().Add(leaderTimeout), nil)
	if err != nil {
		f.refuse(w, r, err)
		return
	}
	if f.transport.hasRequestIDs && r.Header.Get(coppicev1.RequestIDHeader) == "" {
		r.Header.Set(coppicev1.RequestIDHeader, rand.Text())
	}
	if l.Engine != nil && !f.transport.repeatable(r) {
		f.serveLocally(f.surfacesOf(l.Engine), w, r)
	} else if err := bufferBody(w, r); err != nil {
		http.Error(w, "the request's body ended early", http.StatusBadRequest)
	} else if l.Engine == nil || !f.tryLocally(l, w, r) {
		f.forward(w, r)
	}
}

type firstSentKey struct{}

// noteAge lets updateAge count the time for which a request waits at this node.
func (f *forwarder) noteAge(r *http.Request) *http.Request {
	age, err := rpc.RequestAge(r.Header)
	if !f.transport.hasRequestIDs || err != nil { // The leader refuses a malformed age.
		return r
	}
	return r.WithContext(context.WithValue(r.Context(), firstSentKey{}, time.Now().Add(-age)))
}

func updateAge(r *http.Request) {
	if firstSent, ok := r.Context().Value(firstSentKey{}).(time.Time); ok {
		rpc.SetRequestAge(r.Header, firstSent)
	}
}

// tryLocally serves a request with this node's engine, and reports whether it has answered. It does not answer a
// request that the end of the term cut short, which can then go to the next leader.
func (f *forwarder) tryLocally(l engine.Leader, w http.ResponseWriter, r *http.Request) bool {
	first := &localAttempt{ResponseWriter: w, term: l.Current}
	f.serveLocally(f.surfacesOf(l.Engine), first, r)
	if first.withheld {
		// Clear the deadlines that the old engine's handler set.
		conn := http.NewResponseController(w)
		_ = conn.SetReadDeadline(time.Time{})
		_ = conn.SetWriteDeadline(time.Time{})
	}
	return !first.withheld
}

func (f *forwarder) serveLocally(s *surfaces, w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Upgrade") == "" {
		f.requests.count.Add(1)
		defer f.requests.count.Add(-1)
	}
	updateAge(r)
	f.pick(s).ServeHTTP(w, r)
}

// serveForwarded serves a request from another node, and never forwards it again. If this node does not lead, it
// answers 421, which tells the sender that the request has had no effect.
func (f *forwarder) serveForwarded(w http.ResponseWriter, r *http.Request) {
	r = f.noteAge(r)
	r.RemoteAddr = r.Header.Get(fromHeader)
	if f.dialer.TLS {
		r.TLS = &tls.ConnectionState{} // The client used TLS too, since all nodes or none have it.
	}
	if s := f.awaitOwnSurfaces(r.Context()); s != nil {
		f.serveLocally(s, w, r)
	} else {
		w.Header().Set("Connection", "close")
		w.WriteHeader(http.StatusMisdirectedRequest)
	}
}

// bufferBody reads a small body into memory, so that the request can be sent more than once.
func bufferBody(w http.ResponseWriter, r *http.Request) error {
	if r.ContentLength <= 0 || r.ContentLength > maxBufferedBody {
		return nil
	}
	conn := http.NewResponseController(w)
	_ = conn.SetReadDeadline(time.Now().Add(bodyTimeout))
	body := make([]byte, r.ContentLength)
	_, err := io.ReadFull(r.Body, body)
	if err == nil {
		_, _ = io.Copy(io.Discard, r.Body) // Reading to EOF tells net/http that the body is finished.
		_ = conn.SetReadDeadline(time.Time{})
	}
	r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	r.Body, _ = r.GetBody()
	return err
}

func (f *forwarder) forward(w http.ResponseWriter, r *http.Request) {
	if f.service == s3Service {
		w = s3HeaderCase{w}
	}
	f.proxy.ServeHTTP(w, r)
}

func (f *forwarder) refuse(w http.ResponseWriter, r *http.Request, cause error) {
	// Limit the wait for the rest of the request's body.
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(time.Second))
	if f.service == s3Service {
		refuseS3(w, cause)
	} else {
		// A failure means that the client has gone.
		_ = connect.NewErrorWriter().Write(w, r, connect.NewError(connect.CodeUnavailable, cause))
	}
}

// clientFor returns a client that calls the leader with the credentials of a request's sender.
func (f *forwarder) clientFor(sender *http.Request) coppicev1.NodeServiceClient {
	return coppicev1.NewNodeServiceClient(onBehalfClient{f.transport, sender}, "http://leader")
}

type onBehalfClient struct {
	transport http.RoundTripper
	sender    *http.Request
}

func (o onBehalfClient) Do(r *http.Request) (*http.Response, error) {
	for _, name := range []string{"Authorization", coppicev1.TenantHeader} {
		r.Header[name] = o.sender.Header[name]
	}
	r.Header.Set(fromHeader, o.sender.RemoteAddr)
	return o.transport.RoundTrip(r)
}
