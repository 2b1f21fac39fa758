package node

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"strconv"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/fleet"
	"github.com/coppicefs/coppice/internal/server/routing"
	"github.com/coppicefs/coppice/nbd"
)

// Fleet lets a node's cluster be a member of a fleet.
type Fleet struct {
	Key    []byte
	Region string
}

// startRouter does nothing unless the node has a fleet key. Both functions lead to whichever engine serves the node's
// cluster at the time.
func (n *node) startRouter(life context.Context, directory func() routing.Directory, toLeader connService) {
	f, network := n.config.Fleet, n.config.Network
	if f == nil {
		return
	}
	opts := routing.Options{
		Key: f.Key, Region: f.Region, TLS: network.TLS != nil, Insecure: network.Insecure, S3Domains: network.domains(),
		Node: n, Directory: directory, ToLeader: toLeader, Log: n.config.Log,
	}
	if n.config.Cluster != nil {
		opts.Name = n.config.Cluster.Node
	}
	n.router = routing.New(life, opts)
}

// joinFleet starts an engine's part in the fleet, and connects its surfaces to that.
func (n *node) joinFleet(e *engine.Engine, s *surfaces, blockServers ...*nbd.Server) {
	if n.router == nil {
		s.directory, s.errands = routing.NoFleet{}, func(_ context.Context, conn net.Conn) { _ = conn.Close() }
		return
	}
	leader := n.router.Lead(e, fleet.Options{
		URLs:      n.ownURLs,
		Sandboxes: n.sandboxesForFleet(),
		Removing:  func(tenant string, remove func() error) error { return n.Removing(tenant, engine.Ref{}, remove) },
	})
	s.directory, s.errands = leader, leader.ServeConn
	s.operator, s.control = leader.Fleet.Handler(s.operator), leader.Fleet.Handler(s.control)
	for _, server := range blockServers {
		server.Forward = leader.ForwardNBD
	}
}

// ownURLs returns the URLs of the cluster's nodes, or nil if the node cannot tell how others reach it.
func (n *node) ownURLs() (urls []string) {
	scheme := "http://"
	if n.config.Network.TLS != nil {
		scheme = "https://"
	}
	if n.config.Cluster != nil {
		for _, p := range n.config.Cluster.Peers {
			urls = append(urls, scheme+p.Address)
		}
		return urls
	}
	bound, err := netip.ParseAddrPort(addressOf(n.ports.control))
	if err != nil || bound.Addr().IsUnspecified() {
		return nil
	}
	host, _, _ := net.SplitHostPort(n.config.Network.Control) // A certificate may be for the name that was given.
	return []string{scheme + net.JoinHostPort(host, strconv.Itoa(int(bound.Port())))}
}

// withRouting puts the node's router, if it has one, in front of its handlers.
func (n *node) withRouting(ctx context.Context, listeners *errgroup.Group, own routing.Handlers) routing.Handlers {
	if n.router == nil {
		return own
	}
	return n.router.Wrap(own, n.sandboxes, func(l net.Listener, h http.Handler) { n.serveNodes(ctx, listeners, l, h) })
}

// serveNodes serves the requests that other nodes have forwarded.
func (n *node) serveNodes(ctx context.Context, listeners *errgroup.Group, l net.Listener, h http.Handler) {
	server := n.controlServer(h, nil)
	server.MaxHeaderBytes *= 8
	listeners.Go(func() error { return serveHTTP(ctx, l, server) })
}

// leadWhenElected starts each term's surfaces at once, since a fleet has work to go on with that no request asks for.
func (m *member) leadWhenElected() {
	for m.life.Err() == nil {
		l := m.replica.Leader()
		m.surfacesOf(l.Engine)
		select {
		case <-l.Current.Done():
		case <-m.replica.Done():
			return
		case <-m.life.Done():
		}
	}
}
