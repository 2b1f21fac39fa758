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
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/socket"
)

const (
	// maxKeptBody is the largest body that is kept, so that its request can be sent again.
	maxKeptBody  = 64 << 10
	bodyPatience = 30 * time.Second
	retryPause   = 20 * time.Millisecond
	// fromHeader tells the leader who called, for its log.
	fromHeader = "Coppice-From"
)

// forwarder is one HTTP surface of a node in a cluster.
type forwarder struct {
	*member
	service string
	pick    func(*surfaces) http.Handler
	way     *leaderTransport
	proxy   *httputil.ReverseProxy
}

func newForwarder(m *member, service string, own *socket.Queue, pick func(*surfaces) http.Handler) *forwarder {
	f := &forwarder{member: m, service: service, pick: pick}
	f.way = newLeaderTransport(m, service != s3Service, func(ctx context.Context, name, address string) (net.Conn, error) {
		if name != m.config.Cluster.Node {
			return m.dialer.Dial(ctx, address, service)
		}
		near, far := net.Pipe()
		own.Put(far)
		return near, nil
	})
	f.proxy = &httputil.ReverseProxy{
		Transport: f.way, ErrorLog: log.New(io.Discard, "", 0), BufferPool: &copyBuffers{},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, cause error) {
			f.refuse(w, r, fmt.Errorf("no leader answered, so the request may or may not have taken effect: %w", cause))
		},
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.RawQuery = r.In.URL.RawQuery // as it was signed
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
	if f.way.identified && r.Header.Get(coppicev1.RequestIDHeader) == "" {
		r.Header.Set(coppicev1.RequestIDHeader, rand.Text())
	}
	if l.Engine != nil && !f.way.repeatable(r) {
		f.serveHere(f.surfacesOf(l.Engine), w, r)
	} else if err := keepBody(w, r); err != nil {
		http.Error(w, "the request's body ended early", http.StatusBadRequest)
	} else if l.Engine == nil || !f.tryHere(l, w, r) {
		f.forward(w, r)
	}
}

type firstSentKey struct{}

// noteAge lets updateAge count the time for which a request waits at this node.
func (f *forwarder) noteAge(r *http.Request) *http.Request {
	age, err := rpc.RequestAge(r.Header)
	if !f.way.identified || err != nil { // the leader refuses a malformed one
		return r
	}
	return r.WithContext(context.WithValue(r.Context(), firstSentKey{}, time.Now().Add(-age)))
}

func updateAge(r *http.Request) {
	if firstSent, ok := r.Context().Value(firstSentKey{}).(time.Time); ok {
		rpc.SetRequestAge(r.Header, firstSent)
	}
}

// tryHere reports whether it has answered. It leaves a request that the end of the term cut short for the next leader.
func (f *forwarder) tryHere(l engine.Leader, w http.ResponseWriter, r *http.Request) bool {
	first := &firstTry{ResponseWriter: w, term: l.Current}
	f.serveHere(f.surfacesOf(l.Engine), first, r)
	if conn := http.NewResponseController(w); first.withheld {
		_, _ = conn.SetReadDeadline(time.Time{}), conn.SetWriteDeadline(time.Time{}) // they were the old engine's
	}
	return !first.withheld
}

func (f *forwarder) serveHere(s *surfaces, w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Upgrade") == "" {
		f.requests.count.Add(1)
		defer f.requests.count.Add(-1)
	}
	updateAge(r)
	f.pick(s).ServeHTTP(w, r)
}

// serveForwarded never forwards again. It says instead that the request has had no effect.
func (f *forwarder) serveForwarded(w http.ResponseWriter, r *http.Request) {
	r = f.noteAge(r)
	r.RemoteAddr = r.Header.Get(fromHeader)
	if f.dialer.TLS {
		r.TLS = &tls.ConnectionState{} // as the client came, since all nodes or none have it
	}
	if s := f.awaitOwnEngine(r.Context()); s != nil {
		f.serveHere(s, w, r)
	} else {
		w.Header().Set("Connection", "close")
		w.WriteHeader(http.StatusMisdirectedRequest)
	}
}

func keepBody(w http.ResponseWriter, r *http.Request) error {
	if r.ContentLength <= 0 || r.ContentLength > maxKeptBody {
		return nil
	}
	conn := http.NewResponseController(w)
	_ = conn.SetReadDeadline(time.Now().Add(bodyPatience))
	body := make([]byte, r.ContentLength)
	_, err := io.ReadFull(r.Body, body)
	if err == nil {
		_, _ = io.Copy(io.Discard, r.Body) // which tells the server that it has all been read
		_ = conn.SetReadDeadline(time.Time{})
	}
	r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	r.Body, _ = r.GetBody()
	return err
}

func (f *forwarder) forward(w http.ResponseWriter, r *http.Request) {
	if f.service == s3Service {
		w = s3Spelling{w}
	}
	f.proxy.ServeHTTP(w, r)
}

func (f *forwarder) refuse(w http.ResponseWriter, r *http.Request, cause error) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(time.Second)) // for the rest of its body
	if f.service == s3Service {
		refuseS3(w, cause)
	} else {
		_ = connect.NewErrorWriter().Write(w, r, connect.NewError(connect.CodeUnavailable, cause)) // if that fails, the client has gone
	}
}

// clientFor calls the leader as the sender of a request.
func (f *forwarder) clientFor(sender *http.Request) coppicev1.NodeServiceClient {
	return coppicev1.NewNodeServiceClient(onBehalf{f.way, sender}, "http://leader")
}

type onBehalf struct {
	way    http.RoundTripper
	sender *http.Request
}

func (o onBehalf) Do(r *http.Request) (*http.Response, error) {
	for _, name := range []string{"Authorization", coppicev1.TenantHeader} {
		r.Header[name] = o.sender.Header[name]
	}
	r.Header.Set(fromHeader, o.sender.RemoteAddr)
	return o.way.RoundTrip(r)
}
