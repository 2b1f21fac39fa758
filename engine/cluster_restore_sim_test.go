package engine

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store"
)

// A writer syncs one new file after another. Meanwhile nodes lose power and are cut off, and an operator restores any
// of them from earlier copies, starts a copy beside its original, or deletes HEAD. Such a cluster may stop, and may go
// on without some writes. But the bucket must keep every flush, and every acknowledged file that the bucket or any node
// still held after the last restore must be there at the end, for the operator to export.
func TestClusterHistoriesOverwriteNothingAfterAnOperatorsMistakes(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*clusterSeeds; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { newMistakes(t, seed).run() })
		})
	}
}

const mistakesTime = 40 * time.Second

type fileSet map[string]bool

type mistakes struct {
	*simCluster
	rng     *rand.Rand
	kinds   []func()
	backups map[*simNode][]*faultyHost
	retired []*faultyHost // the disks of nodes that stopped as diverged

	written  int
	owed     fileSet // acknowledged, and not destroyed by a restore
	flushed  fileSet
	restored bool
}

func newMistakes(t *testing.T, seed uint64) *mistakes {
	zones := [][]string{{"x", "y", "z"}, {"x", "y", "z"}, {"x", "x", "y", "y", "z"}}[seed%3]
	m := &mistakes{
		simCluster: newSimCluster(t, seed, zones...), rng: rand.New(rand.NewPCG(seed, 4)),
		backups: map[*simNode][]*faultyHost{}, owed: fileSet{}, flushed: fileSet{},
	}
	m.kinds = [][]func(){
		{m.restore}, {m.restore}, {m.startCopy}, {m.loseHead}, {m.restore, m.startCopy, m.loseHead},
	}[seed%5]
	for _, n := range m.nodes {
		// A diverged node builds on what the bucket held, and so can be exported only during the grace period.
		n.adjust = func(o *Options) { o.Grace, o.Salvage = time.Hour, m.bucket.head() == "" && m.written > 0 }
	}
	return m
}

func (m *mistakes) run() {
	m.startAll()
	_, f := m.leader()
	require.NoError(m.t, f.create("a").Close())
	f.mustFlush()
	for began := time.Now(); time.Since(began) < mistakesTime; {
		for range m.rng.IntN(4) {
			m.write()
		}
		m.step()
		time.Sleep(time.Duration(m.rng.Int64N(int64(2*time.Second) >> m.rng.IntN(4))))
	}
	m.mend()
	time.Sleep(15 * time.Second)
	m.requireNothingLost()
}

func (m *mistakes) note(what string, n *simNode) {
	_, _ = fmt.Fprintf(&m.log, "time=%s --- %s %s\n", time.Now().Format(time.RFC3339Nano), what, n.Name)
}

func (m *mistakes) step() {
	n := m.nodes[m.rng.IntN(len(m.nodes))]
	switch choice := m.rng.IntN(16); {
	case choice < 3:
		m.note("back up", n)
		for _, n := range m.nodes {
			m.backups[n] = append(m.backups[n], n.backUp())
		}
	case choice < 6:
		m.kinds[m.rng.IntN(len(m.kinds))]()
	case choice < 8:
		m.note("cut the power of", n)
		n.losePower()
	case choice == 8:
		m.note("isolate", n)
		m.isolate(n)
	case choice == 9:
		m.note("toggle the bucket", n)
		m.bucketDown.Store(!m.bucketDown.Load())
	case choice < 12:
		m.flush()
	default:
		m.note("mend", n)
		m.mend()
	}
}

func (m *mistakes) write() {
	m.written++
	name := fmt.Sprint("file-", m.written)
	if _, e := m.leading(); e != nil && trySync(e, name, contentFor(name)) == nil {
		m.owed[name] = true
	}
}

func contentFor(name string) string {
	return strings.Repeat(name, []int{1, 100, 5000}[int(name[len(name)-1])%3])
}

func (m *mistakes) flush() {
	if n, e := m.leading(); e != nil {
		m.note("flush", n)
		if files, err := filesOf(e); err == nil && e.Flush(m.t.Context()) == nil {
			maps.Copy(m.flushed, files)
		}
	}
}

// mend also does what the messages tell an operator to. A node that has diverged is set aside, and starts again empty.
func (m *mistakes) mend() {
	m.heal()
	m.bucketDown.Store(false)
	for _, n := range m.nodes {
		if r := n.running(); r != nil && r.hasStopped() {
			err := n.stop()
			m.note(fmt.Sprint("stopped: ", err), n)
			require.Regexp(m.t, "--alone|--salvage", err, "each refusal names the way forward")
			if strings.Contains(err.Error(), "has diverged") {
				m.retired = append(m.retired, n.host)
				n.wipe()
			}
		}
	}
	m.startAll()
}

func (r *run) hasStopped() bool {
	select {
	case <-r.Done():
		return true
	default:
		return false
	}
}

// restore puts back any of the nodes, each to any of its backups, and often kills the leader too.
func (m *mistakes) restore() {
	if leader, _ := m.leading(); leader != nil && m.rng.IntN(2) == 0 {
		m.note("cut the power of", leader)
		leader.losePower()
	}
	share := 1 + m.rng.IntN(3)
	var chosen []*simNode
	for _, n := range m.nodes {
		if len(m.backups[n]) == 0 || m.rng.IntN(3) >= share {
			continue
		}
		chosen, m.restored = append(chosen, n), true
		if backup := m.backups[n][m.rng.IntN(len(m.backups[n]))]; m.rng.IntN(3) == 0 {
			m.note("restore a copy of", n)
			n.restoreCopy(backup)
		} else {
			m.note("restore a snapshot of", n)
			n.restoreSnapshot(backup)
		}
	}
	held := m.heldAnywhere()
	maps.DeleteFunc(m.owed, func(name string, _ bool) bool { return !held[name] })
	for _, n := range chosen {
		require.NoError(m.t, n.start())
	}
}

// startCopy starts a copy of a node beside a healthy cluster, at another address or alone. Neither may get in.
func (m *mistakes) startCopy() {
	m.mend()
	time.Sleep(3 * time.Second)
	leader, e := m.leading()
	if e == nil || e.Flush(m.t.Context()) != nil {
		return
	}
	n := m.nodes[m.rng.IntN(len(m.nodes))]
	if n.running().hasStopped() || !strings.Contains(m.members()+" ", strings.ToUpper(n.Name)+" ") {
		return
	}
	twin := &simNode{c: m.simCluster, Peer: Peer{n.Name, "twin:1"}, zone: n.zone, adjust: n.adjust}
	twin.host = n.host.cloneTo([]place{n.host.place.rebooted(), n.host.place.copied()}[m.rng.IntN(2)])
	if m.rng.IntN(2) == 0 {
		m.note("start elsewhere a copy of", n)
		require.NoError(m.t, twin.start())
		require.ErrorContains(m.t, twin.failure(), "another node named")
		return
	}
	m.note("start alone a copy of", n)
	opts := twin.options()
	opts.Alone = true
	alone, err := Open("data", opts)
	if err == nil {
		_ = alone.Close()
	}
	require.Error(m.t, err, "a copy fenced the cluster of leader %s", leader.Name)
}

// loseHead is followed by a restart of one node, which has --salvage for as long as HEAD is missing.
func (m *mistakes) loseHead() {
	n := m.nodes[m.rng.IntN(len(m.nodes))]
	m.note("delete HEAD and restart", n)
	m.bucket.remove("HEAD")
	m.write()
	time.Sleep(time.Duration(m.rng.Int64N(int64(2 * store.FlushInterval))))
	n.losePower()
	require.NoError(m.t, n.start())
}

// filesOf returns the files that an engine has whole.
func filesOf(e *Engine) (fileSet, error) {
	s, err := e.OpenFiles(e.store.Lifetime(), Ref{Disk: "a"}, OpenOptions{ReadOnly: true})
	if err != nil {
		return nil, err
	}
	defer s.Close()
	entries, err := s.ReadDir(Root, 0, 1000)
	files := fileSet{}
	for _, entry := range entries {
		attr, failure := s.Resolve(entry.Name)
		if failure != nil {
			return nil, failure
		}
		content, failure := readWhole(s, attr)
		if err = errors.Join(err, failure); content == contentFor(entry.Name) {
			files[entry.Name] = true
		}
	}
	return files, err
}

// filesIn returns what an operator could export from one data directory of a disk. An empty one shows the bucket.
func filesIn(disk *vfs.MemFS, dir string, bucket *memoryBucket) (fileSet, error) {
	opts := simulated(cloneFS(disk), &link{memoryBucket: bucket})
	remote(&opts)
	opts.ReadOnly, opts.Alone, opts.Salvage = true, true, true
	e, err := Open(dir, opts)
	if err != nil {
		return nil, err
	}
	defer e.Close()
	return filesOf(e)
}

// heldAnywhere returns the files that the bucket or any disk would still have after a power cut at this moment.
func (m *mistakes) heldAnywhere() fileSet {
	hosts := slices.Clone(m.retired)
	for _, n := range m.nodes {
		hosts = append(hosts, n.host)
	}
	bucket, disks := m.bucket.clone(), []*vfs.MemFS{vfs.NewCrashableMem()}
	for _, host := range hosts {
		disks = append(disks, host.mem.CrashClone(vfs.CrashCloneCfg{}))
	}
	held := fileSet{}
	for _, disk := range disks {
		dirs := []string{"data"}
		copies, _ := disk.List("data/kept")
		for _, name := range copies {
			dirs = append(dirs, "data/kept/"+name)
		}
		for _, dir := range dirs {
			files, err := filesIn(disk, dir, bucket)
			if err != nil {
				_, _ = fmt.Fprintf(&m.log, "--- %s cannot be exported: %v\n", dir, err)
			}
			maps.Copy(held, files)
		}
	}
	return held
}

func (m *mistakes) requireNothingLost() {
	requireSubset := func(want, got fileSet, where string) {
		for name := range want {
			require.True(m.t, got[name], "%s is missing from %s", name, where)
		}
	}
	inBucket, err := filesIn(vfs.NewCrashableMem(), "data", m.bucket.clone())
	require.NoError(m.t, err)
	requireSubset(m.flushed, inBucket, "the bucket")
	requireSubset(m.owed, m.heldAnywhere(), "the bucket and from every node")

	if _, e := m.leading(); e == nil && m.restored {
		return
	}
	m.mend()
	_, f := m.leader()
	m.await("flush", func() bool { _, f = m.leader(); return f.Flush(m.t.Context()) == nil })
	require.Empty(m.t, f.damage())
	if !m.restored {
		requireSubset(m.owed, must(filesOf(f.Engine)), "the cluster")
	}
}
