package routing

import (
	"context"
	"errors"
	"log/slog"
	"net"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/nbd"
)

// NBD is routed by a cluster's leader, since a client names its export only in the middle of the handshake.

// nbdServers serve the clients that other clusters have passed on. They forward nothing.
type nbdServers struct{ operator, remote *nbd.Server }

func newNBDServers(e *engine.Engine, log *slog.Logger) nbdServers {
	return nbdServers{nbd.NewServer(e, log), nbd.NewRemoteServer(e, log, nil)}
}

// ForwardNBD is an nbd.Server's Forward.
func (l *Leader) ForwardNBD(ctx context.Context, token, tenant, from string) (conn net.Conn, err error) {
	e := errand{Kind: forNBD, Origin: from, Claim: Claim{Token: token, Tenant: tenant}}
	if token == "" {
		e.Kind = forOperatorNBD
	}
	var stale string
	for retries := newRetries(); ; {
		to, err := l.rt.locate(ctx, e.Claim, stale)
		switch {
		case err != nil:
			return nil, l.rt.errUnreachable(err)
		case to.Local:
			return nil, nil
		case l.rt.isExcluded(to):
			return nil, errs.New(engine.ErrDenied, "%w", l.rt.errExcluded())
		}
		conn, err = l.rt.callLeader(ctx, to, e)
		if err == nil {
			err = exchangeWithin(ctx, conn, func() error { return awaitAccept(conn) })
		}
		if err == nil {
			return conn, nil
		}
		if errors.Is(err, engine.ErrWrongKey) || !retries.wait(ctx) {
			return nil, l.rt.errUnreachable(err)
		}
		stale = to.Cluster.Name
	}
}

// serveNBD accepts a client that another cluster passes on, unless its tenant is not here.
func (l *Leader) serveNBD(ctx context.Context, conn net.Conn, e errand) {
	if !l.rt.isHere(ctx, e.Claim) || accept(conn) != nil {
		return
	}
	server := l.nbd.remote
	if e.Kind == forOperatorNBD {
		server = l.nbd.operator
	}
	server.ServeConn(ctx, originConn{conn, origin(e.Origin)})
}

// originConn gives the client's address as a connection's remote one.
type originConn struct {
	net.Conn
	origin origin
}

func (c originConn) RemoteAddr() net.Addr { return c.origin }

type origin string

func (origin) Network() string  { return "tcp" }
func (o origin) String() string { return string(o) }
