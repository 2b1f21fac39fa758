package client

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/socket"
)

const (
	// A server has longTimeout to accept a connection, or shortTimeout if there are others to try.
	longTimeout, shortTimeout = 15 * time.Second, 2 * time.Second
	// pingAfter is how long a single server may be silent before the client pings it.
	pingAfter = time.Minute
	// failoverTimeout is how long a call keeps trying when there are several servers.
	failoverTimeout = 30 * time.Second
	// The delay after each round of the servers doubles from the first of these to the second.
	firstDelay, longestDelay = 10 * time.Millisecond, 200 * time.Millisecond
)

// caller sends each request to a server that can answer it, with the client's credentials. The token goes nowhere else
// but to a route that one of those servers has named.
type caller struct {
	opts      Options
	servers   []*url.URL
	isLearnt  bool // the servers are a route's, so there are others to go back to
	tls       *tls.Config
	transport *http.Transport
	local     *http.Transport // uses HTTP/1.1, for small calls on the socket
	preferred atomic.Int64    // the server to try first
	answered  atomic.Pointer[time.Time]
	route     atomic.Pointer[route]
}

func newCaller(opts Options, isLearnt bool) (c *caller, err error) {
	// The socket needs no URL, so this one is a placeholder.
	c = &caller{opts: opts, servers: []*url.URL{{Scheme: "http", Host: "localhost"}}, isLearnt: isLearnt}
	if opts.Server != "" {
		if c.servers, err = opts.serverURLs(); err != nil {
			return nil, err
		}
		if c.tls, err = opts.tlsConfig(); err != nil {
			return nil, err
		}
	}
	// The transport uses HTTP/2, so that a server can refuse an import while the client is still sending.
	c.transport = &http.Transport{
		DialContext: c.dial, TLSClientConfig: c.tls.Clone(), TLSHandshakeTimeout: c.dialTimeout(),
		Protocols: new(http.Protocols), DisableCompression: true,
		HTTP2: &http.HTTP2Config{MaxReadFrameSize: 1 << 20, SendPingTimeout: pingAfter},
	}
	if c.hasAlternatives() {
		c.transport.HTTP2.SendPingTimeout, c.transport.HTTP2.PingTimeout = time.Second, shortTimeout
	}
	if isLearnt { // Nothing closes a connection that was in use when its route was forgotten.
		c.transport.IdleConnTimeout = time.Minute
	}
	c.transport.Protocols.SetHTTP2(true)
	c.transport.Protocols.SetUnencryptedHTTP2(true)
	c.local = &http.Transport{DialContext: c.dial, DisableCompression: true, IdleConnTimeout: time.Minute}
	return c, nil
}

func (c *caller) close() {
	c.transport.CloseIdleConnections()
	c.local.CloseIdleConnections()
}

func (c *caller) hasAlternatives() bool { return len(c.servers) > 1 || c.isLearnt }

func (c *caller) dialTimeout() time.Duration {
	if c.hasAlternatives() {
		return shortTimeout
	}
	return longTimeout
}

func (c *caller) dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	if c.opts.Server == "" {
		conn, err = socket.Dial(ctx, c.opts.DataDir, socket.Control)
	} else {
		conn, err = (&net.Dialer{Timeout: c.dialTimeout(), Control: c.checkAddress}).DialContext(ctx, network, address)
	}
	if err != nil {
		return nil, DialError{err}
	}
	return conn, nil
}

func (c *caller) checkAddress(_, address string, _ syscall.RawConn) error {
	if c.opts.CheckAddress == nil {
		return nil
	}
	resolved, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	return c.opts.CheckAddress(resolved.Addr())
}

// addressTo returns a copy of a request that is ready for one server.
func (c *caller) addressTo(server *url.URL, r *http.Request) *http.Request {
	r = r.Clone(r.Context())
	if r.GetBody != nil {
		r.Body, _ = r.GetBody() // The body is in memory.
	}
	r.URL, r.Host = &url.URL{Scheme: server.Scheme, Host: server.Host, Path: server.Path + r.URL.Path}, server.Host
	if c.opts.Token != "" {
		r.Header.Set("Authorization", "Bearer "+c.opts.Token)
	}
	if c.opts.Tenant != "" {
		r.Header.Set(coppicev1.TenantHeader, c.opts.Tenant)
	}
	if keys := tryKeys(r.Context()); keys != "" {
		r.Header.Set(coppicev1.TryHeader, keys)
	}
	return r
}

func (c *caller) send(r *http.Request) (*http.Response, error) {
	if c.opts.Server == "" && isSmall(r) {
		return c.callLocally(r)
	}
	if len(c.servers) == 1 {
		return c.transport.RoundTrip(c.addressTo(c.servers[0], r))
	}
	if isRepeatable(r) {
		response, _, err := c.tryServers(r, c.firstFor(r))
		return response, err
	}
	// A stream cannot be sent twice, so it goes to a server that has just answered something else.
	response, server, err := c.tryServers(newProbe(r.Context()), c.firstFor(r))
	if err != nil {
		return nil, errors.Join(err, r.Body.Close())
	}
	_ = response.Body.Close() // If the server refused the probe, it refuses the stream too.
	return c.transport.RoundTrip(c.addressTo(server, r))
}

func isRepeatable(r *http.Request) bool {
	return r.GetBody != nil || r.Body == nil || r.Body == http.NoBody
}

// newProbe returns a request that changes nothing, and that any token may make.
func newProbe(ctx context.Context) *http.Request {
	// The URL is constant, so this cannot fail.
	probe, _ := http.NewRequestWithContext(ctx, http.MethodPost, coppicev1.NodeServiceGetStatusProcedure,
		strings.NewReader("{}"))
	probe.Header.Set("Content-Type", "application/json")
	return probe
}

// firstFor returns the server to try first. A sandbox is on the node that started it, so on a route its calls go to the
// nodes in order, as they do when they are forwarded.
func (c *caller) firstFor(r *http.Request) int {
	if c.isLearnt && isSandboxCall(r) {
		return 0
	}
	return int(c.preferred.Load())
}

// tryServers tries each server in turn until one answers, or it is time to give up. A route gets one round.
func (c *caller) tryServers(r *http.Request, first int) (*http.Response, *url.URL, error) {
	began := time.Now()
	delays := backoff.Backoff{First: firstDelay, Max: longestDelay}
	var lastFailure error   // the error of the last attempt that may have taken effect
	var firstSent time.Time // when the first such attempt began
	for tries := 0; ; tries++ {
		i, sent := (first+tries)%len(c.servers), time.Now()
		response, err := c.try(c.servers[i], r, firstSent)
		timedOut := time.Since(began) > failoverTimeout || c.isLearnt && tries+1 == len(c.servers)
		if err == nil && (timedOut || !leaderless(response)) {
			c.prefer(i, response)
			return response, c.servers[i], nil
		}
		if err == nil {
			_ = response.Body.Close()
			err = fmt.Errorf("%s has no leader", c.servers[i])
		}
		if _, unreached := errors.AsType[DialError](err); !unreached {
			lastFailure, firstSent = err, cmp.Or(firstSent, sent)
		}
		if untrusted(err) || r.Context().Err() != nil || timedOut && lastFailure == nil {
			return nil, nil, err
		}
		if timedOut {
			return nil, nil, fmt.Errorf("no server could answer for %v, and the request may or may not have taken "+
				"effect: %w", time.Since(began).Round(time.Second), lastFailure)
		}
		if (tries+1)%len(c.servers) == 0 {
			_ = delays.Wait(r.Context()) // The next attempt reports a context that has ended.
		}
	}
}

// try sends a request to one server. Unless the response is a stream, try reads all of it, so that a response which is
// cut short counts as a failure and is retried.
func (c *caller) try(server *url.URL, r *http.Request, firstSent time.Time) (*http.Response, error) {
	r = c.addressTo(server, r)
	if !firstSent.IsZero() {
		earlier, _ := rpc.RequestAge(r.Header) // This is the time that it has spent on other routes.
		rpc.SetRequestAge(r.Header, firstSent.Add(-earlier))
	}
	if isStream(r) {
		return c.transport.RoundTrip(r)
	}
	return readWhole(c.transport.RoundTrip(r))
}

func readWhole(response *http.Response, err error) (*http.Response, error) {
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	whole := *response
	whole.Body = io.NopCloser(strings.NewReader(string(body)))
	return &whole, err
}

// prefer chooses the server to try first next time. It moves on from a server that forwards, so that the client finds
// the leader within a few calls.
func (c *caller) prefer(i int, response *http.Response) {
	if forwarded(response) {
		i++
	}
	c.preferred.Store(int64(i % len(c.servers)))
}

func isStream(r *http.Request) bool {
	return strings.HasPrefix(r.Header.Get("Content-Type"), "application/connect+")
}

func forwarded(r *http.Response) bool { return r.Header.Get(coppicev1.ForwardedHeader) != "" }

func leaderless(r *http.Response) bool {
	return r.StatusCode == http.StatusBadGateway ||
		r.StatusCode == http.StatusServiceUnavailable && r.Header.Get(coppicev1.FinalHeader) == ""
}

func untrusted(err error) bool {
	_, is := errors.AsType[*tls.CertificateVerificationError](err)
	return is
}
