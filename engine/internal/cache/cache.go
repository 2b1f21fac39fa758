// Package cache keeps pieces of the bucket's objects as files in one folder, within a limit, and
// across restarts. With a key, none of those files holds plain text.
//
// It promises nothing about what it returns. Its files are never synced, anybody may delete or
// change them, and a failed write is not reported. The caller verifies what it reads, and drops
// what does not verify.
package cache

import (
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/internal/lru"
	"github.com/coppicefs/coppice/internal/uncached"
)

// Cache is a folder of pieces, each of which is a file. It is safe for concurrent use.
type Cache struct {
	// The cache's users count the reads that did not wait for a bucket, and those that did.
	Hits, Misses atomic.Int64

	folder   *folder
	files    *lru.Cache[string, *usage]   // by name; removing an entry deletes its file
	hot      *lru.Cache[string, struct{}] // those of files that have been read repeatedly
	reserved atomic.Int64                 // the space for files that are being written
	pinned   atomic.Int64                 // the space of pinned pieces, which are not among files

	directWrites *semaphore.Weighted

	mu     sync.Mutex // held for any change to files or reserved
	limit  int64
	added  int64 // the space of all the pieces that have been put
	closed bool
}

// A scan reads each piece once, and would push everything else out of a plain LRU. So a piece that is read again and
// again is hot, and is passed over when its turn to be evicted comes. Hot pieces take at most three quarters of the
// cache. So that a new working set can take their place, a piece cools once the cache has been filled hotFills times
// since it was last read.
const hotFills = 8

// A direct write takes less CPU, but waits for the disk. With maxDirectWrites waiting, the disk is not keeping up,
// and further pieces are buffered so that read-ahead can go on.
const maxDirectWrites = 8

// usage is what the cache knows of one piece. Cache.mu guards it.
type usage struct {
	size, bytesRead int64
	lastRead        int64 // Cache.added, when it was last read
}

// Open returns the cache in a folder. It answers reads at once, while it scans the folder in the background. The key
// may be nil.
func Open(fsys vfs.FS, dir string, limit int64, key *Key) *Cache {
	c := &Cache{folder: newFolder(fsys, dir, key), limit: limit, directWrites: semaphore.NewWeighted(maxDirectWrites)}
	c.hot = lru.New[string, struct{}](limit/4*3, nil)
	c.files = lru.New[string, *usage](limit, func(name string) {
		c.hot.Remove(name)
		c.folder.remove(name)
	})
	c.files.Spare = c.isHot
	c.mu.Lock()
	go func() {
		defer c.mu.Unlock()
		c.scan()
	}()
	return c
}

// scan adopts the files that an earlier run left, oldest first.
func (c *Cache) scan() {
	for _, info := range c.folder.list(notPinned) {
		c.files.Add(info.Name(), &usage{size: info.Size()}, spaceFor(info.Size()))
	}
	c.evict()
}

// spaceFor returns the host space that a file takes, with whole blocks and its name.
func spaceFor(size int64) int64 { return (size+4095)&^4095 + 256 }

// evict deletes files until they fit beside those that are being written. The caller holds mu.
func (c *Cache) evict() { c.files.SetLimit(c.room() - c.reserved.Load()) }

// room returns what pinned pieces leave of the limit. The caller holds mu.
func (c *Cache) room() int64 { return max(0, c.limit-c.pinned.Load()) }

// resize follows a change of room. The caller holds mu.
func (c *Cache) resize() {
	c.hot.SetLimit(c.room() / 4 * 3)
	c.evict()
}

// Close waits for the scan, which may delete files. Later puts store nothing.
func (c *Cache) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	c.folder.open.Close()
}

// Used is the host space that the cache takes.
func (c *Cache) Used() int64 { return c.files.Used() + c.reserved.Load() + c.pinned.Load() }

// SetLimit changes the limit, and evicts what is past it.
func (c *Cache) SetLimit(limit int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.limit = limit
	c.resize()
}

// Has reports whether the cache lists a piece. Its file may have been deleted all the same.
func (c *Cache) Has(name string) bool {
	_, err := c.folder.fs.Stat(c.folder.path(name))
	return err == nil
}

// ReadAt fills p from a piece, and reports whether it could.
func (c *Cache) ReadAt(name string, p []byte, offset int64, form Form) bool {
	if err := c.folder.read(name, p, offset, form, uncached.File.ReadAt); err != nil {
		return false
	}
	c.NoteRead(name, len(p))
	return true
}

// NoteRead records that n bytes of a piece were read, perhaps from a copy in memory.
//
// It counts bytes, since one pass over a piece may take many reads. That pass may even read them twice, because a read
// that must wait for the next piece starts again.
func (c *Cache) NoteRead(name string, n int) {
	if !c.mu.TryLock() { // Recording the use is not worth a wait.
		return
	}
	defer c.mu.Unlock()
	u, found := c.files.Get(name)
	if !found {
		return
	}
	u.bytesRead += int64(n)
	if u.bytesRead < u.size*5/2 {
		return
	}
	u.lastRead = c.added
	if _, isHot := c.hot.Get(name); !isHot {
		c.hot.Add(name, struct{}{}, spaceFor(u.size))
	}
}

// isHot reports whether a piece is to stay, although it is the least recently used. The caller holds mu.
func (c *Cache) isHot(name string, u *usage) bool {
	_, listed := c.hot.Peek(name)
	return listed && (c.added-u.lastRead)/hotFills < c.limit
}

// Put stores a piece, making room for it first.
func (c *Cache) Put(name string, piece []byte, form Form) {
	c.put(name, piece, form, uncached.File.WriteAt)
}

// PutBulk is like Put, for a piece that should stay out of the host's page cache.
func (c *Cache) PutBulk(name string, piece []byte, form Form) {
	if !c.directWrites.TryAcquire(1) {
		c.put(name, piece, form, uncached.WriteAt)
		return
	}
	defer c.directWrites.Release(1)
	c.put(name, piece, form, uncached.WriteDirect)
}

func (c *Cache) put(name string, piece []byte, form Form, write transfer) {
	space := spaceFor(c.folder.fileSize(piece, form))
	if !c.reserve(name, space) {
		return
	}
	err := c.folder.write(name, piece, form, write)

	c.mu.Lock()
	defer c.mu.Unlock()
	c.reserved.Add(-space)
	c.added += space
	c.evict()
	c.files.Add(name, &usage{size: int64(len(piece))}, space)
	if err != nil {
		c.files.Remove(name)
	}
	c.evict() // The limit may have fallen meanwhile.
}

// reserve drops any older piece of that name, and makes room for a new one. It reports whether the new one fits.
func (c *Cache) reserve(name string, space int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return false
	}
	c.files.Remove(name)
	room := c.room()
	if c.reserved.Load() > 0 { // Otherwise a burst of read-ahead would make room for itself by evicting the hot pieces.
		room -= c.hot.Used()
	}
	if c.reserved.Load()+space > room {
		return false
	}
	c.files.SetLimit(c.room() - c.reserved.Load() - space)
	c.reserved.Add(space)
	return true
}

// Drop forgets a piece.
func (c *Cache) Drop(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.files.Remove(name) {
		c.folder.remove(name) // Somebody else may have put the file there.
	}
}
