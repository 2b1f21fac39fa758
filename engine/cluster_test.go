package engine

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store"
)

// synced writes a file on the disk "a".
func synced(f *fixture, name, content string) {
	s := f.files("a")
	defer s.Close()
	require.NoError(f.t, put(s, name, content).Sync())
}

func contentOf(f *fixture, ref, name string) string {
	s := f.files(ref)
	defer s.Close()
	return get(s, name)
}

// holding starts a cluster whose disk a has a file that is not in the bucket.
func holding(t *testing.T, content string) *simCluster {
	c := startCluster(t)
	time.Sleep(time.Second) // for every node to have read the bucket
	c.bucketDown.Store(true)
	_, f := c.leader()
	require.NoError(t, f.create("a").Close())
	synced(f, "file", content)
	return c
}

func TestASyncedWriteOutlivesItsLeaderBeforeItReachesTheBucket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, noise(1, 700_000))
		old, _ := c.leader()
		old.losePower()
		old.wipe()
		_, f := c.leader()
		require.Equal(t, noise(1, 700_000), contentOf(f, "a", "file"))
		synced(f, "more", "written with the bucket still down")

		c.bucketDown.Store(false)
		require.NoError(t, old.start())
		c.awaitMembers("A B C")
		f = c.transferTo(old)
		require.Equal(t, "written with the bucket still down", contentOf(f, "a", "more"))
		require.Empty(t, f.damage())
	})
}

func TestASyncedWriteOutlivesAZoneThatHadTwoOfItsThreeCopies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newSimCluster(t, 0, "x", "x", "y", "y", "z")
		for _, n := range c.nodes {
			require.NoError(t, n.start())
		}
		c.awaitMembers("A B C D E")
		time.Sleep(time.Second) // for every node to have read the bucket
		f := c.transferTo(c.nodes[0])
		c.bucketDown.Store(true)
		c.isolate(c.nodes[2])
		c.isolate(c.nodes[3])
		require.NoError(t, f.create("a").Close())
		synced(f, "file", noise(1, 700_000))
		for _, n := range c.nodes[:2] {
			n.losePower()
			n.wipe()
		}
		c.heal()
		_, f = c.leader()
		require.Equal(t, noise(1, 700_000), contentOf(f, "a", "file"))
		c.bucketDown.Store(false)
	})
}

func TestWithoutAMajorityASyncFailsAndNothingIsRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "before")
		leader, f := c.leader()
		file := put(f.files("a"), "file", "lonely")
		c.isolate(leader)
		read := make(chan error)
		go func() { _, err := file.ReadAt(make([]byte, 1), 0); read <- err }()
		err := file.Sync()
		require.ErrorIs(t, err, ErrUnavailable)
		require.ErrorContains(t, err, "cannot reach a majority")
		require.ErrorIs(t, <-read, ErrUnavailable)

		_, f = c.leader()
		synced(f, "other", "x")
		c.heal()
		require.Equal(t, "before", contentOf(c.transferTo(leader), "a", "file"))
	})
}

func TestASingleNodeGrowsIntoAClusterWithItsDataInPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newSimCluster(t, 0, "x", "y", "z")
		single := &fixture{t: t, Engine: must(Open("data", c.nodes[1].options()))}
		put(single.create("a"), "file", noise(1, 300_000))
		single.checkpoint("a@old")
		c.bucketDown.Store(true) // so that it stops with writes that are only in its journal
		require.ErrorIs(t, single.Close(), ErrBucket)
		c.bucketDown.Store(false)

		c.startAll()
		for _, n := range c.nodes {
			f := c.transferTo(n)
			require.Equal(t, noise(1, 300_000), contentOf(f, "a@old", "file"))
			synced(f, n.Name, n.zone)
			require.Empty(t, f.damage())
		}
		require.NoError(t, c.nodes[1].stop())
		_, err := Open("data", c.nodes[1].options())
		require.ErrorContains(t, err, "is that of node b of a cluster")
	})
}

func TestMembersComeAndGoThroughValidLayoutsOnly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		ctx := t.Context()
		leader := func() *fixture { _, f := c.leader(); return f }
		join := func(name, zone string) (*simNode, error) {
			n := c.addMachine(name, zone)
			require.NoError(t, n.start())
			time.Sleep(time.Second)
			return n, leader().AddNode(ctx, n.Peer)
		}
		require.ErrorContains(t, leader().RemoveNode(ctx, "c"), "add node c's successor first")
		require.ErrorIs(t, leader().RemoveNode(ctx, "q"), ErrNotFound)
		require.ErrorContains(t, leader().AddNode(ctx, Peer{"q", "nowhere:1"}), "must be running")

		d := must(join("d", "x"))
		c.awaitMembers("A B C d")
		_, err := leader().TransferLead(ctx, "d")
		require.ErrorContains(t, err, "does not vote")
		_, err = join("e", "x")
		require.ErrorContains(t, err, `zone "x" would hold a majority`)
		must(join("f", "y"))
		c.awaitMembers("A B C D F")

		require.NoError(t, c.transferTo(c.nodes[0]).RemoveNode(ctx, "a"))
		c.await("a's leaving", func() bool { return len(c.members()) == len("B C D f") })
		require.NoError(t, leader().RemoveNode(ctx, "b"))
		c.awaitMembers("C D F")
		for _, n := range c.nodes[:3] {
			n.losePower()
		}
		f := c.transferTo(d)
		require.Equal(t, "kept", contentOf(f, "a", "file"))
		require.Empty(t, f.damage())
	})
}

func TestADeadNodeIsReplacedByItsNamesakeElsewhere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		dead := c.followers()[0]
		dead.losePower()
		heir := c.addMachine(dead.Name, dead.zone)
		require.NoError(t, heir.start())
		time.Sleep(2 * time.Second)
		_, f := c.leader()
		require.NoError(t, f.AddNode(t.Context(), heir.Peer))
		c.awaitMembers("A B C")
		require.Equal(t, "kept", contentOf(c.transferTo(heir), "a", "file"))
	})
}

func TestANodeMovesToAnotherAddressWithItsData(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		n := c.followers()[0]
		require.NoError(t, n.stop())
		n.Address = "elsewhere:1"
		require.NoError(t, n.start())
		time.Sleep(2 * time.Second)
		for range 30 { // though it keeps standing for election
			time.Sleep(100 * time.Millisecond)
			require.Contains(t, c.members(), strings.ToUpper(n.Name)+"!")
		}
		require.Contains(t, c.log.String(), "if it has moved, run 'coppice cluster add "+n.Name+"=elsewhere:1'")
		_, f := c.leader()
		require.NoError(t, f.AddNode(t.Context(), n.Peer))
		c.awaitMembers("A B C")
		require.Equal(t, "kept", contentOf(c.transferTo(n), "a", "file"))
	})
}

func TestAReplicaThatIsFarBehindStartsAgainFromTheBucket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		away := c.followers()[0]
		c.isolate(away)
		_, f := c.leader()
		synced(f, "large", noise(2, 8*mebibyte))
		require.NoError(t, f.Flush(t.Context()))
		c.heal()
		f = c.transferTo(away)
		require.Contains(t, c.log.String(), "starts again from the bucket")
		require.Equal(t, noise(2, 8*mebibyte), contentOf(f, "a", "large"))
		require.Empty(t, f.damage())
	})
}

func TestFollowersKeepTheirIndexAndGiveTheirJournalsBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		_, f := c.leader()
		for round := range byte(6) {
			synced(f, "large", noise(round, 3*mebibyte))
			time.Sleep(2 * store.FlushInterval)
		}
		live := f.liveBytes()
		for _, n := range c.followers() {
			require.Less(t, len(must(n.host.mem.List("data/journal")))*128<<10, MinCacheSize)
			status := must(c.transferTo(n).Status(t.Context()))
			require.False(t, status.Counting)
			require.Equal(t, live, status.LiveBytes)
		}
	})
}

func TestALeaderWhoseDiskIsFullHandsOverOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		fill := func(n *simNode) { n.host.mem.TestingSetDiskUsage(vfs.DiskUsage{TotalBytes: 2 << 20}) }
		full, _ := c.leader()
		for range 2 {
			c.transferTo(full)
			fill(full)
			time.Sleep(2 * time.Second)
			next, f := c.leader()
			require.NotEqual(t, full.Name, next.Name)
			require.Equal(t, "kept", contentOf(f, "a", "file"))
			smallHost(full.host.mem)
			time.Sleep(2 * store.FlushInterval)
		}

		for _, n := range c.nodes {
			fill(n)
		}
		time.Sleep(10 * time.Second)
		_, settled := c.leader()
		time.Sleep(time.Minute)
		_, f := c.leader()
		require.Same(t, settled.Engine, f.Engine)
	})
}

func TestDamageIsRepairedFromAnotherReplica(t *testing.T) {
	content := noise(1, 300_000)
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, content)
		leader, f := c.leader()
		leader.scribble(f.store.Position().Byte - 100_000)
		require.Equal(t, content, contentOf(f, "a", "file"))
		require.Contains(t, c.log.String(), "repairing damage")
	})
	synctest.Test(t, func(t *testing.T) { // in all of them at once, and in seals too
		c := holding(t, content)
		_, f := c.leader()
		synced(f, "second", content)
		synced(f, "third", content)
		time.Sleep(2 * time.Second)
		for i, n := range c.nodes {
			n.losePower()
			n.scribble(n.storedState().GetSynced().GetPlace() - 1 - int64(i)*350_000)
		}
		c.bucketDown.Store(false)
		c.startAll()
		for _, n := range c.nodes {
			require.Empty(t, c.transferTo(n).damage())
		}
		require.NotContains(t, c.log.String(), "lost part of its journal")
	})
}

func TestAReplicaPutBackToAnOldCopyRejoinsUnderANewID(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "old")
		c.bucketDown.Store(false)
		n := c.followers()[0]
		backup, id := n.host.mem.CrashClone(vfs.CrashCloneCfg{}), n.storedState().GetId()
		_, f := c.leader()
		synced(f, "file", "new")
		time.Sleep(time.Second)
		n.losePower()
		n.host = newFaultyHost(backup, 0, false)
		require.NoError(t, n.start())
		c.await("new id", func() bool { return n.storedState().GetId() != id })
		c.awaitMembers("A B C")
		require.Equal(t, "new", contentOf(c.transferTo(n), "a", "file"))
	})
}

func TestAMisplacedNodeIsRefusedByName(t *testing.T) {
	for want, misplace := range map[string]func(*simCluster) *simNode{
		"nodes a and b refuse the cluster key of node c": func(c *simCluster) *simNode {
			c.nodes[2].losePower()
			c.nodes[2].key = "another"
			return c.nodes[2]
		},
		"node a refuses the cluster key of node d": func(c *simCluster) *simNode {
			n := c.addMachine("d", "w")
			c.peers, n.key = c.peers[:1], "another"
			return n
		},
		`another node named "b" is running at host1:1`: func(c *simCluster) *simNode { return c.addMachine("b", "y") },
		"belongs to another cluster than nodes a and b": func(c *simCluster) *simNode {
			other := startCluster(c.t)
			other.nodes[2].losePower()
			c.nodes[2].losePower()
			c.nodes[2].host, c.nodes[2].adjust = other.nodes[2].host, func(o *Options) {
				o.Bucket = &link{memoryBucket: other.bucket}
			}
			return c.nodes[2]
		},
		"holds a store of its own": func(c *simCluster) *simNode {
			n := c.addMachine("d", "w")
			opts := n.options()
			opts.Bucket = &link{memoryBucket: newMemoryBucket()}
			require.NoError(c.t, must(Open("data", opts)).Close())
			return n
		},
		"holds no store; every node needs the cluster's --bucket": func(c *simCluster) *simNode {
			c.nodes[2].losePower()
			c.nodes[2].adjust = func(o *Options) { o.Bucket = &link{memoryBucket: newMemoryBucket()} }
			return c.nodes[2]
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := startCluster(t)
			n := misplace(c)
			require.NoError(t, n.start())
			require.ErrorContains(t, n.failure(), want)
			c.leader()
		})
	}
	synctest.Test(t, func(t *testing.T) {
		n := startCluster(t).nodes[0]
		n.losePower()
		n.zone = "w"
		require.ErrorContains(t, n.start(), "is that of node a in zone x")
	})
}

func TestAClusterIsNotFoundedOnAnUnsafeLayout(t *testing.T) {
	for want, zones := range map[string][]string{
		`zone "x" would hold a majority, 2 of 3`: {"x", "y", "x"},
		`zone "y" would hold a majority, 3 of 5`: {"x", "y", "y", "z", "y"},
		"a cluster is 3 or 5 nodes":              {"w", "x", "y", "z"},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := newSimCluster(t, 0, zones...)
			c.startAll()
			for _, n := range c.nodes {
				require.ErrorContains(t, n.failure(), want)
			}
			require.Empty(t, c.bucket.list(""))
		})
	}
}

func TestWipedNodesNeverFoundAClusterOverTheOldOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		_, f := c.leader()
		require.NoError(t, f.Flush(t.Context()))
		for _, n := range c.nodes {
			n.losePower()
			n.wipe()
		}
		c.startAll()
		require.ErrorContains(t, c.nodes[0].failure(), "pass --take-over")
		c.nodes[0].adjust = func(o *Options) { o.TakeOver = true }
		require.NoError(t, c.nodes[0].start())
		_, f = c.leader()
		require.Equal(t, "kept", contentOf(f, "a", "file"))
	})
}

func TestTheLastReplicaServesAloneWithWhatTheBucketLacks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, noise(1, 200_000))
		time.Sleep(time.Second)
		survivor := c.followers()[0]
		for _, n := range c.nodes {
			n.losePower()
		}
		c.bucketDown.Store(false)
		opts := survivor.options()
		for _, opts.Alone = range []bool{true, false} {
			f := &fixture{t: t, Engine: must(Open("data", opts))}
			require.Equal(t, noise(1, 200_000), contentOf(f, "a", "file"))
			require.Empty(t, f.damage())
			require.NoError(t, f.Close())
		}
		for _, n := range c.nodes {
			if n != survivor {
				require.NoError(t, n.start())
				require.ErrorIs(t, n.failure(), ErrFenced)
			}
		}
	})
}

func TestASurvivorThatTheBucketHasLeftBehindServesTheBucket(t *testing.T) {
	for name, sizes := range map[string]struct{ own, missed int }{
		"a little behind": {0, 1000}, "far behind": {0, 900_000},
		"with a short tail of its own": {1000, 900_000}, "with a long one": {900_000, 1000},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := holding(t, "kept")
				survivor, f := c.leader()
				disk := f.files("a")
				file := put(disk, "lonely", "")
				require.NoError(t, file.Sync())
				if c.isolate(survivor); sizes.own > 0 {
					_, _ = file.WriteAt([]byte(noise(1, sizes.own)), 0)
					require.Error(t, file.Sync())
				}
				time.Sleep(3 * time.Second)
				survivor.losePower()
				c.bucketDown.Store(false)
				_, f = c.leader()
				synced(f, "missed", noise(2, sizes.missed))
				require.NoError(t, f.Flush(t.Context()))
				for _, n := range c.nodes {
					n.losePower()
				}
				for pass := range 3 {
					opts := survivor.options()
					opts.Alone, opts.ReadOnly = pass < 2, pass == 0
					e, err := Open("data", opts)
					require.NoError(t, err)
					f := &fixture{t: t, Engine: e}
					require.Equal(t, "kept", contentOf(f, "a", "file"))
					// The tail is its own to show, since it cannot know who was told of it.
					if opts.ReadOnly && sizes.own > 0 {
						require.ErrorIs(t, second(f.files("a").Resolve("missed")), ErrNotFound)
						require.NoError(t, f.Close())
						continue
					}
					require.Equal(t, noise(2, sizes.missed), contentOf(f, "a", "missed"))
					require.Empty(t, contentOf(f, "a", "lonely"))
					if !opts.ReadOnly {
						synced(f, "new", "x")
					}
					require.Empty(t, f.damage())
					require.NoError(t, f.Close())
				}
			})
		})
	}
}

func TestAReplicaThatIsReadAloneStaysInItsCluster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, noise(1, 600_000))
		c.bucketDown.Store(false)
		_, f := c.leader()
		require.NoError(t, f.Flush(t.Context()))
		c.bucketDown.Store(true)
		synced(f, "late", noise(2, 200_000))
		time.Sleep(time.Second)
		for _, n := range c.nodes {
			n.losePower()
		}
		c.bucketDown.Store(false)
		requireFiles := func(f *fixture) {
			require.Equal(t, noise(1, 600_000), contentOf(f, "a", "file"))
			require.Equal(t, noise(2, 200_000), contentOf(f, "a", "late"))
			require.Empty(t, f.damage())
		}
		for _, n := range c.nodes {
			opts, before := n.options(), n.filesIn("data/journal", "data/index")
			opts.Alone, opts.ReadOnly = true, true
			f := &fixture{t: t, Engine: must(Open("data", opts))}
			requireFiles(f)
			require.NoError(t, f.Close())
			require.Equal(t, before, n.filesIn("data/journal", "data/index"))
		}
		c.startAll()
		for _, n := range c.nodes {
			requireFiles(c.transferTo(n))
		}
	})
}

func TestATakeOverFencesAWholeCluster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		_, f := c.leader()
		require.NoError(t, f.Flush(context.Background()))
		heir := newHost(t, c.bucket, remote, func(o *Options) { o.TakeOver = true })
		heir.start()
		file := put(f.files("a"), "late", "x")
		time.Sleep(2 * store.FlushInterval)
		require.Error(t, file.Sync())
		for _, n := range c.nodes {
			require.ErrorIs(t, n.failure(), ErrFenced)
		}
		require.Equal(t, "kept", contentOf(heir, "a", "file"))
	})
}

func TestAClustersKeyChangesInTwoRollingRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old, next := []byte("the key it was founded with"), []byte("the key that replaces that")
		c := newSimCluster(t, 0, "x", "y", "z")
		for pass, keys := range [][2][]byte{{old, nil}, {old, next}, {next, old}, {next, nil}} {
			for _, n := range c.nodes {
				if n.adjust = func(o *Options) { o.Key, o.OldKey = keys[0], keys[1] }; pass > 0 {
					require.NoError(t, n.stop())
					require.NoError(t, n.start())
					c.awaitMembers("A B C")
					_, f := c.leader()
					require.NoError(t, f.create(fmt.Sprint(n.Name, pass)).Close())
					require.NoError(t, f.Flush(t.Context()))
				}
			}
			c.startAll()
			c.leader()
		}
		for _, n := range c.nodes {
			f := c.transferTo(n)
			require.Len(t, must(f.Disks(t.Context())), 9)
			require.Empty(t, f.damage())
		}
	})
}

func TestSpaceComesBackWhileTheLeadKeepsMoving(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const term, grace = 10 * time.Second, 45 * time.Second
		var w world
		c := newSimCluster(t, 0, "x", "y", "z")
		for _, n := range c.nodes {
			n.adjust = func(o *Options) { o.Grace = grace; w.reachable(o) }
		}
		c.startAll()
		_, f := c.leader()
		require.NoError(t, f.create("a").Close())
		synced(f, "file", noise(1, mebibyte))
		must(f.Checkpoint(t.Context(), "a", CheckpointOptions{TTL: 2 * term}))
		require.NoError(t, f.files("a").Unlink(Root, "file"))
		require.NoError(t, f.Flush(t.Context()))
		acme := f.housed("acme", noise(2, mebibyte))
		require.NoError(t, acme.Flush(t.Context()))
		require.NoError(t, acme.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{Force: true, Purge: true}))
		require.NoError(t, acme.Flush(t.Context()))
		terms := 0
		rotate := func(lasting time.Duration) {
			for range lasting / term {
				terms++
				f = c.transferTo(c.nodes[terms%2])
				synced(f, "file", fmt.Sprint(terms))
				must(must(f.In("acme")).Create(t.Context(), fmt.Sprint("d", terms), CreateOptions{}))
				time.Sleep(term)
			}
		}
		rotate(grace - term)
		require.Greater(t, w.link("acme").size(""), int64(mebibyte), "the grace period is not over")
		rotate(3 * term)
		require.Empty(t, f.checkpointNames())
		require.NoError(t, f.catalog.PurgeDeletedBefore(time.Now().UnixNano(), "the test does not wait for a day"))
		require.Greater(t, c.bucket.size(""), int64(mebibyte), "the grace period is not over")
		rotate(grace + 3*term)
		require.Less(t, c.bucket.size(""), int64(mebibyte/4))
		require.Less(t, w.link("acme").size(""), int64(mebibyte/4), "so it does in a tenant's own bucket")
		require.Empty(t, f.damage())
	})
}
