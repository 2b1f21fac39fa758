package engine

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// maxNotices is how many invalidations may wait before writers slow down.
	maxNotices = 4096
	// mostNotices is how many may wait for a cache that is stuck, before its session is ended.
	mostNotices = 1 << 18
	// cachePatience bounds a wait for a cache. A kernel may need a lock that the waiter's own
	// request holds, or that a stuck process does.
	cachePatience = CacheLease
)

// cacheFeed queues invalidations for one cache.
type cacheFeed struct {
	ended context.Context
	end   context.CancelCauseFunc
	wake  chan struct{}
	lease *lease // set if the cache is in another process, which can drop everything at once

	mu        sync.Mutex
	queued    map[Notice]struct{}
	delivered chan struct{}   // closed once everything queued so far has been; nil if it has
	next      chan struct{}   // delivered, if the feed has not yet taken the queue
	taken     []chan struct{} // those that it has taken, and not yet delivered
	stuck     bool            // nobody waits for it until it moves again
}

func startCacheFeed(ended context.Context, end context.CancelCauseFunc, cache Cache) *cacheFeed {
	f := &cacheFeed{ended: ended, end: end, wake: make(chan struct{}, 1)}
	go func() {
		for {
			select {
			case <-f.wake:
				f.deliver(cache)
			case <-ended.Done():
				return
			}
		}
	}()
	return f
}

// addKey queues what a change to a key makes out of date.
func (f *cacheFeed) addKey(key []byte) {
	if ino := filesys.Owner(key); ino != 0 {
		name, _ := filesys.Name(key)
		f.add(Notice{Ino: ino, Name: name})
	}
}

func (f *cacheFeed) add(n Notice) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.next == nil {
		f.queued, f.next = map[Notice]struct{}{}, make(chan struct{})
		f.delivered = f.next
		lifetime.Wake(f.wake)
	}
	_, everything := f.queued[Notice{}]
	switch {
	case everything:
	case f.lease != nil && (n == Notice{} || len(f.queued) >= 2*maxNotices):
		f.queued = map[Notice]struct{}{{}: {}}
	case len(f.queued) < mostNotices:
		f.queued[n] = struct{}{}
	default:
		f.end(errs.New(ErrStale, "the session's cache fell too far behind the disk"))
	}
}

func (f *cacheFeed) deliver(cache Cache) {
	queued, delivered := f.take()
	for n := range queued {
		if n.Name == "" {
			cache.InvalidateInode(n.Ino)
		} else {
			cache.InvalidateName(n.Ino, n.Name)
		}
	}
	delivered()
}

// take empties the queue. Delivering that answers for whatever was taken before it, too: a connection
// may be lost with notices on their way, but the next starts by dropping everything.
func (f *cacheFeed) take() (queued map[Notice]struct{}, delivered func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	queued, done := f.queued, f.next
	if f.queued, f.next = nil, nil; done != nil {
		f.taken = append(f.taken, done)
	}
	return queued, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		n := slices.Index(f.taken, done) + 1
		for _, earlier := range f.taken[:n] {
			close(earlier)
		}
		f.taken, f.stuck = slices.Delete(f.taken, 0, n), false
		if f.delivered == done {
			f.delivered = nil
		}
	}
}

// await waits for the queue to be delivered, if it holds at least the given number of notices.
func (f *cacheFeed) await(least int) {
	f.mu.Lock()
	delivered, queued, stuck := f.delivered, len(f.queued), f.stuck
	f.mu.Unlock()
	if delivered == nil || queued < least || stuck {
		return
	}
	for began := time.Now(); time.Since(began) < cachePatience; {
		left := cachePatience - time.Since(began)
		if f.lease != nil {
			left = min(left, CacheLease-f.lease.silence())
		}
		select {
		case <-delivered:
			return
		case <-f.ended.Done():
			return
		case <-time.After(left):
		}
		if f.lease != nil && f.lease.silence() >= CacheLease { // its client has emptied the cache by itself
			return
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stuck = f.delivered != nil
}

// startOver is for a client's new connection, whose kernel may have missed anything.
func (f *cacheFeed) startOver() {
	f.add(Notice{})
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stuck = false
}

// invalidate tells the caches of a disk's sessions, but one, of edits. It needs Engine.mu.
func (d *entry) invalidate(batch tree.Batch, except *Files) {
	for _, s := range d.sessions {
		if s.cache != nil && s != except {
			for edit := range batch.Edits() {
				s.cache.addKey(edit.Key)
			}
		}
	}
}

// feeds returns the cache feeds of a disk's sessions, but one.
func (e *Engine) feeds(d *entry, except *Files) (feeds []*cacheFeed) {
	e.mu.RLock()
	defer e.mu.RUnlock()
	for _, s := range d.sessions {
		if s.cache != nil && s != except {
			feeds = append(feeds, s.cache)
		}
	}
	return feeds
}

// awaitCaches returns once the other sessions' caches have dropped everything out of date.
func (e *Engine) awaitCaches(d *entry, except *Files) {
	for _, f := range e.feeds(d, except) {
		f.await(0)
	}
}

// collectMappedWrites has kernels hand over what was written through mmap, which they do before they drop a file's pages.
// Otherwise that would land after a rollback, and outlast it.
func (e *Engine) collectMappedWrites(d *entry) {
	if d.isBlock() {
		return
	}
	d.mu.RLock()
	for ino, files := range d.open {
		for _, f := range files {
			if f.writable && f.s.cache != nil {
				f.s.cache.add(Notice{Ino: ino})
			}
		}
	}
	d.mu.RUnlock()
	e.awaitCaches(d, nil)
}

// paceCaches holds a writer back while another session's cache is far behind.
func (e *Engine) paceCaches(d *entry, except *Files) {
	for _, f := range e.feeds(d, except) {
		f.await(maxNotices)
	}
}

// invalidateDiff tells every cache what differs between two states of a disk.
func (e *Engine) invalidateDiff(d *entry, before, after tree.Ref) error {
	feeds := e.feeds(d, nil)
	if len(feeds) == 0 {
		return nil
	}
	defer e.awaitCaches(d, nil)
	return e.trees.Diff(before, after, func(key []byte) error {
		for _, f := range feeds {
			f.addKey(key)
			f.await(maxNotices)
		}
		return nil
	})
}
