package engine

import (
	"bytes"
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/replica"
)

// simCluster is replicas on simulated disks, a simulated network and one bucket. It needs a fake clock.
type simCluster struct {
	t          *testing.T
	wires      *wires
	bucket     *memoryBucket
	bucketDown atomic.Bool
	nodes      []*simNode
	peers      []Peer
	seed       uint64
	quorum     func(*replica.Term) journal.Quorum // if set, what leaders commit through
	adjust     func(*Options)                     // if set, applies to every node
	closing    sync.WaitGroup
	log        lockedBuffer
}

type lockedBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// simNode is a machine.
type simNode struct {
	c *simCluster
	Peer
	zone, key string
	host      *faultyHost
	adjust    func(*Options)
}

// run is a machine from a start until it stops or loses power.
type run struct {
	*Replica
	address, key string
	host         *faultyHost
	pausedUntil  atomic.Int64
}

func (r *run) dead() bool { return r.host.lostPower() }

// awaitResume waits out a pause, during which the machine takes neither a tick nor a message.
func (r *run) awaitResume() { time.Sleep(time.Until(time.Unix(0, r.pausedUntil.Load()))) }

// ticker is the machine's clock, which stands still during a pause.
func (r *run) ticker(ctx context.Context, interval time.Duration) <-chan time.Time {
	ticks := make(chan time.Time)
	go func() {
		for {
			time.Sleep(interval)
			r.awaitResume()
			select {
			case ticks <- time.Now():
			case <-ctx.Done():
				return
			}
		}
	}()
	return ticks
}

// newSimCluster has a node in each zone, named a, b and so on. None has started.
func newSimCluster(t *testing.T, seed uint64, zones ...string) *simCluster {
	c := &simCluster{t: t, seed: seed, bucket: newMemoryBucket()}
	c.wires = &wires{seed: seed, cut: map[[2]string]bool{}, runs: map[string]*run{}}
	for _, zone := range zones {
		c.peers = append(c.peers, c.addMachine(string(rune('a'+len(c.nodes))), zone).Peer)
	}
	t.Cleanup(func() {
		for _, n := range c.nodes {
			n.losePower()
		}
		if c.closing.Wait(); t.Failed() {
			t.Log(c.log.String())
		}
		time.Sleep(time.Minute) // for what is still on the wires
	})
	return c
}

// startCluster returns once three nodes have a leader.
func startCluster(t *testing.T) *simCluster {
	c := newSimCluster(t, 0, "x", "y", "z")
	c.startAll()
	c.leader()
	return c
}

func (c *simCluster) addMachine(name, zone string) *simNode {
	n := &simNode{c: c, Peer: Peer{name, fmt.Sprintf("host%d:1", len(c.nodes))}, zone: zone, adjust: func(*Options) {}}
	n.wipe()
	c.nodes = append(c.nodes, n)
	return n
}

func (c *simCluster) startAll() {
	for _, n := range c.nodes {
		if r := n.running(); r == nil || r.dead() {
			n.losePower()
			require.NoError(c.t, n.start())
		}
	}
}

func (n *simNode) wipe() {
	n.c.wires.locked(func() {
		n.host = newFaultyHost(vfs.NewCrashableMem(), randomFor(n.c.seed, "host", n.Address, period()).Uint64(), false)
	})
}

func (n *simNode) running() (r *run) {
	n.c.wires.locked(func() { r = n.c.wires.runs[n.Address] })
	return r
}

// slowFile takes time to sync, so that things can happen meanwhile.
type slowFile struct {
	vfs.File
	seed uint64
	node string
}

func (f slowFile) SyncData() error {
	time.Sleep(time.Duration(randomFor(f.seed, "sync", f.node, period()).Int64N(int64(3 * time.Millisecond))))
	return f.File.SyncData()
}

func (n *simNode) options() Options {
	c, host, name := n.c, n.host, n.Name
	l := &link{memoryBucket: c.bucket}
	l.intercept(func(_, _ string, do func() error) error {
		if time.Sleep(10 * time.Millisecond); host.lostPower() || c.bucketDown.Load() {
			return errUnplugged
		}
		return do()
	})
	opts := Options{
		fs:          hookFS{host.fs(), func(f vfs.File) vfs.File { return slowFile{f, c.seed, name} }},
		segmentSize: 128 << 10, packBytes: 256 << 10,
		Bucket: l, CacheSize: MinCacheSize, Grace: -1,
		Log: slog.New(slog.NewTextHandler(&c.log, nil)).With("at", n.Name),
	}
	host.place.locate(&opts)
	if c.adjust != nil {
		c.adjust(&opts)
	}
	n.adjust(&opts)
	return opts
}

func (n *simNode) start() (err error) {
	c := n.c
	r := &run{address: n.Address, key: n.key, host: n.host}
	peers := append(slices.DeleteFunc(slices.Clone(c.peers), func(p Peer) bool { return p.Name == n.Name }), n.Peer)
	r.Replica, err = OpenReplica("data", n.options(), ClusterOptions{
		Node: n.Name, Zone: n.zone, Peers: peers, Dial: c.wires.dialer(r),
		environment: &replica.Environment{Ticker: r.ticker, Quorum: c.quorum},
	})
	if err == nil {
		c.wires.locked(func() { c.wires.runs[n.Address] = r })
	}
	return err
}

func (n *simNode) stop() error {
	err := n.running().Close()
	n.c.wires.locked(func() { delete(n.c.wires.runs, n.Address) })
	n.host = n.host.reboot(false)
	return err
}

// losePower leaves what ran to wind down where nobody can hear it.
func (n *simNode) losePower() {
	if r := n.running(); r != nil {
		n.host = n.host.reboot(true)
		n.c.wires.locked(func() { delete(n.c.wires.runs, n.Address) })
		n.c.closing.Go(func() { _ = r.Close() })
	}
}

// failure waits for a node to stop by itself.
func (n *simNode) failure() error {
	select {
	case <-n.running().Done():
	case <-time.After(time.Minute):
	}
	return n.stop()
}

func (c *simCluster) isolate(nodes ...*simNode) {
	c.wires.locked(func() {
		for _, inside := range nodes {
			for _, other := range c.nodes {
				if !slices.Contains(nodes, other) {
					c.wires.cut[[2]string{inside.Address, other.Address}] = true
					c.wires.cut[[2]string{other.Address, inside.Address}] = true
				}
			}
		}
	})
}

func (c *simCluster) heal() { c.wires.locked(func() { clear(c.wires.cut) }) }

// leading returns a node that thinks it leads, if one does.
func (c *simCluster) leading() (*simNode, *Engine) {
	for _, n := range c.nodes {
		if r := n.running(); r != nil && !r.dead() {
			if e := r.Leader().Engine; e != nil {
				return n, e
			}
		}
	}
	return nil, nil
}

func eventually(done func() bool) bool {
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

func (c *simCluster) await(what string, done func() bool) {
	c.t.Helper()
	require.True(c.t, eventually(done), "no %s within a minute", what)
}

// leader waits for one that a majority confirms, and returns its engine as a fixture.
func (c *simCluster) leader() (n *simNode, f *fixture) {
	c.t.Helper()
	f = &fixture{t: c.t}
	c.await("leader", func() bool {
		n, f.Engine = c.leading()
		return n != nil && f.Confirm() == nil
	})
	return n, f
}

func (c *simCluster) followers() []*simNode {
	leader, _ := c.leader()
	return slices.DeleteFunc(slices.Clone(c.nodes), func(n *simNode) bool { return n == leader })
}

// members is the leader's view: voters in capitals, and a mark on each that is leaving, down or behind.
func (c *simCluster) members() string {
	_, e := c.leading()
	if e == nil {
		return ""
	}
	cluster, _ := e.Cluster(context.Background())
	var names []string
	for _, n := range cluster.Nodes {
		if n.Votes {
			n.Name = strings.ToUpper(n.Name)
		}
		names = append(names, n.Name+map[bool]string{true: "!"}[n.Leaving || !n.Up || n.Behind > 1<<20])
	}
	return strings.Join(names, " ")
}

func (c *simCluster) awaitMembers(want string) {
	c.t.Helper()
	time.Sleep(time.Second) // for those that have stopped to be missed
	c.await("members "+want, func() bool { return c.members() == want })
}

// transferTo returns the node's engine once it leads.
func (c *simCluster) transferTo(want *simNode) *fixture {
	c.t.Helper()
	var f *fixture
	c.await("transfer to "+want.Name, func() bool {
		var n *simNode
		if n, f = c.leader(); n != want {
			_, _ = f.TransferLead(context.Background(), want.Name)
		}
		return n == want
	})
	return f
}

// scribble damages one byte of a node's journal, where it is not padding.
func (n *simNode) scribble(place int64) {
	name := fmt.Sprintf("data/journal/%016x.seg", place-place%(128<<10))
	if n.options().Key != nil {
		name = strings.Replace(name, ".seg", ".enc.seg", 1)
	}
	f := must(n.host.mem.OpenReadWrite(name, vfs.WriteCategoryUnspecified))
	b := make([]byte, 1)
	must(f.ReadAt(b, place%(128<<10)))
	must(f.WriteAt([]byte{^b[0]}, place%(128<<10)))
	require.NoError(n.c.t, f.Sync())
	require.NoError(n.c.t, f.Close())
}

// filesIn returns the checksum of each file in some folders.
func (n *simNode) filesIn(folders ...string) map[string]uint32 {
	sums := map[string]uint32{}
	for _, folder := range folders {
		for _, name := range must(n.host.mem.List(folder)) {
			f := must(n.host.mem.Open(folder + "/" + name))
			sums[folder+"/"+name] = crc32.ChecksumIEEE(must(io.ReadAll(f)))
			require.NoError(n.c.t, f.Close())
		}
	}
	return sums
}

func (n *simNode) storedState() *replica.State {
	return must(replica.ReadState(n.host.mem, "data/replica"))
}
