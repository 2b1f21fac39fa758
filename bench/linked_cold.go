package main

import (
	"encoding/xml"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sort"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// These suites read a linked bucket for the first time.

// onEachBuild runs rounds of work with this build and with the baseline as the run's program, in turn.
func (r *run) onEachBuild(rounds int, work func(record func(string, float64))) samplesByName {
	with := func(program string) func(int, func(string, float64)) {
		return func(_ int, record func(string, float64)) {
			defer func(usual string) { r.program = usual }(r.program)
			r.program = must(filepath.Abs(program))
			work(record)
		}
	}
	return compareAll(rounds, candidate{coppiceName, "", with(r.program)},
		candidate{baselineName, *baseline, with(*baseline)})
}

func linkedWalk(s *bucketRun) {
	s.uploadSmall()
	job := "Cold grep -r of " + scaledText(smallFiles) + " small files"
	s.onEachBuild(*rounds, func(record func(string, float64)) {
		defer s.mountLinked("reads", s.path("mount"))()
		record(job, seconds(func() { s.grepSmall(s.path("mount")) }))
	}).figure(job, secs, baselineName).fasterBy(5)
}

// These take a file's path. The table has twenty columns of random numbers, and pyarrow's default settings. The query
// prints how many bytes its two columns have.
const (
	writeParquet = `
import os, sys, pyarrow, pyarrow.parquet as parquet
rows = 2**30 // 20 // 8
column = lambda: pyarrow.Array.from_buffers(pyarrow.int64(), rows, [None, pyarrow.py_buffer(os.urandom(8 * rows))])
parquet.write_table(pyarrow.table({f"c{i}": column() for i in range(20)}), sys.argv[1])`
	queryParquet = `
import sys, pyarrow.parquet as parquet
parquet.read_table(sys.argv[1], columns=["c3", "c12"])
footer = parquet.read_metadata(sys.argv[1])
print(sum(footer.row_group(g).column(c).total_compressed_size for g in range(footer.num_row_groups) for c in (3, 12)))`
)

func linkedParquet(s *bucketRun) {
	s.exec("python3", "-c", writeParquet, s.path("table"))
	s.upload("reads", map[string]string{"table": string(must(os.ReadFile(s.path("table"))))})
	const fetched, took = "Bytes fetched for two columns among twenty in 1 GiB of Parquet", "That query"
	var wanted float64
	all := s.onEachBuild(*rounds, func(record func(string, float64)) {
		defer s.mountLinked("reads", s.path("mount"))()
		before := s.proxy.Sent.Load()
		record(took, seconds(func() {
			output := s.exec("python3", "-c", queryParquet, s.path("mount/table"))
			wanted = must(strconv.ParseFloat(strings.TrimSpace(string(output)), 64))
		}))
		time.Sleep(time.Second) // Read-ahead that is under way counts too.
		record(fetched, float64(s.proxy.Sent.Load()-before))
	})
	beside := all.figure(fetched, mib, baselineName)
	figure{fetched, mib, beside.ours, "the columns", once(wanted)}.ratioAtMost(1.5)
	beside.withoutTarget()
	all.figure(took, secs, baselineName).withoutTarget()
}

// millionObjects is a minimal S3 server whose folder "all" has millions of objects. Loading those into MinIO would take
// hours.
type millionObjects struct{ requests atomic.Int64 }

func millionKey(i int) string { return fmt.Sprintf("all/object-%08d", i) }

func (m *millionObjects) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	m.requests.Add(1)
	time.Sleep(bucketLatency)
	type object struct{ Key, ETag, LastModified, Size string }
	page := struct {
		XMLName               xml.Name `xml:"ListBucketResult"`
		Contents              []object
		CommonPrefixes        []struct{ Prefix string }
		IsTruncated           bool
		NextContinuationToken string
	}{}
	query, modified := r.URL.Query(), time.Unix(1e9, 0).UTC()
	switch prefix := query.Get("prefix"); {
	case strings.HasPrefix(r.URL.Path, "/"+launch.Bucket+"/all/object-"):
		w.Header().Set("ETag", `"1"`)
		http.ServeContent(w, r, "", modified, strings.NewReader("content"))
		return
	case !query.Has("list-type"):
		w.WriteHeader(http.StatusNotFound)
		return
	case prefix == "":
		page.CommonPrefixes = []struct{ Prefix string }{{"all/"}}
	default:
		limit, _ := strconv.Atoi(query.Get("max-keys"))
		from, count := max(prefix, query.Get("continuation-token"), query.Get("start-after")+"\x00"), scaled(million)
		for i := sort.Search(count, func(i int) bool {
			return millionKey(i) >= from
		}); i < count && strings.HasPrefix(millionKey(i), prefix); i++ {
			if len(page.Contents) == limit {
				page.IsTruncated, page.NextContinuationToken = true, millionKey(i)
				break
			}
			page.Contents = append(page.Contents, object{millionKey(i), `"1"`, modified.Format(time.RFC3339), "7"})
		}
	}
	_ = xml.NewEncoder(w).Encode(page) // A failure means that the client has gone.
}

func linkedMillion(r *run) {
	const memory, first, peak = 2 * engine.MinMemory, "Its first entries", "Peak memory meanwhile, with --memory 256MiB"
	known := "Requests to read one known path among " + scaledText(million)
	listing := "Listing a directory of " + scaledText(million) + " entries"
	useMinIOCredentials()
	bucket := &millionObjects{}
	store := httptest.NewServer(bucket)
	defer store.Close()
	all := r.onEachBuild(1, func(record func(string, float64)) {
		s := &bucketRun{run: r}
		s.start("--memory", fmt.Sprint(memory))
		defer s.stop()
		must(r.CreateDisk(r.ctx, &coppicev1.CreateDiskRequest{
			Name: "all", Link: &coppicev1.LinkOptions{Url: bucketURL("", store.URL), ReadOnly: true},
		}))
		root := r.mount("all")
		bucket.requests.Store(0)
		must(os.ReadFile(filepath.Join(root, millionKey(777_777))))
		record(known, float64(bucket.requests.Load()))

		dir := must(os.Open(filepath.Join(root, "all")))
		defer dir.Close()
		var names []string
		record(listing, seconds(func() {
			record(first, seconds(func() { names = must(dir.Readdirnames(1)) }))
			names = append(names, must(dir.Readdirnames(-1))...)
		}))
		if len(names) != scaled(million) {
			check(fmt.Errorf("the listing has %d names", len(names)))
		}
		record(peak, float64(must(r.PeakMemory())))
	})
	figure{name: known, unit: plainCount, ours: all.figure(known, plainCount, baselineName).ours}.atMost(10)
	all.figure(listing, secs, baselineName).fasterBy(3)
	all.figure(first, secs, baselineName).withoutTarget()
	figure{name: peak, unit: mib, ours: all.figure(peak, mib, baselineName).ours}.atMost(memory)
}
