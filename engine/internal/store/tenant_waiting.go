package store

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/errs"
)

// While a tenant's own bucket is behind, its bytes go to the server's only if the tenant has opted in. Otherwise the
// server's manifest records where in the journal they wait, and every node keeps those parts. The rest of the flush
// goes ahead, so other tenants are not held up.

// WaitingFormat is the first format whose manifests can leave a tenant's bytes in the journal.
const WaitingFormat = 2

// mayUseServerBucket reports whether a flush may copy the tenant's bytes to the server's bucket. The folder in the data
// directory may always have them, since it is on the same disk as the journal.
func (b *TenantBucket) mayUseServerBucket() bool {
	return b.account.Settings().GetServerBucketFallback() || b.store.InFolder()
}

func (b *TenantBucket) whereWritesWait() string {
	if b.account.Settings().GetServerBucketFallback() {
		return "in the server's bucket"
	}
	return "on the server's disk"
}

// leaveInJournal records in the next flush what waits for the bucket. Changed lists the tenant's entries that differ
// from the last flush.
func (b *TenantBucket) leaveInJournal(commit *index.Snapshot, last, next packs.Contents, changed []uint64) error {
	waiting, err := packs.LeaveInJournal(commit, last, next, b.home, changed)
	switch {
	case err != nil:
		return err
	case waiting == nil:
		delete(next.Waiting, b.home)
	case b.store.Format() >= WaitingFormat:
		next.Waiting[b.home] = waiting
	case b.account.Settings().GetLeaving() && b.store.tenantBucketIsDown(b.home): // No entry needs those bytes.
	default: // A node of release 1 keeps only the journal after the last flush, so there must be no flush.
		return errs.New(errs.ErrBucket, "the bucket of tenant %q is behind, and while the cluster has nodes of "+
			"release 1, that stops every flush; finish the upgrade, or give the tenant --server-bucket-fallback",
			b.tenantName())
	}
	return nil
}

// isWaiting reports whether the last flush left an address in the journal.
func (s *Store) isWaiting(lane record.Lane, addr journal.Addr) bool {
	w := s.Flushed().Waiting[addr.Account.Home()]
	return w != nil && addr.Compare(w.Since.Limit(lane)) >= 0
}

// errWaitingDataMissing is no ErrDamaged, since a flush would leave such data out, and the file may yet be put back.
func (s *Store) errWaitingDataMissing(r journal.Range) error {
	blocks := r.Blocks()
	first := max(0, slices.IndexFunc(blocks, func(block journal.Range) bool {
		return s.journal.ReadOnce(make([]byte, block.Len), block.Addr) != nil
	}))
	return errs.New(errs.ErrFailed, "%s is missing or damaged, and held data that waits for it; put that file back "+
		"and restart, or purge what check names", s.journal.SegmentPath(address.ToFileOffset(blocks[first].Offset)))
}

// WaitingBytes returns how much space on the host is taken by the tenant's data that the last flush could not put in
// its own bucket.
func (a *Account) WaitingBytes() int64 {
	s := a.store
	if a.Bucket == nil {
		return 0
	}
	switch w := s.Flushed().Waiting[a.Bucket.home]; {
	case s.InFolder():
		return s.packs.PackedBytesOf(a.Bucket.home)
	case w == nil:
		return 0
	case s.thinner.unsupported.Load():
		return int64(len(s.bySegment(w.AllSpans()))) * s.dir.id.SegmentSize
	default:
		return w.Bytes
	}
}

// waitingPins are the flushes whose waiting data is being read. Later flushes may find it dead, or store it.
type waitingPins struct {
	mu      sync.Mutex
	flushes map[*packs.Contents]bool
}

func (p *waitingPins) pin(held *packs.Contents) (unpin func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.flushes == nil {
		p.flushes = map[*packs.Contents]bool{}
	}
	p.flushes[held] = true
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.flushes, held)
	}
}

func (p *waitingPins) spans() (spans []journal.Range) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for held := range p.flushes {
		spans = append(spans, held.WaitingSpans()...)
	}
	return spans
}

// flushAndPin is flush, and also returns what the bucket then holds. The journal keeps what that leaves waiting until
// unpin is called.
func (s *Store) flushAndPin(
	ctx context.Context,
) (commit *index.Snapshot, held packs.Contents, unpin func(), err error) {
	err = s.withFlushLock(ctx, func() error {
		commit, err = s.upload(ctx)
		if err == nil {
			held = s.Flushed()
			unpin = s.waiting.pin(&held)
		}
		return err
	})
	return commit, held, unpin, err
}

// neededSpans returns the waiting data that the journal must keep. It reads the last flush before the pins, so that it
// cannot miss a flush that is pinned and then replaced.
func (s *Store) neededSpans() []journal.Range {
	latest := s.Flushed().WaitingSpans()
	return append(latest, s.waiting.spans()...)
}

// addWaitingSegments adds the starts of the segments that hold waiting data to a set.
func (s *Store) addWaitingSegments(starts map[int64]bool) {
	for start := range s.bySegment(s.neededSpans()) {
		starts[start] = true
	}
}

// flushWaiting follows a flush, and gets whatever that left on the host into the tenants' own buckets. Unless it
// succeeds, the buckets lack writes that have been acknowledged.
func (s *Store) flushWaiting(ctx context.Context) error {
	waiting := slices.DeleteFunc(s.tenantBuckets(), func(b *TenantBucket) bool {
		return !b.waitsOnHost() || b.account.Settings().GetLeaving()
	})
	return forEachBucket(waiting, func(b *TenantBucket) error {
		err := s.flushTenant(ctx, b)
		if !b.waitsOnHost() {
			return nil
		}
		return fmt.Errorf("no bucket has the latest writes of tenant %q: %w", b.tenantName(), err)
	})
}

// waitsOnHost reports whether the last flush left any of the tenant's writes in the data directory alone.
func (b *TenantBucket) waitsOnHost() bool {
	flushed := b.store.Flushed()
	return flushed.Waiting[b.home] != nil || b.store.InFolder() && flushed.Homes[b.home].Behind
}

// lacksJournalBefore returns the place from which the journal went on from the bucket, or zero if it never did. A
// replica's journal may begin late too, but it has copied the waiting data before that.
func (d *dataDir) lacksJournalBefore() int64 {
	if d.id.FromBucket {
		return d.id.Start
	}
	return 0
}

// rewindWaitingTenants is the first step of a recovery, by which time it is known where the journal begins.
func (s *Store) rewindWaitingTenants() {
	before := s.packs.Contents()
	s.packs.Rewind()
	for _, home := range slices.Sorted(maps.Keys(before.Waiting)) {
		if s.packs.Contents().Waiting[home] == nil {
			s.opts.Log.Warn("a tenant's latest writes waited for its bucket in another data directory, so its disks "+
				"are as they were before those",
				"tenant", nameOfTenant(before, home), "as_of", before.Waiting[home].Time)
		}
	}
}

func nameOfTenant(held packs.Contents, home journal.Home) string {
	return packs.DecodeState(held.States[uint64(home)]).GetEntry().GetName()
}

// requireNothingWaitingIn refuses to move a folder in which a tenant's bytes wait, unless that tenant has opted in.
// Opening the store with no bucket gives the tenant's own another chance to take them.
func requireNothingWaitingIn(folder *packs.Store) error {
	held := folder.Contents()
	for home := range held.Homes {
		settings := packs.DecodeState(held.States[uint64(home)]).GetEntry().GetSettings()
		if folder.PackedBytesOf(home) > 0 && !settings.GetServerBucketFallback() {
			return errs.New(errors.Join(ErrPackFirst, errs.ErrBucket), "data of tenant %q waits for its own "+
				"bucket, and may not move to the server's. Start with no --bucket until that has caught up, or until "+
				"the tenant has been given --server-bucket-fallback", nameOfTenant(held, home))
		}
	}
	return nil
}
