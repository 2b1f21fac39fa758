package client

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/socket"
)

// In a fleet, a node that forwards or redirects a call says which cluster serves the client's tenant. The client then
// calls that cluster directly, and goes back to the servers that it was given whenever that fails.

const (
	// routeWait is how long calls wait to hear whether a new route works. They are forwarded after that, until it does.
	routeWait = 250 * time.Millisecond
	// unusableFor is how long a route that could not be reached is ignored.
	unusableFor = 30 * time.Second
	// freshFor is how long after an answer a route is trusted with a stream, which cannot be sent twice.
	freshFor = time.Second
	// maxHops is how many redirects and stale routes one call goes through.
	maxHops = 6
)

// route is a cluster that a response has named.
type route struct {
	*caller
	header  string
	learnt  time.Time
	checked chan struct{} // closed once it is known whether the cluster can be reached
	usable  atomic.Bool
}

// learn takes the route in a response's header, if there is one, and starts to check that it can be reached. It
// returns the route, or nil if it has no URL that is safe for the token.
func (c *caller) learn(header string) *route {
	if header == "" || c.opts.Server == "" {
		return nil
	}
	known := c.route.Load()
	if known != nil && known.header == header && time.Since(known.learnt) < unusableFor {
		return known
	}
	opts := c.opts
	opts.Server = strings.Join(slices.DeleteFunc(strings.Split(header, ","), c.isUnsafe), ",")
	if opts.Server == "" {
		return nil
	}
	direct, err := newCaller(opts, true)
	if err != nil {
		return nil
	}
	next := &route{caller: direct, header: header, learnt: time.Now(), checked: make(chan struct{})}
	if !c.route.CompareAndSwap(known, next) {
		return c.route.Load()
	}
	if known != nil {
		known.close()
	}
	go next.check()
	return next
}

// isUnsafe reports whether a URL would protect the token less than the given servers do. TLS itself checks that the
// client's CA vouches for a host.
func (c *caller) isUnsafe(text string) bool {
	urls, err := Options{Server: text, Insecure: c.opts.Insecure}.serverURLs()
	if err != nil || len(urls) != 1 {
		return true
	}
	u, given := urls[0], c.servers[0]
	return u.Scheme == "http" && given.Scheme == "https" ||
		socket.IsLoopback(u.Hostname()) && !socket.IsLoopback(given.Hostname())
}

// check connects to the route's nodes without the token. A fleet's own URLs may be closed to its clients.
func (r *route) check() {
	defer close(r.checked)
	ctx, cancel := context.WithTimeout(context.Background(), 2*shortTimeout)
	defer cancel()
	answers := make(chan error, len(r.servers))
	for _, server := range r.servers {
		go func() {
			probe, err := http.NewRequestWithContext(ctx, http.MethodGet, server.String()+"/healthz", nil)
			if err == nil {
				_, err = readWhole(r.transport.RoundTrip(probe))
			}
			answers <- err
		}()
	}
	for range r.servers {
		if <-answers == nil {
			r.usable.Store(true)
			return
		}
	}
}

// await reports whether the route is usable, once that is known or it has had some time since it was learnt.
func (r *route) await(ctx context.Context, patience time.Duration) bool {
	if r == nil {
		return false
	}
	if left := patience - time.Since(r.learnt); !r.usable.Load() && left > 0 {
		select {
		case <-r.checked:
		case <-time.After(left):
		case <-ctx.Done():
		}
	}
	return r.usable.Load()
}

// follow is learn for a redirect, after which there is no other way. It reports whether the route is usable.
func (c *caller) follow(ctx context.Context, header string) bool {
	if known := c.route.Load(); known != nil && !known.usable.Load() && time.Since(known.learnt) > routeWait {
		c.forget(known)
	}
	return c.learn(header).await(ctx, 2*shortTimeout)
}

// next returns the caller to try now: the route's if it is usable, and otherwise c.
func (c *caller) next(ctx context.Context) (*caller, *route) {
	if r := c.route.Load(); r.await(ctx, routeWait) {
		return r.caller, r
	}
	return c, nil
}

func (c *caller) forget(r *route) {
	if r != nil && c.route.CompareAndSwap(r, nil) {
		r.close()
	}
}

// sendRouted sends a request to the cluster that serves the client's tenant, or to a server that will forward it.
func (c *caller) sendRouted(r *http.Request) (*http.Response, error) {
	if c.opts.Server == "" || isForGivenServer(r) {
		return c.send(r)
	}
	if !isRepeatable(r) {
		return c.sendStream(r)
	}
	return c.sendRepeatable(r)
}

// isForGivenServer reports whether a request is about the server itself, whichever cluster has the tenant.
func isForGivenServer(r *http.Request) bool {
	return r.URL.Path == coppicev1.NodeServiceMountProcedure || r.URL.Path == coppicev1.NodeServiceUnmountProcedure
}

// sendRepeatable follows redirects, and falls back from a route that fails.
func (c *caller) sendRepeatable(r *http.Request) (*http.Response, error) {
	ctx, began := r.Context(), time.Now()
	for hops := 1; ; hops++ {
		to, learnt := c.next(ctx)
		response, err := to.send(r)
		if err == nil && response.StatusCode == http.StatusTemporaryRedirect {
			if err := c.followRedirect(ctx, response); err != nil || hops >= maxHops {
				return nil, cmp.Or(err, errRedirects)
			}
			continue
		}
		isStale := err == nil && isStranger(response)
		if learnt == nil || ctx.Err() != nil || err == nil && !isStale && !leaderless(response) {
			if err == nil {
				to.answered.Store(new(time.Now()))
				c.learn(response.Header.Get(coppicev1.RouteHeader))
			}
			return response, err
		}
		c.forget(learnt)
		_, unreached := errors.AsType[DialError](err)
		hadNoEffect := isStale || unreached || untrusted(err)
		if hops >= maxHops || !hadNoEffect && isSandboxCall(r) { // A sandbox's calls have no receipts.
			return response, err
		}
		if err == nil {
			_ = response.Body.Close()
		}
		if !hadNoEffect {
			rpc.SetRequestAge(r.Header, began)
		}
	}
}

// isStranger reports whether a response says that its server does not know the token, or the tenant.
func isStranger(r *http.Response) bool {
	return r.StatusCode == http.StatusUnauthorized || r.Header.Get("WWW-Authenticate") != ""
}

var errRedirects error = connect.NewError(connect.CodeUnavailable,
	errors.New("the fleet's nodes keep redirecting the call"))

// followRedirect returns the refusal in a redirect that cannot be followed.
func (c *caller) followRedirect(ctx context.Context, response *http.Response) error {
	defer response.Body.Close()
	refusal := refusalIn(response)
	if c.follow(ctx, response.Header.Get(coppicev1.RouteHeader)) {
		return nil
	}
	return refusal
}

// sendStream sends a request that cannot be sent twice. Unless the way is known to be open, another call goes first,
// so no data goes to a node that would redirect it.
func (c *caller) sendStream(r *http.Request) (*http.Response, error) {
	to, learnt := c.next(r.Context())
	answered := to.answered.Load()
	if answered == nil || learnt != nil && time.Since(*answered) > freshFor {
		response, err := c.sendRepeatable(newProbe(r.Context()))
		if err != nil {
			return nil, errors.Join(err, r.Body.Close())
		}
		_ = response.Body.Close() // If the server refused the probe, it refuses the stream too.
		to, learnt = c.next(r.Context())
	}
	response, err := to.send(r)
	switch {
	case err != nil && learnt != nil:
		c.forget(learnt)
	case err == nil && response.StatusCode == http.StatusTemporaryRedirect:
		moved := connect.NewError(connect.CodeUnavailable, errors.New("the tenant has just moved; try again"))
		return nil, cmp.Or(c.followRedirect(r.Context(), response), error(moved))
	case err == nil:
		c.learn(response.Header.Get(coppicev1.RouteHeader))
	}
	return response, err
}

func isSandboxCall(r *http.Request) bool {
	return strings.HasPrefix(r.URL.Path, "/"+coppicev1.SandboxServiceName+"/")
}

// upgradeRouted is sendRouted for a connection that is upgraded. It gives up a forwarded one for a direct one.
func (c *caller) upgradeRouted(ctx context.Context, upgrade func(*caller) upgradeResult) upgradeResult {
	var forwarded upgradeResult // kept until a direct connection has been made
	for hops := 1; ; hops++ {
		to, learnt := c.next(ctx)
		u := upgrade(to)
		switch {
		case u.err == nil && forwarded.conn != nil:
			_ = forwarded.conn.Close() // The connection was never used.
			return u
		case u.err == nil:
			next := c.learn(u.route)
			if next == learnt || !next.await(ctx, routeWait) {
				return u
			}
			forwarded = u
		case forwarded.conn != nil:
			c.forget(learnt)
			return forwarded
		case hops >= maxHops:
			return u
		case u.route != "" && c.follow(ctx, u.route):
		case learnt != nil:
			c.forget(learnt)
		default:
			return u
		}
	}
}
