package main

import (
	"fmt"

	"github.com/prometheus/procfs"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// bootedMiB is about how much memory a guest has written by the time that it has booted.
const bootedMiB = 96

// pauseGuestUsing leaves a paused sandbox that has so many MiB of its memory in use. Its data is in /memory/data, and
// is one random MiB repeated, since an emulated guest makes random bytes slowly. Equal pages are not merged.
func (r *run) pauseGuestUsing(name string, usedMiB int64) {
	r.bootEmptySandbox(name, (usedMiB+usedMiB/16+128)<<20)
	r.inSandbox(name, fmt.Sprintf(`set -e; mkdir /memory; mount -t tmpfs -o size=100%% tmpfs /memory; cd /memory
		head -c 1m /dev/urandom > seed; cat $(yes seed | head -%d) > data`, usedMiB-bootedMiB))
	r.pauseSandbox(name)
}

// guestSizes compares the resume and the pause of a guest that uses much memory with those of one that uses little.
func guestSizes(r *run) {
	r.start()
	r.coppice("create", "base", "--from", guestFile("rootfs.img"))
	guest := func(name string, usedMiB int64) candidate {
		box := fmt.Sprint("box", usedMiB)
		r.pauseGuestUsing(box, usedMiB)
		return candidate{name: name, round: func(_ int, record func(string, float64)) {
			r.settle()
			record("Resume of a guest using 2 GiB, until a command has run", seconds(func() {
				r.resumeSandbox(box)
				r.inSandbox(box, "true")
			}))
			r.inSandbox(box, "head -c 10m /dev/urandom > /memory/new")
			r.settle()
			record("Its pause, after writing 10 MiB", seconds(func() { r.pauseSandbox(box) }))
		}}
	}
	const small = "one using 128 MiB"
	all := compareAll(3**rounds, guest(coppiceName, 2048), guest(small, 128))
	all.figure("Resume of a guest using 2 GiB, until a command has run", ms, small).ratioAtMost(1.3)
	all.figure("Its pause, after writing 10 MiB", ms, small).ratioAtMost(1.3)
}

// sharingMemory measures the host's memory for forks. Each reads all of its data before it goes idle, since a fork that
// has touched nothing would have nothing to share.
func sharingMemory(r *run) {
	r.start()
	r.coppice("create", "base", "--from", guestFile("rootfs.img"))
	r.pauseGuestUsing("box", 1024)
	server := int(must(r.GetStatus(r.ctx, &coppicev1.GetStatusRequest{})).GetPid())
	// A process's proportional size counts a page that ten processes share as a tenth.
	hostMemory := func() samples {
		r.settle()
		var total uint64
		for _, p := range append(childrenOf(server), must(procfs.NewProc(server))) {
			total += must(p.ProcSMapsRollup()).Pss
		}
		return once(total)
	}
	var one samples
	for i := range 10 {
		fork := fmt.Sprint("fork", i)
		must(r.ForkSandbox(r.ctx, &coppicev1.ForkSandboxRequest{Source: "box", Name: fork}))
		r.inSandbox(fork, "dd if=/memory/data of=/dev/null bs=1M 2> /dev/null")
		if i == 0 {
			one = hostMemory()
		}
	}
	figure{"Host memory for ten idle forks of a guest using 1 GiB", mib, hostMemory(), "one fork", one}.ratioAtMost(1.5)
}
