package node

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/server/proxy"
	"github.com/coppicefs/coppice/internal/socket"
)

const (
	retryPause = 20 * time.Millisecond
	// fromHeader tells the leader who called, for its log.
	fromHeader = "Coppice-From"
)

// forwarder serves one HTTP surface of a cluster's node: locally if the node leads, and otherwise through the leader.
type forwarder struct {
	*member
	service   string
	pick      func(*surfaces) http.Handler
	transport *leaderTransport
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
	if f.service == operatorService && r.Header.Get(coppicev1.OriginHeader) == "" {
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
	} else if proxy.BufferBody(w, r) && (l.Engine == nil || !f.tryLocally(l, w, r)) {
		f.forward(w, r)
	}
}

func (f *forwarder) noteAge(r *http.Request) *http.Request {
	if f.transport.hasRequestIDs {
		return proxy.NoteAge(r)
	}
	return r
}

// tryLocally serves a request with this node's engine, and reports whether it has answered. It does not answer a
// request that the end of the term cut short, which can then go to the next leader.
func (f *forwarder) tryLocally(l engine.Leader, w http.ResponseWriter, r *http.Request) bool {
	local := func(w http.ResponseWriter, r *http.Request) { f.serveLocally(f.surfacesOf(l.Engine), w, r) }
	return proxy.Try(http.HandlerFunc(local), w, r, func(status int) bool {
		return status == http.StatusServiceUnavailable && endsSoon(l.Current)
	}) == 0
}

func (f *forwarder) serveLocally(s *surfaces, w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Upgrade") == "" {
		f.requests.count.Add(1)
		defer f.requests.count.Add(-1)
	}
	proxy.UpdateAge(r)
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

func (f *forwarder) forward(w http.ResponseWriter, r *http.Request) {
	if f.service == s3Service {
		w = proxy.S3HeaderCase{ResponseWriter: w}
	}
	err := proxy.Forward(w, r, func(out *http.Request) (*http.Response, error) {
		out.Header.Set(fromHeader, r.RemoteAddr)
		return f.transport.RoundTrip(out)
	})
	if err != nil {
		f.refuse(w, r, fmt.Errorf("no leader answered, so the request may or may not have taken effect: %w", err))
	}
}

func (f *forwarder) refuse(w http.ResponseWriter, r *http.Request, cause error) {
	if f.service == s3Service {
		proxy.RefuseS3(w, r, connect.CodeUnavailable, cause)
	} else {
		proxy.Refuse(w, r, connect.CodeUnavailable, cause)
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
