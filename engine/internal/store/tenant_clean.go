package store

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// tenantCleanTimeout is how long one tenant's bucket may keep the cleaner from the rest. What was done by
// then stays done.
const tenantCleanTimeout = time.Minute

// cleanTenants cleans tenants' own buckets, and erases those of removed tenants. A routine cleaning leaves
// alone those that have not been written since they last had nothing to clean. The caller holds cleaner.running.
func (s *Store) cleanTenants(
	ctx context.Context, effort packs.Effort, grace time.Duration, c *Collected,
) (failures error) {
	for _, b := range s.tenantBuckets() {
		b.deleteGarbageIfFull(ctx, c)
		flushing, cleaning := b.retryStates()
		leaving := b.account.Settings().GetLeaving()
		known := b.connection.Load()
		hasWork := leaving || known != nil && known.claimed || s.packs.IsUncleaned(b.home)
		if flushing.cause != nil && !leaving || effort != packs.Thorough && (!cleaning.isDue() || !hasWork) {
			continue
		}
		limited, cancel := ctx, func() {}
		if effort != packs.Thorough {
			limited, cancel = context.WithTimeout(ctx, tenantCleanTimeout)
		}
		var err error
		if leaving {
			err = b.leave(limited)
		} else {
			err = b.clean(limited, effort, grace, c)
		}
		cancel()
		if err != nil {
			err = fmt.Errorf("the bucket of tenant %q: %w", b.tenantName(), err)
		}
		b.mu.Lock()
		b.cleaning.record(err)
		b.mu.Unlock()
		if effort == packs.Thorough { // A routine cleaning's failure shows only in the tenant's status.
			failures = errors.Join(failures, err)
		}
	}
	return failures
}

func (b *TenantBucket) clean(ctx context.Context, effort packs.Effort, grace time.Duration, total *Collected) error {
	c, err := b.connect(ctx, true)
	if err != nil {
		return err
	}
	flushed := c.Contents().Position
	if err := c.FindLeftovers(ctx, effort == packs.Thorough); err != nil {
		return err
	}
	if effort == packs.Thorough || c.WorthCleaning(b.store.index.Usage(b.account.ID)) {
		written, err := b.repack(ctx, c, effort)
		total.Rewritten += written
		if err != nil {
			return err
		}
	}
	deleted, err := c.DeleteGarbage(ctx, grace)
	total.Deleted, total.Waiting = total.Deleted+deleted, total.Waiting+c.GarbageBytes()
	if err != nil {
		return err
	}
	if c.GarbageBytes() == 0 {
		b.store.packs.NoteCleaned(b.home, flushed)
	}
	if err := c.RecordUpkeep(ctx); err != nil {
		return err
	}
	return c.PurgeVersions(ctx, effort == packs.Thorough)
}

// repack rewrites mostly dead packs, as of a commit that both the server's bucket and the tenant's have reached.
func (b *TenantBucket) repack(ctx context.Context, c *connection, effort packs.Effort) (int64, error) {
	s, id := b.store, b.home
	// The tenant's bucket may hold a commit that a take-over has dropped.
	if c.Contents().Position != s.Flushed().Homes[id].Flushed {
		b.outdated.Store(true)
	}
	commit, err := s.flush(ctx)
	if err != nil {
		return 0, err
	}
	var done packs.Cleaned
	if known := s.Flushed().Homes[id]; !known.Behind && !b.outdated.Load() {
		done, err = c.Clean(ctx, commit, effort, func() error { return nil })
	}
	return done.Written, errors.Join(err, commit.Close())
}

// leave erases a removed tenant's bucket once nothing needs it, not even a take-over, and then forgets
// the tenant. A bucket that is no longer ours to erase is left as it is.
func (b *TenantBucket) leave(ctx context.Context) error {
	s := b.store
	flushedSettings := packs.DecodeState(s.Flushed().States[uint64(b.home)]).GetEntry().GetSettings()
	if !flushedSettings.GetLeaving() || s.index.Uncounted() != (journal.Addr{}) {
		return nil
	}
	if s.index.Usage(b.account.ID) > 0 && b.Failure() == nil {
		return nil // The tenant's trees are still being released.
	}
	if s.index.Usage(b.account.ID) > 0 { // Its trees cannot be read, so everything else is counted again instead.
		if err := s.resetCounts(); err != nil {
			return err
		}
		if err := s.finishCounting(ctx); err != nil {
			return err
		}
	}

	err := b.erase(ctx)
	if err != nil && (ctx.Err() != nil || errors.Is(err, errs.ErrBucket) && !backends.Permanent(err)) {
		return err
	}
	if err != nil {
		s.opts.Log.Warn("a removed tenant's bucket was not erased", "tenant", b.tenantName(), "error", err)
	}
	return s.catalog.RemoveTenant(ctx, uint64(b.home))
}

func (b *TenantBucket) erase(ctx context.Context) error {
	if err := b.flushLock.Lock(ctx); err != nil {
		return err
	}
	defer b.flushLock.Unlock()
	c, err := b.reconnect(ctx, false)
	if err != nil {
		return err
	}
	defer c.bucket.Close()
	if _, found := c.Head(); !found {
		return nil
	}
	if err := b.claim(ctx, c); err != nil {
		return err
	}
	return c.Erase(ctx)
}
