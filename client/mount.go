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
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/backoff"
)

// leaderTime is how long a connection that is forwarded waits to see if the leader takes one itself.
const leaderTime = 20 * time.Millisecond

// upgraded is the outcome of asking one server.
type upgraded struct {
	conn      net.Conn
	forwarded bool
	err       error
}

// DialMount returns a connection that speaks the protocol of remote mounts. Given several servers it asks
// them all at once, so that one which is silent costs no time.
func (c *Client) DialMount(ctx context.Context) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, failoverTime)
	defer cancel()
	outcomes := make(chan upgraded)
	for _, server := range c.caller.servers {
		go func() { outcomes <- c.caller.keepAsking(ctx, server) }()
	}
	var best upgraded
	for range c.caller.servers {
		next := <-outcomes
		if next.rank() > best.rank() {
			best, next = next, best
		}
		if next.conn != nil {
			_ = next.conn.Close() // it was never used
		}
		if best.forwarded {
			time.AfterFunc(leaderTime, cancel)
		} else if best.conn != nil || refused(best.err) {
			cancel()
		}
	}
	return best.conn, best.err
}

// rank prefers the leader, then a forwarder, then the failure that says most.
func (u upgraded) rank() int {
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

func (c *caller) keepAsking(ctx context.Context, server *url.URL) upgraded {
	var last upgraded
	delays := backoff.Backoff{First: firstDelay, Max: longestDelay / 2}
	for {
		u := c.upgrade(ctx, server)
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

func (c *caller) upgrade(ctx context.Context, server *url.URL) upgraded {
	port := cmp.Or(server.Port(), map[string]string{"http": "80", "https": "443"}[server.Scheme])
	raw, err := c.dial(ctx, "tcp", net.JoinHostPort(server.Hostname(), port))
	if err != nil {
		return upgraded{err: err}
	}
	conn := raw
	if server.Scheme == "https" {
		config := c.tls.Clone()
		config.ServerName = server.Hostname()
		conn = tls.Client(raw, config)
	}
	stop := context.AfterFunc(ctx, func() { _ = raw.Close() })
	in := bufio.NewReader(conn)
	response, err := c.askToUpgrade(ctx, server, conn, in)
	if !stop() && !connect.IsWireError(err) {
		err = DialError{fmt.Errorf("%s did not answer: %w", server, ctx.Err())}
	}
	if err != nil {
		_ = raw.Close()
		return upgraded{err: err}
	}
	return upgraded{conn: mountConn{conn, raw, in}, forwarded: forwarded(response)}
}

func (c *caller) askToUpgrade(
	ctx context.Context, server *url.URL, out io.Writer, in *bufio.Reader,
) (response *http.Response, err error) {
	r := &http.Request{
		Method: http.MethodGet, URL: &url.URL{Path: coppicev1.MountPath},
		Header: http.Header{"Connection": {"Upgrade"}, "Upgrade": {coppicev1.MountProtocol}},
	}
	r = c.addressTo(server, r.WithContext(ctx))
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
	const maxRefusal = 4 << 10
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxRefusal)) // the status is enough
	var said struct {
		Code    connect.Code
		Message string
	}
	if json.Unmarshal(body, &said) != nil || said.Code == 0 {
		return nil, connect.NewError(connect.CodeUnavailable, fmt.Errorf("%s: %.200s", response.Status, strings.TrimSpace(string(body))))
	}
	return nil, connect.NewWireError(said.Code, errors.New(said.Message))
}

// mountConn reads on from where the answer to the upgrade ended.
type mountConn struct {
	net.Conn
	raw net.Conn
	in  *bufio.Reader
}

func (c mountConn) Read(p []byte) (int, error) { return c.in.Read(p) }

// Close does without TLS's farewell, which would wait for a server that has fallen silent.
func (c mountConn) Close() error { return c.raw.Close() }
