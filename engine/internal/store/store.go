// Package store turns addresses into bytes, and keeps those bytes safe. It owns a data directory, its journal and its
// index, the server's bucket and tenants' own buckets. It knows nothing of disks or files: the layer above appends data
// and ops, and is asked for its changed trees through the Catalog interface.
//
// A change is durable once the journal has been synced. A commit, in the background, writes the changed trees and
// updates the index, so that recovery replays only the ops after it. A flush copies what a commit needs to the bucket,
// and then the journal can let go of it. Cleaning deletes from the bucket what no commit needs any more.
//
// What must hold:
//   - A Store writes to its bucket only if its journal holds the commit that the bucket has, and it has claimed HEAD.
//   - Nothing waits for a bucket while it holds the commit lock, or any lock of the Catalog that all disks share.
//   - What a commit finds dead stays dead.
//
// Package lockorder has the order of the store's locks: space.mu, cleaner.running, a TenantBucket's flushLock,
// flusher.running, Store.commitMu, and then whatever the Catalog locks. A flush also tries a TenantBucket's flushLock,
// on another goroutine, but never waits for it.
package store

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Store is an open data directory with its bucket. In a cluster it lasts for at most one term as leader. It is safe for
// concurrent use once Start has returned.
type Store struct {
	opts    Options
	life    *lifetime.Lifetime
	catalog Catalog
	dir     *dataDir
	journal *journal.Journal
	index   *index.Index
	trees   *tree.Store
	readers [Streaming + 1]Reader
	started bool // Start has succeeded
	deposed bool // the bucket has moved on without this data directory, which is open read-only
	// lostSegments are the starts of the resident packs' segments that this start did not find.
	lostSegments []int64
	// mayBeCopy is set if this start cannot tell the bucket from a copy whose original is still in use.
	mayBeCopy bool
	// unclaimed is why writes are refused until the bucket has been claimed, if they are.
	unclaimed atomic.Pointer[error]
	askerID   uint64 // in the questions that this Store puts to the bucket's last owner
	// runs wrote the data that this Store serves. They do not change once it has started.
	runs lineage.Lineage
	// privateID stands for a run in the scopes of epochs that none of runs identifies.
	privateID uint64

	packs      *packs.Store
	packMemory *packs.Memory
	cache      *cache.Cache
	hot        hotRanges
	folder     backends.Bucket // the bucket in the data directory, if it was opened

	accounts           sync.Map // each tenant's *Account, by its journal.Account
	tenantBucketFailed chan struct{}

	// These are set in a cluster, and term once this node has been elected.
	member  *Member
	cluster *replica.Cluster
	group   *replica.Group
	term    *replica.Term

	commitMu       lockorder.LongMutex[lockorder.Commit]
	partialCommits int       // commits since one held the whole catalog; guarded by commitMu
	committedAt    time.Time // the last commit has every write before this; guarded by commitMu

	backlog  backlog
	syncs    syncMeter
	pacer    *pacer
	fairness fairness
	space    space
	writers  writers
	waiting  waitingPins
	thinner  thinner
	shares   shares
	flusher  flusher
	cleaner  cleaner
	handOver handOver
	stamper  stamper
	activity atomic.Uint64 // counts uses, so that the store can tell when it is idle

	closeOnce func() error
}

// ErrReadOnlyServer is the error for any change to a store that was opened read-only.
var ErrReadOnlyServer = errs.New(errs.ErrReadOnly, "this server was started read-only")

// Open locks a data directory, which it creates if need be. Start comes next, and Close in any case.
func Open(dir string, opts Options) (*Store, error) {
	data, err := openDataDir(dir, &opts)
	if err != nil {
		return nil, err
	}
	opts.fitTo(data)
	return newStore(opts, data), nil
}

func newStore(opts Options, data *dataDir) *Store {
	if opts.Bucket != nil {
		opts.Bucket = packs.WithReserve(opts.Bucket)
	}
	s := &Store{
		opts: opts, dir: data, life: lifetime.New(), commitMu: lockorder.NewLongMutex[lockorder.Commit](),
		packMemory:         packs.NewMemory(opts.Memory),
		tenantBucketFailed: make(chan struct{}, 1), askerID: lineage.NewID(), privateID: lineage.NewID(),
	}
	s.trees = tree.NewStore(nodeReader{s}, opts.nodeCacheBytes())
	for mode := range s.readers {
		s.readers[mode] = Reader{s, ReadMode(mode)}
	}
	s.backlog.init()
	s.syncs.init()
	s.pacer = newPacer(s.wantsPacing)
	s.flusher.init()
	s.cleaner.init()
	s.closeOnce = sync.OnceValue(s.close)
	return s
}

// Start recovers the store, and has the catalog load it. On a single server it first makes sure of the bucket, and
// fails with ErrFenced if another server owns that. In a cluster it follows StandBy.
func (s *Store) Start(catalog Catalog) error {
	s.catalog = catalog
	start := s.attach
	if s.member != nil {
		start = s.lead
	}
	if err := start(); err != nil {
		return err
	}
	if s.member == nil {
		if s.dir.needsEncryption() && !s.opts.ReadOnly {
			return ErrEncryptFirst
		}
		s.stampIfChanged()
	}
	s.started, s.shares.began = true, s.journal.Position()
	return nil
}

// Lifetime ends when the store closes, or when its node stops leading. The layer above runs its own work under it.
func (s *Store) Lifetime() *lifetime.Lifetime { return s.life }

// Trees holds the nodes of every tree.
func (s *Store) Trees() *tree.Store { return s.trees }

// Cache is the host's cache of what buckets hold. It is there from when the catalog is asked to load.
func (s *Store) Cache() *cache.Cache { return s.cache }

// InCluster reports whether a sync waits for a majority of replicas.
func (s *Store) InCluster() bool { return s.member != nil }

// Format returns the version of the storage format that may be written. It never falls. A cluster goes on writing the
// old one until every member can read the new.
func (s *Store) Format() uint32 {
	if s.group != nil {
		return s.group.Settings().StoreFormat()
	}
	return s.opts.NewestFormat
}

// Close waits for all work under the store's lifetime, and releases the data directory. A single server first commits
// and flushes. If that leaves a change which the bucket lacks, it fails with ErrBucket.
func (s *Store) Close() error { return s.closeOnce() }

func (s *Store) close() error {
	s.life.End(errs.ErrClosed)
	s.life.Wait()
	s.packMemory.Close()
	if !s.started || s.InCluster() { // In a cluster the next leader does the rest, and writers are waiting for it.
		return s.closeFiles()
	}
	s.journal.RefuseOps(errs.ErrClosed)
	if err := s.Commit(); err != nil {
		s.opts.Log.Warn("the last commit failed, so the next start replays the journal", "error", err)
	}
	err := s.lastFlush()
	s.dir.stamp(&s.opts)
	return errors.Join(err, s.closeFiles())
}

// closeFiles closes whatever is open.
func (s *Store) closeFiles() (err error) {
	if s.handOver.stopAnswering != nil {
		s.handOver.stopAnswering()
	}
	if s.journal != nil {
		err = s.journal.Close()
	}
	if errors.Is(err, errs.ErrFenced) && s.handOver.released.Load() { // Its successor has every write.
		err = nil
	}
	if s.index != nil {
		if err := s.index.Close(); err != nil {
			s.opts.Log.Warn("the index did not close cleanly; no data is lost, since it can be rebuilt", "error", err)
		}
	}
	if s.folder != nil {
		err = errors.Join(err, s.folder.Close())
	}
	for _, b := range s.tenantBuckets() {
		b.replaceConnection(nil)
	}
	if s.cache != nil {
		s.closeCache()
	}
	return errors.Join(err, s.dir.lock.Close())
}

// IsEnding reports whether an error only says that the store has been closed or fenced, or has lost the lead. That is
// logged where it is first found, so other code need not log it.
func IsEnding(err error) bool {
	return errors.Is(err, errs.ErrClosed) || errors.Is(err, errs.ErrFenced) || errors.Is(err, errs.ErrUnavailable)
}
