package engine

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store"
)

// backUp returns the node's disk as it is now.
func (n *simNode) backUp() *faultyHost { return n.host.cloneTo(n.host.place) }

// restoreSnapshot leaves the node stopped, on a disk that it cannot tell from its own after a power cut.
func (n *simNode) restoreSnapshot(backup *faultyHost) {
	n.losePower()
	n.host = backup.cloneTo(backup.place.rebooted())
}

// restoreCopy leaves the node stopped, on files that were copied from a backup.
func (n *simNode) restoreCopy(backup *faultyHost) {
	n.losePower()
	n.host = backup.cloneTo(backup.place.rebooted().copied())
}

// exported opens a data directory on the node's disk as an operator would, to copy out what it holds.
func (n *simNode) exported(dir string) *fixture {
	opts := n.options()
	opts.Alone, opts.ReadOnly = true, true
	f := &fixture{t: n.c.t, Engine: must(Open(dir, opts))}
	n.c.t.Cleanup(func() { _ = f.Close() })
	return f
}

func TestARestoredClusterNeverOverwritesItsNewerBucket(t *testing.T) {
	for name, restore := range map[string]func(*simNode, *faultyHost){
		"from snapshots": (*simNode).restoreSnapshot, "from copies": (*simNode).restoreCopy,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := holding(t, "old")
				c.bucketDown.Store(false)
				var backups []*faultyHost
				for _, n := range c.nodes {
					backups = append(backups, n.backUp())
				}
				_, f := c.leader()
				synced(f, "flushed", noise(1, 100_000))
				f.mustFlush()
				for i, n := range c.nodes {
					restore(n, backups[i])
				}
				head := c.bucket.head()
				c.startAll()
				for _, n := range c.nodes {
					require.ErrorContains(t, n.failure(), "the bucket is newer than the journal of every node")
				}
				require.Equal(t, head, c.bucket.head())

				opts := c.nodes[0].options()
				opts.Alone = true
				require.NoError(t, must(Open("data", opts)).Close())
				c.nodes[1].wipe()
				c.nodes[2].wipe()
				c.startAll()
				_, f = c.leader()
				synced(f, "more", noise(2, 900_000))
				f.gc()
				require.Equal(t, noise(1, 100_000), contentOf(f, "a", "flushed"))
				require.Empty(t, f.damage())
			})
		})
	}
}

// forgetful sets up a cluster in which only the leader, which has lost power, still has the file "acknowledged". One
// follower was down when that was written, and the other has been restored. The leader had so long to note the commit.
func forgetful(t *testing.T, restore func(*simNode, *faultyHost), toNote time.Duration) (*simCluster, *simNode) {
	c := holding(t, "old")
	c.bucketDown.Store(false)
	leader, f := c.leader()
	f.mustFlush()
	time.Sleep(2 * time.Second)
	followers := c.followers()
	backup := followers[0].backUp()
	followers[1].losePower()
	c.bucketDown.Store(true)
	synced(f, "acknowledged", "acknowledged")
	time.Sleep(toNote)
	leader.losePower()
	c.bucketDown.Store(false)
	restore(followers[0], backup)
	for _, n := range followers {
		require.NoError(t, n.start())
	}
	return c, leader
}

func TestANodeRestoredFromACopyElectsNoLeaderThatLacksAcknowledgedWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, old := forgetful(t, (*simNode).restoreCopy, 0)
		time.Sleep(30 * time.Second)
		_, leader := c.leading()
		require.Nil(t, leader)
		require.Contains(t, c.log.String(), "waiting_for="+old.Name)

		require.NoError(t, old.start())
		for _, n := range c.nodes {
			requireAll(c.transferTo(n), []string{"acknowledged"})
		}
	})
}

func TestSnapshotsDoNotOutvoteARunningNodeThatHasAcknowledgedWrites(t *testing.T) {
	for range 5 { // Each node's election timeout is random.
		synctest.Test(t, func(t *testing.T) {
			c, old := forgetful(t, (*simNode).restoreSnapshot, 0)
			require.NoError(t, old.start())
			_, f := c.leader()
			requireAll(f, []string{"acknowledged"})
		})
	}
}

func TestAClusterDoesNotGoOnInACopyOfItsBucketThatLacksTheLastFlush(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "old")
		c.bucketDown.Store(false)
		_, f := c.leader()
		f.mustFlush()
		old := c.bucket.clone()
		synced(f, "later", "later")
		f.mustFlush()
		followers := c.followers() // They have yet to hear of that flush.
		startOn := func(b *memoryBucket) {
			for _, n := range c.nodes {
				n.losePower()
				n.adjust = func(o *Options) { o.Bucket, o.BucketName = &link{memoryBucket: b}, "s3://copy" }
			}
			for _, n := range followers {
				require.NoError(t, n.start())
			}
		}

		head := old.head()
		startOn(old)
		time.Sleep(30 * time.Second)
		require.Equal(t, head, old.head())
		require.Contains(t, c.log.String(), "its --bucket has changed")

		followers[0].losePower()
		alone := followers[0].options()
		alone.Alone = true
		require.ErrorContains(t, second(Open("data", alone)), "s3://copy is an old copy")

		startOn(c.bucket.clone())
		_, f = c.leader()
		requireAll(f, []string{"later"})
	})
}

func TestAReplicaNeverDropsWhatItKnowsToBeCommitted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, old := forgetful(t, (*simNode).restoreSnapshot, 2*time.Second)
		for restart := range 4 {
			n, f := c.leader()
			synced(f, fmt.Sprint("other-", restart), noise(1, 200_000))
			f.mustFlush()
			require.NoError(t, old.start())
			err := old.failure()
			require.ErrorContains(t, err, "this node has diverged from its cluster")
			require.ErrorContains(t, err, "--alone --read-only")
			n.losePower()
			require.NoError(t, n.start())
		}
		opts := old.options()
		opts.Alone, opts.TakeOverWait = true, -1
		require.ErrorContains(t, second(Open("data", opts)), "has diverged from the bucket")
		requireAll(old.exported("data"), []string{"acknowledged"})
	})
}

func TestAReplicaKeepsACopyOfATailThatMayHaveBeenAcknowledged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, old := forgetful(t, (*simNode).restoreSnapshot, 0)
		_, f := c.leader()
		synced(f, "other", "other")
		f.mustFlush()
		require.NoError(t, old.start())
		requireAll(c.transferTo(old), []string{"other"})

		copies := must(old.host.mem.List("data/kept"))
		require.Len(t, copies, 1)
		require.Contains(t, c.log.String(), "copy=data/kept/"+copies[0])
		requireAll(old.exported("data/kept/"+copies[0]), []string{"acknowledged"})

		require.NoError(t, old.stop())
		old.adjust = func(o *Options) { o.now = func() time.Time { return time.Now().Add(store.KeptFor) } }
		require.NoError(t, old.start())
		require.Empty(t, must(old.host.mem.List("data/kept")))
	})
}

func TestAFollowersIndexForgetsACommitThatItsLogDrops(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "old")
		c.bucketDown.Store(false)
		leader, f := c.leader()
		f.mustFlush()
		time.Sleep(2 * time.Second)
		witness, other := c.followers()[0], c.followers()[1]
		leaderBackup, otherBackup, beforeNote := leader.backUp(), other.backUp(), witness.backUp()
		c.bucketDown.Store(true)
		synced(f, "forgotten", noise(1, 10_000))
		require.NoError(t, f.store.Commit())
		synced(f, "tells the followers of the commit", "x")
		time.Sleep(20 * time.Millisecond)
		// The witness's index reaches its disk, and its note of what is committed does not.
		require.NoError(t, witness.stop())
		require.NoError(t, vfs.CopyAcrossFS(beforeNote.mem, "data/replica", witness.host.mem, "data/replica"))

		leader.restoreSnapshot(leaderBackup)
		other.restoreSnapshot(otherBackup)
		c.bucketDown.Store(false)
		require.NoError(t, leader.start())
		require.NoError(t, other.start())
		_, f = c.leader()
		synced(f, "new", noise(2, 50_000))
		f.mustFlush()
		require.NoError(t, witness.start())
		f = c.transferTo(witness)
		require.Len(t, must(witness.host.mem.List("data/kept")), 1)
		require.Equal(t, noise(2, 50_000), contentOf(f, "a", "new"))
		require.Empty(t, f.damage())
	})
}

func TestTwoTermsOfOneNumberAreToldApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "old")
		c.bucketDown.Store(false)
		_, f := c.leader()
		f.mustFlush()
		var backups []*faultyHost
		for _, n := range c.nodes {
			n.losePower()
			backups = append(backups, n.backUp())
		}
		bucket := c.bucket.clone()
		terms := map[uint64]*faultyHost{}
		for { // Each round starts from the same backups, and writes as much as the others.
			c.bucket = bucket.clone()
			for i, n := range c.nodes {
				n.restoreSnapshot(backups[i])
			}
			c.startAll()
			f := c.transferTo(c.nodes[0])
			synced(f, "file", fmt.Sprintf("%04d", len(terms)))
			time.Sleep(2 * time.Second)
			if twin := terms[must(f.leadership.Status()).Term]; twin != nil {
				c.nodes[2].restoreSnapshot(twin)
				break
			}
			terms[must(f.leadership.Status()).Term] = c.nodes[2].backUp()
		}
		require.NoError(t, c.nodes[2].start())
		require.ErrorContains(t, c.nodes[2].failure(), "has diverged")
	})
}

func TestANodeWithAnOldCopyOfTheBucketIsRefusedByName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "old")
		c.bucketDown.Store(false)
		_, f := c.leader()
		f.mustFlush()
		copied, n := c.bucket.clone(), c.followers()[0] // The two have the very same HEAD.
		head := copied.head()
		require.NoError(t, n.stop())
		n.adjust = func(o *Options) { o.Bucket, o.BucketName = &link{memoryBucket: copied}, "s3://copy" }
		require.NoError(t, n.start())
		require.ErrorContains(t, n.failure(), "s3://copy is not the bucket that the cluster uses")
		require.Equal(t, head, copied.head())
	})
}

func TestAMemberRejoinsAfterAllOfItsPeersHaveBeenReplaced(t *testing.T) {
	for name, harm := range map[string]func(*simNode){
		"wiped": (*simNode).wipe,
		"with its journal lost": func(n *simNode) {
			require.NoError(n.c.t, n.host.mem.RemoveAll("data/journal"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := holding(t, "kept")
				c.bucketDown.Store(false)
				member := c.nodes[0]
				for i, old := range slices.Clone(c.nodes[1:]) {
					heir := c.addMachine("d"+old.Name, old.zone)
					require.NoError(t, heir.start())
					time.Sleep(time.Second)
					f := c.transferTo(member)
					require.NoError(t, f.AddNode(t.Context(), heir.Peer))
					require.NoError(t, f.RemoveNode(t.Context(), old.Name))
					c.awaitMembers([]string{"A C DB", "A DB DC"}[i])
					old.losePower()
				}
				member.losePower()
				harm(member)
				require.NoError(t, member.start())
				require.Equal(t, "kept", contentOf(c.transferTo(member), "a", "file"))
			})
		})
	}
}

func TestAClusterThatHasLostMostOfItsDisksSaysWhatToDo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		for _, n := range c.followers() {
			n.losePower()
			n.wipe()
		}
		c.startAll()
		time.Sleep(10 * time.Second)
		require.Contains(t, c.log.String(), "start one that has kept its data with --alone")
	})
}

func TestAClusterWritesTheOldFormatUntilEveryMemberCanReadTheNew(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newSimCluster(t, 0, "x", "y", "z")
		release1 := func(o *Options) { o.newestFormat = 1 }
		formatOfBucket := func() uint32 {
			head, _ := newHost(t, c.bucket).beside(readOnly).store.Probe().Packs().Head()
			return head.Format
		}
		for _, n := range c.nodes {
			n.adjust = release1
		}
		c.startAll()
		_, f := c.leader()
		require.NoError(t, f.create("a").Close())
		for _, n := range c.nodes {
			require.EqualValues(t, 1, c.transferTo(c.nodes[0]).store.Format())
			require.EqualValues(t, 1, formatOfBucket())
			require.NoError(t, n.stop())
			n.adjust = func(*Options) {}
			require.NoError(t, n.start())
			f = c.transferTo(n)
			time.Sleep(3 * time.Second)
			synced(f, n.Name, n.Name)
			f.mustFlush()
		}
		require.EqualValues(t, 2, c.transferTo(c.nodes[0]).store.Format())
		require.EqualValues(t, 2, formatOfBucket())
		requireAll(newHost(t, c.bucket).beside(readOnly), []string{"a", "b", "c"})

		n := c.nodes[1]
		require.NoError(t, n.stop())
		n.adjust = release1
		require.ErrorIs(t, n.start(), ErrNewerFormat)
		n.wipe()
		require.NoError(t, n.start())
		require.ErrorIs(t, n.failure(), ErrNewerFormat)
	})
}
