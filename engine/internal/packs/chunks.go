package packs

import (
	"iter"
	"path"
	"strconv"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// chunkSize is what one request fetches and one cache file holds. It takes little longer than 4 KiB
// would, and neighbours in the journal tend to be read together. Chunks are cached as they are
// stored, so the frames' own checksums verify them.
const chunkSize = 1 << 20

// chunk is an aligned part of a pack.
type chunk struct {
	object *record.Object
	offset int64
}

func (c chunk) name() string {
	return path.Base(c.object.GetName()) + "." + strconv.FormatInt(c.offset/chunkSize, 10)
}

func (c chunk) size() int64 { return min(chunkSize, c.object.GetSize()-c.offset) }

// chunks yields those that n bytes at offset lie in.
func chunks(object *record.Object, offset, n int64) iter.Seq[chunk] {
	return func(yield func(chunk) bool) {
		for at := offset - offset%chunkSize; at < offset+n && yield(chunk{object, at}); at += chunkSize {
		}
	}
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
		}
		fetched, err := s.fetch(c)
		if err != nil {
			return err
		}
		copy(part, fetched[skip:])
	}
	return nil
}

// fetch brings a chunk into the cache, with one request however many want it.
func (s *Store) fetch(c chunk) ([]byte, error) {
	fetched, err, _ := s.flights.Do(c.name(), func() (any, error) {
		if s.fetches.Acquire(s.life, 1) != nil {
			return nil, errs.ErrClosed
		}
		defer s.fetches.Release(1)
		buf := make([]byte, c.size())
		if s.opts.Cache.ReadAt(c.name(), buf, 0) { // another fetch has just ended
			return buf, nil
		} else if err := s.get(s.life, c.object, c.offset, buf); s.life.Err() != nil {
			return nil, errs.ErrClosed
		} else if err != nil {
			return nil, err
		}
		s.opts.Cache.Put(c.name(), buf)
		return buf, nil
	})
	buf, _ := fetched.([]byte)
	return buf, err
}

func (s *Store) evict(object *record.Object, offset, n int64) {
	for c := range chunks(object, offset, n) {
		s.opts.Cache.Drop(c.name())
	}
}

// keep puts a pack that is being uploaded in the cache too.
func (s *Store) keep(object *record.Object, content []byte) {
	for c := range chunks(object, 0, object.GetSize()) {
		s.opts.Cache.Put(c.name(), content[c.offset:][:c.size()])
	}
}

func (s *Store) isCached(object *record.Object) bool {
	for c := range chunks(object, 0, object.GetSize()) {
		if s.opts.Cache != nil && s.opts.Cache.Has(c.name()) {
			return true
		}
	}
	return false
}

// Prefetch starts to fetch the given data into the cache. It returns once all of it is under way,
// and gives up quietly. Read-ahead has one budget, which leaves room for reads that somebody waits on.
func (s *Store) Prefetch(ranges []journal.Range) {
	t := s.current.Load().tables[record.Data]
	var last *record.Pack
	for _, r := range ranges { // every footer first, so that none holds up the rest
		for _, pack := range t.from(r.Addr) {
			if pack.GetFrom().Journal().Compare(r.Next()) >= 0 {
				break
			} else if _, known := s.footers.get(nameOf(pack)); !known && pack != last {
				s.prefetch(pack.GetObject(), pack.GetFooter(), pack.GetObject().GetSize()-pack.GetFooter())
			}
			last = pack
		}
	}
	for _, r := range ranges {
		for pack := t.find(r.Addr); r.Len > 0 && pack != nil; pack = t.find(r.Addr) {
			f, err := s.footer(pack, true)
			if err != nil {
				return
			}
			at, ok := f.locate(r)
			if !ok {
				break
			}
			offset, size := f.frameAt(at.frame)
			s.prefetch(pack.GetObject(), offset, size)
			r = r.Slice(at.len, r.Len-at.len)
		}
	}
}

func (s *Store) prefetch(object *record.Object, offset, n int64) {
	for c := range chunks(object, offset, n) {
		name := c.name()
		if _, busy := s.prefetched.Load(name); busy || s.opts.Cache.Has(name) || s.prefetches.Acquire(s.life, 1) != nil {
			continue
		}
		s.prefetched.Store(name, true)
		s.work.Go(func() {
			defer s.prefetches.Release(1)
			defer s.prefetched.Delete(name)
			_, _ = s.fetch(c) // the read that wants it will try again, and say why it cannot
		})
	}
}
