package index_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/index/indextest"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

type trees = map[uint64]*tree.Tree

func newTree(s *indextest.Store) *tree.Tree { return new(s.Trees.Open(tree.Ref{})) }

func branch(s *indextest.Store, of *tree.Tree) *tree.Tree { return new(s.Trees.Open(of.Freeze())) }

// fill gives a tree n keys with 100 bytes each.
func fill(s *indextest.Store, t *tree.Tree, n int) {
	for i := range n {
		s.Put(t, fmt.Sprintf("%06d", i), make([]byte, 100))
	}
}

// liveData returns the bytes of data that have references. It first checks the counts against the trees.
func liveData(t *testing.T, s *indextest.Store) (live int64) {
	snapshot := s.Snapshot()
	require.NoError(t, snapshot.Recount(s.Trees, func() error { return nil }))
	require.NoError(t, snapshot.Live(record.Partition{Lane: record.Data}, journal.Addr{}, s.End().Addr(),
		func(r journal.Range) error {
			live += r.Len
			return nil
		}))
	require.NoError(t, snapshot.Close())
	return live
}

// drain does all the queued releases that it can, and returns the nodes that the rest wait for.
func drain(t *testing.T, s *indextest.Store) (cold []journal.Range) {
	for {
		progress, err := s.Index.Drain(s.Trees, func(journal.Home) bool { return false })
		require.NoError(t, err)
		if !progress.Moved {
			return progress.Cold
		}
	}
}

func TestSharedDataLivesUntilItsLastTreeIsRemoved(t *testing.T) {
	s := indextest.New(t)
	parent := newTree(s)
	fill(s, parent, 1000)
	child := branch(s, parent)
	s.Put(child, "000007", make([]byte, 30))
	s.Commit(trees{1: parent, 2: child})
	require.EqualValues(t, 100_030, liveData(t, s))

	s.Commit(trees{1: nil})
	require.EqualValues(t, 99_930, liveData(t, s), "only the bytes that the branch overwrote die with the parent")

	s.Commit(trees{2: nil})
	require.Zero(t, liveData(t, s))
	require.Zero(t, s.Index.Applied().GetLiveBytes())
}

func TestOnlyTheUnreferencedPartOfARangeDies(t *testing.T) {
	s := indextest.New(t)
	disk := newTree(s)
	whole := s.Put(disk, "a", make([]byte, 5000))
	s.Commit(trees{1: disk})
	s.Point(disk, "a", whole.Slice(0, 1000))
	s.Point(disk, "b", whole.Slice(500, 1000))
	s.Point(disk, "c", whole.Slice(4000, 1000))
	s.Commit(trees{1: disk})
	require.EqualValues(t, 2500, liveData(t, s))
}

func TestARemovalQueuesColdNodesRatherThanWaitForTheBucket(t *testing.T) {
	s := indextest.New(t)
	disk := newTree(s)
	fill(s, disk, 1000)
	s.Commit(trees{1: disk})
	s.Cold = true
	s.Trees.Trim(0)
	s.Commit(trees{1: nil})
	s.Reopen() // The queue must survive a restart.

	cold := drain(t, s)
	require.NotEmpty(t, cold)
	require.Greater(t, s.Index.Applied().GetLiveBytes(), int64(100_000))
	for ; len(cold) > 0; cold = drain(t, s) {
		for _, node := range cold {
			require.NoError(t, s.Trees.Fetch(node))
		}
	}
	require.Zero(t, s.Index.Applied().GetLiveBytes())
}

func TestASnapshotDoesNotSeeLaterCommits(t *testing.T) {
	s := indextest.New(t)
	disk := newTree(s)
	fill(s, disk, 10)
	s.Commit(trees{1: disk})
	snapshot := s.Snapshot()
	s.Commit(trees{1: nil, 2: newTree(s)})

	var ids []uint64
	require.NoError(t, snapshot.EncodedStates(func(id uint64, _ []byte) { ids = append(ids, id) }))
	require.Equal(t, []uint64{1}, ids)
	require.NoError(t, snapshot.Recount(s.Trees, func() error { return nil }))
	require.NoError(t, snapshot.Close())
}

func TestCountingAfterAResetFindsTheSameLiveBytes(t *testing.T) {
	s := indextest.New(t)
	rng := rand.New(rand.NewPCG(1, 0))
	disks := trees{0: newTree(s)}
	for id := uint64(1); id < 20; id++ {
		disks[id] = branch(s, disks[rng.Uint64N(id)])
		for range 200 {
			s.Put(disks[id], fmt.Sprint(rng.IntN(2000)), make([]byte, 1+rng.IntN(300)))
		}
		s.Commit(disks)
	}
	want, wantData := s.Index.Applied().GetLiveBytes(), liveData(t, s)

	require.NoError(t, s.Index.Reset())
	for s.Index.Uncounted() != (journal.Addr{}) {
		_, err := s.Index.Count(s.Trees, journal.Addr{})
		require.NoError(t, err)
	}
	require.Equal(t, want, s.Index.Applied().GetLiveBytes())
	require.Equal(t, wantData, liveData(t, s))
}

// BenchmarkCommit measures a commit of 1,000 random overwrites in a tree of 100,000 keys.
func BenchmarkCommit(b *testing.B) {
	s := indextest.New(b)
	disk, rng := newTree(s), rand.New(rand.NewPCG(1, 0))
	fill(s, disk, 100_000)
	s.Commit(trees{1: disk})
	for b.Loop() {
		b.StopTimer()
		for range 1000 {
			s.Put(disk, fmt.Sprintf("%06d", rng.IntN(100_000)), make([]byte, 100))
		}
		b.StartTimer()
		s.Commit(trees{1: disk})
	}
}
