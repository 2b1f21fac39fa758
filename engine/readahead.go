package engine

import (
	"sync"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
)

const (
	// minStreak is how much a file must be read in order before anything is read ahead.
	minStreak = 1 << 20
	// maxReadAhead keeps enough requests going for a gigabyte a second from a store 50 ms away.
	maxReadAhead = 64 << 20
	// maxStreams is how many files may be looking ahead at one moment.
	maxStreams = 16
	// maxExtentsAhead bounds one look at a fragmented file.
	maxExtentsAhead = 4096
)

// readAhead follows the reads of one open file. It goes by the file's extents, not by addresses, so
// it works for a file that was written in any order.
type readAhead struct {
	mu           sync.Mutex
	next, streak int64 // where reads have got to, and how much they have read in order
	done, wanted int64 // offsets in the file
	running      bool
}

// due waits until a good stretch is wanted, so that its chunks can share requests.
func (a *readAhead) due() bool { return a.wanted-a.done > (a.wanted-a.next)/8 }

// noteRead starts to fetch what follows a read, if the file is being read in order.
func (f *File) noteRead(offset, n int64) {
	e, a := f.s.e, &f.ahead
	if e.inFolder() && f.s.d.account.home == nil || e.journal.Floor() == 0 {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if slack := min(32*n, 16<<20); offset < a.next-slack || offset > a.next+slack { // a deep queue reorders them
		a.next, a.streak, a.done, a.wanted = offset, 0, 0, 0
	}
	if a.next, a.streak = max(a.next, offset+n), a.streak+n; a.streak < max(minStreak, 3*n) {
		return
	}
	window := min(8*a.streak, maxReadAhead, e.opts.CacheSize/4)
	a.done, a.wanted = max(a.done, a.next), a.next+window
	if !a.running && a.due() && e.streams.TryAcquire(1) {
		a.running = true
		go func() {
			defer e.streams.Release(1)
			for f.lookAhead() {
			}
		}()
	}
}

// lookAhead starts to fetch the next stretch that is wanted, and reports whether there was one.
func (f *File) lookAhead() bool {
	e, a := f.s.e, &f.ahead
	a.mu.Lock()
	from, to := a.done, a.wanted
	a.running = a.due() && f.ended.Err() == nil
	running := a.running
	a.mu.Unlock()
	if !running {
		return false
	}

	reached := to
	ranges, _ := read(f.ended, f.s, func(v filesys.View) (ranges []journal.Range, err error) { // a read will meet the error too
		err = v.Extents(f.ino, from, to, func(x filesys.Extent) bool {
			if x = x.Clip(from, to); x.Data.Len > 0 && !e.journal.Holds(x.Data.Addr) {
				ranges = append(ranges, x.Data)
			}
			if len(ranges) == maxExtentsAhead {
				reached = x.To
			}
			return len(ranges) < maxExtentsAhead
		})
		return ranges, err
	})
	e.packs.Prefetch(ranges) // each store passes over what it does not hold
	if h := f.s.d.account.home; h != nil {
		if c := h.connection.Load(); c != nil {
			c.Prefetch(ranges)
		}
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	if from <= a.done && a.done < reached { // otherwise the reader has jumped
		a.done = reached
	}
	return true
}
