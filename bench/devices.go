package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/engine"
)

func (r *run) coppice(args ...string) string {
	return strings.TrimSpace(string(r.exec(*binary, append([]string{"--data", r.DataDir}, args...)...)))
}

// ext4Workloads unpacks Go's source tree and commits it, beside the host's own file system.
func ext4Workloads(r *run) {
	r.start()
	archive := r.sourceArchive()
	var untar, git, sync [2][]float64
	work := func(contestant int, dir string) {
		settle()
		untar[contestant] = append(untar[contestant], seconds(func() { r.exec("tar", "-C", dir, "-xf", archive) }))
		git[contestant] = append(git[contestant], seconds(func() { r.commitSource(dir) }))
		sync[contestant] = append(sync[contestant], seconds(func() { r.exec("sync", "-f", dir) }))
	}
	for round := range *rounds {
		name, host := fmt.Sprint("disk", round), r.path(fmt.Sprint("host", round))
		r.createBlock(name, 20<<30)
		r.coppice("mount", name, r.path(name), "--fs", "ext4")
		func() {
			defer r.coppice("unmount", r.path(name))
			work(0, r.path(name))
		}()
		r.flush()
		check(os.Mkdir(host, 0o755))
		work(1, host)
	}
	const against = "the host's ext4"
	figure{"Untar Go's source on --fs ext4", secs, median(untar[0]), against, median(untar[1])}.ratioAtMost(1.3)
	figure{"git add and commit of it", secs, median(git[0]), against, median(git[1])}.ratioAtMost(1.3)
	figure{"A syncfs after both", secs, median(sync[0]), against, median(sync[1])}.compared()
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
		defer func() { r.coppice("detach", device) }()
		return seconds(func() {
			r.coppice("branch", "large", name)
			device = r.coppice("attach", name)
		})
	}
	times := inTurn(*rounds*7, inGo("small"), inGo("large"), byCommands)
	first := inTurn(*rounds, func(round int) float64 {
		time.Sleep(3 * time.Second) // for the process that served the last to leave
		return byCommands(round)
	})
	figure{"Branch and attach in Go, an empty disk", ms, times[0], "", 0}.atMost(0.05)
	figure{"Branch and attach in Go, 16 TiB in a million extents", ms, times[1], "", 0}.atMost(0.05)
	figure{"The same as two commands", ms, times[2], "", 0}.atMost(0.05)
	figure{"The same for a machine's first attachment", ms, first[0], "", 0}.atMost(0.05)
}

// manyDevices attaches 200 disks, and has them all write, flush and read at once.
func manyDevices(r *run) {
	const disks = 200
	r.start()
	var devices []string
	defer func() {
		for _, device := range devices {
			r.coppice("detach", "--force", device)
		}
	}()
	for i := range disks {
		r.createBlock(fmt.Sprint("disk", i), 20<<30)
		devices = append(devices, r.coppice("attach", fmt.Sprint("disk", i)))
	}
	keeper := must(procfs.NewProc(must(attach.List(r.ctx))[0].PID))
	idle := float64(must(r.Memory())) + float64(must(keeper.NewStatus()).VmRSS)
	var users errgroup.Group
	for _, device := range devices {
		users.Go(func() error {
			const use = `dd if="$1" of="$2" bs=1M count=16 conv=fsync status=none && cmp -n 16M "$1" "$2"`
			return exec.CommandContext(r.ctx, "sh", "-c", use, "sh", *binary, device).Run()
		})
	}
	check(users.Wait())
	server, kept := float64(must(r.PeakMemory())), float64(must(keeper.NewStatus()).VmHWM)
	figure{"Memory with 200 disks attached, the server's and theirs", mib, idle, "", 0}.atMost(1 << 30)
	figure{"The server's peak while each writes and reads 16 MiB at once", mib, server, "", 0}.atMost(1 << 30)
	figure{"The peak of the process that serves them", mib, kept, "", 0}.aside()
}
