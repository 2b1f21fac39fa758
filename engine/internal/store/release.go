package store

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A clean stop marks each HEAD as released, which says that its bucket has every acknowledged write. A take-over then
// need not ask the owner. In return, the owner must clear the mark before it acknowledges another write.
//
// A start clears the mark in the server's bucket by claiming it. A start never waits for a tenant's bucket, though. So
// the server's bucket records which of those were released, and only those tenants' first writes wait for a claim.

const (
	// releaseTimeout bounds each step of a release. If a step fails, a take-over waits as it does after a crash.
	releaseTimeout = 2 * time.Second
	// maxTenantRequests is how many tenants' buckets are released, or claimed again, at once.
	maxTenantRequests = 16
)

// Release is for a leader whose cluster is being stopped. It flushes, refuses all further writes, and marks the buckets
// as released. The caller must then end the term, even after a failure.
func (s *Store) Release(ctx context.Context) error {
	if !s.handOver.running.CompareAndSwap(false, true) {
		return errors.New("it is being handed over to another server")
	}
	if err := s.stopWrites(ctx, errs.New(errs.ErrUnavailable, "the cluster is being stopped")); err != nil {
		return err
	}
	waiting := s.flushWaiting(ctx)
	s.releaseTenantBuckets()
	if waiting != nil {
		return waiting
	}
	return s.packs.SetReleased(ctx, true)
}

// releaseAfterLastFlush is the end of a single server's clean stop. It fails if a tenant's writes are in no bucket.
func (s *Store) releaseAfterLastFlush(ctx context.Context) error {
	if s.opts.Founding {
		return nil
	}
	waiting := s.flushWaiting(ctx)
	s.releaseTenantBuckets()
	if waiting != nil {
		return errs.New(errs.ErrBucket, "keep the data directory, so that the next start can flush: %w", waiting)
	}
	var err error
	if !s.InFolder() {
		ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
		defer cancel()
		err = s.packs.SetReleased(ctx, true)
	}
	if err == nil {
		err = s.dir.owner.update(func(next *record.Owner) { next.Released = true })
	}
	if err != nil {
		s.opts.Log.Warn("the store was not released, so the next server to claim it asks first", "error", err)
	}
	return nil
}

// releaseTenantBuckets releases those that have all of their tenants' writes. It follows the last flush.
func (s *Store) releaseTenantBuckets() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*releaseTimeout)
	defer cancel()
	// A flush forgets that a tenant's bucket was released, so none may run between the two steps.
	err := s.withFlushLock(ctx, func() error {
		buckets := slices.DeleteFunc(s.tenantBuckets(), func(b *TenantBucket) bool { return !b.isUpToDate() })
		if len(buckets) == 0 {
			return nil
		}
		var homes []journal.Home
		for _, b := range buckets {
			homes = append(homes, b.home)
		}
		if err := s.packs.NoteReleased(ctx, homes); err != nil {
			return err
		}
		return forEachBucket(buckets, func(b *TenantBucket) error { return b.release(ctx) })
	})
	if err != nil {
		s.opts.Log.Warn("a tenant's bucket was not released, so a take-over of it waits", "error", err)
	}
}

// forEachBucket calls do for every bucket, and returns the first error.
func forEachBucket(buckets []*TenantBucket, do func(*TenantBucket) error) error {
	var calls errgroup.Group
	calls.SetLimit(maxTenantRequests)
	for _, b := range buckets {
		calls.Go(func() error { return do(b) })
	}
	return calls.Wait()
}

// isUpToDate reports whether the bucket works, and has the tenant's part of the last flush.
func (b *TenantBucket) isUpToDate() bool {
	known, flushed := b.store.Flushed().Homes[b.home]
	return flushed && !known.Behind && b.Failure() == nil && !b.account.Settings().GetLeaving()
}

func (b *TenantBucket) release(ctx context.Context) error {
	c, err := b.claimIfLastUsedHere(ctx)
	if c == nil {
		return err
	}
	c.stale.Store(true) // Any later flush must claim the bucket again, which clears the mark.
	return c.SetReleased(ctx, true)
}

// claimIfLastUsedHere returns no connection for a bucket that was last used with another bucket of the server's. A
// server on a copy of its bucket thus leaves a tenant's bucket alone until it has something to write there.
func (b *TenantBucket) claimIfLastUsedHere(ctx context.Context) (*connection, error) {
	c, err := b.connect(ctx, false)
	if err != nil || !b.wasLastUsedHere(c) {
		return nil, err
	}
	return b.connect(ctx, true)
}

// mayBeReleased reports whether the bucket's HEAD may still have the mark of the last clean stop.
func (b *TenantBucket) mayBeReleased() bool {
	return !b.claimTried.Load() && b.store.Flushed().Homes[b.home].Released
}

// reclaimTenantBuckets clears the marks of the last clean stop, so that no copy of this server takes it for stopped.
func (s *Store) reclaimTenantBuckets() {
	released := slices.DeleteFunc(s.tenantBuckets(), func(b *TenantBucket) bool { return !b.mayBeReleased() })
	_ = forEachBucket(released, func(b *TenantBucket) error { // Each bucket's status shows its own failure.
		ctx, cancel := context.WithTimeout(s.life, TenantStallTimeout)
		defer cancel()
		_, err := b.claimIfLastUsedHere(ctx)
		return b.noteClaimFailure(err)
	})
}

// forgetReleases updates the next flush's record of the tenants' buckets that have been claimed again.
func (s *Store) forgetReleases(homes map[journal.Home]packs.Home) {
	for id, known := range homes {
		b := s.tenantBucket(id)
		if b == nil || !known.Released {
			continue
		}
		if c := b.connection.Load(); c != nil && c.claimed && !c.stale.Load() {
			known.Released = false
			homes[id] = known
		}
	}
}

// noteClaimFailure lets the tenant's writes go ahead without a claim, as they do whenever its bucket is down. The claim
// is then repeated in the background.
func (b *TenantBucket) noteClaimFailure(err error) error {
	if err == nil {
		return nil
	}
	defer b.claimTried.Store(true)
	return b.noteOutcome(err)
}

// AwaitClaim is called before a change of the tenant's is accepted. It waits only if the last clean stop released the
// bucket, and no claim has succeeded or failed since. It fails if another server has taken the bucket over.
func (b *TenantBucket) AwaitClaim() error {
	if b != nil && b.mayBeReleased() {
		ctx, cancel := context.WithTimeout(b.store.life, TenantStallTimeout)
		defer cancel()
		_, err := b.connect(ctx, true)
		_ = b.noteClaimFailure(err) // The bucket's status shows it.
	}
	return b.TakenOver()
}
