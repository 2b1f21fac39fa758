package engine

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// account is one tenant's way into the journal. It marks what the tenant writes as the tenant's, and
// holds it to its quota.
type account struct {
	e      *Engine
	id     journal.Account
	tenant *entry
	home   *home // nil unless it has a bucket of its own

	// Running totals of the bytes that it has added to the journal, and of those that the last commit covers.
	written, committed atomic.Int64
	unsynced           atomic.Int64
	changes            atomic.Uint64
	leasesOut          atomic.Int64

	// Guarded by Engine.mu.
	deletedDisks     int
	entriesOverLimit int // those that rollbacks have added since the tenant's entries last fitted the catalog

	mu          sync.Mutex // lets one writer recount at a time
	recounted   uint64     // changes, when one last did
	nextRecount time.Time
}

func (e *Engine) newAccount(tenant *entry) *account {
	a := &account{e: e, tenant: tenant}
	if a.id = journal.NewAccount(tenant.id(), a.settings().GetBucket() != nil); a.id.Home() != 0 {
		a.home = newHome(a)
		e.homes.Store(a.id.Home(), a.home)
	}
	return a
}

func (a *account) settings() *record.Settings { return a.tenant.info.Load().GetSettings() }

// ReadAt is part of filesys.Data.
func (a *account) ReadAt(p []byte, addr journal.Addr) error { return (*dataLog)(a.e).ReadAt(p, addr) }

// Put is part of filesys.Data.
func (a *account) Put(p []byte) (journal.Range, error) {
	return a.count(a.own(a.e.journal.Append(journal.Data, journal.Ordinary, p)))
}

func (a *account) putBulk(p []byte) (journal.Range, error) {
	return a.count(a.own(a.e.journal.AppendBulk(p)))
}

func (a *account) putNode(node []byte) (journal.Range, error) {
	return a.own(a.e.journal.Append(journal.Data, journal.Upkeep, node))
}

func (a *account) own(stored journal.Range, _ journal.Position, err error) (journal.Range, error) {
	stored.Account = a.id
	return stored, err
}

func (a *account) count(stored journal.Range, err error) (journal.Range, error) {
	if err == nil {
		a.e.backlog.add(0, int(stored.Len))
		a.wrote(int(stored.Len))
	}
	return stored, err
}

func (a *account) wrote(n int) {
	a.written.Add(int64(n))
	a.unsynced.Add(int64(n))
	a.changes.Add(1)
}

// admit lets n more bytes of a change to a disk through, once the tenant and the engine have room.
func (a *account) admit(priority journal.Priority, n int64) error {
	if err := a.e.admit(priority); err != nil {
		return err
	} else if err := a.home.awaitRoom(); err != nil {
		return err
	}
	a.e.turns.giveWay(a)
	return a.requireQuota(priority, n)
}

// sync makes the journal durable up to a place, for one of the tenant's callers.
func (a *account) sync(upTo int64) error {
	a.e.turns.noteSync(a)
	if err := a.e.journal.Sync(journal.Position{Byte: upTo}); err != nil {
		return err
	}
	return a.home.lost()
}

// used takes all that was written since the last commit to be new, and nothing to have been freed.
func (a *account) used() int64 {
	recent := a.written.Load() - a.committed.Load()
	return a.e.index.Usage(a.id) + recent
}

// requireQuota lets deletes through always, and renames and the like up to twice the quota.
func (a *account) requireQuota(priority journal.Priority, n int64) error {
	quota := a.settings().GetQuota()
	fits := func() bool { return a.used()+n <= quota || priority != journal.Ordinary && a.used()/2 <= quota }
	if quota == 0 || priority == journal.Freeing || fits() {
		return nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if !fits() {
		if err := a.recount(); err != nil {
			return err
		}
	}
	if !fits() && n <= quota {
		full := shortage{reason: "the tenant's quota is used up", tenant: a.tenant.id(), over: fits, collect: a.releaseAll}
		if err := a.e.relieve(full); isEnding(err) {
			return err
		} else if err != nil {
			a.e.opts.Log.Warn("room could not be made in a quota", "tenant", a.tenant.info.Load().GetName(), "error", err)
		}
	}
	if fits() {
		return nil
	}
	var wanted string
	if n > 0 {
		wanted = ", and this needs " + humanize.IBytes(uint64(n))
	}
	return errs.New(ErrQuota, "the tenant has used %s of its quota of %s%s; delete files or checkpoints, or have it raised",
		humanize.IBytes(uint64(a.used())), humanize.IBytes(uint64(quota)), wanted)
}

// releaseAll is recount, but does not return until all that was purged has stopped counting, even if that takes
// nodes from the bucket.
func (a *account) releaseAll() error {
	if err := a.recount(); err != nil {
		return err
	}
	e := a.e
	ctx, done, err := e.beginLongCall(context.Background())
	if err != nil {
		return err
	}
	defer done()
	progress, err := e.updateIndex(func() (index.Progress, error) { return e.index.Drain(e.trees, e.homeIsDown) })
	if err != nil {
		return err
	}
	uncounted := e.index.Applied().GetUncounted().Journal() != journal.Addr{}
	if progress.Moved || len(progress.Cold) > 0 || uncounted {
		ctx, cancel := context.WithTimeout(ctx, flushPatience)
		defer cancel()
		if err := e.cleaner.turn.Acquire(ctx, 1); err != nil {
			return err
		}
		defer e.cleaner.turn.Release(1)
		if err := e.finishCounting(ctx); err != nil {
			return err
		}
	}
	return a.home.trouble()
}

// recountPause is the multiple of a recount's time that must pass before the next, since a commit
// costs every tenant something.
const recountPause = 4

// recount commits, so that what the tenant has overwritten or deleted stops counting.
func (a *account) recount() error {
	changes := a.changes.Load()
	if changes == a.recounted {
		return nil
	}
	time.Sleep(time.Until(a.nextRecount))
	began := time.Now()
	if err := a.e.beforeClose(a.e.maintain); err != nil {
		return err
	}
	a.recounted, a.nextRecount = changes, time.Now().Add(recountPause*time.Since(began))
	return nil
}
