package main

import (
	"context"
	"crypto/rand"
	"fmt"
	mathrand "math/rand/v2"
	"os"
	"strings"
	"sync/atomic"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine"
)

const hotPage = 4 << 10

func hotCacheSize() int64 { return scaled[int64](128 << 20) }

// countingBucket counts the reads of packs.
type countingBucket struct {
	backends.Bucket
	reads atomic.Int64
}

func (b *countingBucket) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	if strings.HasPrefix(key, "packs/") {
		b.reads.Add(1)
	}
	return b.Bucket.Get(ctx, key, offset, p)
}

// hotSet is a quarter of the cache in 4 KiB pages of one disk, one in each stride. It is used through the library.
type hotSet struct {
	*bucketRun
	prefix  string
	stride  int64
	bucket  *countingBucket
	engine  *engine.Engine
	disk    *engine.File
	offsets []int64
}

// hotSets counts the bucket reads that a hot set causes after bulk writes and scans of twice the cache.
func hotSets(s *bucketRun) {
	for _, layout := range []struct {
		name   string
		stride int64
	}{{"dense", hotPage}, {"one page in 16", 16 * hotPage}} {
		for _, origin := range []string{"just written", "fetched"} {
			s.hosts++
			h := &hotSet{bucketRun: s, prefix: fmt.Sprint("hot", s.hosts), stride: layout.stride}
			h.measure(fmt.Sprintf("a hot set (%s, %s)", origin, layout.name), origin == "fetched")
		}
	}
}

func (h *hotSet) measure(name string, fetched bool) {
	h.start(false)
	defer h.close()
	h.write(!fetched)
	if fetched {
		h.close()
		h.start(true)
		h.disk = must(h.engine.OpenBlock(h.ctx, engine.Ref{Disk: "hot"}, engine.OpenOptions{}))
		for from := 0; from < len(h.offsets); from += h.pagesPerPiece() {
			h.heat(h.offsets[from:][:h.pagesPerPiece()])
		}
	}
	var reads int64
	var speeds samples
	for round := range *rounds {
		h.writeAndScan(fmt.Sprint("bulk", round))
		before := h.bucket.reads.Load()
		speeds = append(speeds, float64(len(h.offsets))/seconds(func() { h.read(h.offsets) }))
		reads += h.bucket.reads.Load() - before
	}
	figure{name: "Bucket reads for " + name, unit: plainCount, ours: once(float64(reads))}.atMost(0)
	figure{name: "Random 4 KiB reads of " + name, unit: perSec, ours: speeds}.withoutTarget()
}

func (h *hotSet) start(takeOver bool) {
	h.bucket = &countingBucket{Bucket: h.open(h.prefix, h.proxy.URL)}
	h.engine = must(engine.Open(h.path("hot"),
		engine.Options{Bucket: h.bucket, CacheSize: hotCacheSize(), TakeOver: takeOver}))
}

func (h *hotSet) close() {
	check(h.engine.Close())
	check(os.RemoveAll(h.path("hot")))
}

// The disk is written, and its pages become hot, in pieces of an eighth of the cache.
func hotPiece() int64                { return hotCacheSize() / 8 }
func (h *hotSet) pagesPerPiece() int { return int(hotPiece() / h.stride) }

func (h *hotSet) write(heat bool) {
	size := hotCacheSize() / 4 / hotPage * h.stride
	h.disk = h.create("hot", size)
	for from := int64(0); from < size; from += hotPiece() {
		writeNoise(h.disk, from, hotPiece())
		for at := from; at < from+hotPiece(); at += h.stride {
			h.offsets = append(h.offsets, at)
		}
		if heat {
			h.heat(h.offsets[len(h.offsets)-h.pagesPerPiece():])
		}
	}
	check(h.engine.Flush(h.ctx))
}

func (h *hotSet) create(name string, size int64) *engine.File {
	must(h.engine.Create(h.ctx, name, engine.CreateOptions{Kind: engine.KindBlock, Size: size}))
	return must(h.engine.OpenBlock(h.ctx, engine.Ref{Disk: name}, engine.OpenOptions{}))
}

func writeNoise(disk *engine.File, from, n int64) {
	piece := make([]byte, 1<<20)
	must(rand.Read(piece))
	for at := from; at < from+n; at += int64(len(piece)) {
		must(disk.WriteAt(piece, at))
	}
}

func (h *hotSet) heat(offsets []int64) {
	for range 3 {
		h.read(offsets)
	}
}

// read reads pages in random order.
func (h *hotSet) read(offsets []int64) {
	page := make([]byte, hotPage)
	for _, i := range mathrand.Perm(len(offsets)) {
		must(h.disk.ReadAt(page, offsets[i]))
	}
}

func (h *hotSet) writeAndScan(name string) {
	size, piece := 2*hotCacheSize(), make([]byte, 1<<20)
	disk := h.create(name, size)
	writeNoise(disk, 0, size)
	check(h.engine.Flush(h.ctx))
	for at := int64(0); at < size; at += int64(len(piece)) {
		must(disk.ReadAt(piece, at))
	}
	check(disk.Close())
}
