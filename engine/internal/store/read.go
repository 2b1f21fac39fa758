package store

import (
	"errors"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/hot"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is how addresses become bytes: from the journal while it holds them, and otherwise from a hot copy,
// the cache or a bucket.

// readLocal is what a flush reads. What is damaged in the journal may still be in memory, if it is a node. The cleaner
// also repairs packs with it, for which a hot copy will do.
func (s *Store) readLocal(lane record.Lane, p []byte, addr journal.Addr) error {
	err := s.journal.ReadOnce(p, addr)
	if err == nil || lane == record.Nodes && s.trees.Cached(p, addr) {
		return nil
	}
	fail := func([]byte, hot.Range) error { return err }
	return s.readCopies(p, hotRange(lane, p, addr), true, fail)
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

// readAt reads from the journal while it holds the bytes, and they verify. Otherwise it reads what has been flushed.
func (s *Store) readAt(lane record.Lane, p []byte, addr journal.Addr, mode ReadMode) error {
	var err error
	switch {
	case mode == WaitForNothing:
		err = s.journal.TryReadAt(p, addr)
	case mode == Streaming && len(p) >= journal.BulkRead:
		err = s.journal.Stream(p, addr)
	default:
		err = s.journal.ReadAt(p, addr)
	}
	switch {
	case err == nil:
		if set := s.hotSet(); set != nil {
			set.NoteRead(hotRange(lane, p, addr))
		}
		return nil
	case errors.Is(err, journal.ErrTrimmed):
		return s.readFlushed(lane, p, addr, mode)
	case errors.Is(err, errs.ErrCold), addr.Compare(s.Flushed().Limit(lane)) >= 0:
		return err
	}
	second := s.readFlushed(lane, p, addr, mode)
	if errors.Is(second, errs.ErrDamaged) {
		return err
	}
	return second
}

// readFlushed reads from hot copies and from packs. It copies what this read makes hot.
func (s *Store) readFlushed(lane record.Lane, p []byte, addr journal.Addr, mode ReadMode) error {
	return s.readCopies(p, hotRange(lane, p, addr), mode > WaitForNothing, func(p []byte, r hot.Range) error {
		if err := s.readPacked(lane, p, r.Addr, mode); err != nil {
			return err
		}
		if set := s.hotSet(); set != nil && s.isFlushed(r) && set.NoteRead(r) {
			set.Copy(r, p)
		}
		return nil
	})
}

// readCopies fills p from hot copies, and has readRest fill the parts that have none.
func (s *Store) readCopies(p []byte, r hot.Range, waitForHost bool, readRest func([]byte, hot.Range) error) error {
	set := s.hotSet()
	if set == nil {
		return readRest(p, r)
	}
	for r.Len > 0 {
		n, err := set.ReadAt(p, r, waitForHost)
		if err == nil {
			s.cache.Hits.Add(1)
		} else if errors.Is(err, hot.ErrNoCopy) {
			err = readRest(p[:n], r.Slice(0, n))
		}
		if err != nil {
			return err
		}
		p, r = p[n:], r.Slice(n, r.Len-n)
	}
	return nil
}

func (s *Store) readPacked(lane record.Lane, p []byte, addr journal.Addr, mode ReadMode) error {
	wait := mode >= WaitForBucket
	if !s.isInTenantBucket(lane, addr) {
		var err error
		if mode == WaitForNothing {
			err = s.packs.TryReadAt(lane, p, addr)
		} else {
			err = s.packs.ReadAt(lane, p, addr, wait)
		}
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
	mode := WaitForHost
	if wait {
		mode = WaitForBucket
	}
	err := r.store.readAt(record.Nodes, p, addr, mode)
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
	if r.Mode == Streaming && !s.journal.Holds(addr) && !s.isInTenantBucket(record.Data, addr) {
		n := s.packs.Stream(p, addr)
		p, addr.Offset = p[n:], addr.Offset+int64(n)
	}
	return s.readAt(record.Data, p, addr, r.Mode)
}

// InJournal reports whether the journal still holds an address, so that reading it needs no bucket.
func (s *Store) InJournal(addr journal.Addr) bool { return s.journal.Holds(addr) }

// MayBeCold reports whether any of the tenant's data may be in a bucket alone.
func (a *Account) MayBeCold() bool { return a.HasBucket() && a.store.journal.Floor() > 0 }

// Prefetch starts to fetch ranges of data into the cache, and does not wait. It may change the slice.
func (a *Account) Prefetch(ranges []journal.Range) {
	if set := a.store.hotSet(); set != nil {
		hasCopy := func(r journal.Range) bool { return set.HasCopy(hot.Range{Range: r, Lane: record.Data}) }
		ranges = slices.DeleteFunc(ranges, hasCopy)
	}
	a.store.packs.Prefetch(ranges) // Each bucket passes over what it does not hold.
	if a.Bucket == nil {
		return
	}
	if c := a.Bucket.connection.Load(); c != nil {
		c.Prefetch(ranges)
	}
}
