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

// A connection of NBD, or from another cluster, is tied to one leader, and ends with its term. Moving it to the next
// leader would let a flush succeed although the failover had lost earlier writes.

func (m *member) forwardConn(service string, secure *tls.Config, pick func(*surfaces) connService) connService {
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
			if m.relayConn(ctx, client, l, service, secure) {
				return
			}
			failed = l.Current
		}
	}
}

// relayConn relays a connection to the leader, and reports whether the leader accepted it, which the leader signals by
// sending one byte.
func (m *member) relayConn(
	ctx context.Context, client net.Conn, l engine.Leader, service string, secure *tls.Config,
) bool {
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
	_ = nbdwire.Relay(ctx, client, leader, secure) // The leader logs any failure.
	return true
}

func (m *member) acceptRelayed(pick func(*surfaces) connService) func(net.Conn) {
	return func(conn net.Conn) {
		defer conn.Close()
		if s := m.awaitOwnSurfaces(m.life); s != nil {
			if _, err := conn.Write([]byte{1}); err == nil {
				pick(s)(m.life, conn)
			}
		}
	}
}
