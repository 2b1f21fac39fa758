package main

import (
	"fmt"
	"os"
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
	touch := func(dir string) *os.File {
		f := must(os.OpenFile(dir+"/file", os.O_WRONLY|os.O_CREATE, 0o644))
		must(f.WriteAt(page, 0))
		return f
	}
	both := func(record func(string, float64), took float64) { record(checkpoint, took); record(branch, took) }
	contestants := []contestant{
		{us, "", func(round int, record func(string, float64)) {
			check(touch(dir).Close())
			record(checkpoint, seconds(func() { must(r.CreateCheckpoint(r.ctx, &coppicev1.CreateCheckpointRequest{Disk: "files"})) }))
			check(touch(dir).Close())
			record(branch, seconds(func() {
				must(r.CreateBranch(r.ctx, &coppicev1.CreateBranchRequest{Source: "files", Name: fmt.Sprint("b", round)}))
			}))
		}},
		{floor, "", func(_ int, record func(string, float64)) {
			f := touch(r.dir)
			defer f.Close()
			both(record, seconds(func() { check(syscall.Fdatasync(int(f.Fd()))) }))
		}},
	}
	if installed("mkfs.btrfs") {
		source, snapshot, unmount := r.snapshotter()
		defer unmount()
		contestants = append(contestants, contestant{btrfs, "", func(round int, record func(string, float64)) {
			check(touch(source).Close())
			both(record, seconds(func() { snapshot(fmt.Sprint("s", round)) }))
		}})
	}
	settle()
	all := contest(calls*int(*scale), contestants...)
	for _, job := range []string{checkpoint, branch} {
		all.figure(job, ms, btrfs).fasterBy(5)
		all.figure(job, ms, floor).aside()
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
		figure{name: "Its 99th percentile", unit: ms, ours: once(took.quantile(0.99))}.aside()
	}
}
