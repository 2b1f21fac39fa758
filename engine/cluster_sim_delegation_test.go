package engine_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/server/session"
	"github.com/coppicefs/coppice/vfs"
)

// A disk's only writer works against the model of a file system, while the cluster suffers the simulation's faults.
// Between its calls come checkpoints, rollbacks and other writers, and it freezes and dies. Each call must have the
// model's outcome, and each checkpoint must hold every change that had returned. Only a client whose lease has expired
// may lose changes, and only the last ones that it has not synced.
func TestClusterHistoriesOfADelegatedDiskMatchTheModel(t *testing.T) {
	engine.ForEachClusterSeed(t, runDelegatedHistory)
}

// In this history, the leader notices a wiped node while the cluster is between two sets of voters.
func TestAWipedNodeRejoinsDuringAChangeOfVoters(t *testing.T) {
	engine.ForClusterSeed(t, 851, runDelegatedHistory)
}

func TestTheSimulationNoticesACheckpointThatSkipsTheDrain(t *testing.T) {
	engine.SkipBulkWork(t)
	noticed := false
	for seed := uint64(0); seed < 200 && !noticed; seed++ {
		engine.ForClusterSeed(t, seed, func(t *testing.T, seed uint64) {
			h, failures := newDelegatedHistory(t, seed), &failureRecorder{T: t}
			h.t, h.save = failures, engine.CheckpointWithoutDrain
			var running sync.WaitGroup
			running.Go(h.run)
			running.Wait()
			noticed = failures.lacksChange.Load()
		})
	}
	require.True(t, noticed, "no history showed a checkpoint that lacks a change")
}

const wrongCheckpoint = "a checkpoint differs from the model"

// failureRecorder stands in for a test that is meant to fail.
type failureRecorder struct {
	*testing.T
	lacksChange atomic.Bool
}

func (r *failureRecorder) Errorf(format string, args ...any) {
	if strings.Contains(fmt.Sprintf(format, args...), wrongCheckpoint) {
		r.lacksChange.Store(true)
	}
}

func (*failureRecorder) FailNow() { runtime.Goexit() }

func runDelegatedHistory(t *testing.T, seed uint64) { newDelegatedHistory(t, seed).run() }

func newDelegatedHistory(t *testing.T, seed uint64) *delegatedHistory {
	return &delegatedHistory{
		t: t, cluster: engine.StartSimulation(t, seed, nil), rng: rand.New(rand.NewPCG(seed, 0)),
		save: func(ctx context.Context, e *engine.Engine, disk, name string) error {
			_, err := e.Checkpoint(ctx, disk, engine.CheckpointOptions{Name: name})
			return err
		},
	}
}

func (h *delegatedHistory) run() {
	t := h.t
	must(h.cluster.Leader().Create(t.Context(), "a", engine.CreateOptions{}))
	defer h.background.Wait()
	h.settleOn(engine.NewModelTree())
	h.mount()
	defer func() { assert.NoError(t, h.client.Close()) }()

	require.NoError(t, h.cluster.Run(h.work))
	require.NoError(t, h.client.Sync())
	h.cluster.CheckVoters()
	require.Equal(t, h.model.Describe(), h.describe(""))
	for _, saved := range h.checkpoints {
		require.Equal(t, saved.model.Describe(), h.describe(saved.name), "%s: %s", wrongCheckpoint, saved.name)
	}
}

type delegatedHistory struct {
	t          testing.TB
	save       func(ctx context.Context, e *engine.Engine, disk, name string) error
	cluster    *engine.Simulation
	rng        *rand.Rand
	background sync.WaitGroup
	serial     int

	client      *simulatedClient
	model       engine.ModelTree
	unsynced    []engine.ModelTree // the states since the last sync, which is the first of them
	checkpoints []modelCheckpoint
}

type modelCheckpoint struct {
	name  string
	model engine.ModelTree
}

// simulatedClient is a remote mount with no kernel above it.
type simulatedClient struct {
	vfs.FileSystem
	h      *delegatedHistory
	frozen atomic.Bool // what it sends waits until it thaws
	dead   atomic.Bool // what it sends is lost
}

func (*simulatedClient) InvalidateInode(vfs.Ino)        {}
func (*simulatedClient) InvalidateName(vfs.Ino, string) {}

func (c *simulatedClient) dial(context.Context) (net.Conn, error) {
	e, client, server := c.h.cluster.Connect()
	if e == nil || c.frozen.Load() || c.dead.Load() {
		return nil, errors.New("there is no leader")
	}
	c.h.background.Go(func() { _ = session.Serve(context.Background(), e.Access, server) })
	return &lossy{Conn: client, loses: c.awaitThaw}, nil
}

// awaitThaw also reports whether the client is dead.
func (c *simulatedClient) awaitThaw() bool {
	for c.frozen.Load() {
		time.Sleep(10 * time.Millisecond)
	}
	return c.dead.Load()
}

// persist repeats a call that is harmless to repeat, until a leader has answered it.
func (h *delegatedHistory) persist(call func(*engine.Engine) error) {
	err := errors.New("there is no leader")
	for began := time.Now(); time.Since(began) < 2*time.Minute; time.Sleep(100 * time.Millisecond) {
		if e, _, _ := h.cluster.Connect(); e != nil {
			if err = call(e); err == nil {
				return
			}
		}
	}
	require.NoError(h.t, err)
}

func (h *delegatedHistory) mount() {
	h.client = &simulatedClient{h: h}
	opts := remote.Options{Ref: vfs.Ref{Disk: "a"}, Patience: time.Minute, Log: h.cluster.Log("the client")}
	opts.Server = []string{"", "far"}[h.rng.IntN(2)]
	h.persist(func(*engine.Engine) (err error) {
		h.client.FileSystem, err = remote.Opener(h.t.Context(), h.client.dial, opts)(h.client)
		return err
	})
}

// settleOn says that the disk has a state, and that this is durable.
func (h *delegatedHistory) settleOn(state engine.ModelTree) {
	h.model, h.unsynced = state.Clone(), []engine.ModelTree{state.Clone()}
}

func (h *delegatedHistory) describe(checkpoint string) (lines []string) {
	h.persist(func(e *engine.Engine) error {
		ref := engine.Ref{Disk: "a", Checkpoint: checkpoint}
		files, err := e.OpenFiles(h.t.Context(), ref, engine.OpenOptions{Frozen: true})
		if err != nil {
			return err
		}
		defer files.Close()
		lines, err = engine.DescribeFiles(files)
		return err
	})
	return lines
}

func (h *delegatedHistory) work(ctx context.Context) {
	for ctx.Err() == nil {
		for range 1 + h.rng.IntN(12) {
			h.step()
		}
		h.interrupt()
		time.Sleep(time.Duration(h.rng.IntN(3)) * 150 * time.Millisecond)
	}
}

// step makes one call. A cluster that has released its store refuses changes until it reaches the bucket again, and
// such a change must then have no effect.
func (h *delegatedHistory) step() {
	err := h.model.Step(h.client, h.rng)
	if err != nil && strings.Contains(err.Error(), "the store is read-only until the bucket is back") {
		h.model = h.unsynced[len(h.unsynced)-1].Clone()
		return
	}
	require.NoError(h.t, err)
	h.unsynced = append(h.unsynced, h.model.Clone())
}

// interrupt comes straight after a change, while the client may not have sent that.
func (h *delegatedHistory) interrupt() {
	switch choice := h.rng.IntN(100); {
	case choice < 15:
		h.checkpoints = append(h.checkpoints, modelCheckpoint{h.checkpoint(), h.model.Clone()})
		h.settleOn(h.model)
	case choice < 25:
		require.NoError(h.t, h.client.Sync())
		h.settleOn(h.model)
	case choice < 30:
		h.writeFromOutside()
	case choice < 34 && len(h.checkpoints) > 0:
		h.rollBack(h.checkpoints[h.rng.IntN(len(h.checkpoints))])
	case choice == 40:
		h.freeze()
	case choice == 41:
		h.die()
	}
}

func (h *delegatedHistory) checkpoint() (name string) {
	h.persist(func(e *engine.Engine) error {
		h.serial++
		name = fmt.Sprint("c", h.serial)
		return h.save(h.t.Context(), e, "a", name)
	})
	return name
}

func (h *delegatedHistory) rollBack(to modelCheckpoint) {
	h.persist(func(e *engine.Engine) error {
		_, err := e.Rollback(h.t.Context(), engine.Ref{Disk: "a", Checkpoint: to.name}, engine.RollbackOptions{})
		return err
	})
	h.settleOn(to.model)
}

func (h *delegatedHistory) writeFromOutside() {
	content := fmt.Sprintf("%020d", h.rng.Uint64())
	h.persist(func(e *engine.Engine) error {
		files, err := e.OpenFiles(h.t.Context(), engine.Ref{Disk: "a"}, engine.OpenOptions{})
		if err != nil {
			return err
		}
		defer files.Close()
		attr, err := files.Make(engine.Root, "outside", engine.Spec{Mode: 0o644})
		if errors.Is(err, engine.ErrExists) {
			attr, err = files.Lookup(engine.Root, "outside")
		}
		if err != nil {
			return err
		}
		f, err := files.Open(attr.Ino, true)
		if err != nil {
			return err
		}
		return errors.Join(f.Write([]byte(content), 0, engine.WriteOptions{}), f.Sync())
	})
	h.model.Put("outside", content)
	h.settleOn(h.model)
}

// survivor returns the state that a checkpoint has, which must be no earlier than the last sync.
func (h *delegatedHistory) survivor(checkpoint string) engine.ModelTree {
	got := h.describe(checkpoint)
	i := slices.IndexFunc(h.unsynced, func(state engine.ModelTree) bool { return slices.Equal(state.Describe(), got) })
	require.GreaterOrEqual(h.t, i, 0, "checkpoint %s has a state that the disk never had, or lacks a sync", checkpoint)
	return h.unsynced[i]
}

// freeze stops the client during a checkpoint. Nobody changes the disk meanwhile, so the client loses nothing.
func (h *delegatedHistory) freeze() {
	client, lasts := h.client, []time.Duration{time.Second, 3 * time.Second, 2 * engine.LeaseTime}[h.rng.IntN(3)]
	client.frozen.Store(true)
	thawed := time.Now().Add(lasts)
	time.AfterFunc(lasts, func() { client.frozen.Store(false) })
	name := h.checkpoint()
	if lasts < engine.LeaseTime {
		h.checkpoints = append(h.checkpoints, modelCheckpoint{name, h.model.Clone()})
	} else {
		h.checkpoints = append(h.checkpoints, modelCheckpoint{name, h.survivor(name)})
	}
	time.Sleep(time.Until(thawed))
	require.NoError(h.t, client.Sync())
	h.settleOn(h.model)
}

func (h *delegatedHistory) die() {
	dead := h.client
	dead.dead.Store(true)
	h.background.Go(func() { _ = dead.Close() }) // It fails if it had changes to send.
	h.mount()
	h.settleOn(h.survivor(h.checkpoint()))
}
