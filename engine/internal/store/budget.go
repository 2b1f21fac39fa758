package store

// This file decides what the host keeps of the data that a bucket holds too.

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

// sizeCaches trims the journal and sizes the cache. What stays of the flushed journal counts as cache,
// and together they take at most half of what the host could spare.
func (s *Store) sizeCaches(keepFlushed bool) {
	budget := s.opts.CacheSize
	if free, known := s.HostFreeBytes(); known {
		budget = max(0, min(budget, (free+s.cachedBytes()-s.hostNeeds()-s.dir.reserve)/2))
	}
	before, resident := s.neededSegments()
	s.writers.forgetBefore(s.wholeSegments(before))
	if keepFlushed {
		// A small read costs one block from the journal, but a whole frame from a pack.
		before -= s.wholeSegments(budget / 2)
	}
	if s.space.pins.Load() == 0 && !s.opts.ReadOnly {
		var err error
		if s.group != nil {
			err = s.releaseLog(before, resident)
		} else {
			err = s.journal.Trim(before, resident)
		}
		if err != nil && s.life.Err() == nil {
			s.opts.Log.Warn("the journal could not give back its space", "error", err)
		}
	}
	s.thinWaitingSegments()
	s.cache.SetLimit(max(0, budget-s.flushedJournalBytes()))
}

// DropCaches leaves as much as it can only in the bucket, as if the store had just been taken over.
func (s *Store) DropCaches() {
	s.cache.SetLimit(0)
	s.sizeCaches(false)
	s.trees.Trim(0)
	s.packMemory.Rest()
}
