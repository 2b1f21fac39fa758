package engine_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/server/session"
	"github.com/coppicefs/coppice/vfs"
)

const clusterMounts = 2

// Remote mounts append to one log, and each renames a file of its own, while the cluster suffers the simulation's
// faults. They seldom sync, so a new leader often lacks changes that were answered, and the mounts must replay them.
// No call may fail, and each change must happen exactly once.
func TestClusterHistoriesReplayEachChangeOfALeaseExactlyOnce(t *testing.T) {
	engine.ForEachClusterSeed(t, func(t *testing.T, seed uint64) {
		s := engine.StartSimulation(t, seed, nil)
		must(s.Leader().Create(t.Context(), "a", engine.CreateOptions{}))
		var serving sync.WaitGroup
		defer serving.Wait()

		var mounts []*clusterMount
		var clients []func(context.Context)
		for i := range uint64(clusterMounts) {
			m := &clusterMount{
				t: t, cluster: s, serving: &serving, name: fmt.Sprint("m", i), rng: rand.New(rand.NewPCG(seed, i)),
			}
			m.open()
			defer func() { assert.NoError(t, m.files.Close()) }()
			mounts, clients = append(mounts, m), append(clients, m.work)
		}
		require.NoError(t, s.Run(clients...))
		for _, m := range mounts {
			require.NoError(t, m.files.Sync())
		}
		s.CheckVoters()
		for _, m := range mounts {
			m.check()
		}
	})
}

// clusterMount is a remote mount, with no kernel above it.
type clusterMount struct {
	t       *testing.T
	cluster *engine.Simulation
	serving *sync.WaitGroup
	name    string
	rng     *rand.Rand

	files vfs.FileSystem
	log   vfs.File
	lines []string // that it has appended; its own file is named after the last
}

func (*clusterMount) InvalidateInode(vfs.Ino)        {}
func (*clusterMount) InvalidateName(vfs.Ino, string) {}

func (m *clusterMount) open() {
	opts := remote.Options{Ref: vfs.Ref{Disk: "a"}, Holder: m.name, Patience: time.Minute, Log: m.cluster.Log(m.name)}
	m.files = must(remote.Opener(m.t.Context(), m.dial, opts)(m))
	if _, err := m.files.Make(vfs.Root, "log", vfs.Spec{Mode: 0o644}); !errors.Is(err, vfs.ErrExists) {
		require.NoError(m.t, err)
	}
	m.log = must(m.files.Open(must(m.files.Lookup(vfs.Root, "log")).Ino, true))
	must(m.files.Make(vfs.Root, m.nextLine(), vfs.Spec{Mode: 0o644}))
	require.NoError(m.t, m.appendLine())
}

func (m *clusterMount) dial(context.Context) (net.Conn, error) {
	e, client, server := m.cluster.Connect()
	if e == nil {
		return nil, errors.New("there is no leader")
	}
	m.serving.Go(func() { _ = session.Serve(context.Background(), e.Access, server) })
	return client, nil
}

func (m *clusterMount) nextLine() string { return fmt.Sprint(m.name, "-", len(m.lines)) }

func (m *clusterMount) appendLine() error {
	line := m.nextLine()
	m.lines = append(m.lines, line)
	return m.log.Write([]byte(line+"\n"), 0, vfs.WriteOptions{Append: true})
}

func (m *clusterMount) work(ctx context.Context) {
	for ctx.Err() == nil && assert.NoError(m.t, m.step()) {
		time.Sleep(time.Duration(m.rng.Int64N(int64(200 * time.Millisecond))))
	}
}

func (m *clusterMount) step() error {
	if err := m.files.Rename(vfs.Root, m.lines[len(m.lines)-1], vfs.Root, m.nextLine(),
		vfs.RenameNoReplace); err != nil {
		return err
	}
	if err := m.appendLine(); err != nil {
		return err
	}
	if m.rng.IntN(20) == 0 {
		return m.log.Sync()
	}
	return nil
}

// check reads the disk on the leader itself.
func (m *clusterMount) check() {
	disk := must(m.cluster.Leader().OpenFiles(m.t.Context(), engine.Ref{Disk: "a"}, engine.OpenOptions{ReadOnly: true}))
	defer disk.Close()
	own := func(names []string) []string {
		return slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, m.name) })
	}
	log := content(must(disk.Open(must(disk.Resolve("log")).Ino, false)))
	require.Equal(m.t, m.lines, own(strings.Fields(log)))

	var names []string
	for _, entry := range must(disk.ReadDir(engine.Root, 0, 100)) {
		names = append(names, entry.Name)
	}
	require.Equal(m.t, m.lines[len(m.lines)-1:], own(names))
}
