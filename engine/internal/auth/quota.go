package auth

import (
	"time"

	"github.com/dustin/go-humanize"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Reclaimer makes room in a tenant's quota.
type Reclaimer interface {
	// Reclaim purges the tenant's deleted disks and unneeded checkpoints, oldest first, until enough reports true. It
	// calls collect to make the purged bytes stop counting, and tells purged the names of what has gone.
	Reclaim(tenant uint64, enough func() bool, collect func() error, purged func([]vfs.Ref)) error
	// KeptBytes returns a lower bound on what the tenant would use after every purge.
	KeptBytes(*Tenant) int64
}

// quotaState is what a tenant remembers from the times when it was over its quota.
type quotaState struct {
	mu          lockorder.Mutex[lockorder.Quota] // lets one writer recount at a time
	recounted   uint64                           // the value of Account.Changes at the last recount
	nextRecount time.Time
	purges      recentPurges
}

// quotaInForce is zero for none. It is doubled during a move, whose snapshots keep what the tenant has overwritten.
func (t *Tenant) quotaInForce() int64 {
	quota := t.Settings().GetQuota()
	if t.Move().GetStage() == record.Move_STAGE_SENDING {
		return max(quota, 2*quota)
	}
	return quota
}

// RequireQuota returns an error unless the quota has room for a change that adds n bytes. Deletes always have room, and
// changes of metadata have room up to twice the quota. The caller holds no lock.
func (t *Tenant) RequireQuota(priority journal.Priority, n int64) error {
	quota := t.quotaInForce()
	fits := func() bool { return t.Used()+n <= quota || priority != journal.UserData && t.Used()/2 <= quota }
	if quota == 0 || priority == journal.Freeing || fits() {
		return nil
	}
	t.quota.mu.Lock()
	defer t.quota.mu.Unlock()
	if !fits() {
		if err := t.recount(); err != nil {
			return err
		}
	}
	if !fits() && n <= quota {
		err := t.registry.Reclaimer.Reclaim(t.ID(), fits, t.releaseDeleted, t.quota.purges.add)
		if store.IsEnding(err) {
			return err
		}
		if err != nil {
			t.registry.Log.Warn("room could not be made in a quota", "tenant", t.Name(), "error", err)
		}
	}
	if fits() {
		return nil
	}
	var wanted string
	if n > 0 {
		wanted = ", and this needs " + humanize.IBytes(uint64(n))
	}
	return errs.New(errs.ErrQuota,
		"the tenant has used %s of its quota of %s%s; delete files or checkpoints, or have it raised%s",
		humanize.IBytes(uint64(t.Used())), humanize.IBytes(uint64(quota)), wanted, t.purgeNotice())
}

// Room is the account's Room, within the quota.
func (t *Tenant) Room() int64 {
	room := t.Account.Room()
	if quota := t.quotaInForce(); quota > 0 {
		return max(0, min(room, quota-t.Used()))
	}
	return room
}

// RequireCouldFit refuses n more bytes if they would exceed the quota even after every purge. It purges nothing, so it
// comes before a request whose size is known. The caller holds no lock.
func (t *Tenant) RequireCouldFit(n int64) error {
	quota := t.quotaInForce()
	if quota == 0 || n <= 0 || n <= quota-t.Used() {
		return nil
	}
	if n > quota {
		return errs.New(errs.ErrQuota, "the tenant has used %s of its quota of %s, and this needs at least %s, "+
			"which is more than the whole quota; have it raised",
			humanize.IBytes(uint64(t.Used())), humanize.IBytes(uint64(quota)), humanize.IBytes(uint64(n)))
	}
	t.quota.mu.Lock()
	defer t.quota.mu.Unlock()
	if err := t.recount(); err != nil || n <= quota-t.Used() {
		return err
	}
	kept := t.registry.Reclaimer.KeptBytes(t)
	if n <= quota-kept {
		return nil
	}
	return errs.New(errs.ErrQuota,
		"this needs at least %s, but the tenant's disks and checkpoints hold %s of its quota of %s; "+
			"delete files or checkpoints, or have the quota raised",
		humanize.IBytes(uint64(n)), humanize.IBytes(uint64(kept)), humanize.IBytes(uint64(quota)))
}

// releaseDeleted is recount, but does not return until all that was purged has stopped counting, even if that takes
// nodes from the bucket.
func (t *Tenant) releaseDeleted() error {
	if err := t.recount(); err != nil {
		return err
	}
	return t.ReleaseDeleted()
}

// recountPause is the multiple of a recount's duration that must pass before the next recount, since a commit slows
// every tenant.
const recountPause = 4

// recount commits, so that what the tenant has overwritten or deleted stops counting.
func (t *Tenant) recount() error {
	changes := t.Changes()
	if changes == t.quota.recounted {
		return nil
	}
	time.Sleep(time.Until(t.quota.nextRecount))
	began, s := time.Now(), t.registry.Store
	if err := s.Lifetime().Run(s.Maintain); err != nil {
		return err
	}
	t.quota.recounted, t.quota.nextRecount = changes, time.Now().Add(recountPause*time.Since(began))
	return nil
}
