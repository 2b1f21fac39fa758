package packs

import (
	"sync"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// flight is a request for neighbouring chunks. Whoever else wants one of them waits for it, and then
// finds the chunk in the cache.
type flight struct {
	chunks []chunk
	done   chan struct{}
	err    error
}

// maxFlight is the most chunks in one request. Larger ones cost the store less, and wait longer.
const maxFlight = 4

var flightBuffers [maxFlight + 1]sync.Pool // by number of chunks

func newFlight() *flight { return &flight{done: make(chan struct{})} }

// board adds a chunk to a flight, unless it is on another, which it then returns.
func (s *Store) board(f *flight, c chunk) *flight {
	if other, taken := s.flights.LoadOrStore(c.name(), f); taken {
		return other.(*flight)
	}
	f.chunks = append(f.chunks, c)
	return nil
}

// fly makes the request, caches the chunks, and lends their bytes to use.
func (s *Store) fly(f *flight, use func([]byte)) error {
	n, first, last := len(f.chunks), f.chunks[0], f.chunks[len(f.chunks)-1]
	buf, _ := flightBuffers[n].Get().(*[]byte)
	if buf == nil {
		buf = new(make([]byte, n*chunkSize))
	}
	defer flightBuffers[n].Put(buf)
	fetched := (*buf)[:last.offset+last.size()-first.offset]
	err := s.get(s.life, first.object, first.offset, fetched)
	if err == nil {
		for _, c := range f.chunks {
			s.opts.Cache.Put(c.name(), fetched[c.offset-first.offset:][:c.size()])
		}
		use(fetched)
	}
	return s.land(f, err)
}

func (s *Store) land(f *flight, err error) error {
	if f.err = err; err != nil && s.life.Err() != nil {
		f.err = errs.ErrClosed
	}
	for _, c := range f.chunks {
		s.flights.Delete(c.name())
	}
	close(f.done)
	return f.err
}

// readStored fills p from a pack, unverified.
func (s *Store) readStored(object *record.Object, p []byte, offset int64, wait bool) error {
	if s.opts.Cache == nil {
		return s.get(s.life, object, offset, p)
	}
	for c := range chunks(object, offset, int64(len(p))) {
		skip := max(0, offset-c.offset)
		part := p[:min(int64(len(p)), c.size()-skip)]
		if p = p[len(part):]; s.opts.Cache.ReadAt(c.name(), part, skip) {
			continue
		} else if !wait {
			return errs.ErrCold
		} else if err := s.fetch(c, part, skip); err != nil {
			return err
		}
	}
	return nil
}

// fetch fills p from a chunk that the cache lacks, with one request however many want it.
func (s *Store) fetch(c chunk, p []byte, skip int64) error {
	f := newFlight()
	for other := s.board(f, c); other != nil; other = s.board(f, c) {
		if <-other.done; other.err != nil || s.opts.Cache.ReadAt(c.name(), p, skip) {
			return other.err
		}
	}
	if s.opts.Cache.ReadAt(c.name(), p, skip) { // another flight has just landed
		return s.land(f, nil)
	} else if err := s.fetches.Acquire(s.life, 1); err != nil {
		return s.land(f, err)
	}
	defer s.fetches.Release(1)
	return s.fly(f, func(fetched []byte) { copy(p, fetched[skip:]) })
}
