package node

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"strings"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/server/monitor"
	"github.com/coppicefs/coppice/internal/server/routing"
	"github.com/coppicefs/coppice/internal/socket"
	"github.com/coppicefs/coppice/nbd"
	"github.com/coppicefs/coppice/s3gw"
)

// shutdownTimeout is how long running control requests get to finish when the node stops.
const shutdownTimeout = 2 * time.Second

// These limit the connections to the control API over TCP, and to S3. Further clients wait to be accepted.
const maxConnections, maxS3Connections = 4096, 2048

// Network is what a node offers over TCP. Everything there needs a token.
type Network struct {
	// Control, NBD, S3 and E2B are the addresses to listen on. An empty address turns that listener off.
	Control, NBD, S3, E2B string
	// E2BDomain is the domain of sandboxes' host names, as in PORT-ID.DOMAIN.
	E2BDomain string
	// S3Region is the region that S3 clients are told their buckets are in.
	S3Region string
	// S3Domains are the domains for virtual-hosted requests, as in BUCKET.DOMAIN, besides those of the certificate.
	S3Domains []string
	// MetricsToken, if set, is a token that may read /metrics and nothing else.
	MetricsToken []byte
	// TLS, if set, is required of every client.
	TLS *tls.Config
	// Insecure allows addresses off loopback without TLS.
	Insecure bool
}

// ports are a node's TCP listeners. Each may be nil.
type ports struct{ control, nbd, s3, e2b net.Listener }

// listen opens the TCP listeners. It runs before the engine opens, so that a server with a wrong address fails before
// it has claimed the store.
func (n Network) listen(ctx context.Context) (p ports, err error) {
	if n.Control != "" {
		p.control, err = socket.ListenTCP(ctx, n.Control, n.TLS != nil || n.Insecure)
	}
	if n.NBD != "" && err == nil {
		p.nbd, err = socket.ListenTCP(ctx, n.NBD, n.TLS != nil || n.Insecure)
	}
	if n.S3 != "" && err == nil {
		p.s3, err = socket.ListenTCP(ctx, n.S3, n.TLS != nil || n.Insecure)
	}
	if n.E2B != "" && err == nil {
		p.e2b, err = socket.ListenTCP(ctx, n.E2B, n.TLS != nil || n.Insecure)
	}
	return p, err
}

// domains are the names that S3 clients may know the server by.
func (n Network) domains() (names []string) {
	host, _, _ := net.SplitHostPort(n.S3) // The address is valid, since listen has used it.
	names = append(names, n.S3Domains...)
	if host != "" {
		names = append(names, host)
	}
	if n.TLS != nil && len(n.TLS.Certificates) > 0 && n.TLS.Certificates[0].Leaf != nil {
		names = append(names, n.TLS.Certificates[0].Leaf.DNSNames...)
	}
	for i, name := range names {
		names[i] = strings.Trim(strings.ToLower(name), "*. ")
	}
	return names
}

func (p ports) close() {
	for _, l := range []net.Listener{p.control, p.nbd, p.s3, p.e2b} {
		if l != nil {
			_ = l.Close() // Its server may have closed it already.
		}
	}
}

func addressOf(l net.Listener) string {
	if l == nil {
		return ""
	}
	return l.Addr().String()
}

// connService serves one connection, and closes it.
type connService func(context.Context, net.Conn)

// surfaces holds the handler behind each of a node's listeners.
type surfaces struct {
	operator, control, s3 http.Handler
	localNBD, remoteNBD   connService
	relayedNBD            connService // for remote clients whose TLS ended at another node

	directory routing.Directory
	errands   connService // for the connections of a fleet's other clusters
}

func (n *node) newSurfaces(e *engine.Engine) *surfaces {
	network := n.config.Network
	local, remote := nbd.NewServer(e, n.log), nbd.NewRemoteServer(e, n.log, network.TLS)
	relayed := nbd.NewRemoteServer(e, n.log, nil)
	s := &surfaces{
		operator: control.Handler(e, n), control: control.RemoteHandler(e, n),
		s3: s3gw.Handler(e, s3gw.Options{
			Region: network.S3Region, Domains: network.domains(), BehindProxy: n.router != nil, Log: n.log,
			VetRemoval: n.vetBucketRemoval,
		}),
		localNBD: local.ServeConn, remoteNBD: remote.ServeConn, relayedNBD: relayed.ServeConn,
	}
	n.joinFleet(e, s, local, remote, relayed)
	return s
}

// serve starts every listener in a group. They run until ctx ends.
func (n *node) serve(ctx context.Context, listeners *errgroup.Group, s *surfaces, state monitor.Node) error {
	operator, remote, err := n.withSandboxes(s)
	if err != nil {
		return err
	}
	routed := n.withRouting(ctx, listeners, routing.Handlers{Operator: operator, Control: remote, S3: s.s3})
	operator, remote = n.withMonitoring(state, routed.Operator, routed.Control)
	blocks, err := socket.Listen(ctx, n.config.DataDir, socket.NBD)
	if err != nil {
		return err
	}
	commands, err := socket.Listen(ctx, n.config.DataDir, socket.Control)
	if err != nil {
		return errors.Join(err, blocks.Close())
	}
	serveNBD := func(l net.Listener, serve connService) {
		listeners.Go(func() error {
			socket.Serve(ctx, l, n.log, serve)
			return nil
		})
	}
	secure := n.config.Network.TLS
	serveNBD(blocks, s.localNBD)
	listeners.Go(func() error { return serveHTTP(ctx, commands, n.controlServer(operator, nil)) })
	if l := n.ports.nbd; l != nil {
		n.log.Info("serving NBD", "address", l.Addr(), "tls", secure != nil)
		serveNBD(l, s.remoteNBD)
	}
	close(n.sandboxesServed)
	n.openControlPort(remote)
	if l := n.ports.s3; l != nil {
		n.log.Info("serving S3", "address", l.Addr(), "tls", secure != nil)
		listeners.Go(func() error {
			return serveHTTP(ctx, netutil.LimitListener(l, maxS3Connections), n.s3Server(routed.S3))
		})
	}
	if l := n.ports.e2b; l != nil {
		n.log.Info("serving the E2B API and sandboxes' ports", "address", l.Addr(), "tls", secure != nil)
		listeners.Go(func() error {
			return serveHTTP(ctx, netutil.LimitListener(l, maxConnections), n.controlServer(n.e2bGateway(ctx), secure))
		})
	}
	return nil
}

func (n *node) httpServer(handler http.Handler, secure *tls.Config) *http.Server {
	server := &http.Server{
		Handler: handler, Protocols: new(http.Protocols), TLSConfig: secure.Clone(),
		ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute, MaxHeaderBytes: 16 << 10,
		ErrorLog: slog.NewLogLogger(hangUpFilter{n.config.Log.Handler()}, slog.LevelWarn),
	}
	server.Protocols.SetHTTP1(true)
	return server
}

// hangUpFilter keeps TLS handshakes that the client abandoned out of the log. Health checks cause them, and so do
// clients that try several nodes at once.
type hangUpFilter struct{ slog.Handler }

var hangUp = regexp.MustCompile(
	`^(http: TLS handshake error|http2: server: error reading preface) .*(EOF|reset by peer|broken pipe)$`)

func (h hangUpFilter) Handle(ctx context.Context, r slog.Record) error {
	if hangUp.MatchString(r.Message) {
		return nil
	}
	return h.Handler.Handle(ctx, r)
}

func (n *node) controlServer(handler http.Handler, secure *tls.Config) *http.Server {
	server := n.httpServer(handler, secure)
	server.Protocols.SetHTTP2(secure != nil)
	server.Protocols.SetUnencryptedHTTP2(secure == nil)
	return server
}

func (n *node) s3Server(handler http.Handler) *http.Server {
	server := n.httpServer(handler, n.config.Network.TLS)
	server.MaxHeaderBytes *= 4 // The gateway then refuses large headers itself, with S3's error.
	server.IdleTimeout = time.Minute
	return server
}

func serveHTTP(ctx context.Context, l net.Listener, server *http.Server) error {
	failed := make(chan error, 1)
	go func() {
		if server.TLSConfig != nil {
			failed <- server.ServeTLS(l, "", "")
		} else {
			failed <- server.Serve(l)
		}
	}()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
	defer cancel()
	if server.Shutdown(grace) != nil {
		_ = server.Close() // This cuts off imports, exports and checks, which leave nothing half done.
	}
	if err := <-failed; !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
