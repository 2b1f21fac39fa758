package node

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
	"github.com/coppicefs/coppice/nbd"
)

// An NBD connection is joined to one leader, and ends with its term. Taking it over to the next would let
// a flush succeed over writes that the failover lost.

func (m *member) forwardNBD(service string, secure *tls.Config, pick func(*surfaces) connService) connService {
	slots := semaphore.NewWeighted(nbd.MaxConnections)
	return func(ctx context.Context, client net.Conn) {
		defer client.Close()
		if !slots.TryAcquire(1) {
			return
		}
		defer slots.Release(1)
		var failed context.Context
		for deadline := time.Now().Add(leaderTimeout); ; {
			l, err := m.awaitLeader(ctx, deadline, failed)
			if err != nil {
				return
			}
			if l.Engine != nil {
				pick(m.surfacesOf(l.Engine))(ctx, client)
				return
			}
			if m.relayNBD(ctx, client, l, service, secure) {
				return
			}
			failed = l.Current
		}
	}
}

// relayNBD reports whether the leader took the connection, which it says with one byte.
func (m *member) relayNBD(ctx context.Context, client net.Conn, l engine.Leader, service string, secure *tls.Config) bool {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go m.cancelIfReplaced(ctx, l, cancel)
	leader, err := m.dialer.Dial(ctx, l.Address, service)
	if err != nil {
		return false
	}
	context.AfterFunc(ctx, func() { _ = leader.Close() })
	if _, err := io.ReadFull(leader, make([]byte, 1)); err != nil {
		return false
	}
	_ = nbdwire.Relay(ctx, client, leader, secure) // the leader logs what went wrong
	return true
}

func (m *member) takeNBD(pick func(*surfaces) connService) func(net.Conn) {
	return func(conn net.Conn) {
		defer conn.Close()
		if s := m.awaitOwnEngine(m.life); s != nil {
			if _, err := conn.Write([]byte{1}); err == nil {
				pick(s)(m.life, conn)
			}
		}
	}
}
