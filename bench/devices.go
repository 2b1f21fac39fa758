package main

import (
	"fmt"
	"os/exec"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/kernel"
)

// ext4Workloads unpacks Go's source tree and commits it, on --fs ext4 and on the host's own file system.
func ext4Workloads(r *run) {
	r.start()
	archive := r.sourceArchive()
	const syncAll = "A syncfs after both"
	work := func(dir string, record func(string, float64)) {
		r.unpackAndCommit(archive, dir, record)
		record(syncAll, seconds(func() { r.exec("sync", "-f", dir) }))
	}
	all := compareAll(*rounds,
		candidate{coppiceName, "", func(_ int, record func(string, float64)) {
			r.createBlock("disk", 20<<30)
			defer r.discard("disk")
			r.coppice("mount", "disk", r.path("disk"), "--fs", "ext4")
			defer r.withoutCancel().coppice("unmount", r.path("disk"))
			work(r.path("disk"), record)
		}},
		candidate{hostFS(), "", func(round int, record func(string, float64)) { work(r.onHost(round), record) }})
	figure{untar + " on --fs ext4", secs, all[coppiceName][untar], hostFS(), all[hostFS()][untar]}.ratioAtMost(1.3)
	all.figure(gitCommit, secs, hostFS()).ratioAtMost(1.3)
	all.figure(syncAll, secs, hostFS()).withoutTarget()
}

// attaching times a branch and an attach of it together.
func attaching(r *run) {
	r.prepare(func(e *engine.Engine) {
		must(e.Create(r.ctx, "small", engine.CreateOptions{Kind: engine.KindBlock, Size: 1 << 30}))
		r.fragment(e, "large")
	})
	made := 0
	next := func() string {
		made++
		return fmt.Sprint("branch", made)
	}
	inGo := func(source string) func(int) float64 {
		return func(int) float64 {
			var a *attach.Attachment
			defer func() { check(a.Detach(false)) }()
			name := next()
			return seconds(func() {
				must(r.CreateBranch(r.ctx, &coppicev1.CreateBranchRequest{Source: source, Name: name}))
				a = must(attach.Attach(r.ctx, r.Client, name, attach.Options{}))
			})
		}
	}
	byCommands := func(int) float64 {
		name, device := next(), ""
		defer func() { r.withoutCancel().coppice("detach", device) }()
		return seconds(func() {
			r.coppice("branch", "large", name)
			device = r.coppice("attach", name)
		})
	}
	times := interleave(*rounds*7, inGo("small"), inGo("large"), byCommands)
	first := interleave(*rounds, func(round int) float64 {
		time.Sleep(3 * time.Second) // This lets the process that served the last device exit.
		return byCommands(round)
	})
	figure{name: "Branch and attach in Go, an empty disk", unit: ms, ours: times[0]}.atMost(0.05)
	figure{name: "Branch and attach in Go, " + fragmented(), unit: ms, ours: times[1]}.atMost(0.05)
	figure{name: "The same as two commands", unit: ms, ours: times[2]}.atMost(0.05)
	figure{name: "The same for a machine's first attachment", unit: ms, ours: first[0]}.atMost(0.05)
}

// manyDevices attaches disks, and has them all write, flush and read at once.
func manyDevices(r *run) {
	const disks = 200
	// The default memory is enough for 1,024 sessions.
	budget := max(1, scaled[int64](disks)/1000) * engine.DefaultMemory
	r.start("--memory", fmt.Sprint(budget))
	var devices []string
	defer func() {
		for _, device := range devices {
			r.withoutCancel().coppice("detach", "--force", device)
		}
	}()
	for i := range scaled(disks) {
		r.createBlock(fmt.Sprint("disk", i), 20<<30)
		devices = append(devices, r.coppice("attach", fmt.Sprint("disk", i)))
	}
	daemon := must(procfs.NewProc(must(attach.List(r.ctx))[0].PID))
	idle := float64(must(r.Memory())) + float64(must(daemon.NewStatus()).VmRSS)
	direct := ""
	if kernel.CheckFlusher() != nil { // Without the flusher mark, so many dirty pages would stall the server.
		direct = "oflag=direct"
	}
	var users errgroup.Group
	for _, device := range devices {
		users.Go(func() error {
			const use = `dd if="$1" of="$2" bs=1M count=16 conv=fsync $3 status=none && cmp -n 16M "$1" "$2"`
			return exec.CommandContext(r.ctx, "sh", "-c", use, "sh", *binary, device, direct).Run()
		})
	}
	check(users.Wait())
	server, kept := float64(must(r.PeakMemory())), float64(must(daemon.NewStatus()).VmHWM)
	figure{
		name: "Memory with " + scaledText(disks) + " disks attached, the server's and theirs",
		unit: mib,
		ours: once(idle),
	}.atMost(scaled[float64](1 << 30))
	figure{
		name: "The server's peak while each writes and reads 16 MiB at once", unit: mib, ours: once(server),
	}.atMost(float64(budget))
	figure{name: "The peak of the process that serves them", unit: mib, ours: once(kept)}.withoutTarget()
}
