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
	"github.com/coppicefs/coppice/internal/socket"
	"github.com/coppicefs/coppice/nbd"
	"github.com/coppicefs/coppice/s3gw"
)

// requestGrace is how long running control requests get to finish when the node stops.
const requestGrace = 2 * time.Second

// The most clients of the control API over TCP, and of S3. Any more wait for a turn.
const maxConnections, maxS3Connections = 4096, 2048

// Network is what a node offers over TCP. Everything there needs a token.
type Network struct {
	// Control, NBD and S3 are addresses to listen on. Empty is none.
	Control, NBD, S3 string
	// S3Region is where S3 clients are told that buckets are.
	S3Region string
	// S3Domains are host names that a bucket's may be put in front of, besides those of the certificate.
	S3Domains []string
	// MetricsToken, if set, reads /metrics and nothing else.
	MetricsToken []byte
	// TLS, if set, is required of every client.
	TLS *tls.Config
	// Insecure allows addresses off loopback without TLS.
	Insecure bool
}

// ports are a node's TCP listeners. Each may be nil.
type ports struct{ control, nbd, s3 net.Listener }

// listen comes before the engine opens, so that a wrong address takes nothing over.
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
	return p, err
}

// domains are the names that S3 clients may know the server by.
func (n Network) domains() (names []string) {
	host, _, _ := net.SplitHostPort(n.S3) // it has been listened on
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
	for _, l := range []net.Listener{p.control, p.nbd, p.s3} {
		if l != nil {
			_ = l.Close() // its server may have already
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

// surfaces are what a node's listeners lead to.
type surfaces struct {
	operator, control, s3 http.Handler
	localNBD, remoteNBD   connService
	relayedNBD            connService // for remote clients whose TLS ended at another node
}

func (n *node) newSurfaces(e *engine.Engine) *surfaces {
	network := n.config.Network
	return &surfaces{
		operator: control.Handler(e, n), control: control.RemoteHandler(e, n),
		s3:       s3gw.Handler(e, s3gw.Options{Region: network.S3Region, Domains: network.domains(), Log: n.log}),
		localNBD: nbd.NewServer(e, n.log).ServeConn, remoteNBD: nbd.NewRemoteServer(e, n.log, network.TLS).ServeConn,
		relayedNBD: nbd.NewRemoteServer(e, n.log, nil).ServeConn,
	}
}

// serve starts every listener in a group. They run until ctx ends.
func (n *node) serve(ctx context.Context, listeners *errgroup.Group, s *surfaces, state monitor.Node) error {
	operator, remote, err := n.withSandboxes(s)
	if err != nil {
		return err
	}
	operator, remote = n.withMonitoring(state, operator, remote)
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
	n.openControlPort(remote)
	if l := n.ports.s3; l != nil {
		n.log.Info("serving S3", "address", l.Addr(), "tls", secure != nil)
		listeners.Go(func() error { return serveHTTP(ctx, netutil.LimitListener(l, maxS3Connections), n.s3Server(s.s3)) })
	}
	return nil
}

func (n *node) httpServer(handler http.Handler, secure *tls.Config) *http.Server {
	server := &http.Server{
		Handler: handler, Protocols: new(http.Protocols), TLSConfig: secure.Clone(),
		ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute, MaxHeaderBytes: 16 << 10,
		ErrorLog: slog.NewLogLogger(withoutHangUps{n.config.Log.Handler()}, slog.LevelWarn),
	}
	server.Protocols.SetHTTP1(true)
	return server
}

// withoutHangUps leaves out callers that only connect, as health checks do, and mounts that try several nodes at once.
type withoutHangUps struct{ slog.Handler }

var hangUp = regexp.MustCompile(`^http: TLS handshake error .*(EOF|reset by peer|broken pipe)$`)

func (h withoutHangUps) Handle(ctx context.Context, r slog.Record) error {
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
	server.MaxHeaderBytes *= 4 // so that the gateway can answer in S3's own terms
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
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestGrace)
	defer cancel()
	if server.Shutdown(grace) != nil {
		_ = server.Close() // cuts off imports, exports and checks, none of which leaves anything half done
	}
	if err := <-failed; !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
