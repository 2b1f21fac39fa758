package engine

import (
	"context"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// Cache is something, such as a kernel, that remembers a session's answers. The engine calls it
// from one goroutine, holding no lock.
type Cache interface {
	// InvalidateInode says that an inode's attributes or content changed.
	InvalidateInode(ino Ino)
	// InvalidateName says that a name in a directory came, went or changed.
	InvalidateName(dir Ino, name string)
}

const (
	// maxNotices is how many invalidations may wait before writers slow down.
	maxNotices = 4096
	// mostNotices is how many may wait for a cache that is stuck, before its session is ended.
	mostNotices = 1 << 18
	// cachePatience bounds a wait for a cache. A kernel may need a lock that the waiter's own
	// request holds, or that a stuck process does.
	cachePatience = 2 * time.Second
)

// notice is an inode, or with a name an entry in it.
type notice struct {
	ino  Ino
	name string
}

// cacheFeed queues invalidations for one Cache.
type cacheFeed struct {
	ended context.Context
	end   context.CancelCauseFunc
	wake  chan struct{}

	mu        sync.Mutex
	queued    map[notice]struct{}
	delivered chan struct{} // closed once everything queued so far has been; nil if it has
	next      chan struct{} // delivered, if the feed has not yet taken the queue
	stuck     bool          // nobody waits for it until it moves again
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
		f.add(notice{ino, name})
	}
}

func (f *cacheFeed) add(n notice) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.next == nil {
		f.queued, f.next = map[notice]struct{}{}, make(chan struct{})
		f.delivered = f.next
		wake(f.wake)
	}
	if len(f.queued) < mostNotices {
		f.queued[n] = struct{}{}
	} else {
		f.end(errs.New(ErrStale, "the session's cache fell too far behind the disk"))
	}
}

func (f *cacheFeed) deliver(cache Cache) {
	f.mu.Lock()
	queued, done := f.queued, f.next
	f.queued, f.next = nil, nil
	f.mu.Unlock()

	for n := range queued {
		if n.name == "" {
			cache.InvalidateInode(n.ino)
		} else {
			cache.InvalidateName(n.ino, n.name)
		}
	}

	f.mu.Lock()
	defer f.mu.Unlock()
	f.stuck = false
	if close(done); f.delivered == done {
		f.delivered = nil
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
	select {
	case <-delivered:
	case <-f.ended.Done():
	case <-time.After(cachePatience):
		f.mu.Lock()
		f.stuck = f.delivered != nil
		f.mu.Unlock()
	}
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
	return e.trees.Diff(before, after, func(key []byte) {
		for _, f := range feeds {
			f.addKey(key)
			f.await(maxNotices)
		}
	})
}
