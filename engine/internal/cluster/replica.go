// Package cluster runs one node of a cluster. It has the node stand by, gives its store to a service whenever it is
// elected, and hands the lead over when it should. Package replica keeps the log, and package store the data directory.
//
// A deposed leader's memory may hold what the log has lost, so a store and its service last for one term.
package cluster

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"

	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// Service is what a node serves while it leads.
type Service interface {
	// Flush returns once the bucket has every write so far.
	Flush(context.Context) error
	// Close closes the service and its store.
	Close() error
}

// Options describe a node.
type Options[S Service] struct {
	// Node configures package replica. Open sets its OnLeader, and the fields that store.Member.Describe fills in.
	Node  replica.Options
	Store store.Options
	// Serve starts a store whose node has been elected.
	Serve func(*store.Store, *Leadership) (S, error)
	// RunAlone starts a single server, flushes it and closes it. It returns that server's store.
	RunAlone func(ctx context.Context, dir string, opts store.Options) (*store.Store, error)
	// Drain, if set, is called before a planned handover, once Leader has stopped returning the service.
	Drain func()
}

// Leader is who leads a cluster, as far as one node knows.
type Leader[S Service] struct {
	// Name and Address are empty if nobody does.
	Name, Address string
	// Service is set if it is this node, except while the node is taking the lead or giving it up.
	Service S
	// Current ends when any of that changes.
	Current context.Context
}

// Replica is a running node. It is safe for concurrent use.
type Replica[S Service] struct {
	opts   Options[S]
	name   string
	log    *slog.Logger
	member *store.Member
	node   *replica.Node

	stopping context.Context
	stop     context.CancelFunc
	retiring context.Context // ends once the node is to lead no more
	retire   context.CancelFunc
	done     chan struct{}
	err      error // why it stopped; set before done is closed

	transfers       chan *replica.Member // successors that an administrator has asked for
	yieldedForSpace atomic.Bool          // it has handed over for lack of room, and still has none

	mu         sync.Mutex
	leader     Leader[S]
	endCurrent context.CancelFunc
}

// Open starts a node. It returns at once, since the node needs Accept to be served before it can find its cluster.
func Open[S Service](dir string, opts Options[S]) (_ *Replica[S], err error) {
	r := &Replica[S]{
		opts: opts, name: opts.Node.Name, log: opts.Store.Log,
		done: make(chan struct{}), transfers: make(chan *replica.Member),
	}
	r.stopping, r.stop = context.WithCancel(context.Background())
	r.retiring, r.retire = context.WithCancel(r.stopping)
	r.leader.Current, r.endCurrent = context.WithCancel(context.Background())
	if r.member, err = store.OpenMember(r.stopping, dir, opts.Store); err != nil {
		r.stop()
		return nil, err
	}
	r.member.Describe(&opts.Node)
	opts.Node.OnLeader = r.noteLeader
	if r.node, err = replica.Open(opts.Node, host[S]{r.member, r}); err != nil {
		r.stop()
		return nil, errors.Join(err, r.member.Close())
	}
	go r.run()
	return r, nil
}

func (r *Replica[S]) run() {
	defer close(r.done)
	defer r.stop()
	err := r.node.Run(r.stopping)
	if r.stopping.Err() != nil {
		err = nil
	}
	r.err = errors.Join(err, r.member.Close())
}

// Accept serves a connection from another node, and returns when it has ended.
func (r *Replica[S]) Accept(conn net.Conn) { r.node.Accept(conn) }

// Status describes the cluster, and needs no leader. It is empty until the node has found its cluster.
func (r *Replica[S]) Status() replica.Status { return r.node.Status() }

// Leader returns who leads now, without waiting for an election.
func (r *Replica[S]) Leader() Leader[S] {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.leader
}

func (r *Replica[S]) changeLeader(change func(*Leader[S])) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.leader)
	r.endCurrent()
	r.leader.Current, r.endCurrent = context.WithCancel(context.Background())
}

func (r *Replica[S]) noteLeader(m *replica.Member) {
	r.changeLeader(func(l *Leader[S]) { *l = Leader[S]{Name: m.GetName(), Address: m.GetAddress()} })
}

// Retire keeps the node from leading, and returns once it does not. If it did lead, it first flushes and hands over.
// It goes on following. If too few voters would be left without it, it first waits for the leader to release the store.
func (r *Replica[S]) Retire() {
	if r.retiring.Err() == nil {
		ctx, cancel := context.WithTimeout(r.retiring, stopTimeout)
		defer cancel()
		r.node.PrepareToStop(ctx) // The node may be elected meanwhile, and then releases the store itself.
	}
	r.retire()
	for l := r.Leader(); l.Name == r.name; l = r.Leader() {
		select {
		case <-l.Current.Done():
		case <-r.done:
			return
		}
	}
}

// Done is closed once the node has stopped. If it stopped by itself, Close returns the reason.
func (r *Replica[S]) Done() <-chan struct{} { return r.done }

// Close retires the node, stops it, and releases the data directory.
func (r *Replica[S]) Close() error {
	r.Retire()
	r.stop()
	<-r.done
	return r.err
}

// host is the replica.Host of a node.
type host[S Service] struct {
	*store.Member
	r *Replica[S]
}

func (h host[S]) Found() (*replica.Cluster, *replica.Base, error) {
	return h.Member.Found(func(dir string, opts store.Options) (*store.Store, error) {
		return h.r.opts.RunAlone(h.r.stopping, dir, opts)
	})
}

func (h host[S]) Serve(ctx context.Context, g *replica.Group) error { return h.r.serve(ctx, g) }
