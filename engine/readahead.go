package engine

import (
	"sync"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/readahead"
)

const (
	// maxReadAhead keeps enough requests going for a gigabyte a second from a store 50 ms away.
	maxReadAhead = 64 << 20
	// maxReadAheads is how many files may be looking ahead at one moment.
	maxReadAheads = 16
	// maxExtentsAhead bounds one look at a fragmented file.
	maxExtentsAhead = 4096
)

// readAhead follows the reads of one open file. It goes by the file's extents, not by addresses, so
// it works for a file that was written in any order.
type readAhead struct {
	mu       sync.Mutex
	detector readahead.Detector
	running  bool // a goroutine is looking ahead
}

// noteRead starts to fetch what follows a read, if the file is being read in order.
func (f *File) noteRead(offset, n int64) {
	e, a := f.s.e, &f.ahead
	if !f.s.d.account.MayBeCold() {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	policy := readahead.Policy{MinBytes: 1 << 20, MinReads: 3, Growth: 8, MaxWindow: min(maxReadAhead, e.opts.CacheSize/4)}
	sequential := a.detector.Observe(offset, n, policy)
	if !sequential || a.running || !a.detector.Due() {
		return
	}
	if e.readAheads.TryAcquire(1) {
		a.running = true
		go func() {
			defer e.readAheads.Release(1)
			for f.lookAhead() {
			}
		}()
	}
}

// lookAhead starts to fetch the next stretch that is wanted, and reports whether there was one.
func (f *File) lookAhead() bool {
	e, a := f.s.e, &f.ahead
	a.mu.Lock()
	from, to := a.detector.Pending()
	a.running = a.detector.Due() && f.ended.Err() == nil
	running := a.running
	a.mu.Unlock()
	if !running {
		return false
	}

	reached := to
	ranges, _ := read(f.ended, f.s, func(v filesys.View) (ranges []journal.Range, err error) { // a read will meet the error too
		err = v.Extents(f.ino, from, to, func(x filesys.Extent) bool {
			if x = x.Clip(from, to); x.Data.Len > 0 && !e.store.InJournal(x.Data.Addr) {
				ranges = append(ranges, x.Data)
			}
			if len(ranges) == maxExtentsAhead {
				reached = x.To
			}
			return len(ranges) < maxExtentsAhead
		})
		return ranges, err
	})
	f.s.d.account.Prefetch(ranges)

	a.mu.Lock()
	defer a.mu.Unlock()
	a.detector.Requested(from, reached)
	return true
}
