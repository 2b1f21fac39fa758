package engine

import (
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store"
)

// takeOverAsks takes a bucket over, and reports whether the new server had to ask the last owner first.
func takeOverAsks(t *testing.T, b *memoryBucket, adjust ...func(*Options)) (heir *fixture, asked bool) {
	heir = newHost(t, b, append(adjust, remote, takeOver, asking)...)
	heir.link.intercept(func(verb, key string, do func() error) error {
		if verb == "put" && key == "QUESTION" {
			asked = true
		}
		return do()
	})
	heir.start()
	return heir, asked
}

func (c *simCluster) stopInTurn(nodes ...*simNode) {
	for _, n := range nodes {
		require.NoError(c.t, n.stop())
	}
}

// stopTogether begins to stop each node a given time after the one before it.
func (c *simCluster) stopTogether(gap time.Duration, nodes ...*simNode) {
	var closing sync.WaitGroup
	for _, n := range nodes {
		r := n.running()
		closing.Go(func() { _ = r.Close() }) // Closing it again below gives the same result.
		time.Sleep(gap)
	}
	closing.Wait()
	c.stopInTurn(nodes...)
}

func TestAClusterThatIsStoppedReleasesItsStoreWithEveryWrite(t *testing.T) {
	for name, stop := range map[string]func(c *simCluster, leader *simNode, followers []*simNode){
		"leader first": func(c *simCluster, l *simNode, f []*simNode) { c.stopInTurn(l); c.stopInTurn(f...) },
		"leader last":  func(c *simCluster, l *simNode, f []*simNode) { c.stopInTurn(append(f, l)...) },
		"at once":      func(c *simCluster, l *simNode, f []*simNode) { c.stopTogether(0, append(f, l)...) },
		"as the lead is handed over": func(c *simCluster, l *simNode, f []*simNode) {
			c.stopTogether(25*time.Millisecond, append([]*simNode{l}, f...)...)
		},
		"after one has died": func(c *simCluster, l *simNode, f []*simNode) {
			f[0].losePower()
			c.stopInTurn(append(f[1:], l)...)
		},
	} {
		for _, zones := range []string{"x y z", "x x y y z"} {
			t.Run(name+" in "+zones, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					c := newSimCluster(t, 0, strings.Fields(zones)...)
					c.startAll()
					leader, f := c.leader()
					require.NoError(t, f.create("a").Close())
					written := keepSyncing(func() *Engine { _, e := c.leading(); return e })
					time.Sleep(time.Second)
					stop(c, leader, c.followers())

					heir, asked := takeOverAsks(t, c.bucket)
					requireAll(heir, written())
					require.False(t, asked)
				})
			})
		}
	}
}

func TestAReleasedClusterTakesWritesAgainOnlyOnceItHasClaimedTheBucket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		followers := c.followers()
		c.stopInTurn(followers...)

		c.bucketDown.Store(true) // The last node needs no answer from the bucket to be elected again.
		require.NoError(t, followers[0].start())
		for range 100 {
			time.Sleep(100 * time.Millisecond)
			if _, e := c.leading(); e != nil {
				require.ErrorIs(t, trySync(e, "early", "early"), ErrReadOnly)
			}
		}
		c.bucketDown.Store(false)
		_, f := c.leader()
		f.mustFlush()
		require.NoError(t, trySync(f.Engine, "later", "later"))
		heir, asked := takeOverAsks(t, c.bucket)
		require.True(t, asked)
		requireAll(heir, []string{"later"})
	})
}

func TestARollingRestartReleasesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		for _, n := range c.nodes {
			c.transferTo(n)
			time.Sleep(time.Second)
			c.bucketDown.Store(true)
			require.NoError(t, n.stop())
			_, f := c.leader()
			require.NoError(t, trySync(f.Engine, n.Name, n.Name))
			c.bucketDown.Store(false)
			require.NoError(t, n.start())
			c.awaitMembers("A B C")
		}
		require.NotContains(t, c.log.String(), "releas")
	})
}

func TestALeaderThatHasLostItsMajorityReleasesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		leader, _ := c.leader()
		c.isolate(leader)
		require.NoError(t, leader.stop())
		_, f := c.leader()
		require.NoError(t, trySync(f.Engine, "later", "later"))
		heir, asked := takeOverAsks(t, c.bucket)
		require.True(t, asked)
		requireAll(heir, []string{"later"})
	})
}

func TestACleanStopReleasesATenantsBucket(t *testing.T) {
	for name, stopped := range map[string]func(*testing.T, *world){
		"of a server with a bucket": func(t *testing.T, w *world) {
			f := newFixture(t, remote, w.reachable, inBackground)
			f.housed("acme", "content")
			require.NoError(t, f.Close())
			heir, asked := takeOverAsks(t, f.link.memoryBucket, w.reachable, inBackground)
			require.False(t, asked)
			time.Sleep(time.Second) // It claims the tenant's bucket, and must release that again.
			require.NoError(t, heir.Close())
		},
		"of a server with none": func(t *testing.T, w *world) {
			f := newFixture(t, w.reachable, inBackground)
			f.housed("acme", "content")
			require.NoError(t, f.Close())
		},
		"of a cluster": func(t *testing.T, w *world) {
			c := newSimCluster(t, 0, "x", "y", "z")
			for _, n := range c.nodes {
				n.adjust = w.reachable
			}
			c.startAll()
			_, f := c.leader()
			f.housed("acme", "content")
			c.stopTogether(0, c.nodes...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var w world
				stopped(t, &w)
				heir, asked := takeOverAsks(t, w.link("acme").memoryBucket)
				require.False(t, asked)
				require.Equal(t, "content", heir.readAs("acme", "a", "file"))
			})
		})
	}
}

func TestATenantsWriteIsNotAcceptedWhileItsBucketIsReleased(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		f := newFixture(t, remote, w.reachable, inBackground)
		f.housed("acme", "content")
		require.NoError(t, f.Close())

		restarted := f.cloneTo(f.place, w.reachable) // It has no background work to claim the bucket for it.
		restarted.start()
		restarted.halt(0)
		restarted.start()
		require.NoError(t, put(restarted.filesAs(must(restarted.In("acme")), "a"), "file", "later").Sync())
		_, asked := takeOverAsks(t, w.link("acme").memoryBucket)
		require.True(t, asked)
	})
}

func TestAServerOnACopyOfItsBucketLeavesATenantsBucketToTheOriginal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		f := newFixture(t, remote, w.reachable, inBackground)
		f.housed("acme", "first")
		require.NoError(t, f.Close())
		backup := f.link.clone()
		startCopy := func(adjust ...func(*Options)) *fixture {
			named := func(o *Options) { o.BucketName = "the copy" }
			other := newHost(t, backup.clone(), append(adjust, remote, w.reachable, takeOver, named)...)
			other.start()
			return other
		}
		write := func(f *fixture) error {
			acme := must(f.In("acme"))
			put(f.filesAs(acme, "a"), "file", "second")
			return acme.Flush(t.Context())
		}

		head := w.link("acme").head()
		idle := startCopy(inBackground)
		time.Sleep(2 * store.FlushInterval)
		require.NoError(t, idle.Close())
		require.Equal(t, head, w.link("acme").head(), "a copy that writes nothing claims nothing")

		f.start()
		time.Sleep(2 * store.FlushInterval)
		head = w.link("acme").head()
		copied := startCopy()
		require.ErrorContains(t, write(copied), "acme belongs to a server on")
		require.Equal(t, head, w.link("acme").head())

		require.NoError(t, f.Close())
		head = w.link("acme").head()
		require.ErrorContains(t, write(copied), "restart this one with --salvage", "the original may start again")
		_, _ = copied.GC(t.Context(), GCOptions{Grace: new(time.Duration)})
		require.NoError(t, copied.Close())
		require.Equal(t, head, w.link("acme").head())
		require.NoError(t, write(startCopy(salvage)))
	})
}
