package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/bench/internal/nullfs"
)

// sourceArchive returns a tar of Go's source tree, with a copy in it for each step of the scale.
func (r *run) sourceArchive() string {
	archive, root := r.path("src.tar"), strings.TrimSpace(string(r.exec("go", "env", "GOROOT")))
	for n := range *scale {
		r.exec("tar", "-C", root, "-rhf", archive, "--mode=u+w", fmt.Sprintf("--transform=s,^src,%d/src,", n), "src")
	}
	return archive
}

// commitSource makes a repository of the folder "src" in a directory.
func (r *run) commitSource(dir string) {
	for _, args := range [][]string{{"init", "-q"}, {"add", "src"}, {"commit", "-qm", "source"}} {
		r.exec("git", append([]string{
			"-C", dir, "-c", "gc.auto=0", "-c", "user.name=bench", "-c", "user.email=bench@example.invalid",
		}, args...)...)
	}
}

const untar, gitCommit, nullFS = "Untar Go's source", "git add and commit of it", "a do-nothing FUSE server"

func hostFS() string { return "the host's " + report.FileSystem }

func (r *run) unpackAndCommit(archive, dir string, record func(string, float64)) {
	syncHost()
	record(untar, seconds(func() { r.exec("tar", "-C", dir, "-xf", archive) }))
	record(gitCommit, seconds(func() {
		for n := range *scale { // One repository would store the identical copies only once.
			r.commitSource(filepath.Join(dir, fmt.Sprint(n)))
		}
	}))
}

// onHost returns a new directory on the host's file system. It deletes no earlier one, since ext4 is slow to create
// files just after a large delete.
func (r *run) onHost(round int) string {
	dir := r.path(fmt.Sprint("host", round))
	check(os.Mkdir(dir, 0o755))
	return dir
}

// fileWorkloads unpacks Go's source tree and commits it, with no sync.
func fileWorkloads(r *run) {
	const juiceFS = "JuiceFS"
	r.start()
	archive := r.sourceArchive()
	all := compareAll(*rounds,
		candidate{coppiceName, "", func(_ int, record func(string, float64)) {
			r.unpackAndCommit(archive, r.mountNew("disk"), record)
			r.discard("disk")
		}},
		candidate{nullFS, "", func(_ int, record func(string, float64)) {
			check(nullfs.With(r.path("null"), func() { r.unpackAndCommit(archive, r.path("null"), record) }))
		}},
		candidate{
			hostFS(), "", func(round int, record func(string, float64)) {
				r.unpackAndCommit(archive, r.onHost(round), record)
			},
		},
		candidate{juiceFS, "juicefs", func(_ int, record func(string, float64)) {
			defer r.mountJuiceFS(r.path("juicefs"), "sqlite3://"+r.path("peer/meta.db"), 0)()
			r.unpackAndCommit(archive, r.path("juicefs"), record)
		}})
	for _, job := range []string{untar, gitCommit} {
		all.figure(job, secs, nullFS).ratioAtMost(1.25)
		all.figure(job, secs, juiceFS).fasterBy(4)
	}
	all.figure(untar, secs, hostFS()).ratioAtMost(5)
	all.figure(gitCommit, secs, hostFS()).withoutTarget()
	r.reportPeak("through those jobs")
}

const largeWrite, largeSynced, largeRead = "Write a large file", "The same with its fsync", "Read it"

// writeAndReadLarge writes a file 1 MiB at a time, and reads it with nothing in the mount's page cache.
func (r *run) writeAndReadLarge(dir string, record func(string, float64)) {
	size, piece := scaledDisk(), make([]byte, 1<<20)
	must(rand.Read(piece))
	f := must(os.Create(filepath.Join(dir, "large")))
	defer f.Close()
	check(f.Truncate(size)) // The do-nothing server then never has to grow its buffer.
	syncHost()
	took := seconds(func() {
		for range size >> 20 {
			must(f.Write(piece))
		}
	})
	record(largeWrite, float64(size)/took)
	record(largeSynced, float64(size)/(took+seconds(func() { check(f.Sync()) })))
	r.flush()
	syncHost()
	check(unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
	record(largeRead, float64(size)/seconds(func() { readThrough(f.Name()) }))
}

// largeFiles compares that with two references. Of the FUSE servers, only Coppice has anything to sync.
func largeFiles(r *run) {
	r.start()
	all := compareAll(*rounds,
		candidate{coppiceName, "", func(_ int, record func(string, float64)) {
			r.writeAndReadLarge(r.mountNew("disk"), record)
			r.discard("disk")
		}},
		candidate{nullFS, "", func(_ int, record func(string, float64)) {
			check(nullfs.With(r.path("null"), func() { r.writeAndReadLarge(r.path("null"), record) }))
			debug.FreeOSMemory()
		}},
		candidate{hostFS(), "", func(round int, record func(string, float64)) {
			dir := r.onHost(round)
			r.writeAndReadLarge(dir, record)
			check(os.RemoveAll(dir))
		}})
	all.figure(largeWrite, mibPerSec, nullFS).ratioAtLeast(0.7)
	all.figure(largeSynced, mibPerSec, hostFS()).withoutTarget()
	all.figure(largeRead, mibPerSec, nullFS).ratioAtLeast(0.7)
	all.figure(largeRead, mibPerSec, hostFS()).withoutTarget()
	r.reportPeak("through those jobs")
}

// appends compares reading a file made of small appends with reading one written in large pieces.
func appends(r *run) {
	size := scaled(100 * million)
	r.start()
	dir := r.mountNew("disk")
	write := func(name string, piece int) {
		f := must(os.OpenFile(filepath.Join(dir, name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644))
		data := make([]byte, piece)
		must(rand.Read(data))
		for range size / piece {
			must(f.Write(data))
		}
		check(f.Close())
	}
	write("appended", 100)
	write("sequential", million)

	read := func(name string) func(int) float64 {
		return func(int) float64 {
			r.unmount(dir) // This empties the kernel's cache.
			path := filepath.Join(r.mount("disk"), name)
			return float64(size) / seconds(func() { readThrough(path) })
		}
	}
	speeds := interleave(*rounds*3, read("appended"), read("sequential"))
	figure{
		"Read " + scaledText(100) + " MB made of 100-byte appends", mibPerSec, speeds[0], "written sequentially",
		speeds[1],
	}.ratioAtLeast(0.5)
}
