package store

import (
	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/hot"
)

// This file decides what the host keeps of the data that a bucket holds too. One budget covers three things:
//   - Copies of what is read repeatedly come first, and take up to half of it.
//   - The newest of the flushed segments take half of the rest, since what was just written is often read soon.
//   - Chunks that were fetched have what is left.
//
// So a bulk write replaces only segments, and a scan only chunks.

func hotShare(budget int64) int64 { return budget / 2 }

func (s *Store) openCache() {
	var key *cache.Key
	if secret := s.dir.cacheKey(); secret != nil {
		key = (*cache.Key)(secret)
	}
	s.cache = cache.Open(s.opts.FS, s.opts.FS.PathJoin(s.dir.root, cacheDir), s.opts.CacheSize, key)
}

// flushedJournalBytes returns the size of the segments that the bucket does not need, and that have not been deleted.
func (s *Store) flushedJournalBytes() int64 {
	flushed, needed := s.neededSegments()
	flushed = s.wholeSegments(flushed)
	delete(needed, flushed)
	held := max(0, flushed-s.journal.Floor()) + s.journal.KeptBytes()
	return max(0, held-int64(len(needed))*s.dir.id.SegmentSize)
}

// neededSegments returns the place from which the journal is needed, and the starts of the earlier segments that hold
// resident or waiting data.
func (s *Store) neededSegments() (from int64, resident map[int64]bool) {
	if s.deposed {
		return 0, nil
	}
	from, resident = s.packs.NeededSegments()
	s.addWaitingSegments(resident)
	return from, resident
}

func (s *Store) wholeSegments(bytes int64) int64 { return bytes - bytes%s.dir.id.SegmentSize }

func (s *Store) cachedBytes() int64 { return s.flushedJournalBytes() + s.cache.Used() }

// isAllOnHost reports whether flushed segments are the only copy of their data, and so cache nothing.
func (s *Store) isAllOnHost() bool { return s.wantsResident() && len(s.tenantBuckets()) == 0 }

// cacheBudget is Options.CacheSize, or half of what the host could spare if that is less.
func (s *Store) cacheBudget() int64 {
	free, known := s.HostFreeBytes()
	if !known {
		return s.opts.CacheSize
	}
	return max(0, min(s.opts.CacheSize, (free+s.cachedBytes()-s.hostNeeds()-s.dir.reserve)/2))
}

// sizeCaches trims the journal and sizes the cache. Without keepFlushed, it also deletes every flushed segment that is
// not needed, and every copy of data that has died.
func (s *Store) sizeCaches(keepFlushed bool) {
	set := s.hotSet()
	budget := s.cacheBudget()
	if set != nil {
		set.SetLimit(hotShare(budget))
		s.keepUpHotSetIfDue(set)
	}
	if set != nil && !keepFlushed {
		s.withLiveness(set.Prune)
	}
	before, resident := s.neededSegments()
	s.writers.forgetBefore(s.wholeSegments(before))
	if keepFlushed && !s.isAllOnHost() {
		before -= s.wholeSegments(max(0, budget-s.cache.PinnedSpace()) / 2)
	}
	s.trimJournal(set, before, resident)
	s.thinWaitingSegments()
	s.cache.SetLimit(max(0, budget-s.flushedJournalBytes()))
}

// trimJournal deletes the segments before a place, except for those to keep. The set may be nil.
func (s *Store) trimJournal(set *hot.Set, before int64, keep map[int64]bool) {
	if set != nil && !s.opts.ReadOnly {
		s.copyHotRanges(set, before, keep)
	}
	if s.space.pins.Load() > 0 || s.opts.ReadOnly {
		return
	}
	var err error
	if s.group != nil {
		err = s.releaseLog(before, keep)
	} else {
		err = s.journal.Trim(before, keep)
	}
	if err != nil && s.life.Err() == nil {
		s.opts.Log.Warn("the journal could not give back its space", "error", err)
	}
}

// DropCaches leaves as much as it can only in the bucket, as if the store had just been taken over.
func (s *Store) DropCaches() {
	s.cache.SetLimit(0)
	s.trees.Trim(0)
	if set := s.hotSet(); set != nil {
		set.Clear()
	}
	s.sizeCaches(false)
	s.packMemory.Rest()
}
