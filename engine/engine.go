// Package engine stores disks that checkpoint and branch in constant time.
//
// An Engine owns one data directory. Its methods manage disks and checkpoints, and each change
// that they make is durable when they return. OpenFiles and OpenBlock reach what is on a disk;
// those writes are durable after a Sync, or within about a second. OpenObjects shows the same disk as
// a bucket. Everything is safe for concurrent use.
//
// Every change is one journal record, applied to trees in memory. A commit, in the background,
// writes the changed trees and updates the index, so that recovery replays only what followed it.
// A flush copies what a commit needs to the bucket, and then the journal can let go of it.
// In a cluster, each data directory is a Replica, and the one that leads has the Engine.
//
// Lock order: room.mu or account.mu, the cleaner's turn, a home's turn, the flusher's turn,
// Engine.commitMu, Engine.cutMu, one entry.mu, Engine.mu, then any mutex of a smaller part.
package engine

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Engine is an open data directory. It is also the operator's Access to the default tenant.
type Engine struct {
	*Access

	opts    Options
	dir     *dataDir
	journal *journal.Journal
	trees   *tree.Store
	index   *index.Index
	packs   *packs.Store
	cache   *cache.Cache
	folder  backends.Bucket // the one in the data directory, if it was opened
	deposed bool            // the bucket has moved on without this data directory

	// These are set in a cluster, and term once this engine leads it.
	replica *Replica
	group   *replica.Group
	term    *replica.Term

	links    *linked.Commons
	linksRun atomic.Bool // their workers may

	packMemory  *packs.Memory
	sightings   *packs.Sightings
	homes       sync.Map // tenants' own buckets, by journal.Home
	homesAiling chan struct{}

	// mu is held for reading while a disk's change is journalled and applied, and for writing while
	// the catalog changes or a commit freezes the trees. So both see whole changes only.
	mu        sync.RWMutex
	catalog   catalog
	lastBreak *record.Break // set by the start
	lastCut   journal.Addr  // where a commit last froze the trees
	cutMu     sync.RWMutex  // held for reading to put off the next

	catalogWritten atomic.Int64 // the end of the last op that changed the catalog

	commitMu    longMutex
	partial     int       // commits since one held the whole catalog; guarded by commitMu
	committedAt time.Time // likewise

	backlog   backlog
	flusher   flusher
	cleaner   cleaner
	handOver  handOver
	room      room
	turns     turns
	streams   *semaphore.Weighted // files that are looking ahead
	staging   *semaphore.Weighted // bytes of uploads' buffers
	bulky     *semaphore.Weighted // the turn of a change with many extents
	comparing *semaphore.Weighted // the turn of a large diff or merge
	greeting  *semaphore.Weighted // leases that are being opened
	leasesOut atomic.Int64        // and those that are held
	strangers *rate.Limiter       // on logging their refusals
	unlogged  atomic.Int64
	activity  atomic.Uint64 // reads and writes so far

	closing    context.Context
	startClose context.CancelCauseFunc
	background sync.WaitGroup
	longCalls  sync.WaitGroup
	closeOnce  func() error
}

// Open opens the data directory, creating it if need be, and recovers from any crash. It fails
// with ErrBusy while another Engine has it open, and with ErrFenced if another owns the bucket.
func Open(dir string, opts Options) (*Engine, error) {
	e, err := open(dir, opts)
	if !errors.Is(err, errEncryptFirst) {
		return e, err
	} else if err := encryptFolder(dir, opts); err != nil {
		return nil, err
	}
	return open(dir, opts)
}

func open(dir string, opts Options) (*Engine, error) {
	if err := opts.fillDefaults(); err != nil {
		return nil, err
	}
	data, err := openDataDir(dir, &opts)
	if err != nil {
		return nil, err
	}
	opts.fitTo(data)
	e := newEngine(opts, data)
	if err := e.attach(); err != nil {
		e.startClose(ErrClosed)
		return nil, errors.Join(err, e.release())
	}
	e.startBackground()
	return e, nil
}

func newEngine(opts Options, data *dataDir) *Engine {
	e := &Engine{opts: opts, dir: data, commitMu: make(longMutex, 1), streams: semaphore.NewWeighted(maxStreams)}
	e.staging, e.bulky = semaphore.NewWeighted(opts.Memory/16), semaphore.NewWeighted(1)
	e.comparing, e.strangers = semaphore.NewWeighted(1), rate.NewLimiter(strangerRate, strangerBurst)
	e.greeting = semaphore.NewWeighted(maxGreetings)
	e.packMemory, e.sightings, e.homesAiling = packs.NewMemory(opts.Memory), &packs.Sightings{}, make(chan struct{}, 1)
	e.backlog.init()
	e.flusher.init()
	e.cleaner.init()
	e.closing, e.startClose = context.WithCancelCause(context.Background())
	e.Access = &Access{e: e, tenant: defaultTenantID, tenantName: DefaultTenant, ended: e.closing}
	e.catalog.init(e)
	e.closeOnce = sync.OnceValue(e.shutDown)
	return e
}

func (e *Engine) startBackground() {
	if !e.opts.manual {
		e.background.Go(e.syncInBackground)
		e.background.Go(e.commitInBackground)
	}
	if !e.opts.manual && e.opts.ReadOnly {
		e.background.Go(e.followWithdrawals)
	}
	if !e.opts.manual && !e.opts.ReadOnly {
		wake(e.flusher.wanted) // That stores a spare HEAD for the new owner, and in a cluster claims the bucket first.
		e.background.Go(e.flushInBackground)
		e.background.Go(e.cleanInBackground)
		e.background.Go(e.catchUpInBackground)
		e.startHousekeeping()
		e.startLinks()
	}
	if !e.opts.manual && !e.opts.ReadOnly && !e.inFolder() {
		e.startAnswering()
	}
	e.undoTriesOfLastRun()
}

// Close makes every write durable, spends up to 10 seconds on write-back and 20 on a last flush, and releases the data
// directory. If that leaves a change which is only there, it fails with ErrBucket. Open handles fail with ErrClosed from then on.
func (e *Engine) Close() error { return e.closeOnce() }

func (e *Engine) beginClose(reason error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.startClose(reason)
}

func (e *Engine) shutDown() error {
	pending := e.lastWriteBack()
	e.beginClose(ErrClosed)
	e.background.Wait()
	e.longCalls.Wait()
	e.closeLinks()
	_ = e.streams.Acquire(context.Background(), maxStreams) // it cannot fail
	e.packMemory.Close()

	if e.replica != nil { // the next leader does the rest, and writers are waiting for it
		return e.release()
	}
	e.endOpenSessions()
	e.journal.RefuseOps(ErrClosed)
	if err := e.commit(); err != nil {
		e.opts.Log.Warn("the last commit failed, so the next start replays the journal", "error", err)
	}
	return errors.Join(pending, e.lastFlush(), e.release())
}

// release closes whatever is open.
func (e *Engine) release() (err error) {
	if e.handOver.stopAnswering != nil {
		e.handOver.stopAnswering()
	}
	if e.journal != nil {
		err = e.journal.Close()
	}
	if errors.Is(err, ErrFenced) && e.handOver.released.Load() { // Its successor has every write.
		err = nil
	}
	if e.index != nil {
		if err := e.index.Close(); err != nil {
			e.opts.Log.Warn("the index did not close cleanly; it holds the only copy of nothing", "error", err)
		}
	}
	if e.folder != nil {
		err = errors.Join(err, e.folder.Close())
	}
	for _, h := range e.allHomes() {
		h.replaceConnection(nil)
	}
	if e.cache != nil {
		e.cache.Close()
	}
	return errors.Join(err, e.dir.lock.Close())
}

// usable refuses work once the engine is closing or the caller has given up.
func (e *Engine) usable(ctx context.Context) error {
	return cmp.Or(causeOf(e.closing), ctx.Err())
}

// beginLongCall returns a context that also ends when the engine closes, which then waits for done.
func (e *Engine) beginLongCall(ctx context.Context) (_ context.Context, done func(), err error) {
	e.mu.RLock()
	defer e.mu.RUnlock()
	if err := e.usable(ctx); err != nil {
		return nil, nil, err
	}
	e.longCalls.Add(1)
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(e.closing, cancel)
	return ctx, func() {
		stop()
		cancel()
		e.longCalls.Done()
	}, nil
}

// beforeClose runs a caller's share of upkeep, unless the engine is closing, which otherwise waits for it.
func (e *Engine) beforeClose(work func() error) error {
	_, done, err := e.beginLongCall(context.Background())
	if err != nil {
		return err
	}
	defer done()
	return work()
}

// longMutex is held across waits for other nodes. A simulation's clock would stand still for a sync.Mutex.
type longMutex chan struct{}

func (m longMutex) Lock()   { m <- struct{}{} }
func (m longMutex) Unlock() { <-m }

var errReadOnlyEngine = errs.New(ErrReadOnly, "this server was started read-only")
