package fleet

import (
	"context"
	"errors"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

const (
	// routeLifetime is how long a route is used before its cluster is asked again, and missLifetime is how long a
	// token that no cluster knows is refused with no asking.
	routeLifetime = 10 * time.Second
	missLifetime  = 5 * time.Second
	maxRoutes     = 50_000
	// searchesPerSecond bounds the asking that unknown tokens can cause.
	searchesPerSecond = 200
	// pauseTimeout is how long a request waits for a sealed tenant to be served again.
	pauseTimeout = 30 * time.Second
)

// Route says where a tenant is served.
type Route struct {
	Tenant  string
	Cluster Cluster
	// Local is set if that is this cluster.
	Local bool
	// Regions are the only ones that the tenant's requests may pass through. None means any.
	Regions []string
}

// locator is what a route is found by: a tenant's name, or else a token's id.
type locator struct{ tenant, tokenID string }

// sighting is what a member has said of a locator.
type sighting struct {
	member   uint64
	location *message.Location
	expires  time.Time
}

type routeCache struct {
	sightings *lru.Cache[locator, sighting]
	misses    *lru.Cache[locator, time.Time] // apart, so that unknown tokens evict no route
	searching singleflight.Group
	searches  *rate.Limiter

	searchesBegun atomic.Uint64
}

func newRouteCache() *routeCache {
	c := &routeCache{searches: rate.NewLimiter(searchesPerSecond, searchesPerSecond)}
	c.sightings, _ = lru.New[locator, sighting](maxRoutes) // Only a size of zero fails.
	c.misses, _ = lru.New[locator, time.Time](searchesPerSecond * int(missLifetime/time.Second))
	return c
}

func (c *routeCache) forget(l locator) { c.sightings.Remove(l) }

func (c *routeCache) forgetTenant(tenant string) {
	for _, l := range c.sightings.Keys() {
		if s, _ := c.sightings.Peek(l); s.location.GetTenant() == tenant {
			c.forget(l)
		}
	}
}

var (
	errNoTenant = errs.New(engine.ErrNotFound, "there is no such tenant")
	errPaused   = errs.New(engine.ErrUnavailable, "the tenant is between two clusters; 'coppice fleet ls' says why")
	tokenIDForm = regexp.MustCompile(`^[a-z2-7]{16}$`)
)

// RouteTenant finds the cluster that serves a tenant. It needs no directory, and it waits through a move's pause. Stale
// names a cluster that has just refused the tenant, if any has. It fails with ErrNotFound if there is no such tenant,
// and with ErrUnavailable if the tenant may be on a cluster that does not answer.
func (f *Fleet) RouteTenant(ctx context.Context, name, stale string) (Route, error) {
	if StaysWithCluster(name) {
		return f.localRoute(name, nil), nil
	}
	route, err := Route{}, errNoTenant
	if engine.CheckName(name) == nil {
		route, err = f.route(ctx, locator{tenant: name}, stale)
	}
	if errors.Is(err, errNoTenant) {
		return Route{}, errs.New(errNoTenant, "there is no tenant %.80q", name)
	}
	return route, err
}

// RouteToken is RouteTenant for the tenant of a token, which may be a secret, an S3 access key or an id. It checks no
// secret, and sends none. It fails with ErrBadToken if no cluster knows the token.
func (f *Fleet) RouteToken(ctx context.Context, token, stale string) (Route, error) {
	id := engine.TokenID(strings.TrimSpace(token))
	if !tokenIDForm.MatchString(id) {
		return Route{}, engine.ErrBadToken
	}
	route, err := f.route(ctx, locator{tokenID: id}, stale)
	if errors.Is(err, errNoTenant) {
		return Route{}, engine.ErrBadToken
	}
	return route, err
}

func (f *Fleet) localRoute(tenant string, regions []string) Route {
	self, _ := f.Self()
	return Route{Tenant: tenant, Cluster: self, Local: true, Regions: regions}
}

func (f *Fleet) route(ctx context.Context, l locator, stale string) (Route, error) {
	for deadline := time.Now().Add(pauseTimeout); time.Now().Before(deadline); {
		if here := f.lookHere(l); here.GetHere() {
			return f.localRoute(here.GetTenant(), here.GetRegions()), nil
		}
		s, cached := f.routes.sightings.Get(l)
		m := f.routingView().Member(s.member)
		if !cached || m == nil || m.GetName() == stale || time.Now().After(s.expires) {
			var err error
			if s, err = f.searchOnce(ctx, l); errors.Is(err, errPaused) {
				continue
			} else if err != nil {
				return Route{}, err
			}
		}
		if m := f.routingView().Member(s.member); m != nil && s.member != f.membership.Load().GetSelf() {
			return Route{Tenant: s.location.GetTenant(), Cluster: clusterOf(m), Regions: s.location.GetRegions()}, nil
		}
		f.routes.forget(l) // The tenant has just arrived here, or its cluster has just left.
	}
	return Route{}, errPaused
}

// searchOnce shares one search among the requests that need it. A request accepts a failure only from a search that
// began after it did, since the tenant may have been made, or its cluster have come back, just before the request.
func (f *Fleet) searchOnce(ctx context.Context, l locator) (sighting, error) {
	type outcome struct {
		sighting
		number uint64
	}
	for begunBefore := f.routes.searchesBegun.Load(); ; {
		if expires, _ := f.routes.misses.Get(l); time.Now().Before(expires) {
			return sighting{}, errNoTenant
		}
		done := f.routes.searching.DoChan(l.tenant+"/"+l.tokenID, func() (any, error) {
			number := f.routes.searchesBegun.Add(1)
			s, err := f.searchAndRemember(l)
			return outcome{s, number}, err
		})
		select {
		case result := <-done:
			if f.ctx.Err() != nil {
				return sighting{}, errs.New(engine.ErrUnavailable, "this node has stopped serving its cluster")
			}
			if found := result.Val.(outcome); result.Err == nil || found.number > begunBefore {
				return found.sighting, result.Err
			}
		case <-ctx.Done():
			return sighting{}, ctx.Err()
		}
	}
}

func (f *Fleet) searchAndRemember(l locator) (sighting, error) {
	s, err := f.search(f.ctx, l)
	if err == nil {
		f.routes.sightings.Add(l, s)
	} else if errors.Is(err, errNoTenant) {
		f.routes.forget(l)
		if l.tokenID != "" && f.routingView() != nil {
			f.routes.misses.Add(l, time.Now().Add(missLifetime))
		}
	}
	return s, err
}

// search asks the members where a tenant is. It fails with errPaused if the tenant is sealed, and is not served yet
// after a short wait.
func (f *Fleet) search(ctx context.Context, l locator) (sighting, error) {
	if err := f.awaitLoaded(ctx); err != nil {
		return sighting{}, err
	}
	if f.routingView() == nil {
		return sighting{}, errNoTenant
	}
	if _, known := f.routes.sightings.Peek(l); !known && l.tokenID != "" && f.lookHere(l).GetTenant() == "" {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if f.routes.searches.Wait(ctx) != nil {
			return sighting{}, errs.New(engine.ErrUnavailable, "too many unknown tokens are being tried; try again")
		}
	}
	// One round can miss a tenant, by asking its destination just before it arrives and its source just after it has
	// gone. It can also reveal a member that this cluster had not heard of.
	s, err := f.askWhere(ctx, l)
	if errors.Is(err, errNoTenant) {
		s, err = f.askWhere(ctx, l)
	}
	if err != nil || s.location.GetHere() {
		return s, err
	}
	if to := f.routingView().MemberNamed(s.location.GetMovedTo()); to != nil {
		call := &message.Locate{Tenant: l.tenant, TokenId: l.tokenID, Wait: true}
		for r := range askEach[*message.Location](ctx, f, []*message.Member{to}, call) {
			if r.answer.GetHere() {
				return sightingIn(r), nil
			}
		}
	}
	_ = backoff.Sleep(ctx, 100*time.Millisecond) // The destination may be down, and refuse at once.
	return sighting{}, errPaused
}

// askWhere returns the first answer of a member that serves a tenant or has sealed it.
func (f *Fleet) askWhere(ctx context.Context, l locator) (sighting, error) {
	if here := f.lookHere(l); here.GetMovedTo() != "" {
		return sighting{location: here}, nil
	}
	members, err := f.routingView().Serving(), errNoTenant
	for r := range askEach[*message.Location](ctx, f, members, &message.Locate{Tenant: l.tenant, TokenId: l.tokenID}) {
		if r.answer.GetHere() || r.answer.GetMovedTo() != "" {
			return sightingIn(r), nil
		}
		if r.err != nil {
			err = errs.New(engine.ErrUnavailable, "no cluster that answers has the tenant, and %v", r.err)
		}
	}
	return sighting{}, err
}

func sightingIn(r reply[*message.Location]) sighting {
	return sighting{member: r.from.GetId(), location: r.answer, expires: time.Now().Add(routeLifetime)}
}

func (f *Fleet) lookHere(l locator) *message.Location {
	var where engine.Whereabouts
	if l.tokenID != "" {
		where = f.engine.WhereIsToken(l.tokenID)
	} else {
		where = f.engine.WhereIsTenant(l.tenant)
	}
	return &message.Location{Tenant: where.Tenant, Here: where.Here, MovedTo: where.MovedTo, Regions: where.Regions}
}

// locate answers another member's search.
func (f *Fleet) locate(ctx context.Context, call *message.Locate) *message.Location {
	ctx, cancel := context.WithTimeout(ctx, quickTimeout/3)
	defer cancel()
	delays := backoff.Backoff{First: time.Millisecond, Max: 16 * time.Millisecond}
	for {
		here := f.lookHere(locator{call.GetTenant(), call.GetTokenId()})
		if here.GetHere() || !call.GetWait() || delays.Wait(ctx) != nil {
			return here
		}
	}
}
