package store

import (
	"time"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
)

// Every flush waits for the tenants' buckets that work, and so does everyone who waits for that flush. A tenant's
// writers may therefore get only as far ahead of its bucket as that can take in a short time. That is the tenant's
// window, which starts small, and follows the speed of its flushes.

// tenantFlushTarget is about how long a tenant's part of a flush may take.
const tenantFlushTarget = 2 * time.Second

// window returns how many bytes the tenant may write ahead of the last flush.
func (b *TenantBucket) window() int64 {
	opts := &b.store.opts
	return min(max(b.measuredWindow.Load(), 4*opts.tenantPackBytes()), opts.JournalSize/16)
}

// noteSpeed adjusts the window after a flush of about so many bytes. The caller holds the bucket's flushLock.
func (b *TenantBucket) noteSpeed(bytes int64, took time.Duration) {
	window := b.window()
	// A small flush takes as long as its round trips, and says nothing about the bucket's speed.
	if bytes < window/4 && took < tenantFlushTarget {
		return
	}
	fits := float64(bytes) * float64(tenantFlushTarget) / float64(max(took, time.Millisecond))
	b.measuredWindow.Store(int64(min(fits, float64(2*window))))
}

// awaitRoom holds a tenant to its window. While its bucket is behind, only its share of the journal holds it.
func (b *TenantBucket) awaitRoom() error {
	if b == nil {
		return nil
	}
	s := b.store
	for b.account.written.Load()-b.flushed.Load() > b.window()/4 && b.Failure() == nil {
		lifetime.Wake(s.flusher.wanted)
		flush := s.flusher.state()
		if b.account.written.Load()-b.flushed.Load() < b.window() || !flush.isWorthAwaiting(s.opts.Now()) {
			break
		}
		if err := s.awaitFlusher(flush); err != nil {
			return err
		}
	}
	return b.AwaitClaim()
}
