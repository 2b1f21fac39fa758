package fuse

import (
	"sync"
	"time"
)

const (
	// stallTime is how often the watchdog checks a mount's only reader. One slow request holds up others for at most
	// twice that.
	stallTime = time.Millisecond
	// soloRequests is how many requests in a row must come alone before a mount goes back to one reader.
	soloRequests = 64
	// maxIdleReaders is how many readers may be waiting for a request until then.
	maxIdleReaders = 3
)

// readers decides how many goroutines read a mount's requests. Each answers the request that it has read.
//
// Most work is one program that waits for every reply. One reader is then the quickest, since a second is only woken to
// find that there was no need. So more are added once requests overlap, or when the only one is held up.
type readers struct {
	read    func() // runs one reader, which calls took and done in turn
	budget  int    // no reader is added while unanswered requests hold this many bytes
	running sync.WaitGroup

	mu        sync.Mutex
	free      int // readers that are waiting for a request
	held      int // bytes that unanswered requests hold
	untilSolo int // counts down from soloRequests
	taken     uint64

	watch    *time.Timer
	watching bool
	seen     uint64 // taken, when the watchdog last checked
}

// run returns once every reader has left.
func (r *readers) run() {
	r.mu.Lock()
	r.watch = time.AfterFunc(stallTime, r.watchdog)
	r.add()
	r.mu.Unlock()
	r.running.Wait()
}

// add starts a reader, unless one is free or the budget is used up. Only run may call it while no reader is running.
func (r *readers) add() {
	if r.free == 0 && r.held < r.budget {
		r.free++
		r.running.Go(r.read)
	}
}

// took notes a reader's new request, and reports whether requests have been coming alone.
func (r *readers) took(q request, weight int, overlaps bool) (alone bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.free, r.taken, r.untilSolo = r.free-1, r.taken+1, max(0, r.untilSolo-1)
	r.held += weight
	if overlaps {
		r.untilSolo = soloRequests
	}
	if r.untilSolo > 0 && !q.isForget() { // The kernel sends forgets in floods, which must not add readers.
		r.add()
	} else if r.free == 0 && !r.watching {
		r.watching = true
		r.watch.Reset(stallTime)
	}
	return r.untilSolo == 0
}

// done notes that a request has been answered, and reports whether its reader should take another.
func (r *readers) done(weight int, keptOthersWaiting bool) (stay bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.held -= weight
	if keptOthersWaiting {
		r.untilSolo = soloRequests
	}
	stay = r.held < r.budget && (r.free == 0 || r.untilSolo > 0 && r.free < maxIdleReaders)
	if stay {
		r.free++
	}
	return stay
}

// watchdog adds a reader if no request has been taken since its last check. It stops when requests do, so an idle mount
// costs nothing.
func (r *readers) watchdog() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.watching = r.taken != r.seen
	if r.watching {
		r.seen = r.taken
		r.watch.Reset(stallTime)
	} else {
		r.add()
	}
}
