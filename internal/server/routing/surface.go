package routing

import (
	"crypto/rand"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"os"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/internal/server/peer"
	"github.com/coppicefs/coppice/internal/server/proxy"
	"github.com/coppicefs/coppice/internal/server/sandbox"
	"github.com/coppicefs/coppice/internal/socket"
	"github.com/coppicefs/coppice/s3gw"
)

// Handlers are a node's HTTP surfaces.
type Handlers struct{ Operator, Control, S3 http.Handler }

// Wrap returns handlers that route each request, and pass those for this cluster to the node's own. The control handler
// also takes other clusters' connections. Serve must serve a handler on a listener, in HTTP/1.1 and unencrypted HTTP/2.
// The host is nil if the node runs no sandboxes.
func (rt *Router) Wrap(own Handlers, host *sandbox.Host, serve func(net.Listener, http.Handler)) Handlers {
	services := map[string]func(net.Conn){
		leaderService: func(conn net.Conn) { rt.opts.ToLeader(rt.life, conn) },
		portService:   SandboxHost{rt, host}.servePort,
	}
	add := func(service string, own http.Handler) *surface {
		s, queue := &surface{rt, service, own}, socket.NewQueue()
		serve(queue, http.HandlerFunc(s.serveForwarded))
		services[service] = func(conn net.Conn) {
			if _, err := rt.opts.Directory().IsHere(rt.life, Claim{}); err != nil || accept(conn) != nil {
				_ = conn.Close()
				return
			}
			// The wrapper hides a tls.Conn, on which http.Server would not look for unencrypted HTTP/2.
			queue.Put(struct{ net.Conn }{conn})
		}
		return s
	}
	operator, control := add(operatorService, own.Operator), add(controlService, own.Control)
	s3 := add(s3Service, own.S3)
	fromClusters := peer.Handler(rt.opts.Key, services, func(address string) {
		rt.wrongKeyLog.Do(func() { rt.opts.Log.Warn("refused a node that has a different fleet key", "from", address) })
	})
	return Handlers{Operator: operator, S3: s3, Control: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case strings.HasPrefix(r.URL.Path, peer.Path+servicePrefix):
			fromClusters.ServeHTTP(w, r)
		case strings.HasPrefix(r.URL.Path, peer.Path):
			own.Control.ServeHTTP(w, r)
		default:
			control.ServeHTTP(w, r)
		}
	})}
}

// surface routes the requests of one listener.
type surface struct {
	*Router
	service string
	own     http.Handler
}

// ServeHTTP takes a request from a client.
func (s *surface) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	r.Header.Del(coppicev1.OriginHeader)
	r.Header.Del(s3gw.DomainsHeader)
	if s.isAboutNoTenant(r) { // It must not wait for one.
		r.Header.Del(coppicev1.TenantHeader)
	}
	s.begin(w, r).route()
}

// serveForwarded takes a request from another cluster. It answers 421 if the sender should look for the route again.
func (s *surface) serveForwarded(w http.ResponseWriter, r *http.Request) {
	r.RemoteAddr = r.Header.Get(coppicev1.OriginHeader)
	if s.opts.TLS {
		r.TLS = &tls.ConnectionState{}
	}
	x := s.begin(w, r)
	err := errAgain
	if s.isHere(r.Context(), x.claim) {
		err = x.serveHere(true)
	}
	if errors.Is(err, errAgain) {
		proxy.SkipBody(w)
		w.Header().Set("Connection", "close") // The cause may be that this node has lost its leader.
		w.WriteHeader(http.StatusMisdirectedRequest)
	} else if err != nil {
		x.giveUp(err)
	}
}

func (s *surface) begin(w http.ResponseWriter, r *http.Request) *exchange {
	x := &exchange{surface: s, w: w}
	if s.service == s3Service {
		x.r = r.WithContext(r.Context()) // net/http needs its own request to keep its body.
		x.claim.Token, x.claim.Tenant, _ = strings.Cut(s3gw.AccessKey(w, x.r), ".")
		x.idempotent = r.Method == http.MethodGet || r.Method == http.MethodHead
	} else {
		if r.Header.Get(coppicev1.RequestIDHeader) == "" {
			r.Header.Set(coppicev1.RequestIDHeader, rand.Text())
		}
		x.r = proxy.NoteAge(r)
		x.claim.Token, _ = socket.BearerToken(r)
		x.claim.Tenant = r.Header.Get(coppicev1.TenantHeader)
		x.idempotent = !strings.HasPrefix(r.URL.Path, "/"+coppicev1.SandboxServiceName+"/")
	}
	if x.claim.Token == "" && s.service != operatorService { // Any cluster would refuse it.
		x.claim = Claim{}
	}
	return x
}

func (s *surface) isAboutNoTenant(r *http.Request) bool {
	_, hasToken := socket.BearerToken(r)
	return strings.HasPrefix(r.URL.Path, "/"+coppicev1.FleetServiceName+"/") ||
		s.service == operatorService && !hasToken && r.URL.Path == coppicev1.NodeServiceUnmountProcedure
}

// describeOrigin adds what another cluster needs to know of where a request came in.
func (s *surface) describeOrigin(out http.Header, r *http.Request) {
	out.Set(coppicev1.OriginHeader, r.RemoteAddr)
	switch s.service {
	case operatorService:
		host, _ := os.Hostname() // The name is only for the log.
		out.Set(coppicev1.OriginHeader, strings.TrimSpace("the socket of "+host+" "+s.opts.Name))
		out.Set(coppicev1.MachineHeader, machine.Server(s.opts.Name))
	case s3Service:
		out.Set(s3gw.DomainsHeader, strings.Join(append([]string{"localhost"}, s.opts.S3Domains...), ","))
	}
}
