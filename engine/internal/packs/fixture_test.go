package packs

import (
	"context"
	"io"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/dir"
	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/index/indextest"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// testBucket is a folder that counts its reads, and can lose the reply to a write of HEAD.
type testBucket struct {
	backends.Bucket
	gets          atomic.Int64
	loseHeadReply bool
}

func (b *testBucket) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	b.gets.Add(1)
	return b.Bucket.Get(ctx, key, offset, p)
}

func (b *testBucket) OpenFile(key string) (*os.File, error) { return b.Bucket.(folder).OpenFile(key) }

func (b *testBucket) Put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition,
) (backends.Version, error) {
	version, err := b.Bucket.Put(ctx, key, body, when)
	if key == headName && b.loseHeadReply {
		return "", context.DeadlineExceeded
	}
	return version, err
}

// fixture is one disk, and the Store that owns the bucket to which it is flushed.
type fixture struct {
	t      testing.TB
	local  *indextest.Store
	disk   tree.Tree
	folder string
	bucket *testBucket
	owner  *Store
	random *rand.ChaCha8
}

func newFixture(t testing.TB, options ...func(*Options)) *fixture {
	f := &fixture{t: t, local: indextest.New(t), folder: t.TempDir(), random: rand.NewChaCha8([32]byte{})}
	f.disk = f.local.Trees.Open(tree.Ref{})
	bucket, err := dir.Open(f.folder)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, bucket.Close()) })
	f.bucket = &testBucket{Bucket: bucket}
	f.owner = f.load(options...)
	require.NoError(t, f.owner.Claim(t.Context(), Claim{Journal: 1, Owner: "first"}))
	return f
}

// newStore returns another server's Store, which has not looked at the bucket.
func (f *fixture) newStore(options ...func(*Options)) *Store {
	opts := Options{
		Bucket: f.bucket, Name: "the bucket", PackBytes: 16 << 20, Fetches: 4,
		Local: f.local.Read, Format: func() uint32 { return 2 }, Fenced: func(error) {}, Now: time.Now,
	}
	for _, option := range options {
		option(&opts)
	}
	memory := NewMemory(256 << 20)
	f.t.Cleanup(memory.Close)
	return New(f.t.Context(), memory, opts)
}

// load returns another server's Store, once it has read the bucket.
func (f *fixture) load(options ...func(*Options)) *Store {
	s := f.newStore(options...)
	require.NoError(f.t, s.Load(f.t.Context()))
	return s
}

func withCache(folder string) func(*Options) {
	return func(o *Options) { o.Cache = cache.Open(vfs.Default, folder, 1<<30, nil) }
}

func withKeys(keys ...string) func(*Options) {
	return func(o *Options) {
		for _, key := range keys {
			o.Keys = append(o.Keys, []byte(key))
		}
	}
}

// written is data, and its address.
type written struct {
	journal.Range
	data []byte
}

// write gives a key of the disk random bytes, which do not compress.
func (f *fixture) write(key string, size int) written {
	data := make([]byte, size)
	_, _ = f.random.Read(data) // It never fails.
	return written{f.local.Put(&f.disk, key, data), data}
}

// flush commits the disk, and has the owner flush that commit.
func (f *fixture) flush() error {
	f.local.Commit(map[uint64]*tree.Tree{1: &f.disk})
	commit := f.local.Snapshot()
	defer func() { require.NoError(f.t, commit.Close()) }()
	held, err := f.owner.Settled(f.t.Context())
	if err != nil {
		return err
	}
	next, err := held.Next(commit, time.Now())
	require.NoError(f.t, err)
	_, err = f.owner.Flush(f.t.Context(), Flush{
		Commit: commit, From: held.Mark, To: next, Homes: []journal.Home{0}, Progress: func(int64) {},
	})
	return err
}

func (f *fixture) requireReads(s *Store, w written) {
	f.t.Helper()
	got := make([]byte, w.Len)
	require.NoError(f.t, s.ReadAt(record.Data, got, w.Addr, true))
	require.True(f.t, string(w.data) == string(got), "the bytes at %v differ", w.Addr)
}
