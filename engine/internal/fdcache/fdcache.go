// Package fdcache keeps recently read files open, since opening a file costs more than a small read of it does.
package fdcache

import (
	"io"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

// Cache holds files that are open for reading, by name. It is safe for concurrent use.
type Cache[F io.Closer] struct {
	mu     sync.Mutex
	files  *simplelru.LRU[string, *Handle[F]]
	closed bool
}

// Handle is a file that stays open until the cache and every reader have let go of it.
type Handle[F io.Closer] struct {
	File F
	refs atomic.Int32
}

// Release ends a reader's use of the file.
func (h *Handle[F]) Release() {
	if h.refs.Add(-1) == 0 {
		_ = h.File.Close() // The file is read-only, so closing it can lose nothing.
	}
}

// New returns a cache of at most limit files, which must be positive.
func New[F io.Closer](limit int) *Cache[F] {
	files, _ := simplelru.NewLRU(limit, func(_ string, h *Handle[F]) { h.Release() })
	return &Cache[F]{files: files}
}

// Acquire returns a file, which it opens if need be. The caller must release it.
func (c *Cache[F]) Acquire(name string, open func(name string) (F, error)) (*Handle[F], error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	h, found := c.files.Get(name)
	if !found {
		file, err := open(name)
		if err != nil {
			return nil, err
		}
		h = &Handle[F]{File: file}
		if !c.closed {
			h.refs.Add(1)
			c.files.Add(name, h)
		}
	}
	h.refs.Add(1)
	return h, nil
}

// Forget lets go of a file. Call it after deleting the file, so that the host gets its space back.
func (c *Cache[F]) Forget(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.files.Remove(name)
}

// Close lets go of every file. From then on, a file is open only while it is being read.
func (c *Cache[F]) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	c.files.Purge()
}
