package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// runs times a command that changes a file, by itself and on a branch under run.
func runs(r *run) {
	r.start()
	file := filepath.Join(r.mountNew("work"), "file")
	r.exec(*binary, "branch", "--data", r.path("data"), "work", "attempt")
	took := interleave(loopRounds,
		func(int) float64 { return seconds(func() { r.exec("touch", file) }) },
		func(int) float64 {
			return seconds(func() { r.exec(*binary, "run", "--data", r.path("data"), "attempt", "--", "touch", file) })
		},
		func(int) float64 { return seconds(func() { r.exec(*binary, "--version") }) })
	figure{"A command under `coppice run`", ms, took[1], "by itself", took[0]}.excessAtMost(0.03)
	figure{name: "Starting the program once", unit: ms, ours: took[2]}.withoutTarget()
}

// watchers times how long after the start of a rollback inotify tells of it, and the feed.
func watchers(r *run) {
	r.start()
	dir := r.mountNew("work")
	checkpointThenAdd := func(name string) {
		r.exec(*binary, "checkpoint", "--data", r.path("data"), "work", name)
		check(os.WriteFile(filepath.Join(dir, name), nil, 0o644))
	}
	inotify := must(unix.InotifyInit1(unix.IN_CLOEXEC))
	defer func() { check(unix.Close(inotify)) }()
	must(unix.InotifyAddWatch(inotify, dir, unix.IN_DELETE))
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	feed := must(r.Watch(ctx, &coppicev1.WatchRequest{Disk: "work"}))
	awaitFeed := func() {
		for feed.Receive() && len(feed.Msg().GetEvents()) == 0 {
		}
		check(feed.Err())
	}
	var heard, fed samples
	for round := range loopRounds {
		name := fmt.Sprint("round", round)
		checkpointThenAdd(name)
		awaitFeed()
		heard = append(heard, seconds(func() {
			must(r.Rollback(r.ctx, &coppicev1.RollbackRequest{Ref: "work@" + name}))
			must(unix.Read(inotify, make([]byte, unix.SizeofInotifyEvent+unix.NAME_MAX+1)))
		}))
		fed = append(fed, heard[round]+seconds(awaitFeed))
	}
	figure{name: "From a rollback to its inotify event", unit: ms, ours: heard}.atMost(0.1)
	figure{name: "The first time, which starts a process", unit: ms, ours: heard[:1]}.atMost(0.1)
	figure{name: "From a rollback to its event in `watch`", unit: ms, ours: fed}.atMost(0.1)
}

// attempts times a merge by line, and du, of new branches of disks of two sizes.
func attempts(r *run) {
	const rounds = 21
	small, large := r.populate()
	r.mount(small.name)
	r.mount(large.name)
	compare := func(timed func(populated, int) float64) []samples {
		return interleave(rounds, func(round int) float64 { return timed(small, round) },
			func(round int) float64 { return timed(large, round) })
	}
	took := compare(r.mergeByLine)
	figure{name: "Merge by line of ten files among " + scaledText(million), unit: ms, ours: took[1]}.atMost(0.02)
	took = compare(r.measureBranch)
	figure{
		"`du` of a branch of " + scaledText(million) + " files", ms, took[1], "of a thousand", took[0],
	}.withoutTarget()
}

// mergeByLine times a merge of ten files that a disk and its branch have each changed at one end.
func (r *run) mergeByLine(d populated, round int) float64 {
	middle := strings.Repeat("a line of some ordinary length\n", 300)
	r.rewrite(d.name, d, round, changedFiles, "first\n"+middle+"last\n")
	branch := r.attempt(d, round, "merged", "first\n"+middle+"theirs\n")
	r.rewrite(d.name, d, round, changedFiles, "ours\n"+middle+"last\n")
	return seconds(func() {
		expect(len(must(r.Merge(r.ctx, &coppicev1.MergeRequest{Source: branch, Disk: d.name})).GetChanges()),
			changedFiles)
	})
}

func (r *run) measureBranch(d populated, round int) float64 {
	branch := r.attempt(d, round, "measured", "text")
	return seconds(func() { must(r.MeasureSpace(r.ctx, &coppicev1.MeasureSpaceRequest{Disk: branch})) })
}

// attempt makes a branch, writes a text to ten of its files, and returns its name.
func (r *run) attempt(d populated, round int, purpose, text string) string {
	name := fmt.Sprint(d.name, "-", purpose, "-", round)
	r.exec(*binary, "branch", "--data", r.path("data"), d.name, name)
	defer r.unmount(r.mount(name))
	r.rewrite(name, d, round, changedFiles, text)
	return name
}
