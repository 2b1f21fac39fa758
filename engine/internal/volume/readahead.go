package volume

import (
	"sync"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/readahead"
)

const (
	// maxReadAhead keeps enough requests going for a gigabyte a second from a bucket that is 50 ms away.
	maxReadAhead = 64 << 20
	// maxReadAheads is how many files may be reading ahead at one moment.
	maxReadAheads = 16
	// maxExtentsAhead bounds how many extents of a fragmented file are looked up at once.
	maxExtentsAhead = 4096
)

// readAhead follows the reads of one open file. It goes by the file's extents and not by addresses, so it works for a
// file that was written in any order.
type readAhead struct {
	mu       sync.Mutex
	detector readahead.Detector
	running  bool // set while a goroutine is reading ahead
}

// noteRead starts to fetch what follows a read, if the file is being read in order.
func (f *File) noteRead(offset, n int64) {
	v, ahead := f.session.volume, &f.ahead
	if !v.tenant.MayBeCold() {
		return
	}
	ahead.mu.Lock()
	defer ahead.mu.Unlock()
	g := v.group
	policy := readahead.Policy{MinBytes: 1 << 20, MinReads: 3, Growth: 8, MaxWindow: min(maxReadAhead, g.CacheSize/4)}
	sequential := ahead.detector.Observe(offset, n, policy)
	if !sequential || ahead.running || !ahead.detector.Due() {
		return
	}
	if g.readAheads.TryAcquire(1) {
		ahead.running = true
		go func() {
			defer g.readAheads.Release(1)
			for f.prefetchNext() {
			}
		}()
	}
}

// prefetchNext starts to fetch the next stretch that is wanted, and reports whether there was one.
func (f *File) prefetchNext() bool {
	v, ahead := f.session.volume, &f.ahead
	ahead.mu.Lock()
	from, to := ahead.detector.Pending()
	wanted := ahead.detector.Due() && f.ended.Err() == nil
	ahead.running = wanted
	ahead.mu.Unlock()
	if !wanted {
		return false
	}

	reached := to
	// An error is left for the file's reader to meet.
	ranges, _ := read(f.ended, f.session, func(view filesys.View) (ranges []journal.Range, err error) {
		err = view.Extents(f.ino, from, to, func(e filesys.Extent) bool {
			e = e.Clip(from, to)
			if e.Data.Len > 0 && !v.group.Store.InJournal(e.Data.Addr) {
				ranges = append(ranges, e.Data)
			}
			if len(ranges) == maxExtentsAhead {
				reached = e.To
			}
			return len(ranges) < maxExtentsAhead
		})
		return ranges, err
	})
	v.tenant.Prefetch(ranges)

	ahead.mu.Lock()
	defer ahead.mu.Unlock()
	ahead.detector.Requested(from, reached)
	return true
}
