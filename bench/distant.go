package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/host/mountd"
)

// distant is a cluster whose clients reach its leader through a relay.
type distant struct {
	*cluster
	relay  *relay
	delay  time.Duration // in each direction
	target client.Options
	caches int
}

// atDistance makes a suite that runs with a relay that adds so much to each round trip.
func atDistance(roundTrip time.Duration, suite func(*run, *distant)) func(*run) {
	return func(r *run) {
		d := &distant{cluster: r.startCluster("cluster", 0), delay: roundTrip / 2}
		defer d.stop()
		d.relay = startRelay(d.listen[d.leader()], d.delay)
		defer d.relay.stop()
		d.target = client.Options{
			Server: "http://" + d.relay.Addr().String(),
			Token:  must(d.CreateToken(r.ctx, &coppicev1.CreateTokenRequest{})).GetSecret(),
		}
		suite(r, d)
	}
}

// fromAfar runs a command through the relay, with the current host cache.
func (d *distant) fromAfar(args ...string) string {
	return d.coppice(append(args, "--server", d.target.Server, "--token", d.target.Token,
		"--host-cache", d.path(fmt.Sprint("host-cache", d.caches)))...)
}

// emptyHostCache gives later mounts and devices a new host cache.
func (d *distant) emptyHostCache() {
	check(os.RemoveAll(d.path(fmt.Sprint("host-cache", d.caches))))
	d.caches++
}

// mountFar mounts a disk through the relay.
func (d *distant) mountFar(disk string, flags ...string) (dir string, unmount func()) {
	dir = d.path(disk)
	d.fromAfar(append([]string{"mount", disk, dir}, flags...)...)
	return dir, func() { d.withoutCancel().coppice("unmount", dir) }
}

// onNewDisk does some work on a mount of an empty disk, and then removes the disk.
func (d *distant) onNewDisk(work func(dir string)) {
	must(d.CreateDisk(d.ctx, &coppicev1.CreateDiskRequest{Name: "disk"}))
	defer d.settle()
	defer d.discard("disk")
	dir, unmount := d.mountFar("disk")
	defer unmount()
	work(dir)
}

// settle lets the cluster finish its work in the background, so that no later candidate pays for that.
func (d *distant) settle() {
	d.flush()
	d.leader()
	syncHost()
}

// syncedOverwrites returns a function that overwrites a block of a new file, and syncs it.
func syncedOverwrites(dir string) (write func(int), closeFile func()) {
	const blocks = 256
	file, page := must(os.Create(filepath.Join(dir, "synced"))), make([]byte, block)
	must(file.Write(make([]byte, blocks*block)))
	check(file.Sync())
	return func(n int) {
		must(file.WriteAt(page, int64(n%blocks)*block))
		check(file.Sync())
	}, func() { check(file.Close()) }
}

// distantSyncs measures what must cross the network: a sync, and a checkpoint.
func distantSyncs(_ *run, d *distant) {
	roundTrip, stop := plainCopy(d.delay, 1)
	defer stop()
	_, replicated := d.syncedWrites()
	must(d.CreateDisk(d.ctx, &coppicev1.CreateDiskRequest{Name: "files"}))
	dir, unmount := d.mountFar("files")
	defer unmount()
	onMount, closeFile := syncedOverwrites(dir)
	defer closeFile()
	d.createBlock("ext4", 1<<30)
	dir, unmount = d.mountFar("ext4", "--fs", "ext4")
	defer unmount()
	onExt4, closeFile := syncedOverwrites(dir)
	defer closeFile()
	far := must(client.New(d.target))
	defer far.Close()
	checkpoint := func(int) { must(far.CreateCheckpoint(d.ctx, &coppicev1.CreateCheckpointRequest{Disk: "files"})) }

	syncHost()
	took := interleave(*rounds, medianOf(roundTrip), replicated,
		medianOf(onMount), medianOf(onExt4), medianOf(checkpoint))
	floor := took[0].mapped(func(trip float64) float64 { return trip + took[1].median() })
	figure{"4 KiB write and fsync", ms, took[2], "a round trip and a replicated sync", floor}.ratioAtMost(1.2)
	figure{"The same on --fs ext4", ms, took[3], "a round trip", took[0]}.ratioAtMost(3)
	twoTrips := took[0].mapped(func(trip float64) float64 { return 2 * trip })
	figure{"Checkpoint of an idle, mounted disk", ms, took[4], "two round trips", twoTrips}.excessAtMost(0.001)
}

// distantLargeFiles writes a file, and reads it with an empty host cache.
func distantLargeFiles(_ *run, d *distant) {
	const plain, replicated = "a plain TCP copy", "the cluster's own NBD write"
	send, stop := plainCopy(d.delay, scaledDisk())
	defer stop()
	all := compareAll(*rounds,
		candidate{coppiceName, "", func(_ int, record func(string, float64)) {
			d.emptyHostCache()
			d.onNewDisk(func(dir string) { d.writeAndReadLarge(dir, record) })
		}},
		candidate{plain, "", func(round int, record func(string, float64)) {
			rate := float64(scaledDisk()) / seconds(func() { send(round) })
			record(largeSynced, rate)
			record(largeRead, rate)
		}},
		candidate{replicated, "fio", func(_ int, record func(string, float64)) {
			d.createBlock("block", scaledDisk())
			defer d.settle()
			defer d.discard("block")
			record(largeSynced, d.fio(d.NBD("block"), onWholeDisk(sequentialWrite)).Write.Bandwidth)
		}})
	slower := plain
	if own := all[replicated][largeSynced]; len(own) > 0 && own.median() < all[plain][largeSynced].median() {
		slower = replicated
	}
	figure{
		"Write a large file, with its fsync", mibPerSec, all[coppiceName][largeSynced],
		slower, all[slower][largeSynced],
	}.ratioAtLeast(0.7)
	all.figure(largeRead, mibPerSec, plain).ratioAtLeast(0.7)
}

// distantBranches counts the bytes that cross the relay while branches of one image are all read at once.
func distantBranches(r *run, d *distant) {
	const imageSize = 64 << 20
	image := make([]byte, imageSize)
	must(rand.Read(image))
	check(os.WriteFile(r.path("image"), image, 0o600))
	d.coppice("create", "image", "--from", r.path("image"))
	d.coppice("checkpoint", "image", "base")
	fetchedBy := func(branches int) samples {
		d.emptyHostCache()
		before := d.relay.received.Load()
		var devices []string
		for i := range branches {
			name := fmt.Sprintf("branch-%d-of-%d", i, branches)
			d.coppice("branch", "image@base", name)
			devices = append(devices, d.fromAfar("attach", name))
			defer d.withoutCancel().coppice("detach", "--force", devices[i])
		}
		d.allAtOnce(devices, `cmp "$1" `+r.path("image"))
		return once(d.relay.received.Load() - before)
	}
	figure{"Bytes fetched by 100 branches of one image", mib, fetchedBy(100), "one", fetchedBy(1)}.ratioAtMost(1.2)
}

// daemonBudget is the memory that the docs allow the host daemon, with 200 busy mounts.
const daemonBudget = 1 << 30

// distantMemory has many mounts unpack a tree, write a large file, and read both back, all at once.
func distantMemory(r *run, d *distant) {
	const mounts = 200
	archive := r.goSourceArchive("net.tar", "src/net")
	var dirs []string
	for i := range mounts {
		must(d.CreateDisk(d.ctx, &coppicev1.CreateDiskRequest{Name: fmt.Sprint("disk", i)}))
		dir, unmount := d.mountFar(fmt.Sprint("disk", i))
		defer unmount()
		dirs = append(dirs, dir)
	}
	record, _ := mountd.Find(dirs[0])
	daemon := must(procfs.NewProc(record.PID))
	idle := must(daemon.NewStatus()).VmRSS
	d.allAtOnce(dirs, fmt.Sprintf(`cd "$1" && tar -xf %[1]s && cp %[1]s large && sync large && `+
		`dd if=large iflag=nocache count=0 status=none && cmp large %[1]s && tar -df %[1]s`, archive))
	figure{name: "The daemon's memory with 200 idle mounts", unit: mib, ours: once(idle)}.withoutTarget()
	peak := must(daemon.NewStatus()).VmHWM
	figure{name: "Its peak while all of them are busy", unit: mib, ours: once(peak)}.atMost(daemonBudget)
}

// allAtOnce runs a shell script for each argument, which it gets as $1.
func (r *run) allAtOnce(arguments []string, script string) {
	var users errgroup.Group
	for _, argument := range arguments {
		users.Go(func() error { return r.command("sh", "-c", script, "sh", argument).Run() })
	}
	check(users.Wait())
}
