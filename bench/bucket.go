package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/bucketurl"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/testutil/buckettest"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

const (
	bucketLatency = 30 * time.Millisecond
	rangedGets    = "parallel ranged GETs"
)

func coldRead() int64 { return min(scaled[int64](2<<30), *largeStore<<30) / *shrink }

// bucketRun is a run that has a MinIO, behind a proxy that adds bucketLatency.
type bucketRun struct {
	*run
	minio *launch.Emulator
	proxy *launch.Proxy
	hosts int
}

func useMinIOCredentials() {
	for name, value := range buckettest.StaticAWSCredentials(launch.MinIOUser, launch.MinIOPassword) {
		check(os.Setenv(name, value))
	}
}

func withBucket(suite func(*bucketRun)) func(*run) {
	return func(r *run) {
		useMinIOCredentials()
		s := &bucketRun{run: r, minio: must(launch.MinIO(r.dir))}
		defer s.minio.Stop()
		s.proxy = launch.NewProxy(s.minio.Address)
		defer s.proxy.Close()
		s.proxy.Delay.Store(int64(bucketLatency))
		defer s.stop()
		suite(s)
	}
}

func bucketURL(prefix, endpoint string) string {
	return "s3://" + launch.Bucket + "/" + prefix + "?endpoint=" + endpoint
}

func (s *bucketRun) stop() {
	if server := s.Server; server != nil {
		s.Server = nil
		check(server.Stop())
		check(os.RemoveAll(server.DataDir))
	}
}

// serve starts a server with an empty data directory.
func (s *bucketRun) serve(prefix string, flags ...string) {
	s.stop()
	s.hosts++
	flags = append(flags, "--bucket", bucketURL(prefix, s.proxy.URL))
	s.Server = must(launch.Start(*binary, s.path(fmt.Sprint("data", s.hosts)), s.path("server.log"), flags...))
}

func (s *bucketRun) open(prefix, endpoint string) *backends.Reliable {
	return must(bucketurl.Open(s.ctx, bucketURL(prefix, endpoint), backends.Policy{}))
}

func (s *bucketRun) objects(prefix string) (objects []backends.Object) {
	check(backends.Each(s.ctx, s.open(prefix, s.proxy.URL), "", func(o backends.Object) error {
		objects = append(objects, o)
		return nil
	}))
	return objects
}

func (s *bucketRun) bucketBytes(prefix string) (total float64) {
	for _, o := range s.objects(prefix) {
		total += float64(o.Size)
	}
	return total
}

func (s *bucketRun) countRequests(work func()) float64 {
	before := s.proxy.Requests.Load()
	work()
	return float64(s.proxy.Requests.Load() - before)
}

// flushing measures what the bucket costs a writer, and how soon it has the writes.
func flushing(s *bucketRun) {
	s.serve("flushing")
	s.createBlock("disk", scaledDisk())
	syncedAt := func(latency time.Duration) func(int) float64 {
		return func(int) float64 {
			s.proxy.Delay.Store(int64(latency))
			defer s.flush()
			// Six seconds is long enough to span a flush.
			return 1 / s.fio(s.NBD("disk"), onWholeDisk(syncedWrite)+" --runtime=6").Write.IOPS
		}
	}
	took := interleave(*rounds, syncedAt(bucketLatency), syncedAt(0))
	figure{"4 KiB write and sync", ms, took[0], "with no latency added", took[1]}.ratioAtMost(1.1)

	s.proxy.Delay.Store(int64(bucketLatency))
	file, slowest := filepath.Join(s.mountNew("files"), "file"), 0.0
	for range *rounds * 2 { // Each write just misses the flush that ended the previous round.
		check(os.WriteFile(file, []byte(rand.Text()), 0o644))
		slowest = max(slowest, seconds(func() {
			for !must(s.GetDisk(s.ctx, &coppicev1.GetDiskRequest{Name: "files"})).GetDisk().GetInBucket() {
				time.Sleep(20 * time.Millisecond)
			}
		}))
	}
	figure{name: "From a write until the bucket has it, slowest", unit: secs, ours: once(slowest)}.atMost(10)
}

// fill stores a block disk of random bytes through the library, bypassing the proxy.
func (s *bucketRun) fill(prefix string, size int64) {
	e := must(engine.Open(s.path("fill"), engine.Options{
		Bucket: s.open(prefix, "http://"+s.minio.Address), CacheSize: engine.MinCacheSize, JournalSize: 1 << 30,
	}))
	must(e.Create(s.ctx, "disk", engine.CreateOptions{Kind: engine.KindBlock, Size: size}))
	disk, piece := must(e.OpenBlock(s.ctx, engine.Ref{Disk: "disk"}, engine.OpenOptions{})), make([]byte, 1<<20)
	must(rand.Read(piece)) // The piece is far larger than compression's window.
	for at := int64(0); at < size; at += int64(len(piece)) {
		must(disk.WriteAt(piece, at))
	}
	check(e.Flush(s.ctx))
	check(e.Close())
	check(os.RemoveAll(s.path("fill")))
}

// restoring times take-overs of a small and a large store, and a cold read of the large one.
func restoring(s *bucketRun) {
	s.fill("small", 100<<20)
	s.fill("large", *largeStore<<30)
	firstByte := func(prefix string) func(int) float64 {
		return func(int) float64 {
			defer s.stop()
			return seconds(func() {
				s.serve(prefix, "--take-over", "--mount", "disk:"+s.path("disk"))
				image := must(os.Open(s.path("disk/disk.img")))
				defer image.Close()
				must(image.Read(make([]byte, 1)))
			})
		}
	}
	syncHost()
	took := interleave(*rounds*3, firstByte("large"), firstByte("small"))
	large := fmt.Sprintf("Take-over to first byte, %d GiB stored", *largeStore)
	figure{name: large, unit: secs, ours: took[0]}.atMost(1)
	figure{large, secs, took[0], "100 MiB stored", took[1]}.ratioAtMost(1.5)

	s.coldReads("limited by the CPU")
	s.proxy.Rate.SetLimit(250 << 20)
	s.coldReads("from a store that sends 250 MiB/s")
}

// coldReads times reads with an empty cache. It deletes no cache until the end, since some file systems are slow to
// create files just after a large delete.
func (s *bucketRun) coldReads(limit string) {
	defer func() { check(os.RemoveAll(s.path("cold"))) }()
	overNBD := func(round int) float64 { return s.coldReadOverNBD("large", round) }
	inProcess := func(round int) float64 {
		e := must(engine.Open(s.path(fmt.Sprint("cold/library", round)),
			engine.Options{Bucket: s.open("large", s.proxy.URL), TakeOver: true}))
		defer func() { check(e.Close()) }()
		disk, piece := must(e.OpenBlock(s.ctx, engine.Ref{Disk: "disk"}, engine.OpenOptions{})), make([]byte, 1<<20)
		return float64(coldRead()) / seconds(func() {
			for at := int64(0); at < coldRead(); at += int64(len(piece)) {
				must(disk.ReadAt(piece, at))
			}
		})
	}
	speeds := interleave(*rounds, inProcess, overNBD, func(int) float64 { return s.rangedGets("large") })
	figure{
		"Cold sequential read in Go, " + limit, mibPerSec, speeds[0], rangedGets, speeds[2],
	}.ratioAtLeast(0.7)
	figure{
		"Cold sequential read over NBD, " + limit, mibPerSec, speeds[1], rangedGets, speeds[2],
	}.ratioAtLeast(0.7)
}

// coldReadOverNBD takes a store over, and returns the speed of a read. It leaves the data directory in the folder
// "cold".
func (s *bucketRun) coldReadOverNBD(prefix string, round int, flags ...string) float64 {
	flags = append([]string{"--take-over", "--bucket", bucketURL(prefix, s.proxy.URL)}, flags...)
	server := must(launch.Start(*binary, s.path(fmt.Sprint("cold/", prefix, round)), s.path("server.log"), flags...))
	defer func() { check(server.Stop()) }()
	return s.fio(server.NBD("disk"), fmt.Sprint(sequentialRead, " --size=", coldRead())).Read.Bandwidth
}

// rangedGets reads as many bytes as coldReads does, with 16 requests of 4 MiB at a time, and returns the speed.
func (s *bucketRun) rangedGets(prefix string) float64 {
	const parallel, part = 16, 4 << 20
	bucket, objects, buffers := s.open(prefix, s.proxy.URL), s.objects(prefix), make(chan []byte, parallel)
	for range parallel {
		buffers <- make([]byte, part)
	}
	var total int64
	took := seconds(func() {
		var gets errgroup.Group
		for _, o := range objects {
			for at := int64(0); at < o.Size && total < coldRead(); at += part {
				buf := <-buffers
				total += min(part, o.Size-at)
				gets.Go(func() error {
					defer func() { buffers <- buf }()
					_, err := bucket.Get(s.ctx, o.Key, at, buf)
					return err
				})
			}
		}
		check(gets.Wait())
	})
	return float64(total) / took
}

// requests counts what a source tree costs to write, and to read cold.
func requests(s *bucketRun) {
	archive := s.sourceArchive()
	s.serve("tree")
	dir := s.mountNew("disk")
	writing := s.countRequests(func() {
		s.exec("tar", "-C", dir, "-xf", archive)
		s.flush()
	})
	figure{name: "Requests to write Go's source", unit: plainCount, ours: once(writing)}.atMost(scaled(30.0))
	s.serve("tree", "--take-over", "--mount", "disk:"+dir)
	reading := s.countRequests(func() { s.exec("grep", "-rc", "func main", dir) })
	figure{name: "Requests for a cold grep -r of it", unit: plainCount, ours: once(reading)}.atMost(scaled(300.0))
}

// cleaning overwrites a disk at random many times over.
func cleaning(s *bucketRun) {
	size := scaled[int64](256 << 20)
	collect := func() { s.coppice("gc", "--grace", "0s") }
	s.serve("cleaning")
	s.createBlock("disk", size)
	for range 8 {
		s.fio(s.NBD("disk"),
			fmt.Sprintf("--rw=randwrite --bs=4k --iodepth=32 --norandommap --refill_buffers --randrepeat=0 --size=%d",
				size))
		s.flush()
	}
	collect()
	held := s.bucketBytes("cleaning")
	used := must(s.GetDisk(s.ctx, &coppicev1.GetDiskRequest{Name: "disk"})).GetDisk().GetUsed()
	figure{"Bucket after random overwrites and gc", mib, once(held), "live", once(used)}.ratioAtMost(1.5)

	s.branchMany("disk", "branch")
	s.flush()
	figure{
		name: "Added by " + scaledText(branches) + " untouched branches",
		unit: kib,
		ours: once(s.bucketBytes("cleaning") - held),
	}.atMost(scaled[float64](1 << 20))
}
