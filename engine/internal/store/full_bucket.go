package store

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
)

// This file makes room in a bucket that has refused a write as too large for its quota. Each step costs more than the
// last, and none leaves the bucket without a whole store:
//
//  1. Garbage is deleted with no grace period.
//  2. What has been purged since the last flush leaves the bucket, and what was dead already.
//  3. The bucket's reserve is lent to that cleaning, or to a flush that lets more be freed than it adds.
//  4. What was deleted and could still be restored is purged, as far as the flush needs.

// fullBucket is what one attempt to make room remembers for the next. cleaner.running guards it.
type fullBucket struct {
	// capacity is the most that the packs have held when a flush was refused, since one last succeeded.
	capacity int64
	// cleanedAhead is the last commit by which step 2 was finished.
	cleanedAhead journal.Position
}

// bucketIsFull reports whether an error means that the server's bucket, which is not the folder, has run out of space.
func (s *Store) bucketIsFull(err error) bool { return !s.InFolder() && packs.IsFull(err) }

// needsRoom reports whether an error of a flush is one that cleaning may cure.
func (s *Store) needsRoom(err error) bool { return s.folderIsFull(err) || s.bucketIsFull(err) }

// makeRoomIfRefused follows a flush that a caller waits for. If the bucket was full, it flushes by way of a cleaning,
// since the caller may have just purged something for that very reason.
func (s *Store) makeRoomIfRefused(ctx context.Context, flushErr error) error {
	if !s.bucketIsFull(flushErr) {
		return flushErr
	}
	if err := s.cleaner.running.Lock(ctx); err != nil {
		return err
	}
	defer s.cleaner.running.Unlock()
	return s.makeRoomInBucket(ctx, &Collected{})
}

// roomMaker is one attempt to make room.
type roomMaker struct {
	*Store
	ctx       context.Context
	collected *Collected
	// flushRefused is false if only a cleaning has found the bucket full.
	flushRefused bool
	// shortfall is how many live bytes must go before the flush can fit, as far as that is known.
	shortfall int64
}

// makeRoomInBucket flushes and cleans a full bucket. The caller holds cleaner.running.
func (s *Store) makeRoomInBucket(ctx context.Context, c *Collected) error {
	m := &roomMaker{Store: s, ctx: ctx, collected: c, flushRefused: s.bucketIsFull(s.flusher.state().failure)}
	err := m.run()
	if !s.bucketIsFull(err) { // Flushes must not wait for a cleaning that fails for some other reason.
		s.packs.EndLoan()
	}
	return err
}

func (m *roomMaker) run() error {
	for {
		if err := m.releaseDeleted(); err != nil {
			return err
		}
		var commit *index.Snapshot
		err := m.withFlushLock(m.ctx, func() (err error) {
			commit, err = m.cleanAndFlush()
			return err
		})
		if err == nil {
			m.cleaner.full = fullBucket{}
			return m.cleanAfterFlush(commit)
		}
		if !m.bucketIsFull(err) || m.shortfall <= 0 {
			return err
		}
		purged, purgeErr := m.purge()
		if purgeErr != nil || !purged {
			return errors.Join(err, purgeErr)
		}
	}
}

// releaseDeleted brings the counts up to date.
func (m *roomMaker) releaseDeleted() error {
	if err := m.catalog.Sweep(true); err != nil {
		return err
	}
	if err := m.Commit(); err != nil {
		return err
	}
	return m.finishCounting(m.ctx)
}

func (m *roomMaker) deleteGarbage() error {
	if err := m.packs.FindLeftovers(m.ctx, false); err != nil {
		return err
	}
	deleted, err := m.packs.DeleteGarbage(m.ctx, 0)
	m.collected.Deleted, m.collected.Waiting = m.collected.Deleted+deleted, m.packs.GarbageBytes()
	return err
}

// cleanAndFlush returns the commit that it has flushed. The caller holds flusher.running.
func (m *roomMaker) cleanAndFlush() (*index.Snapshot, error) {
	m.shortfall = 0
	m.cleaner.full.capacity = max(m.cleaner.full.capacity, m.packs.PackedBytes())
	if err := m.deleteGarbage(); err != nil {
		return nil, err
	}
	commit, _, err := m.snapshot()
	if err != nil {
		return nil, err
	}
	defer func() { _ = commit.Close() }() // An index that has failed says so at the next commit.
	cleanErr := m.cleanAhead(commit)
	if cleanErr != nil && !packs.IsFull(cleanErr) { // Damage, for one, must not keep a flush from what room there is.
		m.noteCleaning(cleanErr)
	}
	added, freed, err := m.packs.Balance(commit)
	if err != nil {
		return nil, err
	}
	if cleanErr == nil {
		m.shortfall = m.packs.PackedBytes() + added - m.cleaner.full.capacity
	}
	switch {
	case added < freed:
		return m.flushUsingReserve()
	case packs.IsFull(cleanErr) && m.flushRefused: // The provider may not have noticed the deletes yet.
		return nil, cleanErr
	}
	m.packs.EndLoan()
	return m.flushOrTidy(m.ctx)
}

func (m *roomMaker) cleanAhead(commit *index.Snapshot) error {
	mark := packs.MarkOf(commit)
	if mark.Position == m.cleaner.full.cleanedAhead {
		return nil
	}
	nonce, err := readNonce(m.journal, mark.End)
	if err != nil {
		return err
	}
	err = m.cleanWithReserve(func() (packs.Cleaned, error) {
		return m.packs.CleanAhead(m.ctx, packs.Ahead{Commit: commit, Nonce: nonce, Nodes: m.trees}, m.deleteGarbage)
	})
	if err == nil {
		m.cleaner.full.cleanedAhead = mark.Position
	}
	return err
}

// cleanWithReserve runs a cleaning, and if that finds no room, lends it the reserve and runs it again.
func (m *roomMaker) cleanWithReserve(clean func() (packs.Cleaned, error)) error {
	for {
		done, err := clean()
		m.collected.add(done)
		if tidyErr := m.deleteGarbage(); tidyErr != nil {
			return errors.Join(err, tidyErr)
		}
		if !packs.IsFull(err) || m.packs.ReserveIsLent() {
			return err
		}
		if err := m.packs.LendReserve(m.ctx); err != nil {
			return err
		}
	}
}

func (m *roomMaker) flushUsingReserve() (*index.Snapshot, error) {
	if err := m.packs.LendReserve(m.ctx); err != nil {
		return nil, err
	}
	return m.flushOrTidy(packs.UsingReserve(m.ctx))
}

// flushOrTidy deletes the packs of a flush that is refused, since they have taken the last of the room.
func (m *roomMaker) flushOrTidy(ctx context.Context) (*index.Snapshot, error) {
	commit, err := m.upload(ctx)
	if packs.IsFull(err) {
		return nil, errors.Join(err, m.deleteGarbage())
	}
	return commit, err
}

// cleanAfterFlush frees what only the bucket's earlier commit needed. The loan ends whatever the outcome, since flushes
// must not wait for a cleaning now that they have caught up.
func (m *roomMaker) cleanAfterFlush(commit *index.Snapshot) error {
	defer m.packs.EndLoan()
	err := m.cleanWithReserve(func() (packs.Cleaned, error) {
		return m.packs.Clean(m.ctx, commit, packs.OutOfSpace, m.deleteGarbage)
	})
	return errors.Join(err, commit.Close())
}

// purge purges until the live bytes have fallen by the shortfall, and reports whether they have fallen at all.
func (m *roomMaker) purge() (bool, error) {
	live := func() int64 { return m.index.Applied().GetLiveBytes() }
	before := live()
	err := m.catalog.Purge(func() bool { return live() <= before-m.shortfall }, m.releaseDeleted)
	return live() < before, err
}

// deleteGarbageIfFull is step 1 for a tenant's own bucket. A failure shows as that of the tenant's next flush.
func (b *TenantBucket) deleteGarbageIfFull(ctx context.Context, total *Collected) {
	c := b.connection.Load()
	if !b.full.Load() || c == nil || !c.claimed {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, tenantCleanTimeout)
	defer cancel()
	if c.FindLeftovers(ctx, false) == nil {
		deleted, _ := c.DeleteGarbage(ctx, 0)
		total.Deleted += deleted
	}
}
