package engine

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A client reads a working set that drifts, and writes enough to turn every node's journal over. Meanwhile the cluster
// suffers the simulation's faults, leaders evict what they have, and files in the caches are damaged. No read may
// return wrong bytes or report damage, and in the end each voter must read all of the data right as the leader.
func TestClusterHistoriesWithEvictionNeverReturnDamage(t *testing.T) {
	ForEachClusterSeed(t, func(t *testing.T, seed uint64) {
		s := StartSimulation(t, seed, nil)
		c := &evictingClient{Simulation: s, rng: rand.New(rand.NewPCG(seed, 1)), content: noise(1, 2*mebibyte)}
		_, f := s.leader()
		f.createBlock("bulk", mebibyte)
		disk := f.createBlock("hot", int64(len(c.content)))
		writeInPieces(disk, c.content)
		require.NoError(t, disk.Sync())

		require.NoError(t, s.Run(c.work))
		require.NoError(t, s.broken)
		s.CheckVoters()
		for _, member := range must(s.Leader().Cluster(t.Context())).Nodes {
			for _, n := range s.nodes {
				if member.Votes && n.Name == member.Name {
					require.True(t, c.content == must(readAll(s.transferTo(n).block("hot"))), "node %s", n.Name)
				}
			}
		}
	})
}

type evictingClient struct {
	*Simulation
	rng     *rand.Rand
	content string // of the disk "hot", which never changes
	first   int    // the first page of the working set
}

func (c *evictingClient) work(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		n, e := c.leading()
		if e == nil {
			continue
		}
		r := n.running()
		if err := c.step(ctx, e); errors.Is(err, ErrDamaged) && r != nil && !r.dead() {
			c.breaks("node %s: %v", n.Name, err)
		}
	}
}

func (c *evictingClient) step(ctx context.Context, e *Engine) error {
	switch c.rng.IntN(12) {
	case 0, 1:
		return useBlock(ctx, e, "bulk", func(disk *File) error {
			return second(disk.WriteAt([]byte(c.content[:256<<10]), 0))
		})
	case 2:
		limit := int64(MinCacheSize >> c.rng.IntN(6))
		_, done, err := e.store.Lifetime().BeginCall(ctx)
		if err == nil {
			defer done()
			e.store.Probe().Evict(limit)
		}
		return err
	case 3:
		n := c.nodes[c.rng.IntN(len(c.nodes))]
		if r := n.running(); r != nil {
			damageCacheFile(r.host.mem, c.rng)
		}
		return nil
	}
	c.first++
	return useBlock(ctx, e, "hot", c.readWorkingSet)
}

func (c *evictingClient) readWorkingSet(disk *File) error {
	page := make([]byte, pageSize)
	for i := range 32 {
		offset := (c.first + i) * 37 * pageSize % len(c.content)
		if _, err := disk.ReadAt(page, int64(offset)); err != nil {
			return err
		}
		if c.content[offset:][:pageSize] != string(page) {
			c.breaks("the page at %d has wrong bytes", offset)
		}
	}
	return nil
}

func useBlock(ctx context.Context, e *Engine, name string, use func(*File) error) error {
	disk, err := e.OpenBlock(ctx, Ref{Disk: name}, OpenOptions{})
	if err != nil {
		return err
	}
	return errors.Join(use(disk), disk.Close())
}
