package client

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/relay"
)

// leaderWait is how long DialMount holds a forwarded connection while it waits for a direct one to the leader.
const leaderWait = 20 * time.Millisecond

// maxUpgradeResponse bounds the headers of the answer to an upgrade, in bytes.
const maxUpgradeResponse = 64 << 10

// upgradeResult is the outcome of asking one server to upgrade a connection.
type upgradeResult struct {
	conn      net.Conn
	forwarded bool
	route     string // the response's RouteHeader
	err       error
}

// DialMount returns a connection that speaks the protocol of remote mounts. Given several servers it asks
// them all at once, so that one which is silent costs no time.
func (c *Client) DialMount(ctx context.Context) (net.Conn, error) {
	u := c.caller.upgradeRouted(ctx, func(to *caller) upgradeResult { return to.dialMount(ctx) })
	return u.conn, u.err
}

func (c *caller) dialMount(ctx context.Context) upgradeResult {
	timeout := failoverTimeout
	if c.isLearnt { // A session's attempt to reconnect must have time left for the given servers.
		timeout = shortTimeout / 2
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	outcomes := make(chan upgradeResult)
	for _, server := range c.servers {
		go func() { outcomes <- c.upgradeWithRetries(ctx, server) }()
	}
	var best upgradeResult
	for range c.servers {
		next := <-outcomes
		if next.rank() > best.rank() {
			best, next = next, best
		}
		if next.conn != nil {
			_ = next.conn.Close() // The connection was never used.
		}
		if best.forwarded {
			time.AfterFunc(leaderWait, cancel)
		} else if best.conn != nil || refused(best.err) {
			cancel()
		}
	}
	return best
}

// dialAny asks each server in turn to upgrade a connection, since only some may take it.
func (c *Client) dialAny(ctx context.Context, upgrade func(*caller, *url.URL) upgradeResult) (net.Conn, error) {
	u := c.caller.upgradeRouted(ctx, func(to *caller) (best upgradeResult) {
		for _, server := range to.servers {
			next := upgrade(to, server)
			if next.err == nil {
				return next
			}
			if next.rank() > best.rank() {
				best = next
			}
		}
		return best
	})
	return u.conn, u.err
}

// rank orders outcomes. The leader is best, then a node that forwards, then the most informative failure.
func (u upgradeResult) rank() int {
	switch {
	case u.conn != nil && !u.forwarded:
		return 5
	case u.conn != nil:
		return 4
	case refused(u.err):
		return 3
	case connect.IsWireError(u.err) || untrusted(u.err):
		return 2
	case u.err != nil:
		return 1
	}
	return 0
}

func refused(err error) bool {
	return connect.IsWireError(err) && connect.CodeOf(err) != connect.CodeUnavailable
}

func (c *caller) upgradeWithRetries(ctx context.Context, server *url.URL) upgradeResult {
	var last upgradeResult
	delays := backoff.Backoff{First: firstDelay, Max: longestDelay / 2}
	for {
		u := c.upgrade(ctx, server, coppicev1.MountPath, coppicev1.MountProtocol)
		if u.err == nil || len(c.servers) == 1 || refused(u.err) || untrusted(u.err) {
			return u
		}
		if ctx.Err() == nil || last.err == nil {
			last = u
		}
		if err := delays.Wait(ctx); err != nil {
			return last
		}
	}
}

func (c *caller) upgrade(ctx context.Context, server *url.URL, path, protocol string) upgradeResult {
	port := cmp.Or(server.Port(), map[string]string{"http": "80", "https": "443"}[server.Scheme])
	raw, err := c.dial(ctx, "tcp", net.JoinHostPort(server.Hostname(), port))
	if err != nil {
		return upgradeResult{err: err}
	}
	conn := raw
	if server.Scheme == "https" {
		config := c.tls.Clone()
		config.ServerName = server.Hostname()
		conn = tls.Client(raw, config)
	}
	stop := context.AfterFunc(ctx, func() { _ = raw.Close() })
	limited := &io.LimitedReader{R: conn, N: maxUpgradeResponse}
	in := bufio.NewReader(limited)
	request := &http.Request{
		Method: http.MethodGet, URL: &url.URL{Path: path},
		Header: http.Header{"Connection": {"Upgrade"}, "Upgrade": {protocol}},
	}
	response, err := askToUpgrade(c.addressTo(server, request.WithContext(ctx)), conn, in)
	if !stop() && !connect.IsWireError(err) {
		err = DialError{fmt.Errorf("%s did not answer: %w", server, ctx.Err())}
	}
	var route string
	if response != nil {
		route = response.Header.Get(coppicev1.RouteHeader)
	}
	if err != nil {
		_ = raw.Close()
		return upgradeResult{route: route, err: err}
	}
	limited.N = math.MaxInt64
	return upgradeResult{conn: upgradedConn{conn, raw, in}, forwarded: forwarded(response), route: route}
}

func askToUpgrade(r *http.Request, out io.Writer, in *bufio.Reader) (response *http.Response, err error) {
	err = r.Write(out)
	if err == nil {
		response, err = http.ReadResponse(in, r)
	}
	if err != nil {
		return nil, connect.NewError(connect.CodeUnavailable, err)
	}
	if response.StatusCode == http.StatusSwitchingProtocols {
		return response, nil
	}
	return response, refusalIn(response)
}

// refusalIn returns the error in a response's body.
func refusalIn(response *http.Response) error {
	const maxRefusal = 4 << 10
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxRefusal)) // Without the body, the status is still reported.
	var refusal struct {
		Code    connect.Code
		Message string
	}
	if json.Unmarshal(body, &refusal) != nil || refusal.Code == 0 {
		return connect.NewError(connect.CodeUnavailable, statusError{response.StatusCode, string(body)})
	}
	return connect.NewWireError(refusal.Code, errors.New(refusal.Message))
}

// statusError is an HTTP response that holds none of the API's errors.
type statusError struct {
	status int
	body   string
}

func (e statusError) Error() string {
	return fmt.Sprintf("%d %s: %.200s", e.status, http.StatusText(e.status), strings.TrimSpace(e.body))
}

// upgradedConn is an upgraded connection. It reads through the buffer that read the upgrade's response.
type upgradedConn struct {
	net.Conn
	raw net.Conn
	in  *bufio.Reader
}

func (c upgradedConn) Read(p []byte) (int, error) { return c.in.Read(p) }

// Close skips TLS's close_notify, which would wait for a server that has fallen silent.
func (c upgradedConn) Close() error { return c.raw.Close() }

// CloseWrite ends the data that the client sends.
func (c upgradedConn) CloseWrite() error { return relay.CloseWrite(c.Conn) }
