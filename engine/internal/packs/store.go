// Package packs keeps a store in a bucket: it uploads what is live, reads it back through a cache,
// and cleans away what has died. Only this package knows where an address lives in the bucket.
//
// What must hold:
//   - Packs are stored first, then the manifest that lists them, then HEAD. Only HEAD is ever
//     replaced, and only on condition that it is still the one that this server wrote.
//   - The packs that HEAD leads to hold every byte that its catalog reaches.
//   - An object is deleted only if HEAD does not lead to it, no upload is about to, a grace period
//     has passed, and HEAD was still ours after the object was seen.
//   - While it is not known whether a swap of HEAD happened, nothing else is swapped or deleted.
//
// The caller runs one Flush and one Clean at a time. Lock order: Store.swapping, then Store.mu.
package packs

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sync/singleflight"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Options say where a store lives and how it is bounded.
type Options struct {
	Bucket backends.Bucket
	// Name is the bucket, in messages.
	Name string
	// Cache is nil for a bucket on the host's own disk, which is read directly.
	Cache *cache.Cache
	// Keys are the user's key, then any that it replaces.
	Keys [][]byte
	// PackBytes is the size at which a pack is full.
	PackBytes int64
	// Memory is the engine's budget, of which buffers and caches here take about a fifth.
	Memory int64
	// Local reads what the engine holds without the bucket.
	Local func(lane record.Lane, p []byte, addr journal.Addr) error
	// Fenced is called once, when another server turns out to have taken the store over.
	Fenced func(error)
	Now    func() time.Time
}

// Store is safe for concurrent use.
type Store struct {
	opts    Options
	life    context.Context // reads end with it
	current atomic.Pointer[edition]

	swapping *semaphore.Weighted
	doubt    *edition // a swap that may or may not have happened
	owned    bool

	mu        sync.Mutex
	fence     error
	uploading map[string]bool
	garbage   map[string]garbage
	cleaner   cleaner

	frames     *lru.Cache[frameKey, []byte]
	footers    footerCache
	reloads    singleflight.Group
	flights    sync.Map // by chunk name
	fetches    *semaphore.Weighted
	prefetches *semaphore.Weighted
	work       sync.WaitGroup
}

// New returns a Store that has not yet looked at its bucket. Reads fail once life has ended.
func New(life context.Context, opts Options) *Store {
	fetches := min(opts.Memory/16/chunkSize, 256)
	s := &Store{
		opts: opts, life: life, swapping: semaphore.NewWeighted(1),
		uploading: map[string]bool{}, garbage: map[string]garbage{}, cleaner: cleaner{damaged: map[string]bool{}},
		fetches: semaphore.NewWeighted(fetches / 2), prefetches: semaphore.NewWeighted(fetches),
	}
	s.frames, _ = lru.New[frameKey, []byte](int(opts.Memory / 64 / frameSize))
	s.footers.init(opts.Memory / 32)
	s.current.Store(&edition{})
	return s
}

// Close waits for read-ahead, which ends with the Store's life.
func (s *Store) Close() { s.work.Wait() }

// Rest lets go of what is cached in memory.
func (s *Store) Rest() {
	s.frames.Purge()
	s.footers.trim(0)
}

// Contents returns what the bucket holds, as far as this server knows.
func (s *Store) Contents() Contents { return s.current.Load().Contents }

// StoredBytes is the size of the packs and manifests in use.
func (s *Store) StoredBytes() (total int64) {
	for object := range s.current.Load().objects() {
		total += object.GetSize()
	}
	return total
}

// PackedBytes is what the packs in use hold, before compression.
func (s *Store) PackedBytes() (total int64) {
	for p := range s.current.Load().packs() {
		total += p.GetBytes()
	}
	return total
}

// HasKey reports whether new objects are encrypted.
func (s *Store) HasKey() bool { return s.current.Load().keys.Newest() > 0 }

// Encrypted reports whether every object in use is.
func (s *Store) Encrypted() bool {
	for object := range s.current.Load().objects() {
		if object.GetKey() == 0 {
			return false
		}
	}
	return s.HasKey()
}

// failed explains an error from the bucket.
func (s *Store) failed(err error) error {
	if err == nil {
		return nil
	}
	return errs.New(errs.ErrBucket, "%s: %w", s.opts.Name, err)
}

// get fills p from an object, which must be there, and of the size that was recorded.
func (s *Store) get(ctx context.Context, object *record.Object, offset int64, p []byte) error {
	found, err := s.opts.Bucket.Get(ctx, object.GetName(), offset, p)
	switch {
	case errors.Is(err, backends.ErrNotFound):
		return errs.New(errMissing, "%s is missing from the bucket", object.GetName())
	case err != nil:
		return s.failed(err)
	case found.Size != object.GetSize():
		return errs.New(errs.ErrDamaged, "%s in the bucket has %d bytes, and should have %d", object.GetName(), found.Size, object.GetSize())
	}
	return nil
}

var errMissing = errs.New(errs.ErrDamaged, "an object is missing")
