package routing

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/fleet"
)

// Leader is the part in routing of a single server's engine, or of one term of a cluster's leader. It is a Directory.
type Leader struct {
	// Fleet is the engine's fleet.
	Fleet *fleet.Fleet

	rt     *Router
	engine *engine.Engine
	life   context.Context // ends with the engine, for the same reason
	guests guests
	nbd    nbdServers
}

// Lead starts an engine's fleet, whose options it completes. Both end with the engine.
func (rt *Router) Lead(e *engine.Engine, opts fleet.Options) *Leader {
	life, end := context.WithCancelCause(context.Background())
	e.OnEnd(func() { end(e.Err()) })
	l := &Leader{rt: rt, engine: e, life: life, nbd: newNBDServers(e, rt.opts.Log)}
	opts.Region, opts.Log = rt.opts.Region, rt.opts.Log
	opts.Dial = func(ctx context.Context, c fleet.Cluster) (net.Conn, error) {
		return rt.callLeader(ctx, fleet.Route{Cluster: c}, errand{Kind: forFleet})
	}
	l.Fleet, _ = fleet.Start(e, opts) // It fails only with no Dial.
	e.AdmitGuests(l.admit)
	return l
}

func (l *Leader) whereIs(claim Claim) engine.Whereabouts {
	if claim.Tenant != "" {
		return l.engine.WhereIsTenant(claim.Tenant)
	}
	return l.engine.WhereIsToken(claim.Token)
}

// IsHere is part of Directory.
func (l *Leader) IsHere(_ context.Context, claim Claim) (bool, error) {
	return claim == Claim{} || l.whereIs(claim).Here, nil
}

// Locate is part of Directory.
func (l *Leader) Locate(ctx context.Context, claim Claim, stale string) (fleet.Route, error) {
	if where := l.whereIs(claim); where.Here {
		return fleet.Route{Tenant: where.Tenant, Local: true, Regions: where.Regions}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, locateTimeout)
	defer cancel()
	if claim.Tenant != "" {
		return l.Fleet.RouteTenant(ctx, claim.Tenant, stale)
	}
	route, err := l.Fleet.RouteToken(ctx, claim.Token, stale)
	if errors.Is(err, engine.ErrBadToken) {
		return route, engine.ErrNotFound
	}
	return route, err
}

// Clusters is part of Directory.
func (l *Leader) Clusters(context.Context) ([]fleet.Cluster, error) { return l.Fleet.Others(), nil }

// errand says what a connection to a leader is for.
type errand struct {
	Kind string
	// Origin is where the client's request came from, for the log.
	Origin string
	// Claim is the client's. An errand to vouch has only a token, which IsKey says is an S3 access key.
	Claim Claim
	IsKey bool
}

// These are the kinds of errand.
const (
	forFleet       = "fleet"
	forVouching    = "vouch"
	forNBD         = "nbd"
	forOperatorNBD = "operator-nbd"
)

// callLeader sends an errand to the leader at the end of a route.
func (rt *Router) callLeader(ctx context.Context, to fleet.Route, e errand) (conn net.Conn, err error) {
	if to.Local {
		var far net.Conn
		conn, far = net.Pipe()
		go rt.opts.ToLeader(rt.life, far)
		err = exchangeWithin(ctx, conn, func() error { return awaitAccept(conn) })
	} else {
		conn, err = rt.dial(ctx, to.Cluster, leaderService)
	}
	if err == nil {
		err = exchangeWithin(ctx, conn, func() error { return send(conn, e) })
	}
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// ServeConn runs the errand of a connection from another cluster, and closes the connection.
func (l *Leader) ServeConn(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var e errand
	_ = conn.SetDeadline(time.Now().Add(acceptTimeout))
	if accept(conn) != nil || receive(conn, &e) != nil || conn.SetDeadline(time.Time{}) != nil {
		return
	}
	switch e.Kind {
	case forFleet:
		l.Fleet.ServeConn(conn)
	case forVouching:
		l.vouch(conn, e)
	case forNBD, forOperatorNBD:
		l.serveNBD(ctx, conn, e)
	}
}
