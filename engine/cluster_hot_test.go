package engine

import (
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// countPackReads has a node, from its next start, count its requests for packs.
func (n *simNode) countPackReads(reads *atomic.Int64) {
	n.adjust = func(o *Options) {
		withHotCache(o)
		l := o.Bucket.(*link)
		network := *l.between.Load()
		l.intercept(func(verb, key string, do func() error) error {
			if verb == "get" && strings.HasPrefix(key, "packs/") {
				reads.Add(1)
			}
			return network(verb, key, do)
		})
	}
}

func TestANewLeaderHasWhatTheLastOneReadMost(t *testing.T) {
	SkipBulkWork(t)
	// Each of these happens to the followers once the leader's working set is hot.
	for name, disturb := range map[string]func(*simCluster, *simNode){
		"they keep it": func(*simCluster, *simNode) {},
		"they lose their disks, and fetch it": func(c *simCluster, n *simNode) {
			n.losePower()
			n.wipe()
			require.NoError(c.t, n.start())
			c.awaitMembers("A B C")
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c, reads := startCountingCluster(t)
				old, f := c.leader()
				w := f.writeWorkingSet(4*pageSize, func(part workingSet) { f.readPages(part, 3) })
				for _, n := range c.followers() {
					disturb(c, n)
				}
				time.Sleep(15 * time.Second)
				f.writeAndScan("bulk")
				time.Sleep(30 * time.Second)

				old.losePower()
				_, f = c.leader()
				before := reads.Load()
				f.readPages(w, 1)
				require.Equal(t, before, reads.Load())
			})
		})
	}
}

func startCountingCluster(t *testing.T) (*simCluster, *atomic.Int64) {
	c, reads := newSimCluster(t, 0, "x", "y", "z"), new(atomic.Int64)
	for _, n := range c.nodes {
		n.countPackReads(reads)
	}
	c.startAll()
	return c, reads
}

func TestFollowersKeepHotDataFromTheirOwnJournalsAndThroughARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, reads := startCountingCluster(t)
		_, f := c.leader()
		w := f.writeWorkingSet(pageSize, func(part workingSet) { f.readPages(part, 3) })
		time.Sleep(15 * time.Second)
		before := reads.Load()
		writeInPieces(f.createBlock("bulk", 2*hotCacheSize), noise(2, 2*hotCacheSize))
		time.Sleep(2 * time.Minute)
		require.Less(t, reads.Load()-before, int64(3), "at most a pack of nodes for each follower")

		followers := c.followers()
		for _, n := range c.nodes {
			require.NoError(t, n.stop())
		}
		for _, n := range followers {
			require.NoError(t, n.start())
		}
		_, f = c.leader()
		before = reads.Load()
		f.readPages(w, 1)
		require.Equal(t, before, reads.Load())
	})
}
