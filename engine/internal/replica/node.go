// Package replica keeps one journal on several nodes. Raft, from go.etcd.io/raft, orders and commits its
// batches. This package stores them, carries them, and decides who the members are.
//
// What must hold:
//   - A batch has the same bytes at the same offset on every replica that has it.
//   - Nothing is said to a peer about a vote or a batch until it is durable.
//   - A replica that lacks what it once synced never votes under that id again.
//   - A replica never drops a batch that it knows to be committed, and keeps a copy of any that may have been.
//   - The voters are 3 or 5, and no zone has a majority of them.
//   - The bucket holds everything before a log's base.
//
// Lock order: a leading Journal's lock, Group.mu, then Node.mu. The last two are never held across I/O.
package replica

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Options describe a node.
type Options struct {
	Name, Zone string
	// Peers have names and addresses, and include this node. They matter until it has a log.
	Peers []*Member
	// Dial connects to a node that has the cluster's key, or fails with ErrWrongKey.
	Dial func(ctx context.Context, address string) (net.Conn, error)

	FS   vfs.FS
	Path string // of the replica file
	// Locate says where the replica file is.
	Locate func() *record.Location
	// BucketName is for messages.
	BucketName string
	// NewestFormat is the latest storage format that the node can read.
	NewestFormat uint32
	// HasData is set if the data directory holds a store, and HasStore also if it is to take one over.
	HasData, HasStore bool
	// OnLeader is told who leads, or nil. It must not wait.
	OnLeader func(*Member)
	Log      *slog.Logger
	// Environment is nil except in a simulation.
	Environment *Environment
}

// Environment is what a node depends on besides its disk and its network. Each nil field has a default.
type Environment struct {
	// Ticker is the clock that drives Raft. It delivers a value at each interval, until ctx ends.
	Ticker func(ctx context.Context, interval time.Duration) <-chan time.Time
	// Quorum returns what a leader's journal commits through. The default is the Term itself.
	Quorum func(*Term) journal.Quorum
}

func (e *Environment) withDefaults() *Environment {
	filled := *cmp.Or(e, &Environment{})
	if filled.Ticker == nil {
		filled.Ticker = func(_ context.Context, interval time.Duration) <-chan time.Time { return time.Tick(interval) }
	}
	if filled.Quorum == nil {
		filled.Quorum = func(t *Term) journal.Quorum { return t }
	}
	return &filled
}

// Host is the engine's side of a node.
type Host interface {
	// Found puts all of the node's store, which it makes if need be, in the bucket. It returns where
	// the journal ends, with the last epoch as the term, and the journal's lineage.
	Found() (*Cluster, *Base, error)
	// Adopt empties the data directory, and makes it a cluster's.
	Adopt(*Cluster) error
	// Encrypt is called before the files are opened, and encrypts them if they should be and are not.
	Encrypt(context.Context, *Cluster) error
	// Journal says where the files are.
	Journal() journal.Options
	// KeepCopy copies the data directory, with the journal from one offset on. The journal never changes again before
	// the settled offset.
	// The log is then cut back to the shared offset, so the host must forget whatever it has applied beyond that.
	KeepCopy(from, settled, shared int64) error
	// HasObject asks the node's bucket.
	HasObject(ctx context.Context, key string) (bool, error)
	// Serve follows and leads until the group ends with ctx, or the node should stop.
	Serve(ctx context.Context, g *Group) error
}

// Node is one replica, through any changes of its id.
type Node struct {
	opts     Options
	host     Host
	address  string
	instance uint64
	warnings sync.Map // a rate.Sometimes for each message
	group    atomic.Pointer[Group]
	restored atomic.Bool // its data directory is a copy, and it has not caught up since
	kept     *Point      // the end of its log when it last kept a copy of itself

	stopping      atomic.Bool     // PrepareToStop has been called
	stopPermitted context.Context // ends once a leader has let the node stop
	permitStop    context.CancelFunc

	mu     sync.Mutex
	stored *State  // what the replica file holds
	caller *Member // while it has no group, the last node of a cluster that called it

	filesMu sync.RWMutex
	files   *journal.Copy
}

// Open reads the replica file, or makes one.
func Open(opts Options, host Host) (*Node, error) {
	opts.Environment = opts.Environment.withDefaults()
	state, err := ReadState(opts.FS, opts.Path)
	if err != nil {
		return nil, err
	}
	n := &Node{
		opts: opts, host: host, address: memberList(opts.Peers).named(opts.Name).GetAddress(), instance: newID(),
		stored: state,
	}
	n.stopPermitted, n.permitStop = context.WithCancel(context.Background())
	n.restored.Store(state.GetBase() != nil && opts.Locate().IsCopyOf(state.GetLocation()))
	if err := errs.Version(opts.Path, uint64(max(1, state.GetVersion())), uint64(opts.NewestFormat)); err != nil {
		return nil, err
	}
	if state.GetLeft() {
		return nil, errs.New(errs.ErrInvalid, "this data directory has been opened with --alone, so it cannot rejoin "+
			"its cluster; use an empty one")
	}
	if state.GetName() == opts.Name && state.GetZone() == opts.Zone && state.GetLocation() == nil {
		return n, n.save(proto.CloneOf(state)) // Release 1 did not record where the file is.
	}
	if state.GetName() == opts.Name && state.GetZone() == opts.Zone {
		return n, nil
	}
	if state.GetCluster() != nil {
		return nil, errs.New(errs.ErrInvalid, "this data directory is that of node %s in zone %s; pass those as "+
			"--node and --zone, or use an empty one", state.GetName(), state.GetZone())
	}
	return n, n.save(&State{Id: newID(), Name: opts.Name, Zone: opts.Zone})
}

// newID avoids zero and the highest numbers, which Raft reserves.
func newID() uint64 { return 1 + rand.Uint64()>>1 }

func (n *Node) save(state *State) error {
	if !n.restored.Load() {
		state.Location = n.opts.Locate()
	}
	if err := WriteState(n.opts.FS, n.opts.Path, state); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.stored = proto.CloneOf(state)
	return nil
}

func (n *Node) storedState() *State {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.stored
}

func (n *Node) storedBase() *Base { return n.storedState().GetBase() }

// warn logs each kind of message at most every ten seconds.
func (n *Node) warn(message string, attributes ...any) {
	sometimes, _ := n.warnings.LoadOrStore(message, &rate.Sometimes{Interval: 10 * time.Second})
	sometimes.(*rate.Sometimes).Do(func() { n.opts.Log.Warn(message, attributes...) })
}

// Run takes part in the cluster until Host.Serve returns, ctx ends, or the node turns out not to belong.
func (n *Node) Run(ctx context.Context) error {
	for {
		err := n.runOnce(ctx)
		if tail, uncertain := errors.AsType[*uncertainTail](err); uncertain {
			err = n.keepCopy(tail)
		} else if errors.Is(err, errLostLog) {
			err = n.forgetLog()
		} else {
			return err
		}
		if err != nil {
			return err
		}
	}
}

// forgetLog has the node join its cluster again under a new id.
func (n *Node) forgetLog() error {
	n.opts.Log.Warn("this replica has lost part of its journal, so it starts again from the bucket and the leader")
	n.restored.Store(false)
	old := n.storedState()
	return n.save(&State{
		Version: old.GetVersion(), Id: newID(), Name: n.opts.Name, Zone: n.opts.Zone, Cluster: old.GetCluster(),
		LastMembers: old.GetLastMembers(),
	})
}

func (n *Node) runOnce(ctx context.Context) error {
	state := proto.CloneOf(n.storedState())
	if state.GetBase() == nil {
		if err := n.join(ctx, state); err != nil {
			return err
		}
	}
	opts := n.host.Journal()
	opts.Start, opts.GapsBefore = max(opts.Start, state.GetStart()), state.GetBase().GetPoint().GetPlace()
	if uint32(opts.ID) != state.GetCluster().GetJournal() {
		return errs.New(errs.ErrDamaged, "%s belongs to another store than the journal beside it; empty the data "+
			"directory, and the node rejoins", n.opts.Path)
	}
	if err := n.host.Encrypt(ctx, state.GetCluster()); err != nil {
		return err
	}
	opts.Keys = n.host.Journal().Keys
	files, err := journal.OpenCopy(opts)
	if err != nil {
		return err
	}
	n.setFiles(files)
	defer files.Close()
	defer n.setFiles(nil)
	l, err := n.recoverLog(ctx, state, files)
	if err != nil {
		return err
	}

	// The group outlives ctx until Serve has handed over.
	g, err := newGroup(context.WithoutCancel(ctx), n, state, files, l)
	if err != nil {
		return err
	}
	n.group.Store(g)
	defer n.group.Store(nil)
	g.tasks.Go(func() { n.watch(g, n.storedState()) })
	return g.close(n.host.Serve(g.life, g))
}

func (n *Node) setFiles(files *journal.Copy) {
	n.filesMu.Lock()
	defer n.filesMu.Unlock()
	n.files = files
}

// Status is empty until the node has found its cluster.
func (n *Node) Status() Status {
	if g := n.group.Load(); g != nil {
		return g.status()
	}
	return Status{}
}
