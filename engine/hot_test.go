package engine

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"github.com/stretchr/testify/require"
)

const (
	hotCacheSize = 8 * mebibyte
	pageSize     = 4096
)

func withHotCache(o *Options) { o.CacheSize = hotCacheSize }

// workingSet is a quarter of the cache in pages of the block disk "hot", one in each stride.
type workingSet struct {
	content string
	offsets []int64 // in random order
}

func writeInPieces(disk *File, content string) {
	for at := 0; at < len(content); at += 256 << 10 {
		must(disk.WriteAt([]byte(content[at:][:256<<10]), int64(at)))
	}
}

func (f *fixture) block(name string) *File {
	return must(f.OpenBlock(f.t.Context(), Ref{Disk: name}, OpenOptions{}))
}

// writeWorkingSet calls afterEach with each mebibyte's pages as soon as they have been written.
func (f *fixture) writeWorkingSet(stride int, afterEach func(workingSet)) workingSet {
	w := workingSet{content: noise(1, hotCacheSize/4/pageSize*stride)}
	disk, rng := f.createBlock("hot", int64(len(w.content))), testRand()
	for from := 0; from < len(w.content); from += mebibyte {
		must(disk.WriteAt([]byte(w.content[from:][:mebibyte]), int64(from)))
		first := len(w.offsets)
		for _, i := range rng.Perm(mebibyte / stride) {
			w.offsets = append(w.offsets, int64(from+i*stride))
		}
		afterEach(workingSet{w.content, w.offsets[first:]})
	}
	rng.Shuffle(len(w.offsets), func(i, j int) { w.offsets[i], w.offsets[j] = w.offsets[j], w.offsets[i] })
	require.NoError(f.t, disk.Close())
	return w
}

// readPages reads a working set so many times. It opens the disk for each page, so that nothing is read ahead.
func (f *fixture) readPages(w workingSet, passes int) {
	page := make([]byte, pageSize)
	for range passes {
		for _, offset := range w.offsets {
			disk := f.block("hot")
			must(disk.ReadAt(page, offset))
			require.True(f.t, w.content[offset:][:pageSize] == string(page), "the page at %d", offset)
			require.NoError(f.t, disk.Close())
		}
	}
}

// writeAndScan writes a new disk of twice the cache, and then reads it.
func (f *fixture) writeAndScan(name string) {
	content := noise(2, 2*hotCacheSize)
	disk := f.createBlock(name, int64(len(content)))
	writeInPieces(disk, content)
	f.mustFlush()
	require.True(f.t, content == must(readAll(disk)))
	require.NoError(f.t, disk.Close())
	time.Sleep(time.Second) // Read-ahead leaves memory.
	require.LessOrEqual(f.t, f.status().CacheBytes, int64(hotCacheSize))
}

// packReads counts the requests for packs that some work makes.
func (l *link) packReads(work func()) int64 {
	var reads atomic.Int64
	l.intercept(func(verb, key string, do func() error) error {
		if verb == "get" && strings.HasPrefix(key, "packs/") {
			reads.Add(1)
		}
		return do()
	})
	defer l.mend()
	work()
	return reads.Load()
}

// heatings are the ways in which a working set comes to be read often.
var heatings = map[string]func(f *fixture, stride int) workingSet{
	"just written": func(f *fixture, stride int) workingSet {
		return f.writeWorkingSet(stride, func(part workingSet) {
			f.readPages(part, 3)
			f.mustFlush()
		})
	},
	"fetched": func(f *fixture, stride int) workingSet {
		w := f.writeWorkingSet(stride, func(workingSet) {})
		f.makeCold()
		f.readPages(w, 3)
		return w
	},
}

func TestAHotSetCausesNoBucketReadsThroughBulkWritesScansAndARestart(t *testing.T) {
	SkipBulkWork(t)
	for how, heat := range heatings {
		for layout, stride := range map[string]int{"dense": pageSize, "thin": 16 * pageSize} {
			t.Run(how+", "+layout, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					f := newFixture(t, remote, withHotCache, func(o *Options) {
						if layout == "thin" {
							o.Key = []byte(strings.Repeat("k", MinKey))
						}
					})
					w := heat(f, stride)
					for round := range 2 {
						f.writeAndScan(fmt.Sprint("bulk", round))
						require.Zero(t, f.link.packReads(func() { f.readPages(w, 1) }), "round %d", round)
					}
					f.restart()
					require.Zero(t, f.link.packReads(func() { f.readPages(w, 1) }), "after a restart")
				})
			})
		}
	}
}

func TestAHotPageCostsOneReadOfTheHost(t *testing.T) {
	var reads atomic.Int64
	f := newFixture(t, remote, withHotCache, func(o *Options) {
		o.fs = errorfs.Wrap(o.fs, errorfs.InjectorFunc(func(op errorfs.Op) error {
			opensOrReads := op.Kind == errorfs.OpOpen || op.Kind == errorfs.OpFileReadAt
			if opensOrReads && strings.HasPrefix(op.Path, "data/cache/") {
				reads.Add(1)
			}
			return nil
		}))
	})
	w := heatings["fetched"](f, pageSize)
	f.restart()
	f.readPages(w, 1)
	reads.Store(0)
	f.readPages(w, 1)
	require.EqualValues(t, len(w.offsets), reads.Load())
}

// heatNeedle makes a file that holds "needle" hot, and leaves its only local copy in a slab.
func (f *fixture) heatNeedle() (content string) {
	content = noise(1, 5000) + "needle" + noise(2, 5000)
	s := f.create("a")
	save(s, "file", content)
	for range 3 {
		get(s, "file")
	}
	require.NoError(f.t, s.Close())
	f.writeAndScan("bulk")
	f.restart()
	return content
}

func (f *fixture) cacheHoldsNeedle() (found bool) {
	f.rewrite("data/cache", func(_ string, b []byte) { found = found || strings.Contains(string(b), "needle") })
	return found
}

func TestAHotCopyIsServedWhileTheBucketIsDownAndFetchedAgainIfDamaged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, withHotCache)
		content := f.heatNeedle()
		f.link.fail(errUnplugged)
		require.True(t, content == get(f.files("a"), "file"))

		f.rewrite("data/cache", func(_ string, b []byte) {
			if at := strings.Index(string(b), "needle"); at >= 0 {
				b[at] ^= 1
			}
		})
		s := f.files("a")
		require.ErrorIs(t, second(readWhole(s, must(s.Resolve("file")))), ErrBucket)
		f.link.mend()
		require.True(t, content == get(s, "file"))
	})
}

func TestAHotCopyRepairsTheBucket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, withHotCache)
		content := noise(1, 256<<10)
		s := f.create("a")
		save(s, "file", content)
		f.mustFlush()
		for range 3 {
			get(s, "file")
		}
		f.writeAndScan("bulk")
		f.flipInBucket(content[100_000:][:20])
		require.NotEmpty(t, must(f.Check(t.Context(), CheckOptions{Deep: true})).Damage)
		f.gc()
		f.store.DropCaches()
		require.True(t, content == get(s, "file"))
	})
}

func TestHotCopiesOfDeletedDataLeaveTheHost(t *testing.T) {
	for name, wait := range map[string]func(*fixture){
		"at a gc": func(f *fixture) { f.gc() },
		"within an hour": func(f *fixture) {
			for range 60 {
				time.Sleep(time.Minute)
				f.mustFlush()
			}
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			f := newFixture(t, remote, withHotCache)
			f.heatNeedle()
			wait(f)
			require.True(t, f.cacheHoldsNeedle(), name)
			require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{Force: true, Purge: true}))
			wait(f)
			require.False(t, f.cacheHoldsNeedle(), name)
		})
	}
}

func TestAKeyLeavesNoPlainTextInTheCache(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		key := func(o *Options) { o.Key = []byte(strings.Repeat("k", MinKey)) }
		f := newFixture(t, remote, withHotCache)
		content := f.heatNeedle()
		require.True(t, f.cacheHoldsNeedle())

		f.adjust = append(f.adjust, key)
		f.restart()
		for range 4 { // The pack is from before the key. Its chunk is cached, and then the file gets a hot copy.
			require.True(t, content == get(f.files("a"), "file"))
		}
		f.restart()
		require.Zero(t, f.link.packReads(func() { require.True(t, content == get(f.files("a"), "file")) }))
		require.False(t, f.cacheHoldsNeedle())

		linked := newLinked(t, newMemoryOrigin(map[string]string{"object": content}), key)
		require.True(t, content == get(linked.s, "object"))
		synctest.Wait()
		require.Positive(t, linked.store.Cache().Used())
		require.False(t, linked.cacheHoldsNeedle())
	})
}

// Two servers that start from the same backup, each with its own copy of the bucket, write different bytes at the same
// addresses. The checksums of one's hot copies are then right for the other too.
func TestHotCopiesOfAnotherHistoryAreNotUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, withHotCache)
		f.create("a")
		require.NoError(t, f.Close())
		twin := newHost(t, f.link.clone(), remote, withHotCache)
		twin.mem = cloneFS(f.mem)
		for i, host := range []*fixture{f, twin} {
			host.start()
			s := host.files("a")
			save(s, "file", noise(byte(i), 100_000))
			for range 3 {
				get(s, "file")
			}
			host.writeAndScan("bulk")
			require.NoError(t, host.Close())
		}
		require.NoError(t, twin.mem.RemoveAll("data/cache"))
		must(vfs.Clone(f.mem, twin.mem, "data/cache", "data/cache"))
		twin.start()
		require.True(t, noise(1, 100_000) == get(twin.files("a"), "file"))
	})
}
