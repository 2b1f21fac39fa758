package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// cluster is three nodes on loopback, with a folder for their bucket.
type cluster struct {
	*run
	name   string
	nodes  []*launch.Server
	listen []string
	peers  string
	relays []func()
}

// startCluster starts three nodes. Unless delay is zero, it delays the traffic between them in each direction.
func (r *run) startCluster(name string, delay time.Duration) *cluster {
	c := &cluster{
		run:    &run{ctx: r.ctx, dir: r.path(name), program: r.program},
		name:   name,
		nodes:  make([]*launch.Server, 3),
		listen: must(launch.FreeAddresses(3)),
	}
	check(os.MkdirAll(c.path("bucket"), 0o700))
	check(os.WriteFile(c.path("key"), []byte(rand.Text()), 0o600))
	for i, address := range c.listen {
		if delay > 0 {
			relay := startRelay(address, delay)
			address, c.relays = relay.Addr().String(), append(c.relays, func() { _ = relay.Close() })
		}
		c.peers += fmt.Sprintf("n%d=%s,", i, address)
	}
	for i := range c.nodes {
		c.spawn(i)
	}
	for _, node := range c.nodes {
		check(node.Await())
	}
	c.leader()
	return c
}

func (c *cluster) spawn(i int) {
	name := fmt.Sprint("n", i)
	c.nodes[i] = must(
		launch.Spawn(nil, *binary, c.path(name), c.path(name+".log"), "--node", name, "--zone", name,
			"--peers", c.peers,
			"--listen", c.listen[i], "--cluster-key-file", c.path("key"), "--bucket", "file://"+c.path("bucket")))
}

func (c *cluster) stop() {
	for _, node := range c.nodes {
		node.Kill()
	}
	for _, stop := range c.relays {
		stop()
	}
}

// leader waits until every node has caught up, and makes the leader the one that the run calls.
func (c *cluster) leader() int {
	for ; ; time.Sleep(100 * time.Millisecond) {
		status := must(c.nodes[0].GetCluster(c.ctx, &coppicev1.GetClusterRequest{}))
		if !slices.ContainsFunc(status.GetNodes(), func(n *coppicev1.ClusterNode) bool {
			return !n.GetUp() || n.GetBehindBytes() > 1<<20
		}) {
			leader := slices.IndexFunc(status.GetNodes(), func(n *coppicev1.ClusterNode) bool {
				return n.GetName() == status.GetLeader()
			})
			if leader >= 0 {
				c.Server = c.nodes[leader]
				return leader
			}
		}
	}
}

// medianOf returns a candidate that times many calls in a row, and reports their median.
func medianOf(call func(n int)) func(int) float64 {
	each := scaled(300)
	return func(round int) float64 {
		return interleave(each, func(i int) float64 { return seconds(func() { call(round*each + i) }) })[0].median()
	}
}

func (c *cluster) syncedWrites() (twoRequests, oneRequest func(int) float64) {
	c.createBlock("synced", scaledDisk())
	disk, page := must(launch.DialNBD(c.ctx, c.DataDir, "synced")), make([]byte, block)
	return medianOf(func(n int) {
		check(disk.WriteAndFlush(page, int64(n)*block))
	}), medianOf(func(n int) { check(disk.WriteThrough(page, int64(n)*block)) })
}

func (c *cluster) historyCalls() (checkpoints, branches func(int) float64) {
	must(c.CreateDisk(c.ctx, &coppicev1.CreateDiskRequest{Name: "a"}))
	must(c.CreateCheckpoint(c.ctx, &coppicev1.CreateCheckpointRequest{Disk: "a", Name: "base"}))
	return medianOf(func(int) { must(c.CreateCheckpoint(c.ctx, &coppicev1.CreateCheckpointRequest{Disk: "a"})) }),
		medianOf(func(n int) {
			must(c.CreateBranch(c.ctx, &coppicev1.CreateBranchRequest{Source: "a@base", Name: fmt.Sprint("b", n)}))
		})
}

func replicatedSyncs(r *run) {
	c := r.startCluster("near", 0)
	defer c.stop()
	floor, stop := r.startFloor()
	defer stop()
	checkpoints, branches := c.historyCalls()
	flushed, forced := c.syncedWrites()
	syncHost()
	took := interleave(*rounds*3, medianOf(floor), flushed, checkpoints, branches, forced)
	figure{"Replicated 4 KiB write and sync", ms, took[1], "a round trip and an fdatasync", took[0]}.ratioAtMost(1.5)
	figure{"The same in one request, with FUA", ms, took[4], "a round trip and an fdatasync", took[0]}.ratioAtMost(1.5)
	figure{"Replicated checkpoint", ms, took[2], "a write and sync", took[1]}.excessAtMost(0.001)
	figure{"Replicated branch", ms, took[3], "a write and sync", took[1]}.excessAtMost(0.001)

	far := r.startCluster("far", time.Millisecond)
	defer far.stop()
	checkpoints, branches = far.historyCalls()
	took = interleave(*rounds, checkpoints, branches)
	figure{name: "Checkpoint, with 1 ms each way between nodes", unit: ms, ours: took[0]}.atMost(0.005)
	figure{name: "Branch, with 1 ms each way between nodes", unit: ms, ours: took[1]}.atMost(0.005)
}

// slowed runs a candidate while a follower is stopped for nine tenths of the time.
func (c *cluster) slowed(candidate func(int) float64) func(int) float64 {
	return func(round int) float64 {
		slow, done := c.nodes[(c.leader()+1)%len(c.nodes)], make(chan bool)
		go func() {
			for stopped := false; !stopped; {
				_ = slow.Freeze()
				select {
				case stopped = <-done:
				case <-time.After(90 * time.Millisecond):
				}
				_ = slow.Thaw()
				time.Sleep(10 * time.Millisecond)
			}
		}()
		defer func() { done <- true }()
		return candidate(round)
	}
}

func replicatedThroughput(r *run) {
	check(os.Mkdir(r.path("bucket"), 0o700))
	r.start("--bucket", "file://"+r.path("bucket"))
	c := r.startCluster("cluster", 0)
	defer c.stop()
	sequential := func(on *run) func(int) float64 {
		return func(int) float64 {
			on.createBlock("disk", scaledDisk())
			defer on.discard("disk")
			return on.fio(on.NBD("disk"), onWholeDisk(sequentialWrite)).Write.Bandwidth
		}
	}
	afterSettling := func(candidate func(int) float64) func(int) float64 {
		return func(round int) float64 {
			c.flush()
			c.leader()
			r.flush()
			syncHost()
			return candidate(round)
		}
	}
	rates := interleave(*rounds, afterSettling(sequential(r)), afterSettling(sequential(c.run)),
		afterSettling(c.slowed(sequential(c.run))))
	figure{"Replicated sequential write", mibPerSec, rates[1], "one node", rates[0]}.ratioAtLeast(0.3)
	figure{"The same with a slow follower", mibPerSec, rates[2], "none", rates[1]}.ratioAtLeast(0.9)
	synced, _ := c.syncedWrites()
	took := interleave(*rounds*3, afterSettling(synced), afterSettling(c.slowed(synced)))
	figure{"4 KiB write and sync with a slow follower", ms, took[1], "none", took[0]}.ratioAtMost(1.1)
}

// failover finds the longest wait of a program that writes and syncs a file on a remote mount, without a pause.
func failover(r *run) {
	c := r.startCluster("cluster", 0)
	defer c.stop()
	token := must(c.CreateToken(r.ctx, &coppicev1.CreateTokenRequest{})).GetSecret()
	must(c.CreateDisk(r.ctx, &coppicev1.CreateDiskRequest{Name: "a"}))
	r.exec(*binary, "--server", "http://"+strings.Join(c.listen, ",http://"), "--token", token,
		"mount", "a", r.path("mount"), "--host-cache", "off")
	defer r.withoutCancel().exec(*binary, "unmount", "--force", r.path("mount"))
	file := must(os.Create(r.path("mount/file")))
	defer file.Close()

	longestWait := func(disturb func(leader int) (undo func())) samples {
		var waits []float64
		for range *rounds * 3 {
			leader, page := c.leader(), make([]byte, block)
			var undo atomic.Pointer[func()]
			time.AfterFunc(200*time.Millisecond, func() { undo.Store(new(disturb(leader))) })
			var longest float64
			for began := time.Now(); undo.Load() == nil || time.Since(began) < time.Second; {
				longest = max(longest, seconds(func() { must(file.WriteAt(page, 0)); check(file.Sync()) }))
			}
			(*undo.Load())()
			waits = append(waits, longest)
		}
		return once(slices.Max(waits))
	}
	figure{name: "Longest wait when the leader is killed", unit: secs, ours: longestWait(func(leader int) func() {
		c.nodes[leader].Kill()
		return func() { c.spawn(leader); check(c.nodes[leader].Await()) }
	})}.atMost(3)
	figure{name: "Longest wait when the leader falls silent", unit: secs, ours: longestWait(func(leader int) func() {
		check(c.nodes[leader].Freeze())
		return func() { check(c.nodes[leader].Thaw()) }
	})}.atMost(3)
	figure{name: "Longest wait in a planned transfer", unit: ms, ours: longestWait(func(leader int) func() {
		_, err := c.nodes[leader].TransferLead(r.ctx, &coppicev1.TransferLeadRequest{})
		return func() { check(err) }
	})}.atMost(0.3)
}
