package client

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// PushTo calls Push and returns its result. Progress may be nil.
func (c *Client) PushTo(
	ctx context.Context, request *coppicev1.PushRequest, progress func(*coppicev1.PushProgress),
) (*coppicev1.PushResult, error) {
	stream, err := c.Push(ctx, request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = stream.Close() }()
	for stream.Receive() {
		if result := stream.Msg().GetResult(); result != nil {
			return result, nil
		}
		if progress != nil {
			progress(stream.Msg().GetProgress())
		}
	}
	if err := stream.Err(); err != nil {
		return nil, err
	}
	return nil, connect.NewError(connect.CodeUnavailable, errors.New("the push ended with no result"))
}

// DialPush returns a connection on which the server receives a push, for engine.Access.Push. It asks each of the
// servers once. The error has the code "unimplemented" if the server is too old, or is not Coppice.
func (c *Client) DialPush(ctx context.Context) (net.Conn, error) {
	return c.dialAny(ctx, func(to *caller, server *url.URL) upgradeResult { return to.upgradeForPush(ctx, server) })
}

func (c *caller) upgradeForPush(ctx context.Context, server *url.URL) upgradeResult {
	ctx, cancel := context.WithTimeout(ctx, longTimeout)
	defer cancel()
	u := c.upgrade(ctx, server, coppicev1.PushPath, coppicev1.PushProtocol)
	answer, isForeign := errors.AsType[statusError](u.err)
	if !isForeign || answer.status >= http.StatusInternalServerError { // A proxy answers so for a server that is down.
		return u
	}
	reason := fmt.Errorf("%s answers with HTTP status %d, and not as Coppice does; check its port, whether it "+
		"uses TLS, and that any proxy passes upgrades on", server, answer.status)
	if answer.status == http.StatusNotFound && c.isCoppice(ctx, server) {
		reason = fmt.Errorf("%s runs an earlier release of Coppice, which cannot receive a push; upgrade it", server)
	}
	return upgradeResult{err: connect.NewWireError(connect.CodeUnimplemented, reason)}
}

// isCoppice asks for an upgrade that every release refuses with one of the API's errors.
func (c *caller) isCoppice(ctx context.Context, server *url.URL) bool {
	u := c.upgrade(ctx, server, coppicev1.MountPath, coppicev1.PushProtocol)
	if u.conn != nil {
		_ = u.conn.Close() // The connection was never used.
	}
	return connect.IsWireError(u.err)
}
