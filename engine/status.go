package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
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
	// StoredBytes is what the bucket holds. GarbageBytes of it only waits out its grace period.
	StoredBytes, GarbageBytes int64
	// DeadBytes is what packs hold, before compression, that is no longer needed.
	DeadBytes int64
	// LocalBytes is the part of the journal that the bucket lacks, and JournalLimit is its limit.
	LocalBytes, JournalLimit int64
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
}

// Status describes the whole store to an administrator. Anyone else learns of their own disks, Quota,
// Used, Flushed, HostOnly, ReadOnly, any Fault of their own bucket, and whether the server has one.
func (a *Access) Status(ctx context.Context) (s Status, err error) {
	defer a.auditRead(&err, "status", "")
	defer a.e.settleCatalog(&err)
	if err := a.require(ctx, mayRead); err != nil {
		return Status{}, err
	} else if a.Admin() {
		s = a.e.storeStatus()
	} else {
		s.ReadOnly = a.ReadOnly()
	}
	s.HostOnly = a.e.store.InFolder() && a.account.Bucket == nil
	s.Quota, s.Used, s.Flushed, s.Fault = a.account.Settings().GetQuota(), a.account.Used(), a.flushedTime(), cmp.Or(s.Fault, a.tenantFault())

	for _, d := range a.linkedDisks(a.Admin()) {
		if err := d.loader.Load().origin.Fault(); err != nil && s.Fault == nil {
			s.Fault = fmt.Errorf("linked disk %q: %w", d.info.Load().GetName(), err)
		}
	}

	var disks []*entry
	a.e.mu.RLock()
	for tenant, named := range a.e.catalog.disks {
		if tenant == a.tenant || a.Admin() {
			disks = slices.AppendSeq(disks, maps.Values(named))
		}
	}
	disks = slices.DeleteFunc(disks, func(d *entry) bool { return !a.Admin() && !a.covers(d) })
	for _, d := range disks {
		s.Disks, s.Checkpoints = s.Disks+1, s.Checkpoints+len(d.checkpoints)
	}
	a.e.mu.RUnlock()
	for _, d := range disks {
		d.mu.RLock()
		s.LogicalBytes += d.tree.Mapped()
		d.mu.RUnlock()
	}
	return s, nil
}

func (a *Access) flushedTime() time.Time {
	if !a.account.BucketIsBehind() {
		return a.e.store.Flushed().Time
	}
	return time.Time{}
}

// tenantFault is the server's, or else that of the tenant's own bucket.
func (a *Access) tenantFault() error {
	err := a.e.store.Fault()
	if err != nil && !a.Admin() {
		return errors.New("the server has a fault, and its operator can see what")
	}
	return cmp.Or(err, a.account.Bucket.Fault())
}

func (e *Engine) storeStatus() Status {
	s := e.store.Status()
	return Status{
		LiveBytes: s.LiveBytes, Counting: s.Counting, StoredBytes: s.StoredBytes, GarbageBytes: s.GarbageBytes,
		DeadBytes: s.DeadBytes, LocalBytes: s.LocalBytes, JournalLimit: e.opts.JournalSize,
		CacheBytes: s.CacheBytes, CacheLimit: e.opts.CacheSize, CacheHits: s.CacheHits, CacheMisses: s.CacheMisses,
		HostFreeBytes: s.HostFreeBytes, Bucket: s.Bucket, Encrypted: s.Encrypted, ReadOnly: e.opts.ReadOnly, Fault: s.Fault,
	}
}

// Halted returns why the engine takes no more writes until it is opened again, or nil. A full disk or a failing bucket
// does not halt it.
func (e *Engine) Halted() error { return e.store.Halted() }
