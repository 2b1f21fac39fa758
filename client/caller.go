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
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/socket"
)

const (
	// A server has longPatience to take a connection, or shortPatience if there are others to try.
	longPatience, shortPatience = 15 * time.Second, 2 * time.Second
	// pingAfter is how long a lone server may be silent before it is asked whether it is there.
	pingAfter = time.Minute
	// failoverTime is how long a call goes round several servers.
	failoverTime = 30 * time.Second
	// The delay after each round of the servers doubles from the first of these to the second.
	firstDelay, longestDelay = 10 * time.Millisecond, 200 * time.Millisecond
)

// caller sends each request to a server that can answer it, and says who is calling. It follows no
// redirect, so the token goes nowhere else.
type caller struct {
	opts      Options
	servers   []*url.URL
	tls       *tls.Config
	transport *http.Transport
	local     *http.Transport // HTTP/1.1
	preferred atomic.Int64    // the server to try first
}

func (c *caller) dialPatience() time.Duration {
	if len(c.servers) > 1 {
		return shortPatience
	}
	return longPatience
}

func (c *caller) dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	if c.opts.Server == "" {
		conn, err = socket.Dial(ctx, c.opts.DataDir, socket.Control)
	} else {
		conn, err = (&net.Dialer{Timeout: c.dialPatience()}).DialContext(ctx, network, address)
	}
	if err != nil {
		return nil, DialError{err}
	}
	return conn, nil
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
		response, _, err := c.goRound(r)
		return response, err
	}
	// A stream cannot be sent twice, so it goes to a server that has just answered something else.
	probe, err := http.NewRequestWithContext(r.Context(), http.MethodPost, coppicev1.NodeServiceGetStatusProcedure, strings.NewReader("{}"))
	if err != nil {
		return nil, err
	}
	probe.Header.Set("Content-Type", "application/json")
	response, server, err := c.goRound(probe)
	if err != nil {
		return nil, errors.Join(err, r.Body.Close())
	}
	_ = response.Body.Close() // the stream gets any refusal too
	return c.transport.RoundTrip(c.addressTo(server, r))
}

// goRound tries each server in turn until one answers, or it is time to give up.
func (c *caller) goRound(r *http.Request) (*http.Response, *url.URL, error) {
	first, began := int(c.preferred.Load()), time.Now()
	delays := backoff.Backoff{First: firstDelay, Max: longestDelay}
	var reached error       // the last failure of a try that may have taken effect
	var firstSent time.Time // when the first of those began
	for tries := 0; ; tries++ {
		i, sent := (first+tries)%len(c.servers), time.Now()
		response, err := c.try(c.servers[i], r, firstSent)
		late := time.Since(began) > failoverTime
		if err == nil && (late || !leaderless(response)) {
			c.prefer(i, response)
			return response, c.servers[i], nil
		}
		if err == nil {
			_ = response.Body.Close()
			err = fmt.Errorf("%s has no leader", c.servers[i])
		}
		if _, unreached := errors.AsType[DialError](err); !unreached {
			reached, firstSent = err, cmp.Or(firstSent, sent)
		}
		if untrusted(err) || r.Context().Err() != nil || late && reached == nil {
			return nil, nil, err
		}
		if late {
			return nil, nil, fmt.Errorf("no server could answer for %v, and the request may or may not have taken effect: %w", failoverTime, reached)
		}
		if (tries+1)%len(c.servers) == 0 {
			_ = delays.Wait(r.Context()) // The next attempt reports a context that has ended.
		}
	}
}

// try reads the whole of an answer that is not a stream, so that one which is cut short is tried again.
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

// prefer moves on from a server that forwards, so that within a few calls the client has found the leader.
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
	return r.StatusCode == http.StatusBadGateway || r.StatusCode == http.StatusServiceUnavailable && r.Header.Get(coppicev1.FinalHeader) == ""
}

func untrusted(err error) bool {
	_, is := errors.AsType[*tls.CertificateVerificationError](err)
	return is
}
