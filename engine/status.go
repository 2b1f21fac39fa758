package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/links"
	"github.com/coppicefs/coppice/engine/internal/volume"
)

// Status describes the whole store.
type Status struct {
	Disks, Checkpoints int
	// LogicalBytes is what the disks hold, with shared data counted for each.
	LogicalBytes int64
	// LiveBytes is what disks and checkpoints needed at the last commit, a few seconds ago, with shared
	// data counted once. While Counting is set, after a take-over or a rebuild, it is too low.
	LiveBytes int64
	Counting  bool
	// StoredBytes is what the bucket holds, and with no bucket also the part of the journal that is kept for its data.
	// GarbageBytes of it only waits out its grace period.
	StoredBytes, GarbageBytes int64
	// DeadBytes is what packs hold, before compression, that is no longer needed.
	DeadBytes int64
	// LocalBytes is the part of the journal that the buckets lack, and JournalLimit is its limit.
	LocalBytes, JournalLimit int64
	// FullestShare is the most that any tenant has there, as a fraction of its share. At 1 that tenant's writes fail.
	FullestShare float64
	// CacheBytes is the host space for data that the bucket holds too, and CacheLimit is its limit.
	CacheBytes, CacheLimit int64
	// CacheMisses counts the reads of such data that waited for a bucket, and CacheHits those that the cache answered.
	CacheHits, CacheMisses int64
	HostFreeBytes          int64

	// Quota and Used are those of the caller's Tenant.
	Quota, Used int64

	Bucket string
	// HostOnly is set if that is the folder in the data directory, and the tenant has none of its own.
	HostOnly bool
	// Encrypted is set once everything in use in the bucket is.
	Encrypted, ReadOnly bool
	// Flushed is a time before which the bucket has every write. It is zero before the first flush, and
	// while the tenant's own bucket is behind.
	Flushed time.Time
	// Fault is why writes are refused or are not reaching the bucket, or why space is not coming back.
	Fault error
	// Warning says what the bucket keeps of deleted data, what that costs, and how to stop it.
	Warning string
	// PendingWriteBack counts the changed files and directories that linked disks have yet to write back, and
	// WriteBackDelay is how long the oldest has waited. Each is from write-back's last pass, a second or so ago.
	PendingWriteBack int64
	WriteBackDelay   time.Duration
	StandingCopies   StandingCopyTotals
}

// Status describes the whole store to an administrator. Anyone else learns of their own disks, Quota,
// Used, Flushed, HostOnly, ReadOnly, any Fault of their own bucket, and whether the server has one.
func (a *Access) Status(ctx context.Context) (s Status, err error) {
	defer a.auditAnswer(&err, "status", "")
	if err := a.caller.Require(ctx, auth.MayRead); err != nil {
		return Status{}, err
	}
	e, tenant := a.engine, a.caller.Tenant()
	linkedDisks := a.linkedDisks
	if a.Admin() {
		s, linkedDisks = e.storeStatus(), e.catalog.Links.Disks
	}
	s.Disks, s.Checkpoints, s.LogicalBytes = e.catalog.Tally(a.caller)
	s.StandingCopies = e.standing.Totals(a.caller)
	s.Quota, s.Used = tenant.Settings().GetQuota(), tenant.Used()
	s.ReadOnly, s.HostOnly, s.Flushed = a.ReadOnly(), e.store.InFolder() && tenant.Bucket == nil, a.flushedTime()
	s.Fault = cmp.Or(s.Fault, a.tenantFault(), firstLinkFault(linkedDisks()))
	s.Warning = cmp.Or(tenant.Bucket.RetentionWarning(), s.Warning)
	for _, disk := range linkedDisks() {
		pending, delay := links.ViewOf(disk).Link().Backlog()
		s.PendingWriteBack, s.WriteBackDelay = s.PendingWriteBack+pending, max(s.WriteBackDelay, delay)
	}
	return s, nil
}

func firstLinkFault(disks []*volume.Volume) error {
	for _, disk := range disks {
		if err := links.ViewOf(disk).Link().Fault(); err != nil {
			return fmt.Errorf("linked disk %q: %w", disk.Name(), err)
		}
	}
	return nil
}

// flushedTime returns Status.Flushed for the caller's tenant.
func (a *Access) flushedTime() time.Time {
	if !a.caller.Tenant().BucketIsBehind() {
		return a.engine.store.Flushed().Time
	}
	return time.Time{}
}

// tenantFault returns the server's fault, or else that of the tenant's own bucket.
func (a *Access) tenantFault() error {
	err := a.engine.store.Fault()
	if err != nil && !a.Admin() {
		return errors.New("the server has a fault, and its operator can see what")
	}
	return cmp.Or(err, a.caller.Tenant().Bucket.Fault())
}

func (e *Engine) storeStatus() Status {
	s := e.store.Status()
	return Status{
		LiveBytes: s.LiveBytes, Counting: s.Counting, StoredBytes: s.StoredBytes, GarbageBytes: s.GarbageBytes,
		DeadBytes: s.DeadBytes, LocalBytes: s.LocalBytes, JournalLimit: e.opts.JournalSize,
		CacheBytes: s.CacheBytes, CacheLimit: e.opts.CacheSize, CacheHits: s.CacheHits, CacheMisses: s.CacheMisses,
		HostFreeBytes: s.HostFreeBytes, Bucket: s.Bucket, Encrypted: s.Encrypted, Fault: s.Fault,
		FullestShare: s.FullestShare, Warning: s.Warning,
	}
}
