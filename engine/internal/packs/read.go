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

// readMode says what a read may wait for.
type readMode int

const (
	waitForNothing readMode = iota
	waitForHost
	waitForBucket
)

// ReadAt fills p with the bytes at addr, verified. If it would have to wait for the bucket, and
// may not, it fails with ErrCold.
func (s *Store) ReadAt(lane record.Lane, p []byte, addr journal.Addr, wait bool) error {
	if wait {
		return s.read(lane, p, addr, waitForBucket)
	}
	return s.read(lane, p, addr, waitForHost)
}

// TryReadAt is like a ReadAt that may not wait. A small read of a folder does not wait for the host's disk either.
func (s *Store) TryReadAt(lane record.Lane, p []byte, addr journal.Addr) error {
	return s.read(lane, p, addr, waitForNothing)
}

func (s *Store) read(lane record.Lane, p []byte, addr journal.Addr, mode readMode) error {
	if mode == waitForNothing && len(p) >= frameSize { // Starting again would cost more than the wait.
		mode = waitForHost
	}
	for len(p) > 0 {
		pack := s.current.Load().tables[record.Partition{Home: addr.Account.Home(), Lane: lane}].find(addr)
		if pack == nil {
			return absent(addr)
		}
		n, err := s.readPart(pack, p, addr, mode)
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
func (s *Store) readPart(pack *record.Pack, p []byte, addr journal.Addr, mode readMode) (int, error) {
	if isResident(pack) {
		return s.readResident(pack, p, addr)
	}
	f, err := s.footer(pack, mode)
	if err != nil {
		return 0, err
	}
	at, ok := f.locate(journal.Range{Addr: addr, Len: int64(len(p))})
	if !ok {
		return 0, absent(addr)
	}
	if _, size := f.frameAt(at.frame); isSplit(size) || at.len == frameSize {
		return int(at.len), s.readFrames(pack, f, at, p[:at.len], mode)
	}
	content, err := s.wholeFrame(pack, f, at, mode)
	if err != nil {
		return 0, err
	}
	return copy(p, content[at.skip:][:at.len]), nil
}

// wholeFrame returns the content of the frame that holds a part. Memory keeps it, since the rest may be read next.
func (s *Store) wholeFrame(pack *record.Pack, f *footer, at part, mode readMode) ([]byte, error) {
	key := frameKey{nameOf(pack), at.frame}
	if content, ok := s.memory.frames.Get(key); ok {
		offset, _ := f.frameAt(at.frame)
		s.noteRead(pack.GetObject(), offset, at.len)
		return content, nil
	}
	content := make([]byte, f.contentBytes(at.frame))
	if err := s.readFrames(pack, f, f.whole(at.frame), content, mode); err != nil {
		return nil, err
	}
	s.memory.frames.Add(key, content, frameSize)
	return content, nil
}

// readFrames fills p with a part, and keeps nothing in memory.
func (s *Store) readFrames(pack *record.Pack, f *footer, at part, p []byte, mode readMode) error {
	from := f.spanOf(at)
	return s.readVerified(pack.GetObject(), from.offset, from.size, mode, func(stored []byte) error {
		return from.open(f.codec, p, stored)
	})
}

func (s *Store) footer(pack *record.Pack, mode readMode) (*footer, error) {
	if f, ok := s.memory.footers.Get(nameOf(pack)); ok {
		return f, nil
	}
	object, offset := pack.GetObject(), pack.GetFooter()
	codec, err := s.current.Load().keys.Codec(object.GetName(), object.GetKey())
	if err != nil {
		return nil, err
	}
	var f *footer
	err = s.readVerified(object, offset, object.GetSize()-offset, mode, func(stored []byte) error {
		content, err := codec.Open(stored, offset)
		if err == nil {
			f, err = decodeFooter(content, offset)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	f.codec = codec
	s.memory.footers.Add(nameOf(pack), f, f.memory())
	return f, nil
}

// readVerified passes some stored bytes of a pack to verify, which must not keep them. If it finds damage, they are
// dropped from the host's caches and read again, once.
func (s *Store) readVerified(
	object *record.Object, offset, size int64, mode readMode, verify func(stored []byte) error,
) (err error) {
	if s.opts.Cache != nil {
		viewed := s.fetcher.View(chunkedPack{s, object}, offset, size, func(stored []byte) { err = verify(stored) })
		if viewed && err == nil {
			return nil
		}
	}
	stored := bufpool.Get(int(size))
	defer bufpool.Put(stored)
	for range 2 {
		if err := s.readStored(object, stored, offset, mode); err != nil {
			return err
		}
		err = verify(stored)
		if !errors.Is(err, errs.ErrDamaged) {
			break
		}
		if s.opts.Cache != nil {
			s.evict(object, offset, size)
		} else {
			s.memory.files.Forget(object.GetName()) // A sound file may have been put in its place.
		}
	}
	return err
}
