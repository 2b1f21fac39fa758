// Package packs keeps a store in a bucket: it uploads what is live, reads it back through a cache,
// and cleans away what has died. Only this package knows where an address lives in the bucket.
//
// What must hold:
//   - Packs are stored first, then the manifest that lists them, then HEAD. Of these only HEAD is ever
//     replaced, and only on condition that it is still the one that this server wrote.
//   - The packs that HEAD leads to hold every byte that its catalog reaches. A resident pack holds its bytes in a
//     segment of the journal, which stays until HEAD no longer leads to the pack. The exception is a tenant's bytes
//     that are Waiting, and then the buckets hold every byte of that tenant's earlier states.
//   - An object is deleted only if HEAD does not lead to it, no upload is about to, a grace period
//     has passed or the bucket is full, and HEAD was still ours after the object was seen.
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

	"golang.org/x/sync/semaphore"
	"golang.org/x/sync/singleflight"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/fetch"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Options say where a store lives and how it is bounded.
type Options struct {
	Bucket backends.Bucket
	// Name is the bucket, in messages.
	Name string
	// Cache is nil for a bucket on the host's own disk, which is read directly.
	Cache *cache.Cache
	// Mirror is nil for a bucket that a start does not wait for, or that cannot be down.
	Mirror Mirror
	// ReadOnly leaves the Mirror as it is.
	ReadOnly bool
	// Keys are the user's key, then any that it replaces.
	Keys [][]byte
	// PackBytes is the size at which a pack is full.
	PackBytes int64
	// Fetches is how many reads may wait for the bucket at once, with a megabyte each.
	Fetches int64
	// Tenant is set for a tenant's own bucket.
	Tenant journal.Home
	// Local reads what the engine holds without this bucket.
	Local func(lane record.Lane, p []byte, addr journal.Addr) error
	// Segments is the journal beside the bucket. It is nil for a tenant's own bucket.
	Segments Segments
	// LacksJournalBefore, if set, returns the place before which the journal beside the bucket has nothing. A commit
	// that ends by then is loaded with its waiting tenants rewound.
	LacksJournalBefore func() int64
	// Format returns the format to write. It never falls.
	Format func() uint32
	// Origin, if set, returns the origin of the HEAD that is to replace another.
	Origin func(last Head) uint64
	// Fenced is called once, when another server turns out to have taken the store over.
	Fenced func(error)
	Now    func() time.Time
}

// Store is safe for concurrent use.
type Store struct {
	opts    Options
	reserve *reserve        // nil unless the bucket is from WithReserve
	life    context.Context // reads fail once it has ended
	current atomic.Pointer[bucketState]
	sums    atomic.Pointer[sums]

	swapping     *semaphore.Weighted
	unresolved   *bucketState // the result of a swap whose outcome is unknown
	sequence     uint64       // the highest that this Store has given to a HEAD, whether or not its swap happened
	kept         *Claim       // a claim that the next swap is to record
	owned        atomic.Bool
	pendingClaim atomic.Pointer[func(context.Context) error]
	claimMade    bool // the pending claim has succeeded

	spareFormat atomic.Uint32 // the format of this owner's last spare HEAD; zero if it has stored none

	mu        sync.Mutex
	fence     error
	uploading map[string]bool
	garbage   map[string]garbage
	held      map[journal.Home]int
	cleaner   cleaner
	purger    purger

	memory  *Memory
	reloads singleflight.Group
	fetcher *fetch.Fetcher
}

// New returns a Store that has not yet looked at its bucket. Reads fail once life has ended.
func New(life context.Context, memory *Memory, opts Options) *Store {
	s := &Store{
		opts: opts, life: life, memory: memory, swapping: semaphore.NewWeighted(1),
		uploading: map[string]bool{}, garbage: map[string]garbage{}, held: map[journal.Home]int{},
		cleaner: cleaner{damaged: map[string]bool{}, cleanedHomes: map[journal.Home]journal.Position{}},
	}
	s.reserve, _ = opts.Bucket.(*reserve)
	s.fetcher = fetch.New(life, fetch.Options{
		Cache: opts.Cache, Go: memory.start, Reads: semaphore.NewWeighted(opts.Fetches),
	})
	s.current.Store(&bucketState{})
	return s
}

// Contents returns what the bucket holds, as far as this server knows.
func (s *Store) Contents() Contents { return s.current.Load().Contents }

// PackedBytesOf is PackedBytes for one home.
func (s *Store) PackedBytesOf(home journal.Home) (total int64) {
	for _, lane := range record.Lanes {
		for _, p := range s.current.Load().tables[record.Partition{Home: home, Lane: lane}] {
			total += p.GetBytes()
		}
	}
	return total
}

// HasKey reports whether new objects are encrypted.
func (s *Store) HasKey() bool { return s.current.Load().keys.Newest() > 0 }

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
		return errs.New(errs.ErrDamaged, "%s in the bucket has %d bytes, and should have %d", object.GetName(),
			found.Size, object.GetSize())
	}
	return nil
}

var errMissing = errs.New(errs.ErrDamaged, "an object is missing")
