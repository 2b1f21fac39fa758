package engine

import (
	"context"
	cryptorand "crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"runtime"
	"sync"
	"testing"
	"testing/cryptotest"
	"testing/synctest"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/replica"
)

var (
	clusterSeeds   = flag.Uint64("cluster-seeds", 12, "how many histories the cluster's simulation runs")
	clusterRepeats = flag.Int("cluster-repeats", 0, "how many times to run each seed, to measure how well "+
		"failures repeat")
)

// Clients write blocks, swap objects, rename files, take checkpoints and roll back. Meanwhile the network delays,
// reorders and loses messages and is partitioned, members come and go, and nodes pause, lose power and lose their
// disks. No acknowledged change may be lost, no read may be stale, objects must be linearizable, and in the end each
// voter must pass check as the leader.
//
// A seed fixes the faults, the work, the network and Raft's timeouts. It does not fix the order of goroutines that are
// ready at the same instant.
func TestClusterHistoriesLoseNothingAndAreLinearizable(t *testing.T) {
	ForEachClusterSeed(t, func(t *testing.T, seed uint64) { require.NoError(t, simulate(t, seed, nil)) })
}

// ForEachClusterSeed runs one subtest for each seed, with a fake clock and seeded randomness.
func ForEachClusterSeed(t *testing.T, test func(t *testing.T, seed uint64)) {
	for seed := *firstSeed; seed < *firstSeed+*clusterSeeds; seed++ {
		ForClusterSeed(t, seed, test)
	}
}

// ForClusterSeed is ForEachClusterSeed for one seed.
func ForClusterSeed(t *testing.T, seed uint64, test func(t *testing.T, seed uint64)) {
	runSeeded(t, seed, func(t *testing.T) { test(t, seed) })
}

// runSeeded also seeds crypto/rand, from which Raft draws its election timeouts, and uses one processor, so that
// goroutines mostly run in the same order. Both hold for the whole process, so such tests cannot be parallel.
func runSeeded(t *testing.T, seed uint64, test func(*testing.T)) {
	t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
		cryptotest.SetGlobalRandom(t, seed) // It refuses a parallel test, and puts the real reader back afterwards.
		cryptorand.Reader = &clockedReader{seed: seed, reads: map[[2]int64]int{}}
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
		synctest.Test(t, test)
	})
}

// clockedReader starts afresh in each period, and counts reads of each length apart. So one more object name or nonce
// does not change Raft's timeouts.
type clockedReader struct {
	seed  uint64
	mu    sync.Mutex
	reads map[[2]int64]int // by period and length
}

func (r *clockedReader) Read(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	key := [2]int64{period(), int64(len(p))}
	r.reads[key]++
	rng := randomFor(r.seed, "crypto", key, r.reads[key])
	for i := range p {
		p[i] = byte(rng.Uint32())
	}
	return len(p), nil
}

// ignoresMajority is a broken leader, which acknowledges a batch that it has only proposed.
type ignoresMajority struct{ *replica.Term }

func (q ignoresMajority) Propose(b journal.Batch, _ bool) error { return q.Term.Propose(b, false) }
func (q ignoresMajority) Await(uint64) error                    { return q.Err() }

// trustsItself is a broken leader, which answers a read without asking whether it still leads.
type trustsItself struct{ *replica.Term }

func (q trustsItself) Confirm() error { return q.Err() }

// CheckpointWithoutDrain is a broken checkpoint, which does not ask a delegated client for the changes that it holds.
func CheckpointWithoutDrain(ctx context.Context, e *Engine, diskName, name string) error {
	disk, err := e.catalog.LookUp(ctx, e.caller, Ref{Disk: diskName}, auth.MayWrite)
	if err != nil {
		return err
	}
	if err := disk.AwaitReplays(ctx); err != nil {
		return err
	}
	return e.catalog.ChangeCheckpoints(ctx, e.caller, journal.UserData, disk, func(ch *catalog.Change) error {
		source := disk.CopyInfo()
		checkpoint := ch.Add(name, source)
		checkpoint.Disk, checkpoint.Parent = source.GetId(), source.GetParent()
		source.Parent = checkpoint.GetId()
		ch.Put(source)
		return nil
	})
}

type quorumOf = func(*replica.Term) journal.Quorum

var brokenLeaders = map[string]quorumOf{
	"that acknowledges without the majority": func(t *replica.Term) journal.Quorum { return ignoresMajority{t} },
	"that reads without asking":              func(t *replica.Term) journal.Quorum { return trustsItself{t} },
}

// notices reports whether one history shows a broken promise. A cluster that only stops does not count.
func notices(t *testing.T, seed uint64, leader quorumOf) (noticed bool) {
	runSeeded(t, seed, func(t *testing.T) { noticed = errors.Is(simulate(t, seed, leader), errBrokenPromise) })
	return noticed
}

func TestTheSimulationNoticesABrokenLeader(t *testing.T) {
	if testing.Short() {
		t.Skip("it tries up to sixty histories, and make test has run it without the race detector")
	}
	for name, leader := range brokenLeaders {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(30) {
				if notices(t, seed, leader) {
					return
				}
			}
			t.Fatal("no history showed a broken promise")
		})
	}
}

func TestAFailingSeedUsuallyFailsAgain(t *testing.T) {
	if *clusterRepeats < 2 {
		t.Skip("it is a measurement; ask for it with -cluster-repeats 4")
	}
	for name, leader := range brokenLeaders {
		var reruns, failedAgain int // over each pair of runs of one seed, of which the first failed
		for seed := *firstSeed; seed < *firstSeed+*clusterSeeds; seed++ {
			failures := 0
			for range *clusterRepeats {
				if notices(t, seed, leader) {
					failures++
				}
			}
			t.Logf("with a leader %s, seed %d failed %d times of %d", name, seed, failures, *clusterRepeats)
			reruns += failures * (*clusterRepeats - 1)
			failedAgain += failures * (failures - 1)
		}
		t.Logf("with a leader %s, %d of %d reruns of a failure failed too", name, failedAgain, reruns)
		require.Greater(t, 2*failedAgain, reruns)
	}
}

const (
	simClients = 4
	simKeys    = 2
	simTime    = 25 * time.Second
	// Each client has a region of a block disk. Every write there begins with a number that rises.
	simRegion = 1 << 20
)

var errBrokenPromise = errors.New("a promise was broken")

// Simulation is a cluster that suffers faults, and what it has promised its clients. Its exported methods are for
// tests outside the package, which may import the clients of remote sessions.
type Simulation struct {
	*simCluster
	voters   int
	lastHurt time.Time      // when a replica was last wiped or damaged
	working  sync.WaitGroup // clients, their steps, and changes of members

	mu          sync.Mutex
	operations  []porcupine.Operation
	synced      [simClients]uint64            // each client's last synced write
	renamed     [simClients]uint64            // each client's last synced rename
	checkpoints map[string][simClients]uint64 // what had been synced before each
	rollbacks   map[string]string             // the checkpoint that each disk's rollback saved
	pages       simPages
	broken      error
}

// StartSimulation returns three or five voters that have a leader, and one more node that is not yet a member.
func StartSimulation(t *testing.T, seed uint64, leader quorumOf) *Simulation {
	zones, extraZone := []string{"x", "y", "z"}, "x"
	if seed%4 == 3 {
		zones, extraZone = []string{"x", "x", "y", "y", "z"}, "z"
	}
	s := &Simulation{
		simCluster: newSimCluster(t, seed, zones...), voters: len(zones),
		checkpoints: map[string][simClients]uint64{}, rollbacks: map[string]string{},
	}
	s.quorum = leader
	if seed%3 == 1 {
		s.adjust = withKeys("key", "")
	}
	began := time.Now()
	s.startAll()
	s.leader()

	// Founding takes more or fewer requests from run to run, so the nodes start again at fixed times.
	time.Sleep(time.Second)
	for _, n := range s.nodes {
		n.losePower()
	}
	for i, n := range s.nodes {
		time.Sleep(time.Until(began.Add(10*time.Second + time.Duration(i)*7*time.Millisecond)))
		require.NoError(t, n.start())
	}
	s.leader()
	require.NoError(t, s.addMachine("n", extraZone).start())
	return s
}

// Leader waits for a leader that a majority confirms.
func (s *Simulation) Leader() *Engine {
	_, f := s.leader()
	return f.Engine
}

// Log returns a client's logger. What it logs is shown among the nodes' lines if the test fails.
func (s *Simulation) Log(client string) *slog.Logger {
	return slog.New(slog.NewTextHandler(&s.log, nil)).With("at", client)
}

// Connect returns the engine to which a follower would forward a new connection, or nil, and both ends of such a
// connection. The connection stalls while the node is paused, and falls silent once it has lost power.
func (s *Simulation) Connect() (e *Engine, client, server net.Conn) {
	var newest *run
	for _, n := range s.nodes {
		r := n.running()
		if r == nil || r.dead() || time.Now().UnixNano() < r.pausedUntil.Load() {
			continue
		}
		if leading := r.Leader().Engine; leading != nil && (newest == nil || r.Cluster().Term > newest.Cluster().Term) {
			newest, e = r, leading
		}
	}
	client, server = net.Pipe()
	return e, client, machineConn{server, newest}
}

// machineConn is a node's end of a connection to a client.
type machineConn struct {
	net.Conn
	run *run
}

func (c machineConn) Write(p []byte) (int, error) {
	c.run.awaitResume()
	if c.run.dead() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

// simulate runs one history, with a sound leader if it is given none.
func simulate(t *testing.T, seed uint64, leader quorumOf) error {
	s := StartSimulation(t, seed, leader)
	_, f := s.leader()
	f.create("objects")
	f.createBlock("block", simClients*simRegion)
	names := f.create("names")
	for id := range simClients {
		must(names.Make(Root, numberedName(id, 0), Spec{Mode: 0o644}))
	}
	require.NoError(t, names.Sync())
	time.Sleep(time.Second) // Even a broken leader has stored those by then.

	var clients []func(context.Context)
	for id := range simClients {
		clients = append(clients, (&simClient{Simulation: s, id: id}).work)
	}
	clients = append(clients, s.startDefragmenting())
	if err := s.Run(clients...); err != nil {
		return errors.Join(s.broken, err)
	}
	s.readEverything()
	if s.broken != nil {
		return s.broken
	}
	if !porcupine.CheckOperations(registers, s.history()) {
		return fmt.Errorf("%w: the objects' history is not linearizable", errBrokenPromise)
	}
	if leader != nil { // A broken leader's index may hold what the log has lost.
		return nil
	}
	s.CheckVoters()
	s.readEverything()
	if s.pages.rewritten == 0 {
		return errors.Join(s.broken, errors.New("no leader defragmented anything"))
	}
	return s.broken
}

// Run injects faults while the clients work. It then mends everything, and waits for the clients and for a leader.
func (s *Simulation) Run(clients ...func(context.Context)) error {
	time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second))) // The timetables start on a whole second.
	ctx, stop := context.WithTimeout(s.t.Context(), simTime)
	defer stop()
	for _, work := range clients {
		s.working.Go(func() { work(ctx) })
	}
	s.injectFaults(ctx)
	s.mend()
	s.working.Wait()
	return s.awaitRecovery()
}

// awaitRecovery waits for a leader, or says which replicas have stopped and why.
func (s *Simulation) awaitRecovery() error {
	if eventually(func() bool { _, e := s.leading(); return e != nil && e.Confirm() == nil }) {
		return nil
	}
	err := errors.New("no leader within a minute")
	for _, n := range s.nodes {
		select {
		case <-n.running().Done():
			err = errors.Join(err, fmt.Errorf("%s stopped: %w", n.Name, n.stop()))
		default:
		}
	}
	return err
}

// CheckVoters has each voter lead in turn, and check its own copy of the store.
func (s *Simulation) CheckVoters() {
	time.Sleep(time.Second) // The leader has missed any node that has stopped by then.
	isHealthy := eventually(s.healthy)
	members := must(s.Leader().Cluster(s.t.Context())).Nodes
	require.True(s.t, isHealthy, "no healthy set of members within a minute: %+v", members)
	for _, n := range s.nodes {
		if member, found := findNode(members, n.Name); found && member.Votes {
			require.Empty(s.t, s.transferTo(n).damage(), "node %s", n.Name)
		}
	}
}

func (s *Simulation) locked(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
}

func (s *Simulation) breaks(format string, args ...any) {
	s.locked(func() {
		s.broken = errors.Join(s.broken, fmt.Errorf("%w: %s", errBrokenPromise, fmt.Sprintf(format, args...)))
	})
}

func (s *Simulation) syncedSoFar() (synced [simClients]uint64) {
	s.locked(func() { synced = s.synced })
	return synced
}

// readEverything checks all that has been acknowledged, once the clients have stopped.
func (s *Simulation) readEverything() {
	n, f := s.leader()
	c := &simClient{Simulation: s, run: n.running(), e: f.Engine}
	check := func(what string, err error) {
		if err != nil {
			s.breaks("%s: %v", what, err)
		}
	}
	for key := range simKeys {
		check(fmt.Sprint("object ", key), c.useObject(key, ""))
	}
	for id := range simClients {
		check(fmt.Sprint("the region of client ", id), c.readNumber(Ref{Disk: "block"}, id, s.synced[id]))
		for name, synced := range s.checkpoints {
			check("checkpoint "+name, c.readNumber(Ref{Disk: "block", Checkpoint: name}, id, synced[id]))
		}
	}
	check("the scattered pages", c.readPages())
	check("the renamed files", c.readNames())
	for disk, saved := range s.rollbacks {
		check("the rollback of "+disk, c.readRollback(disk, saved))
	}
}
