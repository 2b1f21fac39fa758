package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/coppicefs/coppice/bench/nullfs"
)

// sourceArchive returns a tar of Go's source tree.
func (r *run) sourceArchive() string {
	archive := r.path("src.tar")
	r.exec("tar", "-C", strings.TrimSpace(string(r.exec("go", "env", "GOROOT"))), "-chf", archive, "--mode=u+w", "src")
	return archive
}

// commitSource makes a repository of the folder "src" in a directory.
func (r *run) commitSource(dir string) {
	for _, args := range [][]string{{"init", "-q"}, {"add", "src"}, {"commit", "-qm", "source"}} {
		r.exec("git", append([]string{"-C", dir, "-c", "gc.auto=0", "-c", "user.name=bench", "-c", "user.email=bench@example.invalid"}, args...)...)
	}
}

// fileWorkloads unpacks Go's source tree and commits it, beside a FUSE server that stores nothing.
func fileWorkloads(r *run) {
	r.start()
	archive := r.sourceArchive()
	var untar, git [2][]float64
	work := func(contestant int, dir string) {
		settle()
		untar[contestant] = append(untar[contestant], seconds(func() { r.exec("tar", "-C", dir, "-xf", archive) }))
		git[contestant] = append(git[contestant], seconds(func() { r.commitSource(dir) }))
	}
	for round := range *rounds {
		dir := r.mountNew(fmt.Sprint("disk", round))
		work(0, dir)
		r.unmount(dir)
		r.flush()
		check(nullfs.With(r.path("null"), func() { work(1, r.path("null")) }))
	}
	const against = "a do-nothing FUSE server"
	figure{"Untar Go's source", secs, median(untar[0]), against, median(untar[1])}.ratioAtMost(1.5)
	figure{"git add and commit of it", secs, median(git[0]), against, median(git[1])}.ratioAtMost(1.5)
}

// appends compares reading a file made of small appends with reading one written in large pieces.
func appends(r *run) {
	const size = 100 * million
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
			r.unmount(dir) // so that the kernel has nothing cached
			path := filepath.Join(r.mount("disk"), name)
			return size / seconds(func() { readThrough(path) })
		}
	}
	speeds := inTurn(*rounds*3, read("appended"), read("sequential"))
	figure{"Read 100 MB made of 100-byte appends", mibPerSec, speeds[0], "written sequentially", speeds[1]}.ratioAtLeast(0.5)
}
