// Package relay joins two connections.
package relay

import (
	"io"
	"net"
)

// Both passes bytes both ways between two connections, until both directions have ended. If either fails it resets
// both, so that neither end can mistake that for the end of the data.
func Both(a, b net.Conn) {
	pass := func(to, from net.Conn) {
		if _, err := io.Copy(to, from); err != nil || CloseWrite(to) != nil {
			Reset(a)
			Reset(b)
		}
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		pass(b, a)
	}()
	pass(a, b)
	<-done
}

// CloseWrite ends the data that a connection sends. It closes one that cannot be half closed.
func CloseWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return conn.Close()
}

// Reset closes a connection, and if it is plain TCP aborts it.
func Reset(conn net.Conn) {
	if tcp, ok := conn.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0) // It fails only for a connection that is closed.
	}
	_ = conn.Close()
}
