package engine

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/replica"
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

	faults *replica.Environment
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
type Replica struct {
	opts    Options
	cluster ClusterOptions
	dir     *dataDir
	node    *replica.Node
	bucket  *packs.Store // the last engine's, so that the next needs no answer from the bucket

	bucketMoved     atomic.Bool // HEAD is not as that engine knew it, so the next must read it
	bucketConfirmed atomic.Bool // the other nodes have the same bucket

	sightings packs.Sightings

	stopping context.Context
	stop     context.CancelFunc
	done     chan struct{}
	err      error
	retiring context.Context
	retire   context.CancelFunc
	handOver chan *replica.Member
	gaveWay  atomic.Bool // it has handed over for lack of room, and still has none

	mu         sync.Mutex
	leader     Leader
	endCurrent context.CancelFunc
}

// OpenReplica returns at once, since the replica needs Accept to be served before it can find its cluster.
func OpenReplica(dir string, opts Options, cluster ClusterOptions) (_ *Replica, err error) {
	if err := cmp.Or(opts.fillDefaults(), cluster.check(opts)); err != nil {
		return nil, err
	}
	r := &Replica{opts: opts, cluster: cluster, done: make(chan struct{}), handOver: make(chan *replica.Member)}
	if r.dir, err = openDataDir(dir, &r.opts); err != nil {
		return nil, err
	}
	r.opts.fitTo(r.dir)
	r.stopping, r.stop = context.WithCancel(context.Background())
	r.retiring, r.retire = context.WithCancel(r.stopping)
	r.leader.Current, r.endCurrent = context.WithCancel(context.Background())

	path := r.dir.path(replicaFile)
	node := replica.Options{
		Name: cluster.Node, Zone: cluster.Zone, Dial: cluster.Dial, FS: opts.fs, Path: path,
		HasData: r.dir.used, HasStore: r.dir.used || opts.TakeOver, OnLeader: r.noteLeader, Log: opts.Log, Environment: cluster.faults,
		Locate: func() *record.Location { return opts.locate(path) }, BucketName: opts.BucketName, NewestFormat: opts.newestFormat,
	}
	for _, p := range cluster.Peers {
		node.Peers = append(node.Peers, &replica.Member{Name: p.Name, Address: p.Address})
	}
	if r.node, err = replica.Open(node, (*replicaHost)(r)); err != nil {
		return nil, errors.Join(err, r.dir.lock.Close())
	}
	go r.dir.expireCopiesDaily(r.stopping, &opts)
	go func() {
		defer close(r.done)
		defer r.stop()
		err := r.node.Run(r.stopping)
		if r.stopping.Err() == nil {
			r.err = err
		}
		r.err = errors.Join(r.err, r.dir.lock.Close())
	}()
	return r, nil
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
		} else if names[p.Name] {
			return errs.New(ErrInvalid, "two nodes are named %q", p.Name)
		} else if addresses[p.Address] {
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
	if host, port, err := net.SplitHostPort(p.Address); err != nil || host == "" || port == "" || len(p.Address) > maxAddress {
		return errs.New(ErrInvalid, "%.80q is not a node's address: write it like 10.0.0.1:7070", p.Address)
	}
	return CheckName(p.Name)
}

// Accept serves a connection from another replica's Dial, and returns when it has ended.
func (r *Replica) Accept(conn net.Conn) { r.node.Accept(conn) }

// Leader does not wait.
func (r *Replica) Leader() Leader {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.leader
}

func (r *Replica) changeLeader(change func(*Leader)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.leader)
	r.endCurrent()
	r.leader.Current, r.endCurrent = context.WithCancel(context.Background())
}

func (r *Replica) noteLeader(m *replica.Member) {
	r.changeLeader(func(l *Leader) { l.Peer, l.Engine = Peer{m.GetName(), m.GetAddress()}, nil })
}

// Retire keeps the replica from leading, which it does by the time that it returns. If it did lead, it
// flushes and hands over. It goes on following.
func (r *Replica) Retire() {
	r.retire()
	for l := r.Leader(); l.Name == r.cluster.Node; l = r.Leader() {
		select {
		case <-l.Current.Done():
		case <-r.done:
			return
		}
	}
}

// Done is closed once the replica has stopped. Close says why, if that was not Close itself.
func (r *Replica) Done() <-chan struct{} { return r.done }

// Close retires the replica, stops it, and releases the data directory.
func (r *Replica) Close() error {
	r.Retire()
	r.stop()
	<-r.done
	return r.err
}

// replicaHost is the Replica as its node sees it.
type replicaHost Replica

func (h *replicaHost) Journal() journal.Options { return h.dir.journalOptions() }

// Found runs the store alone for a moment, which also makes, takes over or moves it as any start would.
func (h *replicaHost) Found() (*replica.Cluster, *replica.Base, error) {
	_ = h.dir.lock.Close() // Open takes it
	h.dir.lock = noLock{}
	opts := h.opts
	opts.founding = true
	e, err := Open(h.dir.root, opts)
	if err != nil {
		return nil, nil, err
	} else if err := errors.Join(e.Flush(h.stopping), e.Close()); err != nil {
		return nil, nil, err
	}
	head, _ := e.packs.Head()
	end, flushed := e.journal.Position(), e.flushed().Position
	if flushed.Ops != end.Ops || flushed != e.index.Applied().GetPosition().Journal() {
		return nil, nil, errs.New(ErrBucket, "a cluster starts from the bucket, and %s did not take all of the store", h.opts.BucketName)
	}
	dir, err := openDataDir(h.dir.root, &h.opts)
	if err != nil {
		return nil, nil, err
	}
	h.dir = dir
	genesis := &replica.Point{Term: uint64(uint32(end.Epoch)), Place: end.Byte, Ops: end.Ops}
	return &replica.Cluster{Id: head.Owner, Journal: uint32(head.Journal), Genesis: end.Byte},
		&replica.Base{Point: genesis, Lineage: head.Lineage}, nil
}

func (h *replicaHost) KeepCopy(from, settled int64) error {
	return h.dir.keepCopy(&h.opts, from, settled)
}

func (h *replicaHost) Adopt(c *replica.Cluster) error { return h.dir.adopt(journal.ID(c.GetJournal())) }

type noLock struct{}

func (noLock) Close() error { return nil }
