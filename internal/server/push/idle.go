package push

import (
	"net"
	"time"
)

// idleTimeout is long, since a receiver says nothing while it audits a large tree.
const idleTimeout = 10 * time.Minute

// WithIdleTimeout returns a connection for either end of a push. It fails once nothing has crossed it for a long time,
// so that a peer which hangs does not hold up a standing copy for ever.
func WithIdleTimeout(conn net.Conn) net.Conn { return idleConn{conn} }

type idleConn struct{ net.Conn }

// extend also moves the deadline of a call that is waiting. If it fails, so does the call that follows.
func (c idleConn) extend() { _ = c.SetDeadline(time.Now().Add(idleTimeout)) }

func (c idleConn) Read(p []byte) (int, error) {
	c.extend()
	return c.Conn.Read(p)
}

func (c idleConn) Write(p []byte) (int, error) {
	c.extend()
	return c.Conn.Write(p)
}
