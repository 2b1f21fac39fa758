package sandbox

import (
	"context"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/relay"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// servePort joins a request's connection to a TCP port in a guest.
func (h *Host) servePort(w http.ResponseWriter, r *http.Request) {
	// A failed write means that the client has gone.
	refuse := func(err error) { _ = connect.NewErrorWriter().Write(w, r, withCode(err)) }
	port, err := strconv.ParseUint(r.PathValue("port"), 10, 16)
	if err != nil || port == 0 {
		refuse(invalid("a port is a number from 1 to 65535"))
		return
	}
	if r.Header.Get("Upgrade") != coppicev1.PortProtocol || r.ProtoMajor != 1 {
		refuse(invalid("a connection to a port upgrades HTTP/1.1 to %s", coppicev1.PortProtocol))
		return
	}
	call, err := h.enterGuest(r.Context(), r.PathValue("name"))
	if err != nil {
		refuse(err)
		return
	}
	server, err := call.connectTo(uint16(port))
	if err != nil {
		refuse(err)
		return
	}
	defer server.Close()
	client, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		refuse(err)
		return
	}
	defer client.Close()
	defer context.AfterFunc(call.ctx, func() { relay.Reset(client) })()
	const agreed = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: " +
		coppicev1.PortProtocol + "\r\n\r\n"
	_, err = io.WriteString(client, agreed)
	if err == nil && client.SetDeadline(time.Time{}) == nil && buffered.Reader.Buffered() == 0 {
		relay.Both(client, server)
	}
}

// portConn is a connection to a port in a guest. Closing it ends its call.
type portConn struct {
	*net.TCPConn
	call *guestCall
}

func (c portConn) Close() error {
	defer c.call.end()
	return c.TCPConn.Close()
}

// connectTo turns a call into a connection to a port, or else ends the call.
func (c *guestCall) connectTo(port uint16) (net.Conn, error) {
	err := c.send(guest.Request{Port: port})
	if err == nil {
		_, err = awaitStart(c.ctx, c.Conn)
	}
	if err != nil {
		c.end()
		return nil, err
	}
	return portConn{c.Conn.Conn.(*net.TCPConn), c}, nil
}

// DialPublicPort connects to a port of the running sandbox that has an id, if its ports are public.
func (h *Host) DialPublicPort(ctx context.Context, id string, port uint16) (net.Conn, error) {
	s := h.publicSession(id)
	if s == nil {
		return nil, failure(connect.CodeUnauthenticated, "this request needs a token")
	}
	call, err := s.newCall(context.WithoutCancel(ctx))
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { call.cancel(context.Cause(ctx)) })()
	return call.connectTo(port)
}

// PublicTenant returns the tenant of the running sandbox that has an id, if its ports are public, and otherwise "".
func (h *Host) PublicTenant(id string) string {
	if s := h.publicSession(id); s != nil {
		return s.tenant
	}
	return ""
}

func (h *Host) publicSession(id string) *session {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, s := range h.running {
		if rec := s.currentRecord.Load(); rec.GetId() == id && rec.GetSandbox().GetSettings().GetPublicPorts() {
			return s
		}
	}
	return nil
}
