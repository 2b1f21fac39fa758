package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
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
	s.HostOnly = a.e.inFolder() && a.account.home == nil
	s.Quota, s.Used, s.Flushed, s.Fault = a.account.settings().GetQuota(), a.account.used(), a.flushedTime(), cmp.Or(s.Fault, a.tenantFault())

	for _, d := range a.linkedDisks(a.Admin()) {
		if err := d.visitor.Load().origin.Fault(); err != nil && s.Fault == nil {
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
	if flushed := a.e.flushed(); !flushed.Homes[a.account.id.Home()].Behind {
		return flushed.Time
	}
	return time.Time{}
}

// tenantFault is the server's, or else that of the tenant's own bucket.
func (a *Access) tenantFault() error {
	err := a.e.fault()
	if err != nil && !a.Admin() {
		return errors.New("the server has a fault, and its operator can see what")
	}
	return cmp.Or(err, a.account.home.fault())
}

func (e *Engine) storeStatus() Status {
	s := Status{
		LiveBytes: e.index.Applied().GetLiveBytes(), Counting: e.index.Uncounted() != journal.Addr{},
		StoredBytes: e.packs.StoredBytes(), GarbageBytes: e.packs.GarbageBytes(),
		LocalBytes: e.localBytes(), JournalLimit: e.opts.JournalSize, CacheBytes: e.cachedBytes(), CacheLimit: e.opts.CacheSize,
		Bucket: e.opts.BucketName, Encrypted: e.packs.Encrypted(), ReadOnly: e.opts.ReadOnly,
		Fault: e.fault(),
	}
	s.StoredBytes += s.GarbageBytes
	s.CacheHits, s.CacheMisses = e.cache.Hits.Load(), e.cache.Misses.Load()
	for _, h := range e.allHomes() {
		s.Fault = cmp.Or(s.Fault, h.fault())
	}
	s.HostFreeBytes, _ = e.hostFreeBytes()
	if live := e.flusher.state().live; !s.Counting {
		s.DeadBytes = max(0, e.packs.PackedBytes()-cmp.Or(live, s.LiveBytes-e.awayBytes()))
	}
	return s
}

// Halted returns why the engine takes no more writes until it is opened again, or nil. A full disk or a failing bucket does not halt it.
func (e *Engine) Halted() error { return e.journal.Err() }

var errDeposed = errs.New(ErrFenced, "another server has taken the store over, and this one shows what it held then")

func (e *Engine) fault() error {
	_, commitFailure := e.backlog.lastAttempt()
	if err := cmp.Or(e.journal.Err(), commitFailure); err != nil {
		return err
	}
	if e.deposed {
		return errDeposed
	}
	flush := e.flusher.state()
	if err := flush.trouble(e.opts.now()); err != nil && e.unflushed() >= e.opts.JournalSize {
		return fmt.Errorf("writes are refused, because the journal is full and flushing has stopped: %w", err)
	} else if err != nil {
		return fmt.Errorf("flushing has stopped: %w", err)
	} else if err := *e.cleaner.failure.Load(); err != nil {
		return fmt.Errorf("cleaning has stopped: %w", err)
	}
	return flush.damage
}

func (e *Engine) hostFreeBytes() (free int64, known bool) {
	usage, err := e.opts.fs.GetDiskUsage(e.dir.root)
	return int64(usage.AvailBytes), err == nil && usage.TotalBytes > 0
}
