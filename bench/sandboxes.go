package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/procfs"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

const guestMiB = 256

func guestFile(name string) string { return filepath.Join(*guestDir, name) }

// withGuest leaves a suite out, and says so, unless 'make guest' has been run.
func withGuest(suite func(*run)) func(*run) {
	return func(r *run) {
		if _, err := os.Stat(guestFile("vmlinuz")); err == nil {
			suite(r)
		} else {
			report.leaveOut("a guest for sandboxes")
		}
	}
}

func (r *run) bootSandbox(name string) {
	r.bootEmptySandbox(name, scaled[int64](guestMiB<<20))
	r.inSandbox(name, guestWork())
}

func (r *run) bootEmptySandbox(name string, memory int64) {
	kernel, initrd := must(os.Open(guestFile("vmlinuz"))), must(os.Open(guestFile("initrd")))
	defer kernel.Close()
	defer initrd.Close()
	settings := &coppicev1.SandboxSettings{Runtime: "qemu", Memory: memory}
	must(r.BootSandbox(r.ctx, &coppicev1.CreateSandboxRequest{Name: name, Source: "base", Settings: settings},
		kernel, initrd))
}

// guestWork gives a guest memory of its own, and a process that keeps changing a little of it.
func guestWork() string {
	return fmt.Sprintf("head -c %dm /dev/urandom > /run/data; while :; do date > /run/time; sleep 1; done &",
		scaled(32))
}

func (r *run) inSandbox(name, script string) {
	exit := must(r.RunInSandbox(r.ctx, &coppicev1.ExecRequest{Name: name, Command: []string{"sh", "-c", script}}, nil,
		io.Discard, os.Stderr))
	if exit.GetStatus() != 0 {
		check(fmt.Errorf("%s: status %d", script, exit.GetStatus()))
	}
}

func (r *run) pauseSandbox(name string) {
	must(r.PauseSandbox(r.ctx, &coppicev1.PauseSandboxRequest{Name: name}))
}

func (r *run) resumeSandbox(name string) *coppicev1.Sandbox {
	return must(r.ResumeSandbox(r.ctx, &coppicev1.ResumeSandboxRequest{Name: name})).GetSandbox()
}

// settle lets earlier work finish, so that it is not timed with the next.
func (r *run) settle() {
	r.flush()
	syncHost()
	time.Sleep(time.Second)
}

func childrenOf(pid int) (children []procfs.Proc) {
	for _, p := range must(procfs.AllProcs()) {
		if stat, _ := p.Stat(); stat.PPID == pid {
			children = append(children, p)
		}
	}
	return children
}

// pausing compares the pause and resume of a sandbox on QEMU with QEMU's own, for the same guest.
func pausing(r *run) {
	r.start()
	r.coppice("create", "base", "--from", guestFile("rootfs.img"))
	all := map[string]samples{}
	took := func(what string, since, until time.Time) {
		all[what] = append(all[what], until.Sub(since).Seconds())
	}
	quiet := func() time.Time {
		r.settle()
		return time.Now()
	}
	ours := func(round int) float64 {
		name := fmt.Sprint("box", round)
		r.bootSandbox(name)
		for _, which := range []string{"first", "later"} {
			began := quiet()
			r.pauseSandbox(name)
			took(which, began, time.Now())
			began = quiet()
			resumed := r.resumeSandbox(name)
			took("returns", began, time.Now())
			took("runs", began, resumed.GetReport().GetStartedAt().AsTime())
			r.inSandbox(name, "true")
			took("works", began, time.Now())
		}
		must(r.RemoveSandbox(r.ctx, &coppicev1.RemoveSandboxRequest{Name: name}))
		return 0
	}
	alone := func(int) float64 {
		r.exec("cp", guestFile("rootfs.img"), r.path("root.img"))
		vm := r.startQEMU(nil)
		defer func() { vm.kill() }()
		vm.run(guestWork())
		for range 2 {
			file := must(os.CreateTemp(r.dir, "state"))
			began := quiet()
			vm.save(file)
			took("saved", began, time.Now())
			check(file.Sync())
			took("synced", began, time.Now())
			must(file.Seek(0, io.SeekStart))
			began = quiet()
			vm = r.startQEMU(file)
			took("restored", began, time.Now())
			vm.run("true")
			took("answers", began, time.Now())
			check(file.Close())
		}
		return 0
	}
	interleave(*rounds, ours, alone)
	beside := func(name, ours, against, theirs string) figure {
		return figure{name, ms, all[ours], against, all[theirs]}
	}
	beside("The first pause", "first", "QEMU's save", "saved").ratioAtMost(1.5)
	beside("The first pause", "first", "QEMU's save and an fsync", "synced").withoutTarget()
	beside("A later pause", "later", "QEMU's save", "saved").ratioAtMost(1.5)
	beside("Resume, until the guest runs", "runs", "QEMU's restore", "restored").ratioAtMost(1.5)
	beside("Resume, until a command has run", "works", "QEMU's restore and that command", "answers").ratioAtMost(1.5)
	beside("Resume, until the call returns", "returns", "QEMU's restore", "restored").withoutTarget()
}

// forking measures what forks store, and what they cost once they are paused.
func forking(r *run) {
	r.start()
	r.coppice("create", "base", "--from", guestFile("rootfs.img"))
	stored := func() samples {
		r.coppice("check") // This brings the count of live bytes up to date.
		return once(must(r.GetStatus(r.ctx, &coppicev1.GetStatusRequest{})).GetLiveBytes())
	}
	pid := int(must(r.GetStatus(r.ctx, &coppicev1.GetStatusRequest{})).GetPid())
	idle := func() (cpu, memory samples) {
		r.flush()
		time.Sleep(idleTime) // The server gives memory back meanwhile.
		server := must(procfs.NewProc(pid))
		before := must(server.Stat()).CPUTime()
		time.Sleep(10 * time.Second)
		return once(must(server.Stat()).CPUTime() - before), once(must(r.Memory()))
	}
	r.bootSandbox("box")
	r.pauseSandbox("box")
	one := stored()
	forks := must(
		r.ForkSandbox(r.ctx, &coppicev1.ForkSandboxRequest{Source: "box", Name: "fork", Count: 10})).GetSandboxes()
	for _, fork := range forks {
		r.inSandbox(fork.GetName(), "hostname > /own")
	}
	figure{"Stored by a sandbox and ten running forks", mib, stored(), "the sandbox alone", one}.ratioAtMost(1.1)
	for _, fork := range forks {
		r.pauseSandbox(fork.GetName())
	}
	figure{"The same, once each has been paused", mib, stored(), "the sandbox alone", one}.withoutTarget()

	figure{name: "Processes of 11 paused sandboxes", unit: plainCount, ours: once(len(childrenOf(pid)))}.atMost(0)
	cpu, memory := idle()
	for _, s := range must(r.ListSandboxes(r.ctx, &coppicev1.ListSandboxesRequest{})).GetSandboxes() {
		must(r.RemoveSandbox(r.ctx, &coppicev1.RemoveSandboxRequest{Name: s.GetName()}))
	}
	bareCPU, bareMemory := idle()
	figure{"The server's CPU in 10 s with them", ms, cpu, "with none", bareCPU}.excessAtMost(0.02)
	figure{"The server's memory with them", mib, memory, "with none", bareMemory}.withoutTarget()
}
