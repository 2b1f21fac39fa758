package main

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

const qcow2, nbdkit = "qemu-nbd on qcow2", "nbdkit on a raw file"

const largeSuffix, hostBytes = ", large disk", "Host bytes for a sequential write"

func (r *run) diskSize() int64 {
	if r.largeDisks {
		return 3 * scaledDisk()
	}
	return scaledDisk()
}

// onDisk syncs the host, and then runs a fio job over the whole of a disk whose size is diskSize.
func (r *run) onDisk(uri, job string) fioResult {
	syncHost()
	return r.fio(uri, fmt.Sprint(job, " --size=", r.diskSize()))
}

// fiveJobs are run in this order on a new disk. Each target is a ratio to qcow2.
var fiveJobs = []struct {
	name, options string
	unit          unit
	target        float64
}{
	{"NBD sequential write", sequentialWrite, mibPerSec, 1.5},
	{"NBD sequential read", sequentialRead, mibPerSec, 1.5},
	{"NBD random read", randomRead, perSec, 2},
	{"NBD random write", randomWrite, perSec, 2},
	{"NBD synced write", syncedWrite, perSec, 1.2},
}

func (r *run) runFiveJobs(uri string, record func(string, float64)) {
	for _, job := range fiveJobs {
		result := r.onDisk(uri, job.options)
		if job.unit == perSec {
			record(job.name, result.Read.IOPS+result.Write.IOPS)
		} else {
			record(job.name, result.Read.Bandwidth+result.Write.Bandwidth)
		}
		r.flush() // Like the host's own write-back, this must not slow the next job.
	}
}

func (r *run) runFiveJobsOnNewDisk(record func(string, float64)) {
	r.createBlock("disk", r.diskSize())
	r.runFiveJobs(r.NBD("disk"), record)
	r.discard("disk")
}

func nbdJobs(r *run) {
	r.start()
	r.compareFiveJobs("")
}

func largeNBDJobs(r *run) {
	r.start(r.useLargeDisks()...)
	r.compareFiveJobs(largeSuffix)
}

// useLargeDisks returns the flags for a server whose cache is a sixth of each disk from now on.
func (r *run) useLargeDisks() (flags []string) {
	r.largeDisks = true
	return []string{"--cache-size", fmt.Sprint(r.diskSize() / 6)}
}

// compareFiveJobs runs the jobs on a new disk each round, and adds a suffix to each figure's name. Every server caches
// writes, and honours flushes.
func (r *run) compareFiveJobs(suffix string) {
	all := compareAll(*rounds,
		candidate{coppiceName, "", func(_ int, record func(string, float64)) { r.runFiveJobsOnNewDisk(record) }},
		candidate{qcow2, "qemu-nbd", func(_ int, record func(string, float64)) {
			r.withQcow2("disk.qcow2", "", func(uri string) { r.runFiveJobs(uri, record) })
			check(os.Remove(r.path("disk.qcow2")))
		}},
		candidate{nbdkit, "nbdkit", func(_ int, record func(string, float64)) {
			r.exec("truncate", "-s", fmt.Sprint(r.diskSize()), r.path("disk.raw"))
			r.withNBDServer(func(uri string) {
				r.runFiveJobs(uri, record)
			}, "nbdkit", "--foreground", "--unix", r.path(peerSocket), "file", r.path("disk.raw"))
			check(os.Remove(r.path("disk.raw")))
		}})
	for _, job := range fiveJobs {
		for _, peer := range []struct {
			name   string
			target float64
		}{{qcow2, job.target}, {nbdkit, 1}} {
			result := all.figure(job.name, job.unit, peer.name)
			result.name += suffix
			result.ratioAtLeast(peer.target)
		}
	}
	r.reportPeak("through those jobs")

	r.createBlock("disk", r.diskSize())
	before := must(r.BytesWritten())
	user := r.onDisk(r.NBD("disk"), sequentialWrite).Write.Bytes
	r.flush()
	host := float64(must(r.BytesWritten()) - before)
	figure{hostBytes + suffix, mib, once(host), "the user's", once(user)}.ratioAtMost(1.1)
}

// afterBranch writes at random to a full disk, and then to a new branch of it.
func afterBranch(r *run) {
	const before, after, overlay = "before", "Random writes just after a branch", "a new qcow2 overlay"
	r.start()
	r.createBlock("base", scaledDisk())
	r.onDisk(r.NBD("base"), sequentialWrite)
	if installed("qemu-nbd") {
		r.withQcow2("base.qcow2", "", func(uri string) { r.onDisk(uri, sequentialWrite) })
	}
	writes := func(uri string) float64 {
		r.flush()
		return r.onDisk(uri, randomWrite+" --randrepeat=0").Write.IOPS
	}
	all := compareAll(*rounds,
		candidate{coppiceName, "", func(_ int, record func(string, float64)) {
			record(before, writes(r.NBD("base")))
			must(r.CreateBranch(r.ctx, &coppicev1.CreateBranchRequest{Source: "base", Name: "branch"}))
			record(after, writes(r.NBD("branch")))
			r.discard("branch")
		}},
		candidate{overlay, "qemu-nbd", func(_ int, record func(string, float64)) {
			r.withQcow2("overlay.qcow2", "base.qcow2", func(uri string) { record(after, writes(uri)) })
			check(os.Remove(r.path("overlay.qcow2")))
		}})
	all.figure(after, perSec, overlay).ratioAtLeast(5)
	figure{after, perSec, all[coppiceName][after], "before the branch", all[coppiceName][before]}.ratioAtLeast(1)
}

// manySyncers gives each writer a connection of its own.
func manySyncers(r *run) {
	r.start()
	r.createBlock("disk", scaledDisk())
	writers := func(n int) func(int) float64 {
		return func(int) float64 {
			r.flush()
			return r.onDisk(r.NBD("disk"),
				fmt.Sprint(syncedWrite, " --thread --group_reporting --norandommap --numjobs=", n)).Write.IOPS
		}
	}
	rates := interleave(*rounds, writers(32), writers(1))
	figure{"32 writers syncing at once", perSec, rates[0], "one writer", rates[1]}.ratioAtLeast(8)
}

const peerSocket = "peer.sock"

// withQcow2 makes an image, over a base if one is named, and serves it.
func (r *run) withQcow2(name, base string, use func(uri string)) {
	create := []string{"create", "-q", "-f", "qcow2", r.path(name), fmt.Sprint(r.diskSize())}
	if base != "" {
		create = append(create, "-F", "qcow2", "-b", r.path(base))
	}
	r.exec("qemu-img", create...)
	r.withNBDServer(use, "qemu-nbd", "--persistent", "--format=qcow2", "--cache=writeback",
		"--socket="+r.path(peerSocket), r.path(name))
}

func (r *run) withNBDServer(use func(uri string), program string, args ...string) {
	server := exec.CommandContext(r.ctx, program, args...)
	check(server.Start())
	defer func() {
		_ = server.Process.Signal(syscall.SIGTERM)
		_ = server.Wait()
		_ = os.Remove(r.path(peerSocket))
	}()
	for range 1000 {
		if _, err := os.Stat(r.path(peerSocket)); err == nil {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	use("nbd+unix:///?socket=" + r.path(peerSocket))
}

// amplification scatters writes over a disk so large and fragmented that few share a leaf, then
// crashes the server in the middle of more.
func amplification(r *run) {
	const scattered = "--rw=randwrite --bs=4k --iodepth=32 --size=16t --norandommap --random_generator=tausworthe64 " +
		"--time_based "
	r.prepare(func(e *engine.Engine) { r.fragment(e, "disk") })
	r.coppice("checkpoint", "disk")
	before := must(r.BytesWritten())
	user := r.fio(r.NBD("disk"), scattered+"--runtime=20 --end_fsync=1").Write.Bytes
	r.coppice("gc") // This commits, flushes and cleans what is left.
	host := float64(must(r.BytesWritten()) - before)
	figure{"Host bytes for random 4 KiB writes over 16 TiB", mib, once(host), "the user's", once(user)}.ratioAtMost(3)

	var slowest time.Duration
	for round := range *rounds * 2 {
		stop := r.load(r.NBD("disk"), scattered)
		time.Sleep(2*time.Second + time.Duration(round)*170*time.Millisecond)
		r.Kill()
		stop()
		r.start()
		slowest = max(slowest, r.Startup)
	}
	figure{name: "Ready after a crash under those writes, slowest", unit: secs, ours: once(slowest.Seconds())}.atMost(2)
}
