package linked

import (
	"slices"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// Objects of at most one block stay in memory once they have been read whole from the cache. Finding and opening a
// chunk's file costs more than all the rest of such a read.

// hotKey names one version of an object in Shared.hot.
type hotKey struct {
	link     *Link
	key, tag string
	size     int64
}

func (k hotKey) memory() int64 {
	const overhead = 192
	return overhead + int64(len(k.key)+len(k.tag)) + k.size
}

// readSmall fills p from an object of one chunk, and reports whether it could do so with no request.
func (l *Link) readSmall(o *record.Plain, p []byte, offset int64) bool {
	key, fitsBlock := hotKey{link: l, key: o.GetKey(), tag: o.GetTag(), size: o.GetSize()}, o.GetSize() <= blockSize
	if fitsBlock {
		if whole, found := l.hot.Get(key); found {
			return copy(p, whole[offset:]) == len(p)
		}
	}
	if !l.chunked(o).ReadCached(0, p, offset) {
		return false
	}
	if fitsBlock && int64(len(p)) == o.GetSize() {
		l.hot.Add(key, slices.Clone(p), key.memory())
	}
	return true
}

// ReleaseMemory empties the in-memory cache of small objects.
func (s *Shared) ReleaseMemory() { s.hot.Trim(0) }
