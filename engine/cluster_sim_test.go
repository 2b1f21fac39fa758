package engine

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/replica"
)

var clusterSeeds = flag.Uint64("cluster-seeds", 12, "how many histories the cluster's simulation runs")

// Clients work on whichever node says that it leads, and stay with it for as long as it lets them. Meanwhile
// the network delays, reorders, loses and parts, and nodes pause, lose power, and lose their disks. No
// acknowledged write may be lost, no read may be stale, objects must be linearizable, and in the end each
// replica must pass check as the leader. A seed fixes the faults and the work, but not the scheduling.
func TestClusterHistoriesLoseNothingAndAreLinearizable(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*clusterSeeds; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { require.NoError(t, simulate(t, seed, replica.Faults{})) })
		})
	}
}

func TestTheSimulationNoticesABrokenLeader(t *testing.T) {
	if testing.Short() {
		t.Skip("it tries up to sixty histories, and make test has run it without the race detector")
	}
	for name, faults := range map[string]replica.Faults{
		"that acknowledges without the majority": {IgnoreMajority: true},
		"that reads without asking":              {TrustItself: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var err error
			for seed := uint64(0); seed < 30 && !errors.Is(err, errBrokenPromise); seed++ { // a cluster that only stops does not count
				synctest.Test(t, func(t *testing.T) { err = simulate(t, seed, faults) })
			}
			require.ErrorIs(t, err, errBrokenPromise)
		})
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

type simulation struct {
	*simCluster
	rng     *rand.Rand
	hurt    time.Time // when a replica was last wiped or damaged
	clients []*simClient

	mu          sync.Mutex
	operations  []porcupine.Operation
	synced      [simClients]uint64
	checkpoints map[string][simClients]uint64 // what had been synced before each
	broken      error
}

func simulate(t *testing.T, seed uint64, faults replica.Faults) error {
	zones := [][]string{{"x", "y", "z"}, {"x", "y", "z"}, {"x", "y", "z"}, {"x", "x", "y", "y", "z"}}[seed%4]
	s := &simulation{simCluster: newSimCluster(t, seed, zones...), rng: rand.New(rand.NewPCG(seed, 3))}
	s.faults, s.checkpoints = faults, map[string][simClients]uint64{}
	s.startAll()
	_, f := s.leader()
	f.create("objects")
	f.createBlock("block", simClients*simRegion)
	time.Sleep(time.Second) // so that even a broken leader has stored those

	ctx, stop := context.WithTimeout(t.Context(), simTime)
	defer stop()
	var working sync.WaitGroup
	for id := range simClients {
		client := &simClient{simulation: s, id: id, rng: rand.New(rand.NewPCG(seed, uint64(10+id)))}
		s.clients = append(s.clients, client)
		working.Go(func() { client.work(ctx, &working) })
	}
	for ctx.Err() == nil {
		s.makeTrouble()
		time.Sleep(time.Duration(s.rng.Int64N(int64(2500 * time.Millisecond))))
	}
	s.mend()
	working.Wait()
	if err := s.recovers(); err != nil {
		return errors.Join(s.broken, err)
	} else if s.readEverything(); s.broken != nil {
		return s.broken
	} else if !porcupine.CheckOperations(registers, s.history()) {
		return fmt.Errorf("%w: the objects' history is not linearizable", errBrokenPromise)
	} else if faults.IgnoreMajority {
		return nil // its index may hold what the log lost
	}
	s.awaitMembers(s.whole())
	for _, n := range s.nodes {
		require.Empty(t, s.transferTo(n).damage(), "node %s", n.Name)
	}
	s.readEverything()
	return s.broken
}

// recovers waits for a leader, or says which replicas have stopped and why.
func (s *simulation) recovers() error {
	if eventually(func() bool { _, e := s.leading(); return e != nil && e.confirm() == nil }) {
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

func (s *simulation) whole() string { return "A B C D E"[:2*len(s.nodes)-1] }

func (s *simulation) mend() {
	s.heal()
	s.wires.locked(func() { s.wires.delay, s.wires.losses = 0, 0 })
	s.bucketDown.Store(false)
	for _, n := range s.nodes {
		n.host.cancelTrouble()
	}
	s.startAll()
}

func (s *simulation) makeTrouble() {
	n := s.nodes[s.rng.IntN(len(s.nodes))]
	if leader, _ := s.leading(); s.rng.IntN(3) > 0 && leader != nil {
		n = leader
	}
	other, r := s.nodes[s.rng.IntN(len(s.nodes))], n.running()
	note := func(what string) {
		_, _ = fmt.Fprintf(&s.log, "time=%s --- %s %s\n", time.Now().Format(time.RFC3339Nano), what, n.Name)
	}
	switch kind := s.rng.IntN(18); {
	case kind < 2:
		note("isolate")
		s.heal()
		s.isolate([]*simNode{n, other}[:1+kind]...)
	case kind == 2:
		note("cut one way from")
		s.wires.locked(func() { s.wires.cut[[2]string{n.Address, other.Address}] = true })
	case kind == 3:
		note("worsen the network")
		s.wires.locked(func() { s.wires.delay, s.wires.losses = time.Millisecond<<s.rng.IntN(8), s.rng.IntN(10) })
	case kind == 4:
		note("toggle the bucket")
		s.bucketDown.Store(!s.bucketDown.Load())
	case kind == 5:
		note("cut all power")
		for _, n := range s.nodes {
			n.losePower()
		}
		s.startAll()
	case kind > 13 || r == nil || r.dead():
		note("mend")
		s.mend()
	case kind < 8:
		note("pause")
		r.pausedUntil.Store(time.Now().Add(time.Duration(s.rng.Int64N(int64(4 * time.Second)))).UnixNano())
	case kind == 8:
		note("cut the power of")
		n.losePower()
	case kind == 9:
		note("plan to cut the power of")
		n.host.planTrouble(s.rng.IntN(300), true)
	case kind == 10:
		note("transfer from")
		if e := r.Leader().Engine; e != nil {
			_, _ = e.TransferLead(context.Background(), other.Name)
		}
	case time.Since(s.hurt) < 5*time.Second || s.members() != s.whole():
		s.mend() // one copy at a time may go
	case kind < 13:
		note("wipe")
		n.losePower()
		n.wipe()
		require.NoError(s.t, n.start())
		s.hurt = time.Now()
	default:
		note("restart and damage")
		n.host.cancelTrouble()
		if err := n.stop(); !r.dead() {
			require.NoError(s.t, err)
		}
		if from, to := n.storedState().GetBase().GetPoint().GetPlace(), n.storedState().GetSynced().GetPlace(); from < to {
			n.scribble(from + s.rng.Int64N(to-from))
		}
		require.NoError(s.t, n.start())
		s.hurt = time.Now()
	}
}

func (s *simulation) locked(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
}

func (s *simulation) breaks(format string, args ...any) {
	s.locked(func() {
		s.broken = errors.Join(s.broken, fmt.Errorf("%w: "+format, append([]any{errBrokenPromise}, args...)...))
	})
}

func (s *simulation) syncedSoFar() (synced [simClients]uint64) {
	s.locked(func() { synced = s.synced })
	return synced
}

func (s *simulation) readEverything() {
	n, f := s.leader()
	c := &simClient{simulation: s, run: n.running(), e: f.Engine}
	for key := range simKeys {
		if err := c.useObject(key, ""); err != nil {
			s.breaks("object %d: %v", key, err)
		}
	}
	for id := range simClients {
		if err := c.readNumber(Ref{Disk: "block"}, id, s.synced[id]); err != nil {
			s.breaks("client %d's region: %v", id, err)
		}
		for name, synced := range s.checkpoints {
			if err := c.readNumber(Ref{Disk: "block", Checkpoint: name}, id, synced[id]); err != nil {
				s.breaks("checkpoint %s: %v", name, err)
			}
		}
	}
}

type simClient struct {
	*simulation
	id    int
	rng   *rand.Rand
	run   *run
	e     *Engine
	steps uint64
}

// work gives up for good on an engine that keeps it waiting.
func (c *simClient) work(ctx context.Context, steps *sync.WaitGroup) {
	abandoned := map[*Engine]bool{}
	for ctx.Err() == nil {
		time.Sleep(time.Duration(c.rng.Int64N(int64(150 * time.Millisecond))))
		if c.e == nil || c.run.dead() {
			c.e = nil
			for _, i := range c.rng.Perm(len(c.nodes)) {
				if r := c.nodes[i].running(); c.e == nil && r != nil && !r.dead() && !abandoned[r.Leader().Engine] {
					c.run, c.e = r, r.Leader().Engine
				}
			}
			continue
		}
		c.steps++
		step, done := *c, make(chan error, 1)
		step.rng = rand.New(rand.NewPCG(c.rng.Uint64(), 0))
		steps.Go(func() {
			err := step.step()
			if done <- err; err != nil && !step.run.dead() && !errors.Is(err, ErrUnavailable) && !errors.Is(err, ErrClosed) && !errors.Is(err, ErrBucket) {
				c.breaks("%s: %v", step.run.address, err)
			}
		})
		select {
		case err := <-done:
			if err != nil {
				c.e = nil
			}
		case <-time.After(time.Second):
			abandoned[c.e], c.e = true, nil
		}
	}
}

func (c *simClient) step() error {
	kind := c.rng.IntN(20)
	if c.id == 0 { // it only reads files, so that nothing holds it up while its leader is replaced
		kind = 4
	}
	switch other := c.rng.IntN(simClients); {
	case kind < 4:
		return c.useObject(c.rng.IntN(simKeys), "")
	case kind < 8:
		return c.readNumber(Ref{Disk: "block"}, other, c.syncedSoFar()[other])
	case kind < 12:
		return c.useObject(c.rng.IntN(simKeys), fmt.Sprintf("%d-%d", c.id, c.steps))
	case kind < 19:
		return c.writeNumber(kind < 17)
	}
	name, synced := fmt.Sprintf("c%d-%d", c.id, c.steps), c.syncedSoFar()
	_, err := c.e.Checkpoint(context.Background(), "block", CheckpointOptions{Name: name})
	if err == nil && !c.run.dead() {
		c.locked(func() { c.checkpoints[name] = synced })
	}
	return err
}

// numbered is the same for the same number, and is sometimes larger than a batch.
func numbered(n uint64) []byte {
	size := []int{8, 100, 4096, 4096, 4096, 20_000, 60_000, 600_000}[n*2654435761>>7%8]
	return slices.Repeat(binary.LittleEndian.AppendUint64(nil, n), size/8)
}

func (c *simClient) writeNumber(sync bool) error {
	disk, err := c.e.OpenBlock(context.Background(), Ref{Disk: "block"}, OpenOptions{})
	if err != nil {
		return err
	}
	defer disk.Close()
	if _, err = disk.WriteAt(numbered(c.steps), int64(c.id)*simRegion); err != nil || !sync {
		return err
	} else if err = disk.Sync(); err == nil && !c.run.dead() {
		c.locked(func() { c.synced[c.id] = c.steps })
	}
	return err
}

func (c *simClient) readNumber(ref Ref, client int, least uint64) error {
	disk, err := c.e.OpenBlock(context.Background(), ref, OpenOptions{ReadOnly: true})
	if err != nil {
		return err
	}
	defer disk.Close()
	region := make([]byte, 600_000)
	if _, err := disk.ReadAt(region, int64(client)*simRegion); err != nil || c.run.dead() {
		return err
	}
	if n := binary.LittleEndian.Uint64(region); n < least {
		c.breaks("%s gave write %d of client %d in %s, and %d had been synced", c.run.address, n, client, ref, least)
	} else if want := numbered(n); string(want) != string(region[:len(want)]) {
		c.breaks("write %d of client %d is torn in %s", n, client, ref)
	}
	return nil
}

// swap reads an object's value, and stores another unless that is empty.
type swap struct {
	key   int
	value string
}

const unknown = "?" // the output of an operation that failed, and may or may not have happened

func (c *simClient) useObject(key int, value string) error {
	op := porcupine.Operation{ClientId: c.id, Input: swap{key, value}, Call: time.Now().UnixNano()}
	old, err := c.swap(fmt.Sprint(key), value)
	if op.Output, op.Return = old, time.Now().UnixNano(); err != nil || c.run.dead() {
		op.Output, op.Return = unknown, math.MaxInt64
	}
	c.locked(func() { c.operations = append(c.operations, op) })
	return err
}

func (c *simClient) swap(key, value string) (old string, err error) {
	objects, err := c.e.OpenObjects(context.Background(), Ref{Disk: "objects"})
	if err != nil {
		return "", err
	} else if value == "" {
		found, err := objects.Describe(ObjectRef{Key: key})
		if errors.Is(err, ErrNotFound) {
			return "", nil
		}
		return found.ETag, err
	}
	content, err := objects.Stage(strings.NewReader(value), int64(len(value)), &strings.Builder{})
	if err != nil {
		return "", err
	}
	defer content.Close()
	_, err = objects.Put(NewObject{Key: key, Sums: Sums{ETag: value}, If: func(o *Object) error {
		if old = ""; o != nil {
			old = o.ETag
		}
		return nil
	}}, content)
	return old, err
}

// history leaves out the failed operations that nobody saw, which may as well never have happened.
func (s *simulation) history() []porcupine.Operation {
	seen := map[any]bool{}
	for _, op := range s.operations {
		seen[op.Output] = op.Output != ""
	}
	return slices.DeleteFunc(s.operations, func(op porcupine.Operation) bool { return op.Output == unknown && !seen[op.Input.(swap).value] })
}

var registers = porcupine.Model{
	Init: func() any { return [simKeys]string{} },
	Step: func(state, input, output any) (bool, any) {
		values, in := state.([simKeys]string), input.(swap)
		ok := output == unknown || output == values[in.key]
		if in.value != "" {
			values[in.key] = in.value
		}
		return ok, values
	},
}
