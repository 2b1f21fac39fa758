package engine

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// noise is bytes that do not compress.
func noise(seed byte, n int) string {
	b := make([]byte, n)
	must(rand.NewChaCha8([32]byte{seed}).Read(b))
	return string(b)
}

func (f *fixture) mustFlush()     { require.NoError(f.t, f.Flush(f.t.Context())) }
func (f *fixture) status() Status { return must(f.Status(f.t.Context())) }
func (f *fixture) gc() Collected {
	return must(f.GC(f.t.Context(), GCOptions{Grace: new(time.Duration)}))
}

// makeCold leaves everything only in the bucket. The filler ends the segment that is being written.
func (f *fixture) makeCold() {
	f.mustFlush()
	name := fmt.Sprint("filler-", f.catalog.LastID())
	put(f.create(name), "file", noise(0, int(f.store.Probe().SegmentSize())))
	require.NoError(f.t, f.Remove(f.t.Context(), Ref{Disk: name}, RemoveOptions{Force: true, Purge: true}))
	f.mustFlush()
	f.store.DropCaches()
}

func takeOver(o *Options) { o.TakeOver = true }
func readOnly(o *Options) { o.ReadOnly = true }

// beside starts another host on the same bucket.
func (f *fixture) beside(adjust ...func(*Options)) *fixture {
	other := newHost(f.t, f.link.memoryBucket, append([]func(*Options){remote}, adjust...)...)
	other.start()
	return other
}

func TestOnlyLiveDataIsUploadedAndItIsCompressed(t *testing.T) {
	f := newFixture(t, remote)
	s := f.create("a")
	for seed := range byte(5) {
		put(s, "overwritten", noise(seed, mebibyte))
	}
	require.NoError(t, put(s, "deleted", noise(9, mebibyte)).Close())
	require.NoError(t, s.Unlink(Root, "deleted"))
	put(s, "text", strings.Repeat("the same line\n", 100_000))
	f.mustFlush()
	require.InDelta(t, mebibyte, f.link.size(""), 100_000) // a little of the text follows noise, and is not tried
	status := f.status()
	require.Equal(t, f.link.size("")-f.link.size("HEAD"), status.StoredBytes)
	require.EqualValues(t, mebibyte+1_400_000, status.LogicalBytes)
}

func TestWritesReachTheBucketByThemselvesAndAnIdleStoreWritesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, inBackground)
		put(f.create("a"), "file", "content")
		time.Sleep(store.FlushInterval + time.Second)
		require.Equal(t, "content", get(f.beside(readOnly).files("a"), "file"))
		writes := f.link.writes.Load()
		time.Sleep(10 * time.Minute)
		f.mustFlush()
		require.Equal(t, writes, f.link.writes.Load())
	})
}

func TestStatusSaysWhatIsOnlyLocalAcrossRestarts(t *testing.T) {
	f := newFixture(t, remote)
	inBucket := func() (names []string) {
		for _, d := range must(f.Disks(t.Context())) {
			if d.InBucket {
				names = append(names, d.Name)
			}
		}
		for _, c := range must(f.Checkpoints(t.Context(), "")) {
			if c.InBucket {
				names = append(names, c.Ref.String())
			}
		}
		return names
	}
	a, b := f.create("a"), f.create("b")
	f.create("c")
	f.checkpoint("a@old")
	require.Empty(t, inBucket())
	f.mustFlush()
	require.Zero(t, f.status().LocalBytes)

	put(a, "committed", "x")
	f.checkpoint("a@new")
	require.NoError(t, f.store.Commit())
	require.NoError(t, put(b, "replayed", "x").Sync())
	for range 2 {
		require.Equal(t, []string{"c", "a@old"}, inBucket())
		require.Positive(t, f.status().LocalBytes)
		f.crash()
	}
	f.mustFlush()
	require.Len(t, inBucket(), 5)
}

func TestAWriteThatACommitOvertakesIsNotLost(t *testing.T) {
	f := newFixture(t, remote)
	s := f.create("a")
	file := put(s, "file", "")
	s.session.Volume().RLock() // This stops the write between its data and its op
	before := f.store.Position()
	var writer sync.WaitGroup
	writer.Go(func() { must(file.WriteAt([]byte("content"), 0)) })
	require.Eventually(t, func() bool { return f.store.Position() != before }, time.Minute, time.Millisecond)
	flushed := make(chan error)
	go func() { flushed <- f.Flush(t.Context()) }() // A goroutine that holds a disk's lock may not flush.
	require.NoError(t, <-flushed)
	s.session.Volume().RUnlock()
	writer.Wait()
	f.mustFlush()
	require.Equal(t, "content", get(f.beside(takeOver).files("a"), "file"))
}

func TestWithTheBucketDownWorkGoesOnUntilTheJournalIsFullAndThenDrains(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, inBackground, func(o *Options) { o.JournalSize = MinJournalSize })
		s := f.create("a")
		put(s, "cached", noise(1, 100_000))
		f.mustFlush()
		put(s, "cold", noise(2, 100_000))
		require.NoError(t, put(s, "junk", "").Close())
		f.makeCold()
		get(s, "cached")

		f.link.fail(backends.ErrDenied)
		time.Sleep(time.Minute)
		require.Equal(t, noise(1, 100_000), get(s, "cached"))
		require.ErrorIs(t, second(readWhole(s, must(s.Resolve("cold")))), ErrBucket)
		require.ErrorIs(t, f.Flush(t.Context()), backends.ErrDenied)
		file, piece := put(s, "file", ""), []byte(noise(3, mebibyte))
		var written int64
		for second(file.WriteAt(piece, written)) == nil {
			require.NoError(t, file.Sync())
			written += mebibyte
		}
		require.InDelta(t, MinJournalSize, written, mebibyte)
		require.ErrorIs(t, second(file.WriteAt(piece, 0)), ErrNoSpace)
		require.ErrorContains(
			t,
			f.status().Fault,
			"the journal is full and flushing has stopped: the bucket: access denied",
		)
		require.NoError(t, s.Unlink(Root, "junk"))

		f.link.mend()
		time.Sleep(time.Minute)
		require.NoError(t, f.status().Fault)
		require.Equal(t, written, must(f.beside(readOnly).files("a").Resolve("file")).Size)
		must(file.WriteAt(piece, 0))
	})
}

func TestADiskManyTimesTheJournalAndTheCacheIsWrittenAtTheBucketsPace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, inBackground, func(o *Options) {
			o.JournalSize, o.CacheSize = MinJournalSize, MinCacheSize
		})
		f.link.intercept(func(_, _ string, do func() error) error { time.Sleep(time.Second); return do() })
		disk, piece := f.createBlock("a", 1<<30), []byte(noise(0, mebibyte))
		const pieces = 24
		for i := range int64(pieces) {
			piece[0] = byte(i)
			must(disk.WriteAt(piece, i*mebibyte))
			require.LessOrEqual(
				t,
				f.store.Probe().Journal().Written()-f.store.Probe().Journal().Floor(),
				int64(MinJournalSize+MinCacheSize),
			)
		}
		f.mustFlush()
		got := make([]byte, mebibyte)
		for i := range int64(pieces) {
			piece[0] = byte(i)
			must(disk.ReadAt(got, i*mebibyte))
			require.True(t, bytes.Equal(piece, got))
			require.LessOrEqual(t, f.status().CacheBytes, MinCacheSize+f.store.Probe().SegmentSize())
		}
	})
}

func TestAStalledPutAndALostReplyHoldUpNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, func(o *Options) { o.Bucket = backends.NewReliable(o.Bucket, backends.Policy{}) })
		s := f.create("a")
		put(s, "cold", "old")
		f.makeCold()
		var stalled, lost atomic.Bool
		f.link.intercept(func(verb, key string, do func() error) error {
			if verb == "put" && key == "HEAD" && !lost.Swap(true) {
				_ = do()
				return errUnplugged
			} else if verb == "put" && !stalled.Swap(true) {
				time.Sleep(time.Minute)
				return errUnplugged
			}
			return do()
		})
		put(s, "first", "content")
		flushed := make(chan error)
		go func() { flushed <- f.Flush(t.Context()) }()
		time.Sleep(30 * time.Second)

		began := time.Now()
		require.NoError(t, put(s, "second", "content").Sync())
		f.checkpoint("a@c")
		require.NoError(t, f.store.Maintain())
		require.Equal(t, "old", get(s, "cold"))
		require.ErrorContains(t, f.status().Fault, "the bucket has taken nothing for 30s")
		require.Zero(t, time.Since(began))
		require.NoError(t, <-flushed)
		require.Equal(t, "content", get(f.beside(takeOver).files("a"), "first"))
	})
}

func TestClosingFlushesOrKeepsTheWritesForLater(t *testing.T) {
	f := newFixture(t, remote, inBackground)
	put(f.create("a"), "first", "content")
	f.restart()
	require.Equal(t, "content", get(f.beside(readOnly).files("a"), "first"))

	f.link.fail(backends.ErrDenied)
	put(f.files("a"), "second", "content")
	require.ErrorContains(t, f.Close(), "only in the data directory")
	f.link.mend()
	f.start()
	f.mustFlush()
	require.Equal(t, "content", get(f.beside(readOnly).files("a"), "second"))
}

func TestDamageInTheJournalKeepsNothingElseFromTheBucket(t *testing.T) {
	f := newFixture(t, remote)
	s := f.create("a")
	require.NoError(t, put(s, "hit", strings.Repeat("x", 20_000)+"needle").Sync())
	f.flipNeedle()
	require.ErrorIs(t, f.Flush(t.Context()), ErrDamaged)

	restored := f.beside(takeOver)
	hit := must(restored.files("a").Open(must(s.Resolve("hit")).Ino, false))
	must(hit.ReadAt(make([]byte, 15_000), 0))
	require.ErrorIs(t, second(readAll(hit)), ErrDamaged)
	require.Equal(t, "hit", restored.damage()[0].Path)
}

func TestADamagedNodeNeverReplacesASoundFlush(t *testing.T) {
	for _, inMemory := range []bool{true, false} {
		f := newFixture(t, remote)
		s := f.create("a")
		put(s, "early", "content")
		f.mustFlush()
		put(s, "needle", "")
		require.NoError(t, f.store.Commit())
		if f.flipNeedle(); inMemory {
			f.mustFlush()
			require.Empty(t, get(f.beside(readOnly).files("a"), "needle"))
			continue
		}
		f.restart()
		for range 2 {
			require.ErrorContains(t, f.Flush(t.Context()), "the bucket keeps its last sound state")
		}
		require.Equal(t, "content", get(f.beside(readOnly).files("a"), "early"))
		require.NoError(t, f.Remove(t.Context(), f.damage()[0].Ref, RemoveOptions{Purge: true}))
		f.mustFlush()
	}
}

func TestALowHostDiskAndAStalledBucketDoNotHangWriters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, inBackground)
		file := put(f.create("a"), "file", noise(1, mebibyte))
		f.link.intercept(func(_, _ string, do func() error) error { time.Sleep(time.Hour); return do() })
		f.mem.TestingSetDiskUsage(vfs.DiskUsage{TotalBytes: 2 << 20, AvailBytes: 1})
		began := time.Now()
		must(file.WriteAt([]byte("x"), 0))
		require.Less(t, time.Since(began), 2*store.FlushTimeout)
		f.link.mend()
	})
}

func TestWritersFlushesAndCleaningsRunTogether(t *testing.T) {
	const writers, blocks, blockSize = 3, 32, 8192
	f := newFixture(t, remote)
	var disks [writers]*File
	var want [writers][blocks]byte
	var writing, upkeep sync.WaitGroup
	var cleanings atomic.Int32
	for w := range writers {
		disks[w] = f.createBlock(fmt.Sprint("d", w), blocks*blockSize)
		writing.Go(func() {
			rng, got := rand.New(rand.NewPCG(uint64(w), 0)), make([]byte, blockSize)
			for i := 0; i < 300 || cleanings.Load() < 5; i++ {
				at, other := rng.Int64N(blocks), rng.Int64N(blocks)
				want[w][at]++
				must(disks[w].WriteAt(bytes.Repeat(want[w][at:at+1], blockSize), at*blockSize))
				if must(disks[w].ReadAt(got, other*blockSize)); got[blockSize-1] != want[w][other] {
					t.Errorf("block %d of disk %d is %d, not %d", other, w, got[blockSize-1], want[w][other])
				}
				time.Sleep(time.Millisecond)
			}
		})
	}
	var done atomic.Bool
	for _, work := range []func(){
		f.mustFlush, func() { f.gc(); f.store.DropCaches(); cleanings.Add(1) }, func() { require.Empty(t, f.damage()) },
	} {
		upkeep.Go(func() {
			for !done.Load() {
				work()
			}
		})
	}
	writing.Wait()
	done.Store(true)
	upkeep.Wait()

	f.mustFlush()
	restored := f.beside(takeOver)
	for w := range writers {
		got := get(restored.files(fmt.Sprint("d", w)), ImageName)
		for at := range blocks {
			require.Equal(t, want[w][at], got[at*blockSize])
		}
	}
}
