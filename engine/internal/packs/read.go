package packs

import (
	"errors"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/errs"
)

type frameKey struct {
	pack  string
	index int
}

// ReadAt fills p with the bytes at addr, verified. If it would have to wait for the bucket, and
// may not, it fails with ErrCold.
func (s *Store) ReadAt(lane record.Lane, p []byte, addr journal.Addr, wait bool) error {
	for len(p) > 0 {
		pack := s.current.Load().tables[record.Partition{Home: addr.Account.Home(), Lane: lane}].find(addr)
		if pack == nil {
			return absent(addr)
		}
		n, err := s.readPart(pack, p, addr, wait)
		if errors.Is(err, errMissing) && s.moved(pack, addr) {
			continue
		}
		if err != nil {
			return err
		}
		p, addr.Offset = p[n:], addr.Offset+int64(n)
	}
	return nil
}

// moved reports whether a missing pack was cleaned away. If the store is another server's, that
// takes a look at its latest manifests.
func (s *Store) moved(pack *record.Pack, addr journal.Addr) bool {
	gone := func() bool { return nameOf(s.current.Load().tables[pack.Partition()].find(addr)) != nameOf(pack) }
	if !gone() && (!s.owned.Load() || s.fenced() != nil) {
		_, _, _ = s.reloads.Do(headName, func() (any, error) {
			last := s.current.Load()
			latest, err := s.load(s.life)
			if e := *last; err == nil && latest.head.GetJournal() == e.head.GetJournal() {
				e.tables, e.keys, e.Homes = latest.tables, latest.keys, latest.Homes
				s.current.CompareAndSwap(last, &e) // A claim that was made meanwhile has read more.
			}
			return nil, err
		})
	}
	return gone()
}

// readPart reads as much as one frame, or one resident pack, holds.
func (s *Store) readPart(pack *record.Pack, p []byte, addr journal.Addr, wait bool) (int, error) {
	if isResident(pack) {
		return s.readResident(pack, p, addr)
	}
	f, err := s.footer(pack, wait)
	if err != nil {
		return 0, err
	}
	at, ok := f.locate(journal.Range{Addr: addr, Len: int64(len(p))})
	if !ok {
		return 0, absent(addr)
	}
	key := frameKey{nameOf(pack), at.frame}
	offset, size := f.frameAt(at.frame)
	content, ok := s.memory.frames.Get(key)
	if ok {
		s.noteRead(pack.GetObject(), offset, at.len)
	} else {
		var stored []byte
		if at.len == frameSize { // Nobody is likely to want a whole frame again, so its buffer can be reused.
			stored = bufpool.Get(int(size))
			defer bufpool.Put(stored)
		} else {
			stored = make([]byte, size)
		}
		content, err = s.open(pack, stored, offset, wait)
		if err != nil {
			return 0, err
		}
		if at.len < frameSize {
			s.memory.frames.Add(key, content, frameSize)
		}
	}
	content, err = at.of(content)
	return copy(p, content), err
}

func (s *Store) footer(pack *record.Pack, wait bool) (*footer, error) {
	if f, ok := s.memory.footers.Get(nameOf(pack)); ok {
		return f, nil
	}
	content, err := s.open(pack, make([]byte, pack.GetObject().GetSize()-pack.GetFooter()), pack.GetFooter(), wait)
	if err != nil {
		return nil, err
	}
	f, err := decodeFooter(content, pack.GetFooter())
	if err == nil {
		s.memory.footers.Add(nameOf(pack), f, f.memory())
	}
	return f, err
}

// open reads a frame into stored, and returns its content. One that does not verify is dropped from
// the cache and fetched again, once.
func (s *Store) open(pack *record.Pack, stored []byte, offset int64, wait bool) (content []byte, err error) {
	object := pack.GetObject()
	codec, err := s.current.Load().keys.Codec(object.GetName(), object.GetKey())
	if err != nil {
		return nil, err
	}
	for range 2 {
		if err := s.readStored(object, stored, offset, wait); err != nil {
			return nil, err
		}
		content, err = codec.Open(stored, offset)
		if !errors.Is(err, errs.ErrDamaged) || s.opts.Cache == nil {
			break
		}
		s.evict(object, offset, int64(len(stored)))
	}
	return content, err
}
