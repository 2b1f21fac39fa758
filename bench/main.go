// Bench measures Coppice's figures. Each is taken beside its reference in one run, with the
// contestants in turn, and is the median of several rounds. See docs/performance.md.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"syscall"
)

var (
	binary     = flag.String("coppice", "bin/coppice", "the program to measure")
	guestDir   = flag.String("guest", "bin/guest", "the guest for sandboxes")
	parent     = flag.String("dir", os.TempDir(), "where to put data; it needs about 30 GiB")
	only       = flag.String("only", "", "run only the suites that match this pattern")
	rounds     = flag.Int("rounds", 3, "rounds of each long measurement")
	manyFiles  = flag.Int("files", 10_000_000, "files in the memory suite")
	largeStore = flag.Int64("store", 20, "GiB in the large store of the bucket-restoring suite")
)

var suites = []struct {
	name string
	run  func(*run)
}{
	{"history", history},
	{"depth", depth},
	{"loop-changes", loop},
	{"loop-try", tries},
	{"nbd", nbdJobs},
	{"amplification", amplification},
	{"devices-ext4", ext4Workloads},
	{"devices-attach", attaching},
	{"devices-memory", manyDevices},
	{"sandboxes-pause", pausing},
	{"sandboxes-forks", forking},
	{"files", fileWorkloads},
	{"appends", appends},
	{"memory", memory},
	{"cluster-syncs", replicatedSyncs},
	{"cluster-throughput", replicatedThroughput},
	{"cluster-failover", failover},
	{"s3-objects", objects},
	{"s3-listing", listing},
	{"tenants-memory", manyTenants},
	{"tenants-neighbour", neighbour},
	{"bucket-flushing", withBucket(flushing)},
	{"bucket-restoring", withBucket(restoring)},
	{"bucket-requests", withBucket(requests)},
	{"bucket-cleaning", withBucket(cleaning)},
	{"linked-sequential", withBucket(linkedSequential)},
	{"linked-grep", withBucket(linkedGrep)},
	{"linked-warm", withBucket(linkedWarm)},
	{"linked-work", withBucket(linkedWork)},
	{"linked-million", linkedMillion},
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
	fmt.Println("| Figure | Coppice | Reference | Result | Target | Met |\n|---|---|---|---|---|---|")
	for _, suite := range suites {
		if wanted.MatchString(suite.name) {
			if err := inScratch(ctx, suite.run); err != nil {
				return fmt.Errorf("%s: %w", suite.name, err)
			}
		}
	}
	return nil
}
