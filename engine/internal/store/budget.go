package store

import (
	"crypto/hkdf"
	"crypto/sha256"

	"github.com/coppicefs/coppice/engine/internal/cache"
)

// This file decides what the host keeps of the data that a bucket holds too.

// openCache encrypts the cache whenever the store has a key, even in a data directory that is not encrypted yet.
func (s *Store) openCache() {
	secret := s.dir.cacheKey()
	if secret == nil && s.opts.Key != nil {
		// It fails only for a length that is too great.
		secret, _ = hkdf.Key(sha256.New, s.opts.Key, nil, "coppice cache", len(cache.Key{}))
	}
	var key *cache.Key
	if secret != nil {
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

// neededSegments returns the place from which the journal is needed, and the starts of the segments with resident data.
func (s *Store) neededSegments() (from int64, resident map[int64]bool) {
	if s.deposed {
		return 0, nil
	}
	return s.packs.NeededSegments()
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
	s.cache.SetLimit(max(0, budget-s.flushedJournalBytes()))
}

// DropCaches leaves as much as it can only in the bucket, as if the store had just been taken over.
func (s *Store) DropCaches() {
	s.cache.SetLimit(0)
	s.sizeCaches(false)
	s.trees.Trim(0)
	s.packMemory.Rest()
}
