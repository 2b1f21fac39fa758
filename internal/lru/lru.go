// Package lru is a least-recently-used cache that is bounded by the total size of its entries.
//
// It adds sizes to hashicorp's LRU, which counts only entries. The libraries that bound a cache by cost, such as
// Ristretto and Otter, may refuse a new entry. That will not do here, where an operation fetches what it lacks, starts
// again, and expects to find it.
package lru

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

// Cache maps keys to values. It is safe for concurrent use.
type Cache[K comparable, V any] struct {
	// Spare, if set, is asked before an entry is evicted. An entry that it spares counts as just used, and goes only if
	// evicting the others is not enough. It must not call the cache's methods.
	Spare func(K, V) bool

	used atomic.Int64

	mu      sync.Mutex
	limit   int64
	entries *simplelru.LRU[K, entry[V]]
}

type entry[V any] struct {
	value V
	bytes int64
}

// New returns a cache of at most limit bytes. If removed is not nil, it is called for each key that leaves the cache,
// and must not call the cache's methods.
func New[K comparable, V any](limit int64, removed func(K)) *Cache[K, V] {
	c := &Cache[K, V]{limit: limit}
	c.entries, _ = simplelru.NewLRU(math.MaxInt, func(key K, e entry[V]) { // It fails only for a count below one.
		if removed != nil {
			removed(key)
		}
		c.used.Add(-e.bytes)
	})
	return c
}

// Used returns the total size of the entries. It never waits.
func (c *Cache[K, V]) Used() int64 { return c.used.Load() }

// Get returns a key's value, and marks it as the most recently used.
func (c *Cache[K, V]) Get(key K) (V, bool) {
	c.mu.Lock()
	e, found := c.entries.Get(key)
	c.mu.Unlock()
	return e.value, found
}

// Peek returns a key's value, and does not count as a use.
func (c *Cache[K, V]) Peek(key K) (V, bool) {
	c.mu.Lock()
	e, found := c.entries.Peek(key)
	c.mu.Unlock()
	return e.value, found
}

// Keys returns the keys, starting with the most recently used.
func (c *Cache[K, V]) Keys() []K {
	c.mu.Lock()
	keys := c.entries.Keys()
	c.mu.Unlock()
	slices.Reverse(keys)
	return keys
}

// Add evicts entries to make room for a value, and stores it. A key that is already there keeps its value. A value
// that is larger than the limit stays by itself, until the next one comes.
func (c *Cache[K, V]) Add(key K, value V, bytes int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries.Contains(key) {
		return
	}
	c.trim(c.limit - bytes)
	c.entries.Add(key, entry[V]{value, bytes})
	c.used.Add(bytes)
}

// Remove drops a key, and reports whether it was there.
func (c *Cache[K, V]) Remove(key K) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.entries.Remove(key)
}

// SetLimit changes the limit, and evicts entries until they fit it.
func (c *Cache[K, V]) SetLimit(limit int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.limit = limit
	c.trim(limit)
}

// Trim evicts entries until they take at most the given bytes. The limit stays as it is.
func (c *Cache[K, V]) Trim(bytes int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.trim(bytes)
}

func (c *Cache[K, V]) trim(bytes int64) {
	spared := 0
	for c.used.Load() > bytes && c.entries.Len() > 0 {
		key, oldest, _ := c.entries.GetOldest()
		if c.Spare != nil && spared < c.entries.Len() && c.Spare(key, oldest.value) {
			c.entries.Get(key)
			spared++
		} else {
			c.entries.RemoveOldest()
		}
	}
}
