package engine

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// account holds one tenant to its limits.
type account struct {
	*store.Account
	e      *Engine
	tenant *entry

	heldLeases atomic.Int64 // counts the leases that the tenant's clients hold

	// Guarded by Engine.mu.
	deletedDisks     int
	entriesOverLimit int // those that rollbacks have added since the tenant's entries last fitted the catalog

	mu          sync.Mutex // lets one writer recount at a time
	recounted   uint64     // the tenant's changes, when one last did
	nextRecount time.Time
	purges      recentPurges
}

func (e *Engine) newAccount(tenant *entry) *account {
	return &account{Account: e.store.NewAccount(tenant.info.Load), e: e, tenant: tenant}
}

// admit lets n more bytes of a change to a disk through, once the tenant and the store have room.
func (a *account) admit(priority journal.Priority, n int64) error {
	if err := a.Admit(priority); err != nil {
		return err
	}
	return a.requireQuota(priority, n)
}

// sync makes the journal durable up to a place, for one of the tenant's callers. It fails if the tenant's own bucket has
// been taken over, since the writes would never reach that.
func (a *account) sync(upTo int64) error {
	if err := a.Sync(upTo); err != nil {
		return err
	}
	return a.Bucket.TakenOver()
}

// requireQuota lets deletes through always, and renames and the like up to twice the quota.
func (a *account) requireQuota(priority journal.Priority, n int64) error {
	quota := a.Settings().GetQuota()
	fits := func() bool { return a.Used()+n <= quota || priority != journal.UserData && a.Used()/2 <= quota }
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
		full := shortage{
			reason: "the tenant's quota is used up", tenant: a.tenant.id(),
			over: fits, collect: a.releaseAll, purged: a.notePurges,
		}
		if err := a.e.relieve(full); store.IsEnding(err) {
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
	return errs.New(ErrQuota,
		"the tenant has used %s of its quota of %s%s; delete files or checkpoints, or have it raised%s",
		humanize.IBytes(uint64(a.Used())), humanize.IBytes(uint64(quota)), wanted, a.purgeNotice())
}

// releaseAll is recount, but does not return until all that was purged has stopped counting, even if that takes
// nodes from the bucket.
func (a *account) releaseAll() error {
	if err := a.recount(); err != nil {
		return err
	}
	return a.ReleaseDeleted()
}

// recountPause is the multiple of a recount's time that must pass before the next, since a commit
// costs every tenant something.
const recountPause = 4

// recount commits, so that what the tenant has overwritten or deleted stops counting.
func (a *account) recount() error {
	changes := a.Changes()
	if changes == a.recounted {
		return nil
	}
	time.Sleep(time.Until(a.nextRecount))
	began := time.Now()
	if err := a.e.life.Run(a.e.store.Maintain); err != nil {
		return err
	}
	a.recounted, a.nextRecount = changes, time.Now().Add(recountPause*time.Since(began))
	return nil
}
