// Package engine stores disks that checkpoint and branch in constant time.
//
// An Engine owns one data directory. Its methods manage disks and checkpoints, and each change
// that they make is durable when they return. OpenFiles and OpenBlock reach what is on a disk;
// those writes are durable after a Sync, or within about a second. OpenObjects shows the same disk as
// a bucket. Everything is safe for concurrent use.
//
// Every change is one op in the journal, applied to trees in memory. Package store makes ops durable, commits the trees,
// and flushes them to the bucket. In a cluster, each data directory is a Replica, and the one that leads has the Engine.
//
// Lock order: account.mu, any lock of the store, Engine.freezeMu, one entry.turn, that entry's mu, Engine.mu, and then
// any mutex of a smaller part.
package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/engine/internal/cluster"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/objects"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// Engine is an open data directory. It is also the operator's Access to the default tenant.
type Engine struct {
	*Access

	opts       Options
	store      *store.Store
	trees      *tree.Store
	life       *lifetime.Lifetime  // ends when the engine closes, or stops leading its cluster
	leadership *cluster.Leadership // nil on a single server

	links              *linked.Shared
	linkWorkersEnabled atomic.Bool

	// mu is held for reading while a disk's change is journalled and applied, and for writing while
	// the catalog changes or a commit freezes the trees. So both see whole changes only.
	mu        sync.RWMutex
	catalog   catalog
	lastBreak *record.Break // the last start that may have lost synced changes; set during recovery
	frozenAt  journal.Addr  // where a commit last froze the trees
	freezeMu  sync.RWMutex  // held for reading to put off the next freeze

	catalogWritten atomic.Int64 // the end of the last op that changed the catalog

	readAheads       *semaphore.Weighted // limits how many files read ahead at once
	objects          *objects.Service
	largeComparisons *semaphore.Weighted // admits one large diff, large merge or copy of an image's files at a time
	leaseOpenings    *semaphore.Weighted // limits how many leases are being opened at once
	heldLeases       atomic.Int64        // counts the leases that clients hold, in all tenants
	refusalLog       *rate.Limiter       // limits logging of failed authentication
	unloggedRefusals atomic.Int64        // counts the refusals left out of the log since the last one in it

	closeOnce func() error
}

// Open opens the data directory, creating it if need be, and recovers from any crash. It fails
// with ErrBusy while another Engine has it open, and with ErrFenced if another owns the bucket.
func Open(dir string, opts Options) (*Engine, error) {
	if err := opts.fillDefaults(); err != nil {
		return nil, err
	}
	return open(dir, opts, opts.forStore())
}

func open(dir string, opts Options, storeOpts store.Options) (*Engine, error) {
	e, err := openOnce(dir, opts, storeOpts)
	if !errors.Is(err, store.ErrEncryptFirst) {
		return e, err
	}
	if err := encryptFolder(dir, opts, storeOpts); err != nil {
		return nil, err
	}
	return openOnce(dir, opts, storeOpts)
}

func openOnce(dir string, opts Options, storeOpts store.Options) (*Engine, error) {
	s, err := store.Open(dir, storeOpts)
	if err != nil {
		return nil, err
	}
	e, err := start(s, opts, nil)
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return e, nil
}

// encryptFolder rewrites the folder in the data directory under the key, before its content moves to a bucket.
func encryptFolder(dir string, opts Options, storeOpts store.Options) error {
	storeOpts.Bucket, storeOpts.Grace, storeOpts.TakeOver = nil, 0, false
	e, err := openOnce(dir, opts, storeOpts)
	if err != nil {
		return err
	}
	_, err = e.GC(context.Background(), GCOptions{})
	return errors.Join(err, e.Close())
}

// start builds an engine on a store that has not started. If that fails, the caller closes the store.
func start(s *store.Store, opts Options, leadership *cluster.Leadership) (*Engine, error) {
	e := newEngine(s, opts, leadership)
	if err := s.Start((*storeCatalog)(e)); err != nil {
		e.endWork()
		return nil, err
	}
	e.startBackground()
	return e, nil
}

func newEngine(s *store.Store, opts Options, leadership *cluster.Leadership) *Engine {
	e := &Engine{opts: opts, store: s, trees: s.Trees(), life: s.Lifetime(), leadership: leadership}
	e.readAheads = semaphore.NewWeighted(maxReadAheads)
	e.objects = objects.NewService(opts.Memory / 16)
	e.largeComparisons, e.refusalLog = semaphore.NewWeighted(1), rate.NewLimiter(refusalLogRate, refusalLogBurst)
	e.leaseOpenings = semaphore.NewWeighted(maxLeaseOpenings)
	e.Access = &Access{e: e, tenant: defaultTenantID, tenantName: DefaultTenant, ended: e.life}
	e.catalog.init(e)
	e.closeOnce = sync.OnceValue(e.close)
	return e
}

func (e *Engine) startBackground() {
	switch {
	case e.opts.manual:
	case e.opts.ReadOnly:
		e.life.Go(e.followWithdrawals)
	default:
		e.startHousekeeping()
		e.startLinks()
	}
	e.undoTriesOfLastRun()
}

// Close makes every write durable, spends up to 10 seconds on write-back and 20 on a last flush, and releases the data
// directory. If that leaves a change which is only there, it fails with ErrBucket. Open handles fail with ErrClosed from
// then on.
func (e *Engine) Close() error { return e.closeOnce() }

func (e *Engine) close() error {
	writeBackErr := e.lastWriteBack()
	e.endWork()
	if !e.store.InCluster() { // In a cluster, the next leader records how they ended.
		e.endOpenSessions()
	}
	return errors.Join(writeBackErr, e.store.Close())
}

// endWork returns once nothing can change the catalog or a tree any more.
func (e *Engine) endWork() {
	e.mu.Lock() // An edit that has found the engine open finishes first.
	e.life.End(ErrClosed)
	e.mu.Unlock()
	e.life.Wait()
	e.closeLinks()
	_ = e.readAheads.Acquire(context.Background(), maxReadAheads) // It cannot fail.
}
