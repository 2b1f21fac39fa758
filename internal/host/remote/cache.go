package remote

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

const (
	// cacheTime is how long a renewal is trusted. The rest of the lease gives the kernel time to drop its cache.
	cacheTime = vfs.CacheLease * 3 / 4
	// maxKnown is how many inodes and names the kernel may be told of before it must drop them all.
	maxKnown = 1 << 17
	// arrival is how long an answer may take to reach the kernel. An invalidation that is sent sooner may overtake the
	// answer, so the entry is remembered for the next drop too.
	arrival = time.Second
	// stall is how long one invalidation may hold up the rest.
	stall = 2 * time.Millisecond
)

// cache lists what the kernel may have cached, since a kernel cannot be told to drop everything at once.
type cache struct {
	kernel  vfs.Cache
	trusted atomic.Pointer[time.Time] // when the last renewal runs out
	full    chan struct{}

	mu    sync.Mutex
	known map[vfs.Notice]time.Time // when the kernel was last told of each
	fresh bool                     // the kernel has been told of something since the last drop began

	dropping   sync.Mutex     // held while a drop has not yet reached everything that it took
	unfinished sync.WaitGroup // counts the groups that are being dropped; it is added to under dropping
}

func newCache(kernel vfs.Cache) *cache {
	c := &cache{kernel: kernel, known: map[vfs.Notice]time.Time{}, full: make(chan struct{}, 1)}
	c.renewed(time.Now())
	return c
}

func (c *cache) renewed(asked time.Time) { c.trusted.Store(new(asked.Add(cacheTime))) }

func (c *cache) isTrusted() bool { return time.Until(*c.trusted.Load()) > 0 }

// note is called with each answer, before the kernel has it.
func (c *cache) note(told ...vfs.Notice) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, n := range told {
		if n.Ino != 0 {
			c.known[n], c.known[vfs.Notice{Ino: n.Ino}], c.fresh = now, now, true
		}
	}
	if len(c.known) >= maxKnown {
		signal(c.full)
	}
}

// follow carries out the invalidations that a server sends, and acknowledges each batch.
func (c *cache) follow(conn *connection) {
	for {
		select {
		case notices := <-conn.notices:
			c.dropNoticed(notices)
			conn.send(&wire.Request{Op: wire.Op_OP_DROPPED}, nil)
		case <-conn.ended.Done():
			return
		}
	}
}

func (c *cache) dropNoticed(notices []*wire.Place) {
	var changes []vfs.Notice
	for _, n := range notices {
		change := vfs.Notice{Ino: n.Inode(), Name: n.Text()}
		if change.Ino == 0 {
			c.dropAll()()
		} else {
			c.drop(change)
		}
		changes = append(changes, change)
	}
	if listener, listens := c.kernel.(vfs.Listener); listens && len(changes) > 0 {
		listener.Changed(changes)
	}
}

// guard empties the kernel's cache whenever it cannot be trusted, and when the session fails.
func (c *cache) guard(ended context.Context) {
	for emptied := time.Now(); ; {
		left := time.Until(*c.trusted.Load())
		c.mu.Lock()
		fresh := c.fresh
		c.mu.Unlock()
		if left <= 0 && fresh {
			c.dropAll()
		}
		select {
		case <-time.After(max(left, renewal/2)):
		case <-c.full:
			if time.Since(emptied) > arrival { // Newer entries would stay in the list anyway.
				c.dropAll()
				emptied = time.Now()
			}
		case <-ended.Done():
			if !errors.Is(context.Cause(ended), errUnmounted) {
				c.dropAll()
			}
			return
		}
	}
}

func (c *cache) drop(n vfs.Notice) {
	if n.Name == "" {
		c.kernel.InvalidateInode(n.Ino)
	} else {
		c.kernel.InvalidateName(n.Ino, n.Name)
	}
}

// dropAll starts to invalidate everything that the kernel may hold, and returns a function that waits for the end.
//
// The kernel blocks the invalidation of a file's pages, or of a directory's names, while a request about it is waiting
// for the server. That must not hold up the rest, so dropAll goes on after a moment. Programs cannot reach the blocked
// names meanwhile, because every inode is invalidated first, and a path lookup needs each directory's attributes.
func (c *cache) dropAll() (wait func()) {
	c.dropping.Lock()
	defer c.dropping.Unlock()
	inodes, names := c.take()
	var groups sync.WaitGroup
	timer := time.NewTimer(stall)
	defer timer.Stop()
	for _, group := range slices.Concat(inodes, names) {
		done := make(chan struct{})
		c.unfinished.Add(1)
		groups.Go(func() {
			defer c.unfinished.Done()
			defer close(done)
			for _, n := range group {
				c.drop(n)
			}
		})
		timer.Reset(stall)
		select {
		case <-done:
		case <-timer.C:
		}
	}
	return groups.Wait
}

// take returns everything known, in groups. One waiting request can block only one group.
func (c *cache) take() (inodes, names [][]vfs.Notice) {
	c.mu.Lock()
	defer c.mu.Unlock()
	byDir, arrived := map[vfs.Ino][]vfs.Notice{}, time.Now().Add(-arrival)
	for n, told := range c.known {
		if n.Name == "" {
			inodes = append(inodes, []vfs.Notice{n})
		} else {
			byDir[n.Ino] = append(byDir[n.Ino], n)
		}
		if told.Before(arrived) {
			delete(c.known, n)
		}
	}
	for _, group := range byDir {
		names = append(names, group)
	}
	c.fresh = false
	return inodes, names
}
