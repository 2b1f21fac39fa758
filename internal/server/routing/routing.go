// Package routing lets any node of a fleet take any tenant's requests. It finds the cluster that serves a request's
// tenant, and either hands the request to this node's own surfaces, forwards it, or redirects its sender.
//
// What must hold:
//   - Routing goes by what a request claims, and grants nothing. The cluster that serves a request authenticates it.
//   - A request that has come from another cluster is served or sent back, and never forwarded again.
//   - A request is tried again only if its last attempt had no effect, or a second one is harmless.
//   - Nothing is forwarded for a tenant that excludes this node's region, and its requests' bodies stay unread.
//   - Only an authenticated caller is told which cluster serves a tenant.
//
// A Router belongs to a node, and a Leader to one of its engines.
package routing

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/lru"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/server/fleet"
	"github.com/coppicefs/coppice/internal/server/proxy"
)

// locateTimeout is how long a request waits to learn its route, which includes the pause of a move.
const locateTimeout = 30 * time.Second

// Options describe a node of a fleet.
type Options struct {
	Key    []byte
	Region string
	// TLS says whether the node's own listeners use it.
	TLS bool
	// Insecure allows other clusters' URLs to be off loopback without TLS.
	Insecure bool
	// S3Domains are the names that S3 clients may know the node by.
	S3Domains []string
	Node      control.Node
	// Name is the node's name in its cluster, and is empty for a single server.
	Name string
	// Directory returns the Leader of the node's cluster, or the way to ask it.
	Directory func() Directory
	// ToLeader hands a connection to that Leader's ServeConn.
	ToLeader func(context.Context, net.Conn)
	Log      *slog.Logger
}

// Router is one node's part in routing. It is safe for concurrent use.
type Router struct {
	opts      Options
	life      context.Context
	transport proxy.Transport

	wrongKeyLog, failureLog rate.Sometimes

	portHosts    *lru.Cache[string, string] // the URL of the node that last ran each sandbox with public ports
	portSearches *rate.Limiter
}

// New returns a Router, whose work ends with life.
func New(life context.Context, opts Options) *Router {
	const logInterval = 10 * time.Second
	rt := &Router{
		opts: opts, life: life,
		wrongKeyLog: rate.Sometimes{Interval: logInterval}, failureLog: rate.Sometimes{Interval: logInterval},
		portHosts: lru.New[string, string](maxPortHosts, nil), portSearches: rate.NewLimiter(portSearchRate, 100),
	}
	rt.transport = proxy.NewTransport(life, locateTimeout, func(ctx context.Context, _ string) (net.Conn, error) {
		to := ctx.Value(destinationKey{}).(destination)
		return rt.dial(ctx, to.cluster, to.service)
	})
	return rt
}

// Claim is whom a request says that it is for. Nothing has checked it.
type Claim struct {
	// Token is a secret or an S3 access key. It is empty for the operator.
	Token string
	// Tenant is empty unless the request names one.
	Tenant string
}

// deciding returns the part of a claim that decides its route: a tenant, a token, or nothing if it stays where it is.
// Each cluster has some tenants of its own, and an administrator's are those of its token's cluster.
func (c Claim) deciding() Claim {
	if c.Tenant == "" || fleet.StaysWithCluster(c.Tenant) {
		return Claim{Token: c.Token}
	}
	return Claim{Tenant: c.Tenant}
}

// locate returns the route of a claim. One that no cluster knows is local, so that it is refused as on any server.
func (rt *Router) locate(ctx context.Context, claim Claim, stale string) (fleet.Route, error) {
	if claim.deciding() == (Claim{}) {
		return fleet.Route{Local: true}, nil
	}
	asked := rt.opts.Directory()
	route, err := asked.Locate(ctx, claim.deciding(), stale)
	if next := rt.opts.Directory(); err != nil && next != asked { // The leader's term has ended.
		route, err = next.Locate(ctx, claim.deciding(), stale)
	}
	if errors.Is(err, engine.ErrNotFound) {
		return fleet.Route{Local: true}, nil
	}
	return route, err
}

// isHere reports whether this cluster is known to serve a claim now.
func (rt *Router) isHere(ctx context.Context, claim Claim) bool {
	if claim.deciding() == (Claim{}) {
		return true
	}
	here, err := rt.opts.Directory().IsHere(ctx, claim.deciding())
	return here && err == nil
}

// isExcluded reports whether a route's tenant keeps its requests out of this node's region.
func (rt *Router) isExcluded(to fleet.Route) bool {
	return !to.Local && !fleet.Allows(to.Regions, rt.opts.Region)
}

// errExcluded names neither the tenant nor its cluster, so anybody may be told it.
func (rt *Router) errExcluded() error {
	if rt.opts.Region == "" {
		return errors.New("the tenant is limited to some regions, and this server is in none; call its own cluster")
	}
	return fmt.Errorf("the tenant excludes the region %q, which this server is in; call its own cluster",
		rt.opts.Region)
}

// errUnreachable logs why a request could not be routed, and returns an error that anybody may be told.
func (rt *Router) errUnreachable(cause error) error {
	if !errors.Is(cause, context.Canceled) {
		rt.failureLog.Do(func() { rt.opts.Log.Warn("cannot route a request", "error", engine.Redact(cause.Error())) })
	}
	if errors.Is(cause, engine.ErrWrongKey) {
		return errors.New("the tenant's cluster has another fleet key; every node needs the same --fleet-key-file")
	}
	return errors.New("the tenant's cluster did not answer, or the tenant has just moved, " +
		"so the request may or may not have taken effect; try again")
}
