package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine"
)

const diskSize = 1 << 30

// fio's options for each job.
const (
	sequentialWrite = "--rw=write --bs=1m --iodepth=8 --end_fsync=1"
	sequentialRead  = "--rw=read --bs=1m --iodepth=8"
	randomRead      = "--rw=randread --bs=4k --iodepth=32 --time_based --runtime=2"
	randomWrite     = "--rw=randwrite --bs=4k --iodepth=32 --time_based --runtime=2"
	syncedWrite     = "--rw=randwrite --bs=4k --iodepth=1 --fsync=1 --time_based --runtime=2"
)

type fioResult struct {
	Read, Write struct {
		IOPS      float64
		Bandwidth float64 `json:"bw_bytes"`
		Bytes     float64 `json:"io_bytes"`
	}
}

func fioArgs(uri, job string, more ...string) []string {
	return slices.Concat([]string{"--name=job", "--ioengine=nbd", "--uri=" + uri, fmt.Sprint("--size=", diskSize)}, strings.Fields(job), more)
}

// load runs a job until it is stopped.
func (r *run) load(uri, job string) (stop func()) {
	fio := exec.CommandContext(r.ctx, "fio", fioArgs(uri, job, "--thread", "--time_based", "--runtime=600", "--randrepeat=0")...)
	check(fio.Start())
	return func() { _, _ = fio.Process.Kill(), fio.Wait() }
}

func (r *run) fio(uri, job string) fioResult {
	r.exec("fio", fioArgs(uri, job, "--output-format=json", "--output="+r.path("fio.json"))...)
	text := must(os.ReadFile(r.path("fio.json")))
	var report struct{ Jobs []fioResult }
	check(json.Unmarshal(text[max(0, strings.IndexByte(string(text), '{')):], &report)) // notes come first
	return report.Jobs[0]
}

// nbdJobs runs five fio jobs on a new disk each round, beside qemu-nbd on a new qcow2 file.
func nbdJobs(r *run) {
	jobs := []struct {
		name, options string
		unit          unit
		pick          func(fioResult) float64
		ours, theirs  []float64
	}{
		{name: "sequential write", options: sequentialWrite, unit: mibPerSec, pick: func(f fioResult) float64 { return f.Write.Bandwidth }},
		{name: "sequential read", options: sequentialRead, unit: mibPerSec, pick: func(f fioResult) float64 { return f.Read.Bandwidth }},
		{name: "random read", options: randomRead, unit: iops, pick: func(f fioResult) float64 { return f.Read.IOPS }},
		{name: "random write", options: randomWrite, unit: iops, pick: func(f fioResult) float64 { return f.Write.IOPS }},
		{name: "synced write", options: syncedWrite, unit: iops, pick: func(f fioResult) float64 { return f.Write.IOPS }},
	}
	r.start()
	for round := range *rounds {
		name := fmt.Sprint("disk", round)
		r.createBlock(name, diskSize)
		r.withQcow2(name, func(qcow2 string) {
			for i := range jobs {
				job := &jobs[i]
				settle()
				job.ours = append(job.ours, job.pick(r.fio(r.NBD(name), job.options)))
				r.flush() // like the host's own write-back, this must not fall into the next turn
				settle()
				job.theirs = append(job.theirs, job.pick(r.fio(qcow2, job.options)))
			}
		})
	}
	for _, job := range jobs {
		figure{"NBD " + job.name, job.unit, median(job.ours), "qemu-nbd on qcow2", median(job.theirs)}.ratioAtLeast(1)
	}
}

func (r *run) withQcow2(name string, use func(uri string)) {
	image, socket := r.path(name+".qcow2"), r.path(name+".sock")
	r.exec("qemu-img", "create", "-q", "-f", "qcow2", image, fmt.Sprint(diskSize))
	server := exec.CommandContext(r.ctx, "qemu-nbd", "--persistent", "--format=qcow2", "--cache=writeback", "--socket="+socket, image)
	check(server.Start())
	defer func() { _, _ = server.Process.Signal(syscall.SIGTERM), server.Wait() }()
	for range 1000 {
		if _, err := os.Stat(socket); err == nil {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	use("nbd+unix:///?socket=" + socket)
}

// amplification scatters writes over a disk so large and fragmented that few share a leaf, then
// crashes the server in the middle of more.
func amplification(r *run) {
	const scattered = "--rw=randwrite --bs=4k --iodepth=32 --size=16t --norandommap --random_generator=tausworthe64 --time_based "
	r.prepare(func(e *engine.Engine) { r.fragment(e, "disk") })
	r.exec(*binary, "--data", r.DataDir, "checkpoint", "disk")
	before := must(r.BytesWritten())
	user := r.fio(r.NBD("disk"), scattered+"--runtime=20 --end_fsync=1").Write.Bytes
	r.exec(*binary, "--data", r.DataDir, "gc") // which commits, flushes and cleans what is left
	host := float64(must(r.BytesWritten()) - before)
	figure{"Host bytes for random 4 KiB writes over 16 TiB", mib, host, "the user's", user}.ratioAtMost(3)

	var slowest time.Duration
	for round := range *rounds * 2 {
		stop := r.load(r.NBD("disk"), scattered)
		time.Sleep(2*time.Second + time.Duration(round)*170*time.Millisecond)
		r.Kill()
		stop()
		r.start()
		slowest = max(slowest, r.Startup)
	}
	figure{name: "Ready after a crash under those writes, slowest", unit: secs, ours: slowest.Seconds()}.atMost(2)
}
