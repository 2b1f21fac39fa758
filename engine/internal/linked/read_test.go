package linked

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// oneObject is a bucket that holds one object, and counts the reads of it.
type oneObject struct {
	backends.Origin
	object *record.Plain
	data   []byte
	reads  atomic.Int64
}

func newObject(size int64) *oneObject {
	b := &oneObject{object: &record.Plain{Key: "key", Tag: "first", Size: size}, data: make([]byte, size)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(b.data) // It never fails.
	return b
}

func (b *oneObject) Read(_ context.Context, e backends.Entry, offset int64, p []byte) error {
	b.reads.Add(1)
	if string(e.Version) != b.object.GetTag() {
		return backends.ErrCondition
	}
	copy(p, b.data[offset:])
	return nil
}

func (b *oneObject) Close() error { return nil }

// readOnlyHost is the engine of a link that has never written anything back.
type readOnlyHost struct {
	Host
	bucket backends.Origin
}

func (h readOnlyHost) Open() (backends.Origin, error) { return h.bucket, nil }
func (h readOnlyHost) History() Tree                  { return emptyTree{} }

type emptyTree struct{ Tree }

func (emptyTree) Read(read func(filesys.View) error) error {
	return read(filesys.View{Tree: new(tree.NewStore(nil, 0).Open(tree.Ref{}))})
}

// linkTo returns a tenant's link to a bucket, with its cache in the given folder.
func linkTo(t testing.TB, bucket backends.Origin, tenant uint64, folder string, cacheSize int64) *Link {
	shared := NewShared(cache.Open(vfs.Default, folder, cacheSize, nil), 1<<30, cacheSize, DefaultSizes, time.Now)
	t.Cleanup(shared.Close)
	return New(t.Context(), shared, readOnlyHost{bucket: bucket}, &record.Entry{Name: "link", Tenant: tenant})
}

func requireReads(t testing.TB, l *Link, stream *Stream, b *oneObject, offset, n int64) {
	t.Helper()
	got := make([]byte, n)
	require.NoError(t, l.readInOrder(t.Context(), stream, b.object, got, offset))
	require.True(t, string(b.data[offset:][:n]) == string(got), "%d bytes at %d differ", n, offset)
}

func TestAnyPartOfAnObjectReadsBackWhateverTheCacheHolds(t *testing.T) {
	b, rng := newObject(3<<20+12345), rand.New(rand.NewPCG(1, 0))
	for _, cacheSize := range []int64{0, 2 << 20, 1 << 30} {
		l := linkTo(t, b, 0, t.TempDir(), cacheSize)
		for range 40 {
			offset := rng.Int64N(b.object.GetSize())
			requireReads(t, l, nil, b, offset, 1+rng.Int64N(min(b.object.GetSize()-offset, 1<<rng.IntN(22))))
		}
	}
}

// fillCache returns a folder that holds the whole object for tenant 1.
func fillCache(t *testing.T, b *oneObject) string {
	folder := t.TempDir()
	l := linkTo(t, b, 1, folder, 1<<30)
	requireReads(t, l, nil, b, 0, b.object.GetSize())
	l.Shared.Close()
	b.reads.Store(0)
	return folder
}

func TestTheCacheOutlivesARestartButIsNotSharedBetweenTenants(t *testing.T) {
	b := newObject(1000)
	folder := fillCache(t, b)
	requireReads(t, linkTo(t, b, 1, folder, 1<<30), nil, b, 0, 1000)
	require.Zero(t, b.reads.Load())
	requireReads(t, linkTo(t, b, 2, folder, 1<<30), nil, b, 0, 1000)
	require.EqualValues(t, 1, b.reads.Load())
}

func TestADamagedChunkIsFetchedAgain(t *testing.T) {
	b := newObject(100_000)
	folder := fillCache(t, b)
	names, err := filepath.Glob(filepath.Join(folder, "*"))
	require.NoError(t, err)
	content, err := os.ReadFile(names[0])
	require.NoError(t, err)
	content[70_000] ^= 1
	require.NoError(t, os.WriteFile(names[0], content, 0o600))

	requireReads(t, linkTo(t, b, 1, folder, 1<<30), nil, b, 0, 100_000)
	require.EqualValues(t, 1, b.reads.Load())
}

func TestAReplacedObjectNeverReadsAsItsReplacement(t *testing.T) {
	b := newObject(1000)
	l := linkTo(t, b, 0, t.TempDir(), 1<<30)
	requireReads(t, l, nil, b, 0, 1000)
	replaced := &record.Plain{Key: "key", Tag: "earlier", Size: 1000}
	require.ErrorIs(t, l.ReadAt(t.Context(), replaced, make([]byte, 10), 0), ErrGone)
}

func TestAReadPastTheEndOfAnObjectIsDamage(t *testing.T) {
	b := newObject(1000)
	require.ErrorIs(t, linkTo(t, b, 0, t.TempDir(), 1<<30).ReadAt(t.Context(), b.object, make([]byte, 10), 995),
		errs.ErrDamaged)
}

func TestSequentialReadsShareRequests(t *testing.T) {
	b := newObject(13 << 20)
	l, stream := linkTo(t, b, 0, t.TempDir(), 1<<30), &Stream{}
	for offset := int64(0); offset < b.object.GetSize(); offset += 128 << 10 {
		requireReads(t, l, stream, b, offset, 128<<10)
	}
	require.EqualValues(t, 4, b.reads.Load(), "one request for the first chunk, and three of four chunks each")
}

func BenchmarkCachedRead(b *testing.B) {
	bucket := newObject(8 << 20)
	l := linkTo(b, bucket, 0, b.TempDir(), 1<<30)
	requireReads(b, l, nil, bucket, 0, 8<<20)
	p, rng := make([]byte, 4096), rand.New(rand.NewPCG(1, 0))
	b.SetBytes(4096)
	for b.Loop() {
		if err := l.ReadAt(b.Context(), bucket.object, p, 4096*rng.Int64N(2048)); err != nil {
			b.Fatal(err)
		}
	}
}

// BenchmarkColdRead reads 32 MiB in order through an empty cache.
func BenchmarkColdRead(b *testing.B) {
	bucket, p := newObject(32<<20), make([]byte, 128<<10)
	b.SetBytes(32 << 20)
	for b.Loop() {
		l, stream := linkTo(b, bucket, 0, b.TempDir(), 1<<30), &Stream{}
		for offset := int64(0); offset < 32<<20; offset += int64(len(p)) {
			require.NoError(b, l.readInOrder(b.Context(), stream, bucket.object, p, offset))
		}
		l.Close()
		l.Shared.Close()
	}
}
