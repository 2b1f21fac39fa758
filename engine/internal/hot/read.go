package hot

import (
	"errors"

	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/uncached"
)

// ErrNoCopy is ReadAt's error for bytes that must be read elsewhere.
var ErrNoCopy = errors.New("the bytes have no copy")

// location is where the copy of one hot range is.
type location struct {
	Range
	slab *slab
	at   int64
	// The slab was in one of these two places at the time.
	buffer []byte
	piece  cache.Pinned
}

// locationOf needs Set.mu.
func locationOf(r Range, e entry) location {
	return location{Range: r, slab: e.slab, at: int64(e.at), buffer: e.slab.buffer, piece: e.slab.piece}
}

// ReadAt reads the start of a range into p, which has the range's length. It returns how many bytes it has filled, or
// with ErrNoCopy, how many have no copy. Unless it may wait for the host's disk, it fails with errs.ErrCold rather than
// do so. A copy that is damaged or missing is forgotten.
func (s *Set) ReadAt(p []byte, r Range, wait bool) (n int64, err error) {
	for {
		n, from := s.locate(r)
		if from.slab == nil {
			return n, ErrNoCopy
		}
		switch err := s.readCopy(p[:n], from, r.Offset-from.Offset, wait); {
		case err == nil:
			return n, nil
		case errors.Is(err, uncached.ErrWouldWait):
			return 0, errs.ErrCold
		}
		s.mu.Lock()
		s.removeIfIn(from.Range, from.slab) // If the copy has just moved to another slab, the next try finds it.
		s.mu.Unlock()
	}
}

// locate returns how much of the start of a range lies in one copy, and where. If the start has no copy, it returns how
// far that is so.
func (s *Set) locate(r Range) (n int64, from location) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for part, e := range s.parts(r) {
		switch {
		case e == nil || e.slab == nil:
			n += part.Len
		case n > 0:
			return n, location{}
		default:
			s.touch(e)
			return part.Len, locationOf(s.regions[keyOf(part)].rangeOf(*e), *e)
		}
	}
	return n, location{}
}

// readCopy fills p from skip bytes into a copy.
func (s *Set) readCopy(p []byte, from location, skip int64, wait bool) error {
	first := skip / blockSize * blockSize
	end := min((skip+int64(len(p))+blockSize-1)/blockSize*blockSize, from.Len)
	offset, size := from.at+storedSize(first), storedSize(end-first)
	var stored []byte
	if from.buffer != nil {
		stored = from.buffer[offset:][:size]
	} else {
		stored = bufpool.Get(int(size))
		defer bufpool.Put(stored)
		if err := s.opts.Cache.ReadPinned(from.piece, stored, offset, wait); err != nil {
			return err
		}
	}
	if !openBlocks(p, stored, from.Slice(first, 0).Addr, skip-first) {
		return errs.ErrDamaged
	}
	return nil
}
