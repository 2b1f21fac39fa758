package store

import (
	"errors"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is how addresses become bytes: from the journal while it holds them, and otherwise from the cache or a
// bucket.

// readLocal is what a flush reads. A node that is damaged in the journal may still be in memory.
func (s *Store) readLocal(lane record.Lane, p []byte, addr journal.Addr) error {
	if err := s.journal.ReadOnce(p, addr); err != nil && (lane != record.Nodes || !s.trees.Cached(p, addr)) {
		return err
	}
	return nil
}

// readForTenantFlush is what a flush to a tenant's bucket reads: the journal, or what waits in the server's.
func (s *Store) readForTenantFlush(lane record.Lane, p []byte, addr journal.Addr) error {
	err := s.readLocal(lane, p, addr)
	if errors.Is(err, journal.ErrTrimmed) && s.isWaiting(lane, addr) {
		return s.errWaitingDataMissing(journal.Range{Addr: addr, Len: int64(len(p))})
	}
	if err != nil && addr.Compare(s.Flushed().Limit(lane)) < 0 && !s.isInTenantBucket(lane, addr) {
		return s.packs.ReadAt(lane, p, addr, true)
	}
	return err
}

// readAt reads from the journal while it holds the bytes, and they verify. Otherwise it reads from packs.
func (s *Store) readAt(lane record.Lane, p []byte, addr journal.Addr, wait bool) error {
	err := s.journal.ReadAt(p, addr)
	if errors.Is(err, journal.ErrTrimmed) {
		return s.readPacked(lane, p, addr, wait)
	}
	if err == nil || addr.Compare(s.Flushed().Limit(lane)) >= 0 {
		return err
	}
	second := s.readPacked(lane, p, addr, wait)
	if errors.Is(second, errs.ErrDamaged) {
		return err
	}
	return second
}

func (s *Store) readPacked(lane record.Lane, p []byte, addr journal.Addr, wait bool) error {
	if !s.isInTenantBucket(lane, addr) {
		err := s.packs.ReadAt(lane, p, addr, wait)
		// Bytes that are absent may have just moved to their tenant's bucket.
		if !errors.Is(err, packs.ErrAbsent) || !s.isInTenantBucket(lane, addr) {
			return err
		}
	}
	if b := s.tenantBucket(addr.Account.Home()); b != nil {
		return b.readAt(lane, p, addr, wait)
	}
	if !wait { // Recovery has yet to load the tenant.
		return errs.ErrCold
	}
	return packs.ErrAbsent
}

// isInTenantBucket reports whether a flushed address is in its tenant's own bucket, and not in the server's.
func (s *Store) isInTenantBucket(lane record.Lane, addr journal.Addr) bool {
	held, id := s.packs.Contents(), addr.Account.Home()
	_, known := held.Homes[id]
	return known && addr.Compare(held.Reach(id).Limit(lane)) < 0
}

// nodeReader is the store as trees see it.
type nodeReader struct{ store *Store }

func (r nodeReader) ReadNode(p []byte, addr journal.Addr, wait bool) error {
	err := r.store.readAt(record.Nodes, p, addr, wait)
	// A follower may not know of the node's pack yet. ErrCold has the node's release queued, and not skipped.
	if r.store.InCluster() && !wait && errors.Is(err, packs.ErrAbsent) {
		return errs.ErrCold
	}
	return err
}

// ReadMode says what a read of data may wait for. One that may not wait fails with ErrCold.
type ReadMode int

const (
	// WaitForNothing is for a caller with other requests to answer. It waits neither for a bucket nor for the host's
	// disk.
	WaitForNothing ReadMode = iota
	// WaitForHost is for a caller that holds a lock.
	WaitForHost
	// WaitForBucket is for a caller that holds none.
	WaitForBucket
	// Streaming is WaitForBucket for a large object, which would push everything else out of the host's page cache.
	Streaming
)

// Reader reads data in one mode.
type Reader struct {
	store *Store
	Mode  ReadMode
}

// Reader returns the reader for a mode, without allocating.
func (s *Store) Reader(mode ReadMode) *Reader { return &s.readers[mode] }

// ReadAt fills p with the bytes at an address, verified.
func (r *Reader) ReadAt(p []byte, addr journal.Addr) error {
	s := r.store
	if r.Mode == WaitForNothing {
		if err := s.journal.TryReadAt(p, addr); err == nil || errors.Is(err, errs.ErrCold) {
			return err
		}
	}
	if r.Mode == Streaming && !s.journal.Holds(addr) && !s.isInTenantBucket(record.Data, addr) {
		n := s.packs.Stream(p, addr)
		p, addr.Offset = p[n:], addr.Offset+int64(n)
	}
	return s.readAt(record.Data, p, addr, r.Mode >= WaitForBucket)
}

// InJournal reports whether the journal still holds an address, so that reading it needs no bucket.
func (s *Store) InJournal(addr journal.Addr) bool { return s.journal.Holds(addr) }

// MayBeCold reports whether any of the tenant's data may be in a bucket alone.
func (a *Account) MayBeCold() bool { return a.HasBucket() && a.store.journal.Floor() > 0 }

// Prefetch starts to fetch ranges of data into the cache, and does not wait.
func (a *Account) Prefetch(ranges []journal.Range) {
	a.store.packs.Prefetch(ranges) // Each bucket passes over what it does not hold.
	if a.Bucket == nil {
		return
	}
	if c := a.Bucket.connection.Load(); c != nil {
		c.Prefetch(ranges)
	}
}
