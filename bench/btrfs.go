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

// snapshotter mounts a btrfs on a loop device. Its snapshot is one ioctl, which returns once that is durable.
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
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, parent.Fd(), snapCreate, uintptr(unsafe.Pointer(&args))); errno != 0 {
			check(fmt.Errorf("make a btrfs snapshot: %w", errno))
		}
	}, unmount
}

// besideBtrfs saves a disk's state after each small write, and then while it is being written flat out.
func besideBtrfs(r *run) {
	const checkpoint, branch, btrfs, floor = "Checkpoint after a small write", "Branch after a small write", "a btrfs snapshot", "one fdatasync"
	r.start()
	dir, page := r.mountNew("files"), make([]byte, block)
	// A turn is many calls, since one contestant's write-back would otherwise fall into every call of the next.
	turn := func(dir string, save func(f *os.File)) float64 {
		settle()
		return inTurn(scaled(100), func(int) float64 {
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
	contestants := []contestant{
		{us, "", func(_ int, record func(string, float64)) {
			record(checkpoint, turn(dir, func(*os.File) { must(r.CreateCheckpoint(r.ctx, &coppicev1.CreateCheckpointRequest{Disk: "files"})) }))
			record(branch, turn(dir, func(*os.File) {
				must(r.CreateBranch(r.ctx, &coppicev1.CreateBranchRequest{Source: "files", Name: newName()}))
			}))
		}},
		{floor, "", forBoth(r.dir, func(f *os.File) { check(syscall.Fdatasync(int(f.Fd()))) })},
	}
	if installed("mkfs.btrfs") {
		source, snapshot, unmount := r.snapshotter()
		defer unmount()
		contestants = append(contestants, contestant{btrfs, "", forBoth(source, func(*os.File) { snapshot(newName()) })})
	}
	all := contest(*rounds*3, contestants...)
	for _, job := range []string{checkpoint, branch} {
		all.figure(job, ms, btrfs).fasterBy(5)
		all.figure(job, ms, floor).ratioAtMost(2)
	}

	r.createBlock("busy", scaledDisk())
	for _, load := range []struct{ name, job string }{{"synced", syncedWrite}, {"random", randomWrite}} {
		stop := r.load(r.NBD("busy"), load.job)
		took := inTurn(calls, func(int) float64 {
			time.Sleep(20 * time.Millisecond) // so that they span commits and flushes
			return seconds(func() { must(r.CreateCheckpoint(r.ctx, &coppicev1.CreateCheckpointRequest{Disk: "busy"})) })
		})[0]
		stop()
		figure{name: "Checkpoint under " + load.name + " NBD writes", unit: ms, ours: took}.aside()
		figure{name: "Its 99th percentile", unit: ms, ours: once(took.quantile(0.99))}.atMost(0.005)
	}
}
