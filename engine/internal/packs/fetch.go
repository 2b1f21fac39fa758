package packs

import (
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// readStored fills p from a pack, unverified.
func (s *Store) readStored(object *record.Object, p []byte, offset int64, wait bool) error {
	if s.opts.Cache == nil {
		return s.get(s.life, object, offset, p)
	}
	for c := range chunks(object, offset, int64(len(p))) {
		skip := max(0, offset-c.offset)
		part := p[:min(int64(len(p)), c.size()-skip)]
		if p = p[len(part):]; s.readNear(c, part, skip) {
			s.opts.Cache.Hits.Add(1)
			continue
		} else if !wait {
			return errs.ErrCold
		}
		s.opts.Cache.Misses.Add(1)
		if err := s.fetch(c, part, skip); err != nil {
			return err
		}
	}
	return nil
}

// readNear fills p from a chunk in memory or in the cache, and reports whether it could.
func (s *Store) readNear(c chunk, p []byte, skip int64) bool {
	f, flying := s.flightOf(c)
	return flying && f.readAt(c, p, skip) || s.opts.Cache.ReadAt(c.name(), p, skip)
}

// fetch fills p from a chunk that the cache lacks, with one request however many want it.
func (s *Store) fetch(c chunk, p []byte, skip int64) error {
	f := newFlight()
	for other := s.board(f, c); other != nil; other = s.board(f, c) {
		if <-other.landed; other.err != nil || s.readNear(c, p, skip) {
			return other.err
		}
	}
	if s.opts.Cache.ReadAt(c.name(), p, skip) { // another flight has just ended
		return s.cancel(f, nil)
	} else if err := s.fetches.Acquire(s.life, 1); err != nil {
		return s.cancel(f, err)
	}
	defer s.fetches.Release(1)
	return s.fly(f, s.opts.Cache.Put, func() { f.readAt(c, p, skip) })
}

// evict forgets the chunks that some damaged bytes lie in.
func (s *Store) evict(object *record.Object, offset, n int64) {
	for c := range chunks(object, offset, n) {
		if f, flying := s.flightOf(c); flying && f.readAt(c, nil, 0) {
			f.spend()
			<-f.ended
		}
		s.opts.Cache.Drop(c.name())
	}
}
