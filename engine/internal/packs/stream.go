package packs

import (
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/uncached"
)

// maxRun is the most content that Stream asks for at a time.
const maxRun = 1 << 20

// Stream is a shortcut for data that is read once, from a bucket that has no cache before it. It asks for many
// frames at a time, and keeps none. It returns how much of p it filled: ReadAt reads the rest, or says why not.
func (s *Store) Stream(p []byte, addr journal.Addr) (filled int) {
	for n := -1; s.opts.Cache == nil && filled < len(p) && n != 0; {
		n = s.readRun(p[filled:min(len(p), filled+maxRun)], addr)
		filled, addr.Offset = filled+n, addr.Offset+int64(n)
	}
	return filled
}

// readRun reads as far as the bytes lie together in one pack, and verify.
func (s *Store) readRun(p []byte, addr journal.Addr) (n int) {
	pack := s.current.Load().tables[record.Partition{Home: addr.Account.Home(), Lane: record.Data}].find(addr)
	if pack == nil || isResident(pack) {
		return 0
	}
	object := pack.GetObject()
	f, err := s.footer(pack, waitForBucket)
	if err != nil {
		return 0
	}
	at, ok := f.locate(journal.Range{Addr: addr, Len: int64(len(p))})
	if !ok {
		return 0
	}

	start, _ := f.frameAt(at.frame)
	end := f.frameEnds[at.frame+int(at.skip+at.run-1)/frameSize]
	start, end = start&-uncached.Alignment, min((end+uncached.Alignment-1)&-uncached.Alignment, object.GetSize())
	buf := bufpool.Get(int(end - start))
	defer bufpool.Put(buf)
	if s.get(uncached.Once(s.life), object, start, buf) != nil {
		return 0
	}
	for p = p[:at.run]; n < len(p); at = (part{frame: at.frame + 1, len: int64(min(len(p)-n, frameSize))}) {
		from := f.spanOf(at)
		if err := from.open(f.codec, p[n:][:at.len], buf[from.offset-start:]); err != nil {
			break
		}
		n += int(at.len)
	}
	return n
}
