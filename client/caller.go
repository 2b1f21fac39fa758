package client

import (
	"cmp"
	"context"
	"crypto/rand"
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

// caller sends each request to a server that can answer it, with the client's credentials. It follows no redirect, so
// the token goes nowhere else.
type caller struct {
	opts      Options
	servers   []*url.URL
	tls       *tls.Config
	transport *http.Transport
	local     *http.Transport // uses HTTP/1.1, for small calls on the socket
	preferred atomic.Int64    // the server to try first
}

func (c *caller) dialTimeout() time.Duration {
	if len(c.servers) > 1 {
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
	if r.Header.Get(coppicev1.RequestIDHeader) == "" {
		r.Header.Set(coppicev1.RequestIDHeader, rand.Text())
	}
	if c.opts.Server == "" && isSmall(r) {
		return c.callLocally(r)
	}
	if len(c.servers) == 1 {
		return c.transport.RoundTrip(c.addressTo(c.servers[0], r))
	}
	if r.GetBody != nil || r.Body == nil || r.Body == http.NoBody {
		response, _, err := c.tryServers(r)
		return response, err
	}
	// A stream cannot be sent twice, so it goes to a server that has just answered something else.
	probe, err := http.NewRequestWithContext(r.Context(), http.MethodPost, coppicev1.NodeServiceGetStatusProcedure,
		strings.NewReader("{}"))
	if err != nil {
		return nil, err
	}
	probe.Header.Set("Content-Type", "application/json")
	response, server, err := c.tryServers(probe)
	if err != nil {
		return nil, errors.Join(err, r.Body.Close())
	}
	_ = response.Body.Close() // If the server refused the probe, it refuses the stream too.
	return c.transport.RoundTrip(c.addressTo(server, r))
}

// tryServers tries each server in turn until one answers, or it is time to give up.
func (c *caller) tryServers(r *http.Request) (*http.Response, *url.URL, error) {
	first, began := int(c.preferred.Load()), time.Now()
	delays := backoff.Backoff{First: firstDelay, Max: longestDelay}
	var lastFailure error   // the error of the last attempt that may have taken effect
	var firstSent time.Time // when the first such attempt began
	for tries := 0; ; tries++ {
		i, sent := (first+tries)%len(c.servers), time.Now()
		response, err := c.try(c.servers[i], r, firstSent)
		timedOut := time.Since(began) > failoverTimeout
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
				"effect: %w", failoverTimeout, lastFailure)
		}
		if (tries+1)%len(c.servers) == 0 {
			_ = delays.Wait(r.Context()) // The next attempt reports a context that has ended.
		}
	}
}

// try sends a request to one server. Unless the response is a stream, try reads all of it, so that a response which is
// cut short counts as a failure and is retried.
func (c *caller) try(server *url.URL, r *http.Request, firstSent time.Time) (_ *http.Response, err error) {
	r = c.addressTo(server, r)
	if !firstSent.IsZero() {
		rpc.SetRequestAge(r.Header, firstSent)
	}
	if r.GetBody != nil {
		if r.Body, err = r.GetBody(); err != nil {
			return nil, err
		}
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
