package volume

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

const (
	// NoticesBeforeSlowing is how many invalidations may wait for a cache before writers slow down.
	NoticesBeforeSlowing = 4096
	// noticesPerSend is how many of a large change's notices are queued at a time.
	noticesPerSend = NoticesBeforeSlowing / 4
	// maxNotices is how many may wait for a cache that is stuck, before its session is ended.
	maxNotices = 1 << 18
	// cacheTimeout bounds a wait for a cache. A kernel may need a lock that the waiter's own request holds, or that a
	// stuck process holds.
	cacheTimeout = vfs.CacheLease
)

// dropEverything is the notice that makes all others needless. Only a remote cache understands it.
var dropEverything = vfs.Notice{}

// CacheFeed queues the invalidations for one session's cache.
type CacheFeed struct {
	ended  context.Context
	end    context.CancelCauseFunc
	wake   chan struct{}
	remote Remote // set if the cache is in another process

	mu     sync.Mutex
	queued map[vfs.Notice]struct{}
	// Each batch of notices has a channel that is closed once the batch has been delivered.
	queuedBatch chan struct{}   // that of the queued notices, or nil if there are none
	inFlight    []chan struct{} // those of the batches that were taken and are not yet delivered
	newestBatch chan struct{}   // the last of all those, or nil if everything has been delivered
	unseen      []unseenSpan    // until their batches have been delivered
	stuck       bool            // Nobody waits for a stuck cache until it takes a delivery again.
}

// NewRemoteFeed returns the feed of a client in another process. The feed calls end if the client falls too far behind.
func NewRemoteFeed(ended context.Context, end context.CancelCauseFunc, remote Remote) *CacheFeed {
	return &CacheFeed{ended: ended, end: end, wake: make(chan struct{}, 1), remote: remote}
}

// startCacheFeed returns a feed that delivers to a cache in this process.
func startCacheFeed(ended context.Context, end context.CancelCauseFunc, cache vfs.Cache) *CacheFeed {
	f := &CacheFeed{ended: ended, end: end, wake: make(chan struct{}, 1)}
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

// addKey queues a notice of what a change to a key of the tree makes out of date.
func (f *CacheFeed) addKey(key []byte) {
	if n := noticeOf(key); n.Ino != 0 {
		f.add(n)
	}
}

// noticeOf returns a zero notice for a key that belongs to no inode.
func noticeOf(key []byte) vfs.Notice {
	ino := filesys.Owner(key)
	if ino == 0 {
		return vfs.Notice{}
	}
	name, _ := filesys.Name(key)
	return vfs.Notice{Ino: ino, Name: name}
}

func (f *CacheFeed) add(notices ...vfs.Notice) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, n := range notices {
		f.queue(n)
	}
}

// queue is add for a caller that holds mu.
func (f *CacheFeed) queue(n vfs.Notice) {
	if f.queuedBatch == nil {
		f.queued, f.queuedBatch = map[vfs.Notice]struct{}{}, make(chan struct{})
		f.newestBatch = f.queuedBatch
		lifetime.Wake(f.wake)
	}
	_, dropsEverything := f.queued[dropEverything]
	switch {
	case dropsEverything:
	case f.remote != nil && (n == dropEverything || len(f.queued) >= 2*NoticesBeforeSlowing):
		f.queued = map[vfs.Notice]struct{}{dropEverything: {}}
	case len(f.queued) < maxNotices:
		f.queued[n] = struct{}{}
	default:
		f.end(errCacheBehind)
	}
}

func (f *CacheFeed) deliver(cache vfs.Cache) {
	queued, delivered := f.take()
	for n := range queued {
		if n.Name == "" {
			cache.InvalidateInode(n.Ino)
		} else {
			cache.InvalidateName(n.Ino, n.Name)
		}
	}
	if listener, listens := cache.(vfs.Listener); listens && len(queued) > 0 {
		listener.Changed(slices.Collect(maps.Keys(queued)))
	}
	delivered()
}

// take empties the queue. Calling delivered also counts all earlier batches as delivered: a connection may be lost with
// notices on their way, but the next connection starts by dropping everything.
func (f *CacheFeed) take() (queued map[vfs.Notice]struct{}, delivered func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	queued, batch := f.queued, f.queuedBatch
	f.queued, f.queuedBatch = nil, nil
	if batch != nil {
		f.inFlight = append(f.inFlight, batch)
	}
	return queued, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		n := slices.Index(f.inFlight, batch) + 1
		for _, earlier := range f.inFlight[:n] {
			close(earlier)
		}
		f.unseen = slices.DeleteFunc(f.unseen, func(s unseenSpan) bool {
			return slices.Contains(f.inFlight[:n], s.batch)
		})
		f.inFlight, f.stuck = slices.Delete(f.inFlight, 0, n), false
		if f.newestBatch == batch {
			f.newestBatch = nil
		}
	}
}

// await waits for the notices so far to be delivered, if at least the given number are queued.
func (f *CacheFeed) await(least int) {
	f.mu.Lock()
	batch, queued, stuck := f.newestBatch, len(f.queued), f.stuck
	f.mu.Unlock()
	if batch == nil || queued < least || stuck {
		return
	}
	for began := time.Now(); time.Since(began) < cacheTimeout; {
		left := cacheTimeout - time.Since(began)
		if f.remote != nil {
			left = min(left, vfs.CacheLease-f.remote.Silence())
		}
		select {
		case <-batch:
			return
		case <-f.ended.Done():
			return
		case <-time.After(left):
		}
		if f.remote != nil && f.remote.Silence() >= vfs.CacheLease { // The client has emptied its cache by itself.
			return
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stuck = f.newestBatch != nil
}

// startOver is for a client's new connection, whose kernel may have missed anything.
func (f *CacheFeed) startOver() {
	f.add(dropEverything)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stuck = false
}

// AwaitNotices waits until a remote client's cache has something to drop. The first notice on each connection drops
// everything. Other sessions' syncs wait until delivered is called.
func (s *Session) AwaitNotices(ctx context.Context) (_ []vfs.Notice, delivered func(), err error) {
	for {
		queued, delivered, err := s.takeNotices(ctx)
		if err != nil {
			lifetime.Wake(s.cache.wake) // This call may have taken a signal that was meant for the next connection.
			return nil, nil, err
		}
		if len(queued) > 0 {
			return slices.Collect(maps.Keys(queued)), delivered, nil
		}
		select {
		case <-s.cache.wake:
		case <-s.ended.Done():
		case <-ctx.Done():
		}
	}
}

// takeNotices locks the volume, so that a connection which has been replaced takes nothing from the next one.
func (s *Session) takeNotices(ctx context.Context) (queued map[vfs.Notice]struct{}, delivered func(), err error) {
	s.volume.RLock()
	defer s.volume.RUnlock()
	if err := s.Err(); err != nil {
		return nil, nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	queued, delivered = s.cache.take()
	return queued, delivered, nil
}
