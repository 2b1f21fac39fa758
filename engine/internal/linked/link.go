// Package linked moves data between an existing bucket and the trees that show it. A Loader gives one tree the names
// and bytes that it lacks. The Link reads objects through the cache, writes the linked disk's changes back, and keeps
// what they replace for checkpoints and branches.
//
// What must hold:
//   - Nothing here waits for the bucket inside a Tree's Read or Edit.
//   - Before a request changes a key, three things are durable: the state that it sends, a way to recognize
//     its result after a crash, and whatever any other state needs of the object that it replaces.
//   - Every change is conditional on the version that the disk last saw, and a key is deleted only once its
//     file is under its new keys.
//
// Lock order: an inode's job, a key, a Tree, then any mutex here.
package linked

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/fetch"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/lru"
)

// Tree is a disk, a checkpoint, or a link's history of what write-back has replaced. A Tree may call the function that
// it is given more than once.
type Tree interface {
	Read(func(filesys.View) error) error
	Edit(ctx context.Context, c Change, operate func(*filesys.Txn) error) error
}

// Change describes an edit.
type Change struct {
	Effect Effect
	// Bytes is how much data the edit adds.
	Bytes int64
}

// Effect says how an edit shows to the readers of a tree.
type Effect int

// These are the effects.
const (
	// Bookkeeping changes nothing that a reader can see.
	Bookkeeping Effect = iota
	// Import brings in what the bucket holds. It is durable when the edit returns.
	Import
	// LocalChange is like a session's own change, and invalidates the sessions' caches.
	LocalChange
)

// Disk is the linked disk.
type Disk interface {
	Tree
	// Freeze returns the disk's present state, which stays readable until release is called.
	Freeze() (_ Tree, release func(), err error)
	LastInode() filesys.Ino
}

// Host is the engine, as one link sees it.
type Host interface {
	// ReadAt reads the data of any of the trees.
	filesys.Reader
	// Open returns a client for the bucket. It makes no request.
	Open() (backends.Origin, error)
	// History returns the tree that records what write-back has replaced.
	History() Tree
	// Disk returns the linked disk, or nil once that has been removed.
	Disk() Disk
	// Ticks returns, in order, the AsOf of every other state that shows the bucket, and the link's clock.
	Ticks() (asOf []uint64, clock uint64)
	// Sync makes every edit so far durable. It fails if this server no longer owns the store or leads the cluster.
	Sync() error
}

// Sizes say where a file's bytes are kept.
type Sizes struct {
	// CopyUp is the size of the largest object that is copied in before its file is first written. The file then stays
	// whole whatever another user of the bucket does. A larger object is left in the bucket, where it can be appended
	// to.
	CopyUp int64
	// Release is the size from which a file's local bytes are dropped once it has reached the bucket. Smaller files
	// stay, so that they read and change at full speed whatever the bucket does.
	Release int64
}

// DefaultSizes are replaced only by tests.
var DefaultSizes = Sizes{CopyUp: 8 << 20, Release: 64 << 20}

// Shared holds the resources that all of an engine's links share.
type Shared struct {
	cache   *cache.Cache
	hot     *lru.Cache[hotKey, []byte]
	indexed *lru.Cache[string, struct{}] // the chunk prefixes of the objects that isIndexed has found
	sizes   Sizes
	window  int64               // the most that one file is read ahead
	ahead   *semaphore.Weighted // limits the bytes that are being read ahead
	now     func() time.Time

	mu     sync.Mutex
	closed bool
	work   sync.WaitGroup
}

// NewShared sizes the shared resources from the engine's whole memory budget and the size of its cache.
func NewShared(c *cache.Cache, memory, cacheSize int64, sizes Sizes, now func() time.Time) *Shared {
	return &Shared{
		cache: c, hot: lru.New[hotKey, []byte](memory/64, nil), sizes: sizes,
		indexed: lru.New[string, struct{}](maxIndexed, nil),
		window:  min(memory/16, cacheSize/4), ahead: semaphore.NewWeighted(memory / 12), now: now,
	}
}

// Go runs work in the background, and reports whether it could. Work must end with its link's context.
func (s *Shared) Go(work func()) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.work.Go(work)
	}
	return !s.closed
}

// Close refuses new background work, and waits for the work that is running.
func (s *Shared) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.work.Wait()
}

// Link is one linked bucket. It is safe for concurrent use.
type Link struct {
	*Shared
	host     Host
	settings *record.Link
	name     string
	tenant   uint64
	created  int64

	ended context.Context
	end   context.CancelFunc

	bucket  bucket
	fetcher *fetch.Fetcher
	writer  writer
	watches watches
	skipped skipped

	diskLoader func() *Loader
}

// New returns a Link, and makes no request. The Link lasts until it is closed, or ctx ends.
func New(ctx context.Context, shared *Shared, host Host, info *record.Entry) *Link {
	l := &Link{
		Shared: shared, host: host, settings: info.GetLink(), name: info.GetName(), tenant: info.GetTenant(),
		created: info.GetCreatedUnixNano(),
	}
	l.ended, l.end = context.WithCancel(ctx)
	l.bucket.link = l
	l.fetcher = fetch.New(l.ended, fetch.Options{
		Cache: l.cache, Go: l.Go,
		Await: func(ctx context.Context, done <-chan struct{}) error {
			return l.bucket.await(ctx, done, l.bucket.timeout())
		},
	})
	l.writer.init()
	l.diskLoader = sync.OnceValue(func() *Loader { return &Loader{link: l} })
	return l
}

// Ended is done once the link is closed.
func (l *Link) Ended() context.Context { return l.ended }

// Close ends the link's requests, and does not wait for them.
func (l *Link) Close() {
	l.end()
	l.bucket.disconnect(nil)
}

// Refresh is how long a change in the bucket may take to show on the linked disk.
func (l *Link) Refresh() time.Duration { return time.Duration(l.settings.GetRefreshNanos()) }

// CacheTime is the part of the refresh time for which a kernel may keep an answer.
func (l *Link) CacheTime() time.Duration { return min(l.Refresh()/4, time.Second) }

func get[T any](t Tree, read func(filesys.View) (T, error)) (result T, err error) {
	err = t.Read(func(v filesys.View) (err error) {
		result, err = read(v)
		return err
	})
	return result, err
}
