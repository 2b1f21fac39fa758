package engine_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/fleet"
)

// simCluster is a member of a simulated fleet.
type simCluster struct {
	name string
	site *engine.Site
	life atomic.Pointer[simLife] // the latest
}

// simLife is one run of a cluster's server.
type simLife struct {
	cluster *simCluster
	engine  *engine.Engine
	fleet   *fleet.Fleet
	alive   context.Context // ends at the loss of power, before the disk is copied
	die     context.CancelFunc
}

// up returns the cluster's running server, or nil.
func (c *simCluster) up() *simLife {
	if l := c.life.Load(); l != nil && l.isAlive() {
		return l
	}
	return nil
}

func (l *simLife) isAlive() bool { return l.alive.Err() == nil }

// simNetwork carries connections between the clusters, and to them from clients, whose name is "".
type simNetwork struct {
	step func() // called at each write between two clusters

	mu      sync.Mutex
	blocked map[[2]string]bool // from, and to
	serving sync.WaitGroup
}

// deadPeerTimeout is how long a connection that loses its packets takes to fail.
const deadPeerTimeout = 4 * time.Second

func (n *simNetwork) block(from, to string, blocked bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.blocked[[2]string{from, to}] = blocked
}

func (n *simNetwork) isBlocked(from, to string) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.blocked[[2]string{from, to}]
}

// connect has a server serve a new connection, which ends with the server's life or with the caller's.
func (n *simNetwork) connect(caller context.Context, from string, to *simLife, serve func(net.Conn)) (net.Conn, error) {
	if to == nil || caller.Err() != nil || n.isBlocked(from, to.cluster.name) || n.isBlocked(to.cluster.name, from) {
		return nil, errors.New("no route to the host")
	}
	near, far := net.Pipe()
	cut := func() {
		_ = near.Close()
		_ = far.Close()
	}
	isCut := func() bool { return caller.Err() != nil || !to.isAlive() }
	n.serving.Go(func() {
		defer context.AfterFunc(caller, cut)()
		defer context.AfterFunc(to.alive, cut)()
		serve(&simConn{Conn: far, network: n, from: to.cluster.name, to: from, cut: cut, isCut: isCut})
	})
	return &simConn{Conn: near, network: n, from: from, to: to.cluster.name, cut: cut, isCut: isCut}, nil
}

// simConn is one end of a connection. Between clusters, each write takes a moment and is a step.
type simConn struct {
	net.Conn
	network  *simNetwork
	from, to string
	cut      func()
	isCut    func() bool
	lost     atomic.Bool // It is silent from its first loss on, as a stream must be.
}

func (c *simConn) Write(p []byte) (int, error) {
	if c.from != "" && c.to != "" {
		time.Sleep(time.Millisecond)
		c.network.step()
	}
	if c.isCut() {
		c.cut()
	}
	if c.network.isBlocked(c.from, c.to) && !c.lost.Swap(true) {
		c.network.serving.Go(func() {
			time.Sleep(deadPeerTimeout)
			c.cut()
		})
	}
	if c.lost.Load() {
		return len(p), c.SetWriteDeadline(time.Time{}) // This fails once the connection is cut.
	}
	return c.Conn.Write(p)
}
