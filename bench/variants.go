package main

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"slices"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// The variants suites run the same jobs on a plain server, on one with a key, and on one with MinIO as its bucket. Each
// turn has a new server, so that no other's background work slows it.

const (
	plainServer = "a plain server"
	withKey     = "with a key"
	withMinIO   = "with MinIO as the bucket"
	// keyCost is the most that a key may cost.
	keyCost = 0.15
)

// jobs is one turn's work. It starts the server, with the flags and any of its own.
type jobs func(flags []string, record func(string, float64))

// keyFlags makes a key, and returns the flags that give it to a server.
func (r *run) keyFlags() []string {
	check(os.WriteFile(r.path("key"), []byte(rand.Text()), 0o600))
	return []string{"--key-file", r.path("key")}
}

// inTurn runs work that starts a server, and then stops the server and deletes its data.
func (r *run) inTurn(work func()) {
	work()
	server := r.Server
	r.Server = nil
	check(server.Stop())
	check(os.RemoveAll(server.DataDir))
}

// withNewMinIO runs work beside an empty MinIO, and then deletes all that MinIO holds.
func (r *run) withNewMinIO(work func(address string)) {
	check(os.Mkdir(r.path("minio"), 0o755))
	defer func() { check(os.RemoveAll(r.path("minio"))) }()
	minio := must(launch.MinIO(r.path("minio")))
	defer minio.Stop()
	work(minio.Address)
}

// compareVariants interleaves the three servers. No latency is added to MinIO, which shares the host's disk and CPUs.
func (r *run) compareVariants(rounds int, work jobs) samplesByName {
	useMinIOCredentials()
	with := func(flags ...string) func(int, func(string, float64)) {
		return func(_ int, record func(string, float64)) { r.inTurn(func() { work(flags, record) }) }
	}
	return compareAll(rounds, candidate{plainServer, "", with()}, candidate{withKey, "", with(r.keyFlags()...)},
		candidate{withMinIO, "minio", func(round int, record func(string, float64)) {
			r.withNewMinIO(func(address string) {
				with("--bucket", bucketURL("store", "http://"+address))(round, record)
			})
		}})
}

// besidePlain reports a job of each variant that has run it.
func (all samplesByName) besidePlain(job string, u unit) {
	of := func(variant string) figure {
		return figure{job + ", " + variant, u, all[variant][job], plainServer, all[plainServer][job]}
	}
	if u.moreIsBetter {
		of(withKey).ratioAtLeast(1 - keyCost)
	} else {
		of(withKey).ratioAtMost(1 + keyCost)
	}
	if len(all[withMinIO][job]) > 0 {
		of(withMinIO).withoutTarget()
	}
}

func variantsOfNBD(r *run) { r.compareVariantsOfFiveJobs("") }

func variantsOfLargeNBD(r *run) {
	r.compareVariantsOfFiveJobs(largeSuffix, r.useLargeDisks()...)
}

func (r *run) compareVariantsOfFiveJobs(suffix string, own ...string) {
	all := r.compareVariants(*rounds, func(flags []string, record func(string, float64)) {
		r.start(slices.Concat(flags, own)...)
		r.createBlock("disk", r.diskSize())
		before := must(r.BytesWritten())
		r.runFiveJobs(r.NBD("disk"), func(job string, value float64) {
			record(job+suffix, value)
			if job == fiveJobs[0].name {
				r.flush()
				record(hostBytes+suffix, float64(must(r.BytesWritten())-before))
			}
		})
	})
	for _, job := range fiveJobs {
		all.besidePlain(job.name+suffix, job.unit)
	}
	all.besidePlain(hostBytes+suffix, mib)
}

// variantsOfLargeObjects takes a third of the usual rounds, since each moves so much.
func variantsOfLargeObjects(r *run) {
	content := largeContent()
	all := r.compareVariants(max(1, *rounds/3), func(flags []string, record func(string, float64)) {
		r.storeWithBucket(flags...).moveLargeObjects(content, record)
	})
	for _, method := range []string{http.MethodPut, http.MethodGet} {
		all.besidePlain(largeObjectsJob(method), mibPerSec)
	}
}

func variantsOfCheckpoints(r *run) {
	const median, tail = "Checkpoint under random NBD writes", "Its 99th percentile"
	all := r.compareVariants(*rounds, func(flags []string, record func(string, float64)) {
		r.start(flags...)
		r.createBlock("busy", scaledDisk())
		syncHost()
		took := r.checkpointUnder("busy", randomWrite)
		record(median, took.median())
		record(tail, took.quantile(0.99))
		r.flush() // A stop would not wait for so large a backlog.
	})
	all.besidePlain(median, ms)
	all.besidePlain(tail, ms)
}

// variantsOfColdRead has no third variant, since a cold read always comes from a bucket.
func variantsOfColdRead(s *bucketRun) {
	const job = "Cold sequential read over NBD, limited by the CPU"
	defer func() { check(os.RemoveAll(s.path("cold"))) }()
	reader := func(prefix string, flags ...string) func(int, func(string, float64)) {
		s.inTurn(func() {
			s.start(append(flags, "--bucket", bucketURL(prefix, "http://"+s.minio.Address))...)
			s.createBlock("disk", coldRead())
			s.fio(s.NBD("disk"), fmt.Sprint(sequentialWrite, " --refill_buffers --size=", coldRead()))
			s.flush()
		})
		return func(round int, record func(string, float64)) {
			syncHost()
			record(job, s.coldReadOverNBD(prefix, round, flags...))
		}
	}
	all := compareAll(*rounds,
		candidate{plainServer, "", reader("plain")}, candidate{withKey, "", reader("encrypted", s.keyFlags()...)},
		candidate{rangedGets, "", func(_ int, record func(string, float64)) { record(job, s.rangedGets("plain")) }})
	figure{job, mibPerSec, all[plainServer][job], rangedGets, all[rangedGets][job]}.ratioAtLeast(0.7)
	all.besidePlain(job, mibPerSec)
}
