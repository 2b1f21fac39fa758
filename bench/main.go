// Bench measures Coppice's performance. Each figure is taken with its reference in one run, with the candidates
// interleaved, and is the median of several rounds. See docs/performance.md.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"
)

var (
	binary     = flag.String("coppice", "bin/coppice", "the program to measure")
	baseline   = flag.String("baseline", "bin/release-1/coppice", "the earlier build for the baseline suites")
	guestDir   = flag.String("guest", "bin/guest", "the guest for sandboxes")
	parent     = flag.String("dir", os.TempDir(), "where to put data; it needs about 30 GiB, or 70 at -scale 10")
	outDir     = flag.String("out", "bin/bench", "where to write the table, its JSON and its chart")
	scale      = flag.Int64("scale", 1, "multiply the sizes of the jobs, except for those of -files and -store")
	shrink     = flag.Int64("shrink", 1, "divide the sizes of disks, large objects and cold reads, to try a suite out")
	only       = flag.String("only", "", "run only the suites that match this pattern")
	rounds     = flag.Int("rounds", 3, "rounds of each long measurement")
	manyFiles  = flag.Int("files", 10_000_000, "files in the memory suite")
	largeStore = flag.Int64("store", 20, "GiB in the large store of the bucket-restoring suite")
)

// A suite is left out unless the programs that it needs are on PATH.
type suite struct {
	name, needs string
	run         func(*run)
}

var suites = []suite{
	{"history-sizes", "", history},
	{"history-btrfs", "fio", compareWithBtrfs},
	{"history-depth", "fio", depth},
	{"loop-changes", "", loop},
	{"loop-attempts", "", attempts},
	{"loop-try", "", tries},
	{"loop-run", "", runs},
	{"loop-watch", "", watchers},
	{"nbd-jobs", "fio", nbdJobs},
	{"nbd-large", "fio", largeNBDJobs},
	{"nbd-sustained", "fio", sustainedWrites},
	{"nbd-branch", "fio", afterBranch},
	{"nbd-syncers", "fio", manySyncers},
	{"nbd-amplification", "fio", amplification},
	{"devices-ext4", "git mkfs.ext4", ext4Workloads},
	{"devices-attach", "", attaching},
	{"devices-memory", "", manyDevices},
	{"sandboxes-pause", "qemu-system-x86_64", withGuest(pausing)},
	{"sandboxes-forks", "qemu-system-x86_64", withGuest(forking)},
	{"sandboxes-templates", "qemu-system-x86_64", withGuest(templates)},
	{"sandboxes-sizes", "qemu-system-x86_64", withGuest(guestSizes)},
	{"sandboxes-sharing", "qemu-system-x86_64", withGuest(sharingMemory)},
	{"sandboxes-workspaces", "qemu-system-x86_64", withGuest(workspaces)},
	{"files-source", "git", fileWorkloads},
	{"files-large", "", largeFiles},
	{"files-appends", "", appends},
	{"baseline-nbd", "fio", besideBaseline(baselineNBD)},
	{"baseline-files", "git", besideBaseline(baselineFiles)},
	{"baseline-history", "fio", besideBaseline(baselineHistory)},
	{"variants-nbd-jobs", "fio", variantsOfNBD},
	{"variants-nbd-large", "fio", variantsOfLargeNBD},
	{"variants-s3", "", variantsOfLargeObjects},
	{"variants-checkpoint", "fio", variantsOfCheckpoints},
	{"variants-cold", "minio fio", withBucket(variantsOfColdRead)},
	{"memory", "", memory},
	{"cluster-syncs", "", replicatedSyncs},
	{"cluster-throughput", "fio", replicatedThroughput},
	{"cluster-failover", "", failover},
	{"fleet-move-small", "", movePause(100 << 20)},
	{"fleet-move-large", "", movePause(5 << 30)},
	{"fleet-route", "", learntRoute},
	{"fleet-scaling", "", fleetScaling},
	{"distant-work-1ms", "git npm python3", atDistance(time.Millisecond, distantWork)},
	{"distant-work-10ms", "git npm python3", atDistance(10*time.Millisecond, distantWork)},
	{"distant-cold-1ms", "git", atDistance(time.Millisecond, distantColdReads)},
	{"distant-cold-10ms", "git", atDistance(10*time.Millisecond, distantColdReads)},
	{"distant-syncs-1ms", "mkfs.ext4", atDistance(time.Millisecond, distantSyncs)},
	{"distant-syncs-10ms", "mkfs.ext4", atDistance(10*time.Millisecond, distantSyncs)},
	{"distant-large-1ms", "", atDistance(time.Millisecond, distantLargeFiles)},
	{"distant-large-10ms", "", atDistance(10*time.Millisecond, distantLargeFiles)},
	{"distant-branches", "", atDistance(time.Millisecond, distantBranches)},
	{"distant-memory", "", atDistance(time.Millisecond, distantMemory)},
	{"s3-objects", "minio", objects},
	{"s3-large", "minio", largeObjects},
	{"s3-listing", "", listing},
	{"push-first", "", firstPushes},
	{"push-second", "", secondPushes},
	{"tenants-memory", "", manyTenants},
	{"tenants-capacity", "", capacity},
	{"tenants-neighbour", "fio", neighbour},
	{"bucket-flushing", "minio fio", withBucket(flushing)},
	{"bucket-restoring", "minio fio", withBucket(restoring)},
	{"bucket-requests", "minio", withBucket(requests)},
	{"bucket-cleaning", "minio fio", withBucket(cleaning)},
	{"bucket-hot", "minio", withBucket(hotSets)},
	{"linked-sequential", "minio", withBucket(linkedSequential)},
	{"linked-grep", "minio", withBucket(linkedGrep)},
	{"linked-walk", "minio", withBucket(linkedWalk)},
	{"linked-parquet", "minio python3", withBucket(linkedParquet)},
	{"linked-warm", "minio", withBucket(linkedWarm)},
	{"linked-warm-grep", "minio", withBucket(linkedWarmGrep)},
	{"linked-work", "minio git", withBucket(linkedWork)},
	{"linked-million", "", linkedMillion},
}

func main() {
	log.SetFlags(0)
	flag.Parse()
	if *floorFile != "" {
		serveFloor()
	} else if err := runSuites(); err != nil {
		log.Fatal(err)
	}
}

func runSuites() error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	wanted, err := regexp.Compile(*only)
	if err != nil {
		return err
	}
	if *binary, err = filepath.Abs(*binary); err != nil {
		return err
	}
	chosen := slices.DeleteFunc(suites, func(s suite) bool { return !wanted.MatchString(s.name) })
	if flag.NArg() > 0 {
		return fmt.Errorf("%q is not a flag; -only chooses suites", flag.Arg(0))
	}
	if len(chosen) == 0 {
		return fmt.Errorf("no suite matches %q", *only)
	}
	if *rounds < 1 || *scale < 1 || *scale > 10 {
		return errors.New("-rounds must be at least 1, and -scale must be from 1 to 10")
	}
	if !slices.Contains([]int64{1, 2, 4, 8}, *shrink) {
		return errors.New("-shrink must be 1, 2, 4 or 8")
	}
	if err := report.begin(); err != nil {
		return err
	}
	var failures error
	for _, suite := range chosen {
		if ctx.Err() != nil || len(slices.DeleteFunc(strings.Fields(suite.needs), installed)) > 0 {
			continue
		}
		report.suite = suite.name
		if err := inScratch(ctx, suite.run); err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", suite.name, err))
		}
	}
	return errors.Join(failures, report.write())
}
