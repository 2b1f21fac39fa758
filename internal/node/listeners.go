package node

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/api"
	"github.com/coppicefs/coppice/internal/socket"
	"github.com/coppicefs/coppice/nbd"
)

// requestGrace is how long running control requests get to finish when the node stops.
const requestGrace = 2 * time.Second

// maxConnections is the most control clients over TCP. Any more wait for a turn.
const maxConnections = 4096

// Network is what a node offers over TCP. Everything there needs a token.
type Network struct {
	// Control and NBD are addresses to listen on. Empty is none.
	Control, NBD string
	// TLS, if set, is required of every client.
	TLS *tls.Config
	// Insecure allows addresses off loopback without TLS.
	Insecure bool
}

// ports are a node's TCP listeners. Each may be nil.
type ports struct{ control, nbd net.Listener }

// listen comes before the engine opens, so that a wrong address takes nothing over.
func (n Network) listen(ctx context.Context) (p ports, err error) {
	if n.Control != "" {
		p.control, err = socket.ListenTCP(ctx, n.Control, n.TLS != nil || n.Insecure)
	}
	if n.NBD != "" && err == nil {
		p.nbd, err = socket.ListenTCP(ctx, n.NBD, n.TLS != nil || n.Insecure)
	}
	return p, err
}

func (p ports) close() {
	for _, l := range []net.Listener{p.control, p.nbd} {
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

// serve runs every surface until ctx ends, or one of them fails.
func (n *node) serve(ctx context.Context) error {
	blocks, err := socket.Listen(ctx, n.config.DataDir, socket.NBD)
	if err != nil {
		return err
	}
	control, err := socket.Listen(ctx, n.config.DataDir, socket.Control)
	if err != nil {
		return errors.Join(err, blocks.Close())
	}
	surfaces, ctx := errgroup.WithContext(ctx)
	serveNBD := func(s *nbd.Server, l net.Listener) {
		surfaces.Go(func() error {
			s.Serve(ctx, l)
			return nil
		})
	}
	serveNBD(nbd.NewServer(n.engine, n.log), blocks)
	surfaces.Go(func() error { return n.serveHTTP(ctx, control, api.Handler(n.engine, n), nil) })
	if l := n.ports.nbd; l != nil {
		n.log.Info("serving NBD", "address", l.Addr(), "tls", n.config.Network.TLS != nil)
		serveNBD(nbd.NewRemoteServer(n.engine, n.log, n.config.Network.TLS), l)
	}
	if l := n.ports.control; l != nil {
		n.log.Info("serving the control API", "address", l.Addr(), "tls", n.config.Network.TLS != nil)
		l = netutil.LimitListener(l, maxConnections)
		surfaces.Go(func() error { return n.serveHTTP(ctx, l, api.RemoteHandler(n.engine, n), n.config.Network.TLS) })
	}
	n.config.Ready()
	return surfaces.Wait()
}

func (n *node) serveHTTP(ctx context.Context, l net.Listener, handler http.Handler, secure *tls.Config) error {
	server := &http.Server{
		Handler: handler, Protocols: new(http.Protocols), TLSConfig: secure.Clone(),
		ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute, MaxHeaderBytes: 16 << 10,
		ErrorLog: slog.NewLogLogger(n.log.Handler(), slog.LevelWarn),
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(secure != nil)
	server.Protocols.SetUnencryptedHTTP2(secure == nil)
	failed := make(chan error, 1)
	go func() {
		if secure != nil {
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
