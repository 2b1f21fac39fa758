package standing

import (
	"context"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

const (
	// maxRunningInTenant is how many of one tenant's copies are pushed at once.
	maxRunningInTenant = 8
	// maxStarting spreads out the pushes that fall due together, as they do after a start. A push gives up its slot
	// after slotTime, so that slow receivers cannot hold up other tenants.
	maxStarting, slotTime = 8, 5 * time.Second
	// The delay after a failure doubles from the first of these to the second, but is never longer than the interval.
	firstRetry, longestRetry = time.Second, 5 * time.Minute
)

// job repeats the push of one standing copy.
type job struct {
	table    *Table
	tenant   *tenantJobs
	disk     *catalog.Entry
	settings *record.StandingCopy // with no copied_unix_nano
	ctx      context.Context
	stop     context.CancelFunc

	// The table's mutex guards these.
	copied     time.Time
	checkpoint uint64 // the last one that this job has pushed, or zero
	fault      error
}

// newJob starts a job, if the table has started. It needs the table's mutex.
func (t *Table) newJob(tenant *tenantJobs, disk *catalog.Entry, stored *record.StandingCopy) *job {
	j := &job{
		table: t, tenant: tenant, disk: disk,
		settings: settingsOf(stored), copied: record.Time(stored.GetCopiedUnixNano()),
	}
	j.ctx, j.stop = context.WithCancel(context.Background())
	if t.started {
		go j.run()
	}
	return j
}

func settingsOf(stored *record.StandingCopy) *record.StandingCopy {
	settings := proto.CloneOf(stored)
	settings.CopiedUnixNano = 0
	return settings
}

func (j *job) isFor(stored *record.StandingCopy) bool {
	return proto.Equal(j.settings, settingsOf(stored))
}

func (j *job) interval() time.Duration {
	return max(time.Duration(j.settings.GetEveryNanos()), catalog.MinInterval)
}

func (j *job) run() {
	ctx, done, err := j.table.Store.Lifetime().BeginCall(j.ctx)
	if err != nil {
		return
	}
	defer done()
	retries := backoff.Backoff{First: firstRetry, Max: longestRetry, Jitter: true}
	for wait := j.firstWait(); backoff.Sleep(ctx, wait) == nil; {
		began := time.Now()
		if j.attempt(ctx) {
			retries.Reset()
			wait = j.interval() - time.Since(began)
		} else {
			wait = min(retries.Next(), j.interval())
		}
	}
}

// firstWait is zero unless the copy has just been made, since only a push shows what the receiver has.
func (j *job) firstWait() time.Duration {
	t := j.table
	t.Catalog.RLock() // This waits for the end of the change that made the copy.
	defer t.Catalog.RUnlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	if j.checkpoint == 0 {
		return 0
	}
	return j.interval() - t.Now().Sub(j.copied)
}

// attempt pushes the disk, and reports whether that succeeded.
func (j *job) attempt(ctx context.Context) bool {
	t := j.table
	serves := func() bool { return t.Serves(j.disk.Tenant().Name()) }
	if !serves() {
		return false
	}
	err := j.push(ctx)
	if err != nil && (ctx.Err() != nil || !serves()) {
		return false
	}
	t.mu.Lock()
	wasFailing := j.fault != nil
	j.fault = err
	t.mu.Unlock()
	log := t.Log.With("tenant", j.disk.Tenant().Name(), "disk", j.disk.Name(), "to", j.settings.GetUrl())
	if err != nil {
		t.failures.Add(1)
	}
	if err != nil && !wasFailing {
		log.Warn("a standing copy is failing", "error", errs.Redact(err.Error()))
	} else if err == nil && wasFailing {
		log.Info("a standing copy works again")
	}
	return err == nil
}

func (j *job) push(ctx context.Context) error {
	t := j.table
	release, err := j.awaitTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	receiver, err := t.secrets.receiverOf(j.settings)
	if err != nil {
		return err
	}
	began := t.Now()
	pushed, err := t.Push(ctx, j.disk, receiver, j.settings.GetAs())
	if err != nil {
		return err
	}
	t.Catalog.RLock()
	isNew := j.noteCopied(began, pushed)
	t.Catalog.RUnlock()
	if isNew { // An idle disk's copy writes nothing to the journal.
		j.storeCopied(ctx, began)
	}
	return nil
}

func (j *job) awaitTurn(ctx context.Context) (release func(), err error) {
	if err := j.tenant.running.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	if err := j.table.starting.Acquire(ctx, 1); err != nil {
		j.tenant.running.Release(1)
		return nil, err
	}
	releaseSlot := sync.OnceFunc(func() { j.table.starting.Release(1) })
	overdue := time.AfterFunc(slotTime, releaseSlot)
	return func() {
		overdue.Stop()
		releaseSlot()
		j.tenant.running.Release(1)
	}, nil
}

// noteCopied follows a push that succeeded, and reports whether its checkpoint is a new one. It needs the catalog
// locked.
func (j *job) noteCopied(began time.Time, pushed vfs.Ref) (isNew bool) {
	var id uint64
	if checkpoint, err := j.table.Catalog.Named(j.disk.Tenant().ID(), pushed); err == nil {
		id = checkpoint.ID()
	}
	j.table.mu.Lock()
	defer j.table.mu.Unlock()
	isNew = id != j.checkpoint
	j.copied, j.checkpoint = began, id
	return isNew
}

// storeCopied records a push in the catalog. If that fails, the next start overstates the lag until its first push.
func (j *job) storeCopied(ctx context.Context, began time.Time) {
	c := j.table.Catalog
	operator := c.Registry.Operator(j.disk.Tenant())
	_ = c.ChangeCheckpoints(ctx, operator, journal.Metadata, j.disk, func(ch *catalog.Change) error {
		if i := slices.IndexFunc(j.disk.Info().GetStandingCopies(), j.isFor); i >= 0 {
			ch.Edit(j.disk).GetStandingCopies()[i].CopiedUnixNano = began.UnixNano()
		}
		return nil
	})
}

// describe needs the catalog locked, and the table's mutex.
func (j *job) describe(forAdmin bool) Copy {
	now := j.table.Now()
	isUnchanged := j.checkpoint != 0 && j.checkpoint == j.disk.Info().GetParent() && !j.disk.Edited()
	if isUnchanged && j.fault == nil {
		j.copied = now
	}
	c := Copy{
		Disk: j.disk.Name(), Destination: destinationOf(j.settings), Every: j.interval(),
		Copied: j.copied, Lag: max(0, now.Sub(j.copied)), Fault: j.fault,
	}
	if forAdmin && filepath.IsAbs(j.settings.GetTokenFile()) {
		c.TokenFile = j.settings.GetTokenFile()
	}
	return c
}
