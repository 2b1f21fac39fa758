// Package cache keeps pieces of the bucket's objects as files in one folder, within a limit, and
// across restarts.
//
// It promises nothing about what it returns. Its files are never synced, anybody may delete or
// change them, and a failed write is not reported. The caller verifies what it reads, and drops
// what does not verify.
package cache

import (
	"errors"
	"io/fs"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/uncached"
)

// Cache is safe for concurrent use.
type Cache struct {
	// Its users count the reads that did not wait for a bucket, and those that did.
	Hits, Misses atomic.Int64

	fs   vfs.FS
	dir  string
	used atomic.Int64

	mu    sync.Mutex
	limit int64
	files *simplelru.LRU[string, int64] // the space that each takes
}

// Open returns the cache in a folder. It answers reads at once, while it takes stock of the folder
// in the background.
func Open(fsys vfs.FS, dir string, limit int64) *Cache {
	c := &Cache{fs: fsys, dir: dir, limit: limit}
	c.files, _ = simplelru.NewLRU(math.MaxInt, func(name string, space int64) {
		_ = c.fs.Remove(c.path(name)) // one that stays is found at the next start
		c.used.Add(-space)
	})
	c.mu.Lock()
	go func() {
		defer c.mu.Unlock()
		c.takeStock()
	}()
	return c
}

func (c *Cache) takeStock() {
	names, _ := c.fs.List(c.dir)
	var found []fs.FileInfo
	for _, name := range names {
		if info, err := c.fs.Stat(c.path(name)); err == nil {
			found = append(found, info)
		}
	}
	slices.SortFunc(found, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	for _, info := range found {
		c.used.Add(spaceFor(info.Size()))
		c.files.Add(info.Name(), spaceFor(info.Size()))
	}
	c.evict()
}

func (c *Cache) path(name string) string { return c.fs.PathJoin(c.dir, name) }

// spaceFor allows for the host's blocks, and for the file's name.
func spaceFor(size int64) int64 { return (size+4095)&^4095 + 256 }

func (c *Cache) evict() {
	for c.used.Load() > c.limit && c.files.Len() > 0 {
		c.files.RemoveOldest()
	}
}

// Close waits until the cache has taken stock, which may delete files.
func (c *Cache) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.limit = 0
}

// Used is the host space that the cache takes.
func (c *Cache) Used() int64 { return c.used.Load() }

// SetLimit changes the limit, and evicts what is past it.
func (c *Cache) SetLimit(limit int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.limit = limit
	c.evict()
}

// Has reports whether a piece seems to be there.
func (c *Cache) Has(name string) bool {
	_, err := c.fs.Stat(c.path(name))
	return err == nil
}

// ReadAt fills p from a piece, and reports whether it could.
func (c *Cache) ReadAt(name string, p []byte, offset int64) bool {
	n, found := c.read(c.path(name), p, offset)
	if found && c.mu.TryLock() { // a read is not worth waiting to record
		c.files.Get(name)
		c.mu.Unlock()
	}
	return found && n == len(p)
}

// read goes straight to the host if it can. Making an os.File costs more than reading a small piece does.
func (c *Cache) read(path string, p []byte, offset int64) (n int, found bool) {
	if c.fs != vfs.Default {
		f, err := c.fs.Open(path)
		if err != nil {
			return 0, false
		}
		n, _ = f.ReadAt(p, offset)
		return n, f.Close() == nil
	}
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, false
	}
	n, _ = unix.Pread(fd, p, offset)
	return n, unix.Close(fd) == nil
}

// Put stores a piece, making room for it first.
func (c *Cache) Put(name string, piece []byte) { c.put(name, piece, uncached.File.WriteAt) }

// PutBulk is Put for a piece that is not worth a place in the host's page cache.
func (c *Cache) PutBulk(name string, piece []byte) { c.put(name, piece, uncached.WriteAt) }

type writeAt func(uncached.File, []byte, int64) (int, error)

func (c *Cache) put(name string, piece []byte, write writeAt) {
	space := spaceFor(int64(len(piece)))
	c.mu.Lock()
	c.files.Remove(name)
	c.used.Add(space)
	c.evict()
	fits := c.used.Load() <= c.limit
	c.mu.Unlock()

	stored := fits && c.store(name, piece, write) == nil
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.files.Contains(name) {
		c.used.Add(-space) // another Put of it was quicker
	} else if c.files.Add(name, space); !stored {
		c.files.Remove(name)
	}
}

func (c *Cache) store(name string, piece []byte, write writeAt) error {
	if err := c.fs.MkdirAll(c.dir, 0o700); err != nil {
		return err
	}
	f, err := c.fs.Create(c.path(name), vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	_, err = write(f, piece, 0)
	return errors.Join(err, f.Close())
}

// Drop forgets a piece.
func (c *Cache) Drop(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.files.Remove(name) {
		_ = c.fs.Remove(c.path(name)) // somebody else may have put it there
	}
}
