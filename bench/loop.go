package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

const (
	changedFiles = 10
	loopRounds   = 101
)

// populated is a disk of directories that each hold as many files.
type populated struct {
	name        string
	dirs, files int
}

// populate starts a server with two disks, and a branch of each.
func (r *run) populate() (small, large populated) {
	small = populated{"small", changedFiles, 1000 / changedFiles}
	large = populated{"large", scaled(million) / filesPerDir, filesPerDir}
	r.prepare(func(e *engine.Engine) {
		for _, d := range []populated{small, large} {
			must(e.Create(r.ctx, d.name, engine.CreateOptions{
				Fill: func(files *engine.Files) error { return makeDirs(files, d.dirs, d.files) },
			}))
			must(e.Branch(r.ctx, engine.Ref{Disk: d.name}, d.name+"-branch"))
		}
	})
	return small, large
}

// loop times diff, merge and rollback through the API, on mounted disks of two sizes.
func loop(r *run) {
	small, large := r.populate()
	for _, name := range []string{"small", "large", "small-branch", "large-branch"} {
		r.mount(name)
	}
	compare := func(verb string, timed func(d populated, round int) float64) []samples {
		r.flush()
		syncHost()
		took := interleave(loopRounds, func(round int) float64 {
			return timed(small, round)
		}, func(round int) float64 { return timed(large, round) })
		figure{
			verb + " of ten files among " + scaledText(million), ms, took[1], "among a thousand", took[0],
		}.ratioAtMost(1.3)
		return took
	}
	slowest := func(verb string, took []samples) {
		figure{
			name: verb + " of ten files, the slower of those",
			unit: ms,
			ours: once(max(took[0].median(), took[1].median())),
		}.atMost(0.01)
	}

	slowest("Merge", compare("Merge", func(d populated, round int) float64 {
		r.change(d.name+"-branch", d, round, changedFiles)
		return seconds(func() {
			expect(len(must(
				r.Merge(r.ctx, &coppicev1.MergeRequest{Source: d.name + "-branch", Disk: d.name})).GetChanges()),
				changedFiles)
		})
	}))
	slowest("Diff", compare("Diff", func(d populated, round int) float64 {
		before := r.checkpointThenChange(d, loopRounds+round, changedFiles)
		return seconds(func() {
			stream, found := must(r.Diff(r.ctx, &coppicev1.DiffRequest{From: before, To: d.name})), 0
			for stream.Receive() {
				found += len(stream.Msg().GetChanges())
			}
			check(stream.Err())
			expect(found, changedFiles)
		})
	}))
	rollback := func(d populated, round, files int) float64 {
		before := r.checkpointThenChange(d, 2*loopRounds+round, files)
		return seconds(func() { must(r.Rollback(r.ctx, &coppicev1.RollbackRequest{Ref: before})) })
	}
	compare("Mounted rollback", func(d populated, round int) float64 { return rollback(d, round, changedFiles) })
	const bulk = 1000 * changedFiles
	took := interleave(*rounds, func(round int) float64 { return rollback(large, round, scaled(bulk)) })
	figure{
		name: "Mounted rollback of " + scaledText(bulk) + " files among " + scaledText(million),
		unit: ms,
		ours: took[0],
	}.withoutTarget()
}

func expect(got, want int) {
	if got != want {
		check(fmt.Errorf("%d changes, and not %d", got, want))
	}
}

func makeDirs(files *engine.Files, dirs, each int) error {
	for i := range dirs {
		dir := must(files.Make(engine.Root, fmt.Sprint("dir", i), engine.Spec{Mode: syscall.S_IFDIR | 0o755}))
		for j := range each {
			must(files.Make(dir.Ino, fmt.Sprint("file", j), engine.Spec{Mode: 0o644}))
		}
	}
	return nil
}

// change rewrites files all over a mounted disk, in as many directories as it can, and other ones in each round.
func (r *run) change(mount string, d populated, round, files int) {
	r.rewrite(mount, d, round, files, fmt.Sprintf("%4096d", round))
}

// rewrite is change with a given text.
func (r *run) rewrite(mount string, d populated, round, files int, text string) {
	for i := range files {
		dir, file := (round*7919+i*101)%d.dirs, (round*37+i%d.dirs*13+i/d.dirs)%d.files
		path := filepath.Join(r.path(mount), fmt.Sprint("dir", dir), fmt.Sprint("file", file))
		check(os.WriteFile(path, []byte(text), 0o644))
	}
}

func (r *run) checkpointThenChange(d populated, round, files int) (ref string) {
	before := must(r.CreateCheckpoint(r.ctx, &coppicev1.CreateCheckpointRequest{Disk: d.name})).GetCheckpoint()
	r.change(d.name, d, round, files)
	return d.name + "@" + before.GetName()
}

// tries times a command that changes a file, by itself and under try.
func tries(r *run) {
	r.start()
	file := filepath.Join(r.mountNew("work"), "file")
	took := interleave(3*loopRounds,
		func(int) float64 { return seconds(func() { r.exec("touch", file) }) },
		func(int) float64 {
			return seconds(func() { r.exec(*binary, "try", "--data", r.path("data"), "work", "--", "touch", file) })
		},
		func(int) float64 { return seconds(func() { r.exec(*binary, "--version") }) },
		func(int) float64 {
			return seconds(func() {
				must(r.Try(r.ctx, "work", "touch", func(context.Context) error { r.exec("touch", file); return nil }))
			})
		})
	figure{"A command under `coppice try`", ms, took[1], "by itself", took[0]}.excessAtMost(0.02)
	figure{name: "Of that, starting the program", unit: ms, ours: took[2]}.withoutTarget()
	figure{"The same under the Go client's `Try`", ms, took[3], "by itself", took[0]}.excessAtMost(0.02)
}
