package engine

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store"
)

// These tests are of a cluster in which a tenant's data waits in the journal for the tenant's own bucket.

// newClusterIn returns three nodes that can reach tenants' buckets, and have not started.
func newClusterIn(t *testing.T, w *world, adjust ...func(*Options)) *simCluster {
	c := newSimCluster(t, 0, "x", "y", "z")
	for _, n := range c.nodes {
		n.adjust = func(o *Options) {
			w.reachable(o)
			for _, adjust := range adjust {
				adjust(o)
			}
		}
	}
	return c
}

// startClusterOutage returns a cluster whose logs all begin after the waiting data.
func startClusterOutage(t *testing.T, w *world, adjust ...func(*Options)) *simCluster {
	c := newClusterIn(t, w, adjust...)
	c.startAll()
	_, f := c.leader()
	f.startOutage(w)
	c.moveLogsOn()
	return c
}

// moveLogsOn writes more than the nodes keep of their logs.
func (c *simCluster) moveLogsOn() {
	_, f := c.leader()
	name := fmt.Sprint("bulk", f.catalog.LastID())
	require.NoError(c.t, f.create(name).Close())
	for i := range byte(4) {
		f.writeAs("", name, "file", noise(i, mebibyte))
		require.NoError(c.t, f.Flush(c.t.Context()))
	}
	time.Sleep(3 * store.FlushInterval)
}

// requireWaitingOn has a node lead, and read the waiting data. A start may need the tenant's bucket for the rest of
// the disk's map, so that can be read but not written.
func (c *simCluster) requireWaitingOn(n *simNode, w *world) *fixture {
	c.t.Helper()
	w.link("acme").intercept(func(verb, _ string, do func() error) error {
		if verb == "put" {
			return errUnplugged
		}
		return do()
	})
	f := c.transferTo(n)
	require.True(c.t, f.readAs("acme", "a", "waiting") == waitingContent)
	require.Positive(c.t, f.waitingBytes())
	require.False(c.t, c.bucket.holds(waitingContent[:100]))
	return f
}

// hasWaitingSegment reports whether the node has the journal's second segment, which the waiting data fills.
func (n *simNode) hasWaitingSegment() bool {
	return slices.ContainsFunc(must(n.host.mem.List("data/journal")), func(name string) bool {
		return strings.HasPrefix(name, fmt.Sprintf("%016x.", 128<<10))
	})
}

func (c *simCluster) requireCatchUp(w *world) {
	c.t.Helper()
	w.link("acme").mend()
	_, f := c.leader()
	require.NoError(c.t, must(f.In("acme")).Flush(c.t.Context()))
	require.Empty(c.t, f.damage())
	require.True(c.t, w.alone(c.t, "acme", readOnly).readAs("acme", "a", "waiting") == waitingContent)
}

func TestATenantsWaitingDataOutlivesEveryNodeThatFirstHadIt(t *testing.T) {
	for name, key := range map[string][]byte{"with no key": nil, "with a key": keyIn("server")} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var w world
				c := startClusterOutage(t, &w, func(o *Options) { o.Key = key })
				for _, n := range c.nodes {
					c.requireWaitingOn(n, &w)
					n.losePower()
					n.wipe()
					require.NoError(t, n.start())
					c.leader()
					c.awaitMembers("A B C")
					require.Greater(t, n.storedState().GetStart(), int64(mebibyte), "its log reaches back to the data")
				}
				for _, n := range c.nodes {
					n.losePower()
				}
				c.startAll()
				for _, n := range c.nodes {
					c.requireWaitingOn(n, &w)
					require.True(t, n.hasWaitingSegment())
				}
				c.requireCatchUp(&w)

				time.Sleep(3 * store.FlushInterval)
				for _, n := range c.nodes {
					require.False(t, n.hasWaitingSegment())
				}
			})
		})
	}
}

func TestANodeIsRemovedOnlyOnceItsSuccessorHasTheWaitingData(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		c, ctx := startClusterOutage(t, &w), t.Context()
		f := c.transferTo(c.nodes[0])
		joiner := c.addMachine("d", "z")
		joiner.adjust = w.reachable
		joiner.refuseWritesBefore.Store(mebibyte)
		require.NoError(t, joiner.start())
		time.Sleep(time.Second)
		require.NoError(t, f.AddNode(ctx, joiner.Peer))
		require.NoError(t, f.RemoveNode(ctx, "c"))
		time.Sleep(time.Minute)
		require.Equal(t, "A B C! d", c.members())
		require.Greater(t, must(f.Cluster(ctx)).Nodes[3].Behind, int64(len(waitingContent)))

		joiner.refuseWritesBefore.Store(0)
		c.awaitMembers("A B D")
		c.requireWaitingOn(joiner, &w)
		c.requireCatchUp(&w)
	})
}

func TestANodeThatASnapshotResetKeepsItsWaitingDataAndLeadsOnlyWithTheRest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		c, ctx, later := startClusterOutage(t, &w), t.Context(), noise(7, 200_000)
		f, away := c.transferTo(c.nodes[0]), c.nodes[2]
		require.NoError(t, away.stop())
		c.moveLogsOn()
		f.writeAs("acme", "a", "later", later)
		away.refuseWritesBefore.Store(f.store.Position().Byte)
		c.moveLogsOn()
		require.NoError(t, away.start())
		time.Sleep(time.Minute)
		require.Equal(t, "A B C", c.members())
		require.True(t, away.hasWaitingSegment())
		require.ErrorContains(t, second(f.TransferLead(ctx, away.Name)), "down or behind")

		c.nodes[1].losePower()
		f.writeAs("acme", "a", "last", "only two nodes have this")
		c.nodes[0].losePower()
		require.NoError(t, c.nodes[1].start())
		time.Sleep(time.Minute)
		n, _ := c.leading()
		require.Nil(t, n, "the only node with the whole log lacks waiting data")

		away.refuseWritesBefore.Store(0)
		f = c.requireWaitingOn(away, &w)
		require.True(t, f.readAs("acme", "a", "later") == later)
		require.Equal(t, "only two nodes have this", f.readAs("acme", "a", "last"))
	})
}

func TestDamagedWaitingDataIsRepairedFromAnotherReplica(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		c := startClusterOutage(t, &w)
		leader, _ := c.leader()
		leader.scribble(200_000)
		c.requireWaitingOn(leader, &w)
		c.requireCatchUp(&w)
	})
}

func TestWaitingDataThatIsDamagedOnEveryNodeDoesNotStopTheCluster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		c := startClusterOutage(t, &w)
		for _, n := range c.nodes {
			n.losePower()
			n.scribble(200_000)
		}
		w.link("acme").mend()
		c.startAll()
		_, f := c.leader()
		require.Equal(t, "waiting", f.damage()[0].Path)
	})
}

func TestAClusterIsFoundedAndLeftWithATenantsWaitingData(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		c := newClusterIn(t, &w)
		single := &fixture{t: t, Engine: must(Open("data", c.nodes[1].options()))}
		single.startOutage(&w)
		require.ErrorIs(t, single.Close(), ErrBucket)
		c.startAll()
		c.awaitMembers("A B C")
		for _, n := range c.nodes {
			n.losePower()
		}

		opts := c.nodes[2].options()
		opts.Alone = true
		w.link("acme").mend()
		alone := &fixture{t: t, Engine: must(Open("data", opts))}
		require.True(t, alone.readAs("acme", "a", "waiting") == waitingContent)
		require.Empty(t, alone.damage())
		require.NoError(t, alone.Close())
		require.False(t, c.bucket.holds(waitingContent[:100]))
	})
}

func TestAClusterThatIsStoppedWithWaitingDataDoesNotReleaseItsStore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		c := startClusterOutage(t, &w)
		for _, n := range c.nodes {
			require.NoError(t, n.stop())
		}
		require.Contains(t, c.log.String(), "the cluster stops without releasing its store")
		require.NotContains(t, c.log.String(), "has been flushed and released")
		c.startAll()
		c.requireCatchUp(&w)
	})
}

func TestAClusterOfFormat1StopsFlushingRatherThanLeakATenantsData(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		c := newClusterIn(t, &w, func(o *Options) { o.newestFormat = 1 })
		c.startAll()
		_, f := c.leader()
		f.startOutage(&w)
		require.ErrorContains(t, f.Flush(t.Context()), "finish the upgrade, or give the tenant")
		require.Empty(t, f.store.Flushed().Waiting)

		for _, n := range c.nodes {
			n.losePower()
			n.adjust = w.reachable
			require.NoError(t, n.start())
			c.leader()
			c.awaitMembers("A B C")
		}
		c.await("flush", func() bool {
			_, f = c.leader()
			return f.Flush(t.Context()) == nil
		})
		c.requireWaitingOn(c.nodes[0], &w)
		c.requireCatchUp(&w)
	})
}
