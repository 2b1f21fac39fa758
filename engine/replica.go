package engine

import (
	"context"
	"errors"
	"net"

	"github.com/coppicefs/coppice/engine/internal/cluster"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// ClusterOptions make a data directory one replica of a cluster.
type ClusterOptions struct {
	// Node is this one's name. Nodes that may fail together have the same Zone.
	Node, Zone string
	// Peers include this node. When none of them is in a cluster, they found one, from the store that one of
	// them may have. Otherwise a new node needs only one that is, and then AddNode.
	Peers []Peer
	// Dial connects to the Accept of the Replica at an address. The connection must be authenticated, and Dial
	// fails with ErrWrongKey if the other end will not have it.
	Dial func(ctx context.Context, address string) (net.Conn, error)
	// Drain, if set, is called before a planned handover, once Leader has stopped returning the Engine. It
	// may give requests a moment to finish.
	Drain func()

	environment *replica.Environment
}

// Peer is a node of a cluster.
type Peer struct{ Name, Address string }

// Leader is who leads a cluster, as far as one replica knows. The Peer is zero if nobody does.
type Leader struct {
	Peer
	// Engine is set if it is this replica. It closes when the replica stops leading. If the Peer is this
	// replica and there is no Engine, it is taking over or handing over.
	Engine *Engine
	// Current ends when any of that changes.
	Current context.Context
}

// Replica is a data directory that keeps a copy of a cluster's journal. While it leads, it has an Engine,
// whose syncs return once a majority of the replicas have the data.
type Replica struct{ node *cluster.Replica[*Engine] }

// OpenReplica returns at once, since the replica needs Accept to be served before it can find its cluster.
func OpenReplica(dir string, opts Options, member ClusterOptions) (*Replica, error) {
	if err := opts.fillDefaults(dir); err != nil {
		return nil, err
	}
	if err := member.check(opts); err != nil {
		return nil, err
	}
	self := replica.Options{Name: member.Node, Zone: member.Zone, Dial: member.Dial, Environment: member.environment}
	for _, p := range member.Peers {
		self.Peers = append(self.Peers, &replica.Member{Name: p.Name, Address: p.Address})
	}
	node, err := cluster.Open(dir, cluster.Options[*Engine]{
		Node: self, Store: opts.forStore(), Drain: member.Drain,
		Serve: func(s *store.Store, leadership *cluster.Leadership) (*Engine, error) {
			return start(s, opts, leadership)
		},
		RunAlone: func(ctx context.Context, dir string, alone store.Options) (*store.Store, error) {
			e, err := open(dir, opts, alone)
			if err != nil {
				return nil, err
			}
			return e.store, errors.Join(e.Flush(ctx), e.Close())
		},
	})
	if err != nil {
		return nil, err
	}
	return &Replica{node}, nil
}

func (c ClusterOptions) check(opts Options) error {
	switch {
	case opts.Bucket == nil:
		return errs.New(ErrInvalid, "a cluster needs a bucket that every node reaches")
	case opts.ReadOnly || opts.Alone:
		return errs.New(ErrInvalid, "a node of a cluster cannot be read-only, or alone")
	case c.Zone == "" || len(c.Zone) > maxZone:
		return errs.New(ErrInvalid, "a node needs a zone, of at most %d bytes", maxZone)
	}
	names, addresses := map[string]bool{}, map[string]bool{}
	for _, p := range c.Peers {
		if err := p.check(); err != nil {
			return err
		}
		if names[p.Name] {
			return errs.New(ErrInvalid, "two nodes are named %q", p.Name)
		}
		if addresses[p.Address] {
			return errs.New(ErrInvalid, "two nodes have the address %s", p.Address)
		}
		names[p.Name], addresses[p.Address] = true, true
	}
	if !names[c.Node] {
		return errs.New(ErrInvalid, "node %.80q is not among the peers", c.Node)
	}
	return nil
}

const maxZone, maxAddress = 63, 260

func (p Peer) check() error {
	host, port, err := net.SplitHostPort(p.Address)
	if err != nil || host == "" || port == "" || len(p.Address) > maxAddress {
		return errs.New(ErrInvalid, "%.80q is not a node's address: write it like 10.0.0.1:7070", p.Address)
	}
	return CheckName(p.Name)
}

// Accept serves a connection from another replica's Dial, and returns when it has ended.
func (r *Replica) Accept(conn net.Conn) { r.node.Accept(conn) }

// Leader returns who leads now, and does not wait for an election.
func (r *Replica) Leader() Leader {
	l := r.node.Leader()
	return Leader{Peer: Peer{l.Name, l.Address}, Engine: l.Service, Current: l.Current}
}

// Retire keeps the replica from leading, and returns once it does not. If it did lead, it first flushes and hands over.
// It goes on following.
func (r *Replica) Retire() { r.node.Retire() }

// Done is closed once the replica has stopped. Close says why, if that was not Close itself.
func (r *Replica) Done() <-chan struct{} { return r.node.Done() }

// Close retires the replica, stops it, and releases the data directory.
func (r *Replica) Close() error { return r.node.Close() }
