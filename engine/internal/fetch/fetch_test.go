package fetch

import (
	"context"
	"errors"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/internal/errs"
)

// slowObject takes a tenth of a second, on a fake clock, for each download.
type slowObject struct {
	*Fetcher
	t         *testing.T
	data      []byte
	failure   error
	downloads atomic.Int64
}

func (o *slowObject) Size() int64                  { return int64(len(o.data)) }
func (o *slowObject) ChunkName(index int64) string { return strconv.FormatInt(index, 10) }

func (o *slowObject) Download(_ context.Context, p []byte, offset int64) error {
	o.downloads.Add(1)
	time.Sleep(100 * time.Millisecond)
	copy(p, o.data[offset:])
	return o.failure
}

func (o *slowObject) WriteCached(index int64, chunk []byte, put Put) {
	put(o.ChunkName(index), chunk, cache.Plaintext)
}

func (o *slowObject) ReadCached(index int64, p []byte, skip int64) bool {
	return o.opts.Cache.ReadAt(o.ChunkName(index), p, skip, cache.Plaintext)
}

// read checks the bytes of any read that succeeds.
func (o *slowObject) read(ctx context.Context, offset, n int64) error {
	p := make([]byte, n)
	err := o.Read(ctx, o, p, offset, true)
	assert.True(o.t, err != nil || string(p) == string(o.data[offset:][:n]), "%d bytes at %d differ", n, offset)
	return err
}

func awaitOrGiveUp(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// inBothModes runs a test with reads that make their own requests, and with reads that wait for the background.
func inBothModes(t *testing.T, cacheSize int64, test func(*testing.T, *slowObject)) {
	t.Run("inline", func(t *testing.T) { run(t, cacheSize, Options{}, test) })
	t.Run("background", func(t *testing.T) { run(t, cacheSize, Options{Await: awaitOrGiveUp}, test) })
}

func run(t *testing.T, cacheSize int64, opts Options, test func(*testing.T, *slowObject)) {
	synctest.Test(t, func(t *testing.T) {
		var work sync.WaitGroup
		defer work.Wait()
		opts.Cache = cache.Open(vfs.NewMem(), "cache", cacheSize, nil)
		opts.Go = func(f func()) bool {
			work.Go(f)
			return true
		}
		o := &slowObject{Fetcher: New(t.Context(), opts), t: t, data: make([]byte, 4*ChunkSize+1000)}
		_, _ = rand.NewChaCha8([32]byte{}).Read(o.data) // It never fails.
		test(t, o)
	})
}

func TestReadersOfAChunkShareOneRequestEvenWithNoCache(t *testing.T) {
	inBothModes(t, 0, func(t *testing.T, o *slowObject) {
		var readers sync.WaitGroup
		for i := range int64(20) {
			readers.Go(func() { assert.NoError(t, o.read(t.Context(), i*1000, 5000)) })
		}
		readers.Wait()
		require.EqualValues(t, 1, o.downloads.Load())
	})
}

func TestAFailureIsNotRemembered(t *testing.T) {
	inBothModes(t, 1<<30, func(t *testing.T, o *slowObject) {
		o.failure = errors.New("the bucket is down")
		o.Prefetch(o, 0, 2, true, func(int64) {})
		require.ErrorIs(t, o.read(t.Context(), ChunkSize, 10), o.failure)
		o.failure = nil
		require.NoError(t, o.read(t.Context(), ChunkSize, 10))
	})
}

func TestReadAheadStopsShortOfAChunkThatIsOnItsWay(t *testing.T) {
	inBothModes(t, 1<<30, func(t *testing.T, o *slowObject) {
		var ended atomic.Int64
		count := func(chunks int64) { ended.Add(chunks) }
		require.EqualValues(t, 3, o.Prefetch(o, 2, 3, true, count))
		require.EqualValues(t, 2, o.Missing(o, 0, MaxChunks))
		require.EqualValues(t, 2, o.Prefetch(o, 0, MaxChunks, true, count))
		require.Zero(t, o.Prefetch(o, 1, 1, true, count))

		time.Sleep(retention / 2) // A read that overlaps the end of a download may be served by the cache instead.
		require.NoError(t, o.read(t.Context(), 0, o.Size()))
		synctest.Wait()
		require.EqualValues(t, 2, o.downloads.Load())
		require.EqualValues(t, 5, ended.Load(), "chunks that have been read are not retained")
	})
}

func TestEvictionDropsAChunkThatIsStillInMemory(t *testing.T) {
	inBothModes(t, 1<<30, func(t *testing.T, o *slowObject) {
		o.Prefetch(o, 0, 2, true, func(int64) {})
		require.NoError(t, o.read(t.Context(), 0, 10))
		o.Evict(o, 0, 10)
		require.ErrorIs(t, o.Read(t.Context(), o, make([]byte, 10), 0, false), errs.ErrCold)
		require.NoError(t, o.Read(t.Context(), o, make([]byte, 10), ChunkSize, false))
	})
}

func TestARequestOutlivesAReadThatGivesUp(t *testing.T) {
	run(t, 1<<30, Options{Await: awaitOrGiveUp}, func(t *testing.T, o *slowObject) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		require.ErrorIs(t, o.read(ctx, 0, 10), context.DeadlineExceeded)
		require.NoError(t, o.read(t.Context(), 0, 10))
		require.EqualValues(t, 1, o.downloads.Load())
	})
}

func TestBuffersAreNotRecycledUnderTheirReaders(t *testing.T) {
	inBothModes(t, 2<<20, func(t *testing.T, o *slowObject) {
		var readers sync.WaitGroup
		for seed := range uint64(8) {
			readers.Go(func() {
				rng := rand.New(rand.NewPCG(seed, 0))
				for range 30 {
					offset := rng.Int64N(o.Size() - ChunkSize)
					o.Prefetch(o, rng.Int64N(4), 2, rng.IntN(2) == 0, func(int64) {})
					assert.NoError(t, o.read(t.Context(), offset, 1+rng.Int64N(ChunkSize)))
					o.Evict(o, offset, 1)
				}
			})
		}
		readers.Wait()
	})
}
