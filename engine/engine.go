// Package engine stores disks that checkpoint and branch in constant time.
//
// An Engine owns one data directory. Its methods manage disks and checkpoints, and each change
// that they make is durable when they return. OpenFiles and OpenBlock reach what is on a disk;
// those writes are durable after a Sync, or within about a second. Everything is safe for
// concurrent use.
//
// Every change is one journal record, applied to trees in memory. A commit, in the background,
// writes the changed trees and updates the index, so that recovery replays only what followed it.
//
// Lock order: Engine.commitMu, one entry.mu, Engine.mu, then any mutex of a smaller part.
package engine

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// Options adjust an Engine. The zero value is ready to use.
type Options struct {
	// Memory is the budget that caches and buffers are sized from. The default is DefaultMemory.
	Memory int64
	// Log receives what goes wrong in the background. The default discards it.
	Log *slog.Logger
	// Salvage lets Open go on when a synced change is damaged and cannot be replayed. That change
	// and all later ones are dropped.
	Salvage bool
	// OnIdle is called when the engine has been idle for a while and has let go of its caches.
	OnIdle func()

	// Tests replace these.
	fs          vfs.FS
	now         func() time.Time
	random      io.Reader
	segmentSize int64
	manual      bool // no background work
}

// Bounds on Options.Memory.
const (
	DefaultMemory = 1 << 30
	MinMemory     = 128 << 20
)

// Engine is an open data directory.
type Engine struct {
	opts    Options
	dir     *dataDir
	journal *journal.Journal
	trees   *tree.Store
	index   *index.Index

	// mu is held for reading while a disk's change is journalled and applied, and for writing while
	// the catalog changes or a commit freezes the trees. So both see whole changes only.
	mu      sync.RWMutex
	catalog catalog

	commitMu sync.Mutex
	partial  int // commits since one held the whole catalog; guarded by commitMu
	backlog  backlog
	activity atomic.Uint64 // reads and writes so far

	closing    context.Context
	startClose context.CancelCauseFunc
	background sync.WaitGroup
	checks     sync.RWMutex // held for reading by each running Check
	closeOnce  func() error
}

// Open opens the data directory, creating it if need be, and recovers from any crash. It fails
// with ErrBusy while another Engine has it open.
func Open(dir string, opts Options) (*Engine, error) {
	if err := opts.fillDefaults(); err != nil {
		return nil, err
	}
	data, err := openDataDir(dir, &opts)
	if err != nil {
		return nil, err
	}
	e := &Engine{opts: opts, dir: data, catalog: newCatalog()}
	e.closing, e.startClose = context.WithCancelCause(context.Background())
	e.closeOnce = sync.OnceValue(e.shutDown)
	if err := e.recover(); err != nil {
		return nil, errors.Join(err, e.release())
	}
	if !opts.manual {
		e.background.Go(e.syncInBackground)
		e.background.Go(e.commitInBackground)
	}
	return e, nil
}

func (o *Options) fillDefaults() error {
	o.Memory = cmp.Or(o.Memory, DefaultMemory)
	if o.Memory < MinMemory {
		return errs.New(ErrInvalid, "the memory budget must be at least %d MiB", MinMemory>>20)
	}
	o.Log = cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	o.fs = cmp.Or(o.fs, vfs.Default)
	o.random = cmp.Or(o.random, rand.Reader)
	o.segmentSize = cmp.Or(o.segmentSize, 64<<20)
	if o.now == nil {
		o.now = time.Now
	}
	return nil
}

// Shares of the memory budget. Together they are under half, and the garbage collector has the rest.
func (o *Options) nodeCacheBytes() int64  { return o.Memory / 6 }
func (o *Options) indexCacheBytes() int64 { return min(o.Memory/64, 16<<20) }
func (o *Options) dirtyBytes() int64      { return min(o.Memory/20, 64<<20) }
func (o *Options) maxEntries() int        { return int(o.Memory / (4 << 10)) }

// Close makes every write durable and releases the data directory. Open handles fail with
// ErrClosed from then on.
func (e *Engine) Close() error { return e.closeOnce() }

func (e *Engine) shutDown() error {
	e.mu.Lock()
	e.startClose(ErrClosed)
	e.mu.Unlock()
	e.background.Wait()
	e.checks.Lock()
	defer e.checks.Unlock()

	if err := e.commit(); err != nil {
		e.opts.Log.Warn("the last commit failed, so the next start replays the journal", "error", err)
	}
	return e.release()
}

// release closes whatever is open.
func (e *Engine) release() (err error) {
	if e.journal != nil {
		err = e.journal.Close()
	}
	if e.index != nil {
		if err := e.index.Close(); err != nil {
			e.opts.Log.Warn("the index did not close cleanly; it holds the only copy of nothing", "error", err)
		}
	}
	return errors.Join(err, e.dir.lock.Close())
}

// usable refuses work once the engine is closing or the caller has given up.
func (e *Engine) usable(ctx context.Context) error {
	return cmp.Or(causeOf(e.closing), ctx.Err())
}
