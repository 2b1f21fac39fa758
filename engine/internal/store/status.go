package store

import (
	"cmp"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

// Status describes the whole store. Package engine documents the fields.
type Status struct {
	LiveBytes, StoredBytes, GarbageBytes, DeadBytes int64
	LocalBytes, CacheBytes, HostFreeBytes           int64
	CacheHits, CacheMisses                          int64
	Bucket, Warning                                 string
	FullestShare                                    float64
	Counting, Encrypted                             bool
	// Fault is the store's own, or else that of any tenant's bucket.
	Fault error
}

// Status takes no lock that a writer holds.
func (s *Store) Status() Status {
	status := Status{
		LiveBytes: s.index.Applied().GetLiveBytes(), Counting: s.index.Uncounted() != journal.Addr{},
		GarbageBytes: s.packs.GarbageBytes(), LocalBytes: s.LocalBytes(), CacheBytes: s.cachedBytes(),
		CacheHits: s.cache.Hits.Load(), CacheMisses: s.cache.Misses.Load(),
		Bucket: s.opts.BucketName, Encrypted: s.packs.Encrypted(), Fault: s.Fault(),
		Warning: s.packs.RetentionWarning(),
	}
	if s.isAllOnHost() {
		status.CacheBytes = s.cache.Used()
	}
	status.StoredBytes = s.packs.StoredBytes() + status.GarbageBytes
	status.HostFreeBytes, _ = s.HostFreeBytes()
	status.FullestShare = s.fullestShare()
	for _, b := range s.tenantBuckets() {
		status.Fault = cmp.Or(status.Fault, b.Fault())
		status.LocalBytes += b.account.WaitingBytes()
	}
	if !status.Counting {
		live := cmp.Or(s.flusher.state().live, status.LiveBytes-s.bytesInTenantBuckets())
		status.DeadBytes = max(0, s.packs.PackedBytes()-live)
	}
	return status
}

var errDeposed = errs.New(errs.ErrFenced,
	"another server has taken the store over, and this one shows what it held then")

// Deposed reports whether the bucket has gone on without this data directory, which is then open read-only.
func (s *Store) Deposed() bool { return s.deposed }

// Fault returns why writes are refused or are not reaching the server's bucket, or why space is not coming back.
func (s *Store) Fault() error {
	if err := s.journal.Err(); err != nil {
		return err
	}
	if _, err := s.backlog.lastAttempt(); err != nil {
		return err
	}
	if s.deposed {
		return errDeposed
	}
	if refusal := s.unclaimed.Load(); refusal != nil {
		return *refusal
	}
	flush := s.flusher.state()
	stalled := flush.stallError(s.opts.Now())
	if stalled != nil && s.Unflushed() >= s.opts.JournalSize {
		return fmt.Errorf("writes are refused, because the journal is full and flushing has stopped: %w", stalled)
	}
	if stalled != nil {
		return fmt.Errorf("flushing has stopped: %w", stalled)
	}
	if err := s.lostSegmentError(); err != nil {
		return err
	}
	if err := *s.cleaner.failure.Load(); err != nil {
		return fmt.Errorf("cleaning has stopped: %w", err)
	}
	return flush.damage
}

// HostFreeBytes returns the free space on the file system of the data directory, if the host says.
func (s *Store) HostFreeBytes() (free int64, known bool) {
	usage, err := s.opts.FS.GetDiskUsage(s.dir.root)
	return int64(usage.AvailBytes), err == nil && usage.TotalBytes > 0
}
