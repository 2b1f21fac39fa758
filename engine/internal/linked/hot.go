package linked

import (
	"math"
	"slices"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// hotObjects keeps in memory the small objects that were last read from the cache. Finding and opening a chunk's file
// costs more than all the rest of such a read.
type hotObjects struct {
	mu          sync.Mutex
	objects     *simplelru.LRU[hotKey, []byte]
	used, limit int64
}

type hotKey struct {
	link     *Link
	key, tag string
	size     int64
}

func (k hotKey) memory() int64 {
	const overhead = 192
	return overhead + int64(len(k.key)+len(k.tag)) + k.size
}

func newHotObjects(limit int64) *hotObjects {
	h := &hotObjects{limit: limit}
	h.objects, _ = simplelru.NewLRU(math.MaxInt, func(k hotKey, _ []byte) { h.used -= k.memory() })
	return h
}

// readSmall fills p from an object of one chunk, and reports whether it could with no request.
func (l *Link) readSmall(o *record.Plain, p []byte, offset int64) bool {
	k := hotKey{l, o.GetKey(), o.GetTag(), o.GetSize()}
	if l.hot.readAt(k, p, offset) {
		return true
	} else if !l.readChunk(l.cached(o), 0, p, offset) {
		return false
	}
	l.hot.offer(k, p)
	return true
}

func (h *hotObjects) readAt(k hotKey, p []byte, offset int64) bool {
	if k.size > blockSize {
		return false
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	whole, found := h.objects.Get(k)
	return found && copy(p, whole[offset:]) == len(p)
}

// offer is given bytes of an object, and keeps them if they are all of a small one.
func (h *hotObjects) offer(k hotKey, p []byte) {
	if k.size > blockSize || int64(len(p)) != k.size {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.objects.Contains(k) {
		h.objects.Add(k, slices.Clone(p))
		h.used += k.memory()
	}
	for h.used > h.limit {
		h.objects.RemoveOldest()
	}
}

// Rest lets go of memory that only saves time.
func (c *Commons) Rest() {
	c.hot.mu.Lock()
	defer c.hot.mu.Unlock()
	c.hot.objects.Purge()
}
