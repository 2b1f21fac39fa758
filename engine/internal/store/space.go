package store

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file keeps the journal within its limit, and the journal and the cache within the host's disk.

// throttlePause is how long writers wait for each step of the journal's last eighth.
const throttlePause = 20 * time.Millisecond

// space is what writers know of the journal's limit and the host's disk.
type space struct {
	until atomic.Int64 // writers need not check for room until the journal reaches this place
	pins  atomic.Int32 // checks that are reading flushed segments

	mu        lockorder.Mutex[lockorder.HostSpace] // lets one writer reclaim host space at a time
	reclaimed uint64                               // the number of ops at the last such attempt
	cleaned   bool                                 // that attempt left nothing more to clean
}

func (s *Store) roomStep() int64 { return min(1<<20, s.dir.reserve/8) }

// awaitRoom holds a writer to the bucket's pace once half of the journal's limit is waiting. The other
// half is for what is written during a flush, and for when the bucket fails. Where tenants have shares, each is
// paced by its own instead. The caller holds no lock.
func (s *Store) awaitRoom(priority journal.Priority) error {
	for limit := s.opts.JournalSize; ; {
		tail := s.journal.Written()
		if tail < s.space.until.Load() {
			return nil
		}
		local, flush := s.Unflushed(), s.flusher.state()
		if local > limit/4 {
			lifetime.Wake(s.flusher.wanted)
		}
		switch {
		case priority != journal.UserData && local < limit+limit/4*int64(priority):
			return nil
		case (local-flush.sent >= limit/2 && !s.hasShares() || local >= limit) && flush.isWorthAwaiting(s.opts.Now()):
			if err := s.awaitFlusher(flush); err != nil {
				return err
			}
			continue
		case local >= limit:
			return errs.New(errs.ErrNoSpace, "the journal has reached its limit of %s, because flushing has stopped: "+
				"%v", humanize.IBytes(uint64(limit)), flush.stallError(s.opts.Now()))
		case local >= limit-limit/8:
			time.Sleep(throttlePause)
		}
		if err := s.RequireHostSpace(); err != nil {
			return err
		}
		s.space.until.Store(tail + s.roomStep())
		return nil
	}
}

// Unflushed returns how much of the journal the bucket lacks. It also counts the data of writes that failed, which no
// op holds.
func (s *Store) Unflushed() int64 {
	return max(s.LocalBytes(), s.journal.Written()-max(s.Flushed().End.Byte, s.journal.Floor()))
}

func (s *Store) awaitFlusher(flush flushState) error {
	select {
	case <-flush.changed:
	case <-time.After(time.Second): // The flush may have stalled.
	case <-s.life.Done():
		return context.Cause(s.life)
	}
	return s.journal.Err()
}

// hostNeeds is the free space that writers must leave. The folder needs room for a flush and a cleaning.
func (s *Store) hostNeeds() int64 {
	if s.InFolder() {
		return s.dir.reserve + s.Unflushed()
	}
	return s.dir.reserve / 2
}

// HostHasSpace reports whether writers may go on without anything being given back first.
func (s *Store) HostHasSpace() bool {
	free, known := s.HostFreeBytes()
	return !known || free >= s.hostNeeds()
}

// HostIsFull reports whether writers would lack room even without the caches, and after any flush that can be had.
func (s *Store) HostIsFull() bool {
	free, known := s.HostFreeBytes()
	if s.flusher.state().stallError(s.opts.Now()) == nil {
		free += s.Unflushed()
	}
	return known && free+s.cachedBytes() < s.hostNeeds()
}

// RequireHostSpace gives up the caches, flushes and cleans, and then purges what nothing needs, before it
// calls the host's disk full.
func (s *Store) RequireHostSpace() error {
	enough := s.HostHasSpace
	if enough() {
		return nil
	}
	s.space.mu.Lock()
	defer s.space.mu.Unlock()
	s.sizeCaches(true)
	if ops := s.journal.Position().Ops; !enough() && ops != s.space.reclaimed {
		s.space.reclaimed = ops
		if s.InFolder() {
			s.space.cleaned = s.reclaimFolder(enough) == nil
		} else {
			s.awaitBucket(ops)
			s.sizeCaches(true)
		}
	}
	if !enough() && s.InFolder() && s.space.cleaned { // With a bucket, purging would free nothing here.
		collect := func() error { return s.reclaimFolder(enough) }
		err := s.catalog.Purge(enough, collect)
		s.space.cleaned = err == nil
	}
	if !enough() && s.InFolder() { // With a bucket, the journal goes on for as long as it can allocate.
		return errs.New(errs.ErrNoSpace, "the host disk that holds %s is full", s.dir.root)
	}
	return nil
}

// reclaimFolder flushes and cleans. The caller looks at what that freed. It fails if more could be freed later with
// nothing purged, and Status then says why.
func (s *Store) reclaimFolder(enough func() bool) error {
	ctx, done, err := s.life.BeginCall(context.Background())
	if err != nil {
		return err
	}
	defer done()
	if commit, err := s.flush(ctx); err == nil {
		_ = commit.Close()
	}
	wait, cancel := context.WithTimeout(ctx, FlushTimeout) // An audit may hold the lock for a long time.
	defer cancel()
	if enough() {
		return nil
	}
	if err := s.cleaner.running.Lock(wait); err != nil {
		return err
	}
	defer s.cleaner.running.Unlock()
	_, err = s.clean(ctx, packs.OutOfSpace, 0)
	s.noteCleaning(err)
	if s.folderIsFull(err) { // Dead packs are dropped unread, so a purge helps even then.
		return nil
	}
	return err
}

// awaitBucket waits for the background to flush so many ops, for as long as that is getting anywhere.
func (s *Store) awaitBucket(ops uint64) {
	lifetime.Wake(s.flusher.wanted)
	for {
		flush := s.flusher.state()
		if s.Flushed().Position.Ops >= ops || !flush.isWorthAwaiting(s.opts.Now()) {
			return
		}
		if err := s.awaitFlusher(flush); err != nil {
			return
		}
	}
}
