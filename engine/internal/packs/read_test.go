package packs

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

func TestAnyPartOfFlushedDataReadsBackOnAnotherServer(t *testing.T) {
	f := newFixture(t, func(o *Options) { o.PackBytes = 2 << 20 })
	w := f.write("a", 5<<20)
	require.NoError(t, f.flush())
	rng := rand.New(rand.NewPCG(1, 0))
	for _, s := range []*Store{f.load(), f.load(withCache(t.TempDir()))} {
		for range 100 {
			from := rng.Int64N(w.Len)
			n := 1 + rng.Int64N(min(w.Len-from, 1<<rng.IntN(22)))
			f.requireReads(s, written{w.Slice(from, n), w.data[from:][:n]})
		}
	}
}

func TestDataThatDiedBeforeAFlushIsNotUploaded(t *testing.T) {
	f := newFixture(t)
	dead := f.write("a", 1<<20)
	f.write("a", 100)
	require.NoError(t, f.flush())
	require.Less(t, f.owner.StoredBytes(), int64(4096))
	require.ErrorIs(t, f.owner.ReadAt(record.Data, make([]byte, 10), dead.Addr, true), ErrAbsent)
}

func TestAReadThatMayNotWaitMakesNoRequest(t *testing.T) {
	f := newFixture(t)
	w := f.write("a", 100)
	require.NoError(t, f.flush())
	s := f.load(withCache(t.TempDir()))
	before := f.bucket.gets.Load()
	require.ErrorIs(t, s.ReadAt(record.Data, make([]byte, w.Len), w.Addr, false), errs.ErrCold)
	require.Equal(t, before, f.bucket.gets.Load())
}

func TestReadAheadFetchesNeighbouringChunksTogether(t *testing.T) {
	f := newFixture(t)
	w := f.write("a", 8<<20)
	require.NoError(t, f.flush())
	s := f.load(withCache(t.TempDir()))
	before := f.bucket.gets.Load()
	s.Prefetch([]journal.Range{w.Range})
	f.requireReads(s, w)
	require.EqualValues(t, 3, f.bucket.gets.Load()-before, "one request for the footer, and two of four chunks each")
}

// damageFiles flips the first byte of each file in a folder.
func damageFiles(t *testing.T, folder string) {
	names, err := filepath.Glob(filepath.Join(folder, "*"))
	require.NoError(t, err)
	require.NotEmpty(t, names)
	for _, name := range names {
		content, err := os.ReadFile(name)
		require.NoError(t, err)
		content[0] ^= 1
		require.NoError(t, os.WriteFile(name, content, 0o600))
	}
}

func TestDamageInTheCacheIsHealedFromTheBucket(t *testing.T) {
	f, folder := newFixture(t), t.TempDir()
	w := f.write("a", 2<<20)
	require.NoError(t, f.flush())
	first := f.load(withCache(folder))
	f.requireReads(first, w)
	damageFiles(t, folder)
	f.requireReads(f.load(withCache(folder)), w)
}

func TestDamageInTheBucketFailsTheRead(t *testing.T) {
	f := newFixture(t)
	w := f.write("a", 1000)
	require.NoError(t, f.flush())
	damageFiles(t, filepath.Join(f.folder, packFolder))
	for _, s := range []*Store{f.load(), f.load(withCache(t.TempDir()))} {
		require.ErrorIs(t, s.ReadAt(record.Data, make([]byte, w.Len), w.Addr, true), errs.ErrDamaged)
	}
}

// readsOf returns the sizes of the requests that a read of a folder's pack makes, once its footer is known.
func (f *fixture) readsOf(w written, options ...func(*Options)) []int {
	bucket := &measuredBucket{Bucket: f.bucket}
	s := f.load(append(options, func(o *Options) { o.Bucket = bucket })...)
	f.requireReads(s, w)
	s.memory.frames.Trim(0)
	bucket.sizes = nil
	f.requireReads(s, w)
	return bucket.sizes
}

type measuredBucket struct {
	backends.Bucket
	sizes []int
}

func (b *measuredBucket) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	b.sizes = append(b.sizes, len(p))
	return b.Bucket.Get(ctx, key, offset, p)
}

func TestASmallReadVerifiesOnlyItsBlocksUnlessTheFormatIsOld(t *testing.T) {
	for name, c := range map[string]struct {
		option func(*Options)
		want   int
	}{
		"plain":     {func(*Options) {}, 2 * (blockSize + 6)},
		"encrypted": {withKeys("a key of at least sixteen bytes"), 2 * (blockSize + 22)},
		"format 1":  {func(o *Options) { o.Format = func() uint32 { return 1 } }, frameSize + 6},
	} {
		f := newFixture(t, c.option)
		w := f.write("a", 1<<20)
		require.NoError(t, f.flush())
		page := written{w.Slice(70_000, 4096), w.data[70_000:][:4096]}
		require.Equal(t, []int{c.want}, f.readsOf(page, c.option), name)
		f.requireReads(f.load(c.option), w)
	}
}

func TestAFoldersPackIsOpenedOnceAndAgainIfItIsReplaced(t *testing.T) {
	f := newFixture(t)
	w := f.write("a", 1<<20)
	require.NoError(t, f.flush())
	packs, saved := filepath.Join(f.folder, packFolder), filepath.Join(t.TempDir(), "saved")
	require.NoError(t, os.CopyFS(saved, os.DirFS(packs)))
	s := f.load()
	before := f.bucket.gets.Load()
	f.requireReads(s, w)
	require.Equal(t, before, f.bucket.gets.Load())

	damageFiles(t, packs)
	require.NoError(t, os.RemoveAll(packs))
	require.NoError(t, os.Rename(saved, packs))
	f.requireReads(s, w)
}

// BenchmarkRandomRead reads 4 KiB at a time from more data than the frame cache holds.
func BenchmarkRandomRead(b *testing.B) {
	f := newFixture(b)
	w := f.write("a", 32<<20)
	require.NoError(b, f.flush())
	run := func(name string, s *Store) {
		f.requireReads(s, w)
		b.Run(name, func(b *testing.B) {
			p, rng := make([]byte, 4096), rand.New(rand.NewPCG(1, 0))
			b.SetBytes(4096)
			for b.Loop() {
				if err := s.ReadAt(record.Data, p, w.Slice(4096*rng.Int64N(w.Len/4096), 0).Addr, true); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
	run("folder", f.load())
	run("cache", f.load(withCache(b.TempDir())))
}

// BenchmarkColdRead reads 32 MiB through an empty cache, with read-ahead.
func BenchmarkColdRead(b *testing.B) {
	f := newFixture(b)
	w := f.write("a", 32<<20)
	require.NoError(b, f.flush())
	p := make([]byte, 1<<20)
	b.SetBytes(w.Len)
	for b.Loop() {
		s := f.load(withCache(b.TempDir()))
		for offset := int64(0); offset < w.Len; offset += int64(len(p)) {
			if offset%(8<<20) == 0 {
				s.Prefetch([]journal.Range{w.Slice(offset, 8<<20)})
			}
			require.NoError(b, s.ReadAt(record.Data, p, w.Slice(offset, 0).Addr, true))
		}
		s.memory.Close()
	}
}
