package engine

import (
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/objects"
	"github.com/coppicefs/coppice/engine/internal/volume"
)

func (f *fixture) delayGets(d time.Duration) {
	f.link.intercept(func(verb, _ string, do func() error) error {
		if verb == "get" {
			time.Sleep(d)
		}
		return do()
	})
}

func TestCacheFilesSurviveARestartAndAreFetchedAgainIfTamperedWith(t *testing.T) {
	for name, tamper := range map[string]func(*fixture, string){
		"untouched": nil,
		"deleted":   func(f *fixture, path string) { require.NoError(t, f.mem.Remove(path)) },
		"truncated": func(f *fixture, path string) {
			_ = must(f.mem.Create(path, vfs.WriteCategoryUnspecified)).Close()
		},
		"zeroed": func(f *fixture, _ string) { f.rewrite("data/cache", func(_ string, b []byte) { clear(b) }) },
		"scribbled": func(f *fixture, _ string) {
			f.rewrite("data/cache", func(_ string, b []byte) { copy(b[len(b)/2:], "scribble") })
		},
	} {
		f := newFixture(t, remote)
		put(f.create("a"), "file", noise(1, 600_000))
		f.makeCold()
		get(f.files("a"), "file")
		f.restart()
		for _, file := range must(f.mem.List("data/cache")) {
			if tamper != nil {
				tamper(f, "data/cache/"+file)
			}
		}
		before := f.link.gets.Load()
		require.True(t, get(f.files("a"), "file") == noise(1, 600_000), name)
		require.Equal(t, tamper != nil, f.link.gets.Load() > before, name)
	}
}

func TestDataThatIsReadRepeatedlyStaysThroughScansAndBulkWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const cacheSize = 16 * mebibyte
		f := newFixture(t, remote, func(o *Options) { o.CacheSize = cacheSize })
		s, hot := f.create("a"), noise(1, cacheSize/4)
		save(s, "hot", hot)
		f.mustFlush()
		save(s, "scanned", noise(2, 2*cacheSize))
		f.makeCold()
		for range 5 {
			get(s, "hot")
			time.Sleep(time.Minute) // Until then, read-ahead serves the file from memory.
		}
		save(s, "bulk", noise(3, 2*cacheSize))
		f.mustFlush()
		get(s, "scanned")

		time.Sleep(time.Minute)
		before := f.link.gets.Load()
		require.True(t, get(s, "hot") == hot)
		require.Equal(t, before, f.link.gets.Load())
	})
}

func TestConcurrentReadersShareOneFetchAndHoldUpNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote)
		s := f.create("a")
		put(s, "file", "content")
		f.makeCold()
		f.delayGets(45 * time.Second)
		began, before := time.Now(), f.link.gets.Load()
		var waiting sync.WaitGroup
		for range 10 {
			waiting.Go(func() { require.Equal(t, "content", get(s, "file")) })
		}
		waiting.Go(func() { put(s, "new", "content") })
		synctest.Wait()

		f.checkpoint("a@c")
		require.NoError(t, put(f.create("b"), "file", "content").Sync())
		require.NoError(t, f.store.Maintain())
		require.Len(t, must(f.Disks(t.Context())), 2)
		require.Zero(t, time.Since(began))
		waiting.Wait()
		require.EqualValues(t, 2, f.link.gets.Load()-before, "one for the node, and one for the data")
	})
}

func TestASequentialReadFetchesAheadInParallel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const pieces = 12
		f := newFixture(t, remote)
		disk := f.createBlock("a", 1<<30)
		for i := range byte(pieces) { // backwards, so that the order of addresses is no help
			must(disk.WriteAt([]byte(noise(i, mebibyte)), int64(pieces-1-i)*mebibyte))
		}
		f.makeCold()
		f.delayGets(time.Second)
		began, before, buf := time.Now(), f.link.gets.Load(), make([]byte, 128<<10)
		for at := int64(0); at < pieces*mebibyte; at += int64(len(buf)) {
			must(disk.ReadAt(buf, at))
		}
		gets := f.link.gets.Load() - before
		require.LessOrEqual(t, gets, int64(len(f.link.list("packs/"))), "nothing is fetched twice")
		require.Less(t, time.Since(began), time.Duration(gets/3)*time.Second)
	})
}

func TestAnOperationOnMoreNodesThanTheCachesHoldFinishes(t *testing.T) {
	f := newFixture(t, remote, func(o *Options) { o.packBytes = 1 << 10 })
	disk := f.createBlock("a", 1<<30)
	const extents = 128 * 4 * volume.MaxFetches
	for i := range int64(extents) {
		must(disk.WriteAt([]byte("x"), 2*i))
	}
	f.makeCold()
	f.link.intercept(func(_, _ string, do func() error) error {
		f.store.DropCaches()
		return do()
	})
	require.Len(t, must(disk.Spans(0, 1<<30, 2*extents)), extents)
}

func TestADroppedConnectionIsNotTheEndOfAFile(t *testing.T) {
	f := newFixture(t, remote)
	file := put(f.create("a"), "file", "content")
	f.makeCold()
	for _, dropped := range []error{io.EOF, io.ErrUnexpectedEOF} {
		f.link.fail(fmt.Errorf("read the reply: %w", dropped))
		_, err := file.ReadAt(make([]byte, 7), 0)
		require.ErrorIs(t, err, ErrBucket)
		require.NotErrorIs(t, err, dropped)
	}
}

func TestAMapThatReplayNeedsFromTheBucketIsNamedAndSparesOtherDisks(t *testing.T) {
	f := newFixture(t, remote)
	a := f.create("a")
	f.makeCold()
	put(a, "file", "needs the map")
	require.NoError(t, put(f.create("b"), "file", "precious").Sync())
	f.halt(0)
	for _, o := range f.link.list("packs/") {
		f.link.remove(o.Key)
	}
	require.NoError(t, f.mem.RemoveAll("data/cache"))
	require.NoError(t, f.mem.RemoveAll("data/journal/0000000000000000.seg")) // in case the crash brought it back
	require.Regexp(t, `disk "a".* is missing from the bucket`, second(Open("data", f.options())))
	f.adjust = append(f.adjust, func(o *Options) { o.Salvage = true })
	f.start()
	require.Equal(t, "precious", get(f.files("b"), "file"))
}

func TestATakeOverReadsOnlyWhatItIsAskedFor(t *testing.T) {
	f := newFixture(t, remote, func(o *Options) { o.packBytes = 16 << 10 })
	s := f.create("a")
	for i := range 3000 {
		put(s, fmt.Sprint(noise(byte(i), 8)[0], strings.Repeat("n", 200), i), noise(byte(i), 500))
	}
	put(s, "wanted", "content")
	f.mustFlush()
	restored := f.beside(takeOver)
	require.Equal(t, "content", get(restored.files("a"), "wanted"))
	require.Less(t, restored.link.gets.Load(), int64(12))
	require.Greater(t, len(f.link.list("packs/")), 50)

	// Counts are rebuilt beside new work, and nothing is freed before.
	require.True(t, restored.status().Counting)
	must(restored.Branch(t.Context(), Ref{Disk: "a"}, "b"))
	put(restored.files("b"), "wanted", "changed")
	require.NoError(t, restored.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{Force: true}))
	restored.mustFlush()
	restored.crash()
	restored.gc()
	require.Empty(t, restored.damage())
	require.InDelta(t, f.status().LiveBytes, restored.status().LiveBytes, 100)
}

func TestALargeObjectIsReadRightOrNotAtAll(t *testing.T) {
	for name, where := range map[string]func(*Options){
		"from a folder's packs": func(o *Options) { o.newestFormat = 1 }, "through the cache": remote,
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, where)
			f.create("a")
			content := noise(1, 2*mebibyte) + strings.Repeat("compressible", objects.MaxCached/12)
			content += noise(2, 2*mebibyte)
			must(putObject(f.objects("a"), "k", content))
			f.makeCold()
			restore := f.flipInBucket(content[len(content)-mebibyte-1000:][:20])
			r := must(f.objects("a").Open(ObjectRef{Key: "k"}))
			defer r.Close()
			require.ErrorIs(t, second(io.Copy(io.Discard, io.NewSectionReader(r, 0, r.Size))), ErrDamaged)

			restore()
			random := testRand()
			for range 30 {
				buf := make([]byte, random.IntN(3*mebibyte))
				at := random.IntN(len(content) - len(buf))
				must(r.ReadAt(buf, int64(at)))
				require.True(t, content[at:][:len(buf)] == string(buf), "%d bytes at %d", len(buf), at)
			}
			require.True(t, content == getObject(f.objects("a"), "k", ""))
		})
	}
}
