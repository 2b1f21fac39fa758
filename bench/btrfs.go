package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// snapshotter mounts a btrfs on a loop device. A snapshot is one ioctl, which returns once the snapshot is durable.
func (r *run) snapshotter() (dir string, snapshot func(name string), unmount func()) {
	const snapCreate = 0x50009401 // BTRFS_IOC_SNAP_CREATE
	image, top := r.path("btrfs.img"), r.path("btrfs")
	r.exec("truncate", "-s", "8G", image)
	r.exec("mkfs.btrfs", "-q", image)
	r.exec("mount", "--mkdir", "-o", "loop", image, top)
	parent := must(os.Open(top))
	unmount = func() { check(parent.Close()); check(syscall.Unmount(top, syscall.MNT_DETACH)) }
	r.exec("btrfs", "subvolume", "create", top+"/source")
	return top + "/source", func(name string) {
		source := must(os.Open(top + "/source"))
		defer source.Close()
		var args struct {
			source int64
			name   [4088]byte
		}
		args.source = int64(source.Fd())
		copy(args.name[:], name)
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, parent.Fd(), snapCreate,
			uintptr(unsafe.Pointer(&args))); errno != 0 {
			check(fmt.Errorf("make a btrfs snapshot: %w", errno))
		}
	}, unmount
}

// compareWithBtrfs times checkpoints and branches after each small write, and then checkpoints under a heavy write
// load.
func compareWithBtrfs(r *run) {
	const checkpoint, branch = "Checkpoint after a small write", "Branch after a small write"
	const btrfs, floor = "a btrfs snapshot", "one fdatasync"
	r.start()
	dir, page := r.mountNew("files"), make([]byte, block)
	// A turn makes many calls, since one candidate's write-back would otherwise slow every call of the next.
	turn := func(dir string, save func(f *os.File)) float64 {
		syncHost()
		return interleave(scaled(100), func(int) float64 {
			f := must(os.OpenFile(dir+"/file", os.O_WRONLY|os.O_CREATE, 0o644))
			defer f.Close()
			must(f.WriteAt(page, 0))
			return seconds(func() { save(f) })
		})[0].median()
	}
	forBoth := func(dir string, save func(*os.File)) func(int, func(string, float64)) {
		return func(_ int, record func(string, float64)) {
			took := turn(dir, save)
			record(checkpoint, took)
			record(branch, took)
		}
	}
	newName := func() string { return strings.ToLower(rand.Text()) }
	candidates := []candidate{
		{coppiceName, "", func(_ int, record func(string, float64)) {
			record(checkpoint, turn(dir, func(*os.File) {
				must(r.CreateCheckpoint(r.ctx, &coppicev1.CreateCheckpointRequest{Disk: "files"}))
			}))
			record(branch, turn(dir, func(*os.File) {
				must(r.CreateBranch(r.ctx, &coppicev1.CreateBranchRequest{Source: "files", Name: newName()}))
			}))
		}},
		{floor, "", forBoth(r.dir, func(f *os.File) { check(syscall.Fdatasync(int(f.Fd()))) })},
	}
	if installed("mkfs.btrfs") {
		source, snapshot, unmount := r.snapshotter()
		defer unmount()
		candidates = append(candidates, candidate{btrfs, "", forBoth(source, func(*os.File) { snapshot(newName()) })})
	}
	all := compareAll(*rounds*3, candidates...)
	for _, job := range []string{checkpoint, branch} {
		all.figure(job, ms, btrfs).fasterBy(5)
		all.figure(job, ms, floor).ratioAtMost(2)
	}

	r.createBlock("busy", scaledDisk())
	for _, load := range []struct{ name, job string }{{"synced", syncedWrite}, {"random", randomWrite}} {
		took := r.checkpointUnder("busy", load.job)
		figure{name: "Checkpoint under " + load.name + " NBD writes", unit: ms, ours: took}.withoutTarget()
		figure{name: "Its 99th percentile", unit: ms, ours: once(took.quantile(0.99))}.atMost(0.005)
	}
}

// checkpointUnder times checkpoints of a block disk while a fio job writes it.
func (r *run) checkpointUnder(disk, job string) samples {
	stop := r.load(r.NBD(disk), job)
	defer stop()
	return interleave(calls, func(int) float64 {
		time.Sleep(20 * time.Millisecond) // The pause spreads the calls over commits and flushes.
		return seconds(func() { must(r.CreateCheckpoint(r.ctx, &coppicev1.CreateCheckpointRequest{Disk: disk})) })
	})[0]
}
