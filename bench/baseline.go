package main

import (
	"fmt"
	"os"
	"path/filepath"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// The baseline suites run the same jobs on this build and on an earlier one, in turn.

const baselineName = "the baseline"

// builds is a server of each build.
type builds struct{ now, before *run }

// besideBaseline starts both servers for a suite. The suite is left out if there is no baseline.
func besideBaseline(suite func(builds)) func(*run) {
	return func(r *run) {
		if !installed(*baseline) {
			return
		}
		before := &run{ctx: r.ctx, dir: r.path("baseline"), program: must(filepath.Abs(*baseline))}
		check(os.Mkdir(before.dir, 0o755))
		before.start()
		defer func() { check(before.Stop()) }()
		r.start()
		suite(builds{r, before})
	}
}

// compare runs one round of jobs on each server in turn.
func (b builds) compare(rounds int, work func(r *run, round int, record func(string, float64))) samplesByName {
	on := func(r *run) func(int, func(string, float64)) {
		return func(round int, record func(string, float64)) { work(r, round, record) }
	}
	return compareAll(rounds, candidate{coppiceName, "", on(b.now)}, candidate{baselineName, "", on(b.before)})
}

func baselineNBD(b builds) {
	all := b.compare(*rounds, func(r *run, _ int, record func(string, float64)) { r.runFiveJobsOnNewDisk(record) })
	for _, job := range fiveJobs {
		all.figure(job.name, job.unit, baselineName).withoutTarget()
	}
}

func baselineFiles(b builds) {
	const synced = "4 KiB write and fsync"
	archive := b.now.sourceArchive()
	all := b.compare(*rounds, func(r *run, round int, record func(string, float64)) {
		dir := r.mountNew("disk")
		r.unpackAndCommit(archive, dir, record)
		write, closeFile := syncedOverwrites(dir)
		record(synced, medianOf(write)(round))
		closeFile()
		r.writeAndReadLarge(dir, record)
		r.discard("disk")
	})
	for _, job := range []string{untar, gitCommit} {
		all.figure(job, secs, baselineName).withoutTarget()
	}
	all.figure(synced, ms, baselineName).withoutTarget()
	for _, job := range []string{largeWrite, largeSynced, largeRead} {
		all.figure(job, mibPerSec, baselineName).withoutTarget()
	}
}

func baselineHistory(b builds) {
	const checkpoint, branch, rollback = "Checkpoint after a small write", "Branch", "Mounted rollback of one file"
	b.now.mountNew("files")
	b.before.mountNew("files")
	syncHost()
	all := b.compare(calls, func(r *run, round int, record func(string, float64)) {
		name := fmt.Sprint("r", round)
		check(os.WriteFile(r.path("files/file"), []byte(name), 0o644))
		record(checkpoint, seconds(func() {
			must(r.CreateCheckpoint(r.ctx, &coppicev1.CreateCheckpointRequest{Disk: "files", Name: name}))
		}))
		record(branch, seconds(func() {
			must(r.CreateBranch(r.ctx, &coppicev1.CreateBranchRequest{Source: "files@" + name, Name: name}))
		}))
		record(rollback, seconds(func() { must(r.Rollback(r.ctx, &coppicev1.RollbackRequest{Ref: "files@r0"})) }))
	})
	for _, job := range []string{checkpoint, branch, rollback} {
		all.figure(job, ms, baselineName).withoutTarget()
	}

	const median, tail = "Checkpoint under random NBD writes", "Its 99th percentile"
	all = b.compare(*rounds, func(r *run, _ int, record func(string, float64)) {
		r.createBlock("busy", scaledDisk())
		took := r.checkpointUnder("busy", randomWrite)
		record(median, took.median())
		record(tail, took.quantile(0.99))
		r.discard("busy")
	})
	all.figure(median, ms, baselineName).withoutTarget()
	all.figure(tail, ms, baselineName).withoutTarget()
}
