package linked

import (
	"context"
	"sync"

	"github.com/coppicefs/coppice/engine/internal/fetch"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/readahead"
)

const (
	// Read-ahead of an object of at least bulkObject bytes bypasses the host's page cache, where it would push out what
	// other disks use.
	bulkObject = 16 << 20
	// Objects of up to smallObject bytes are fetched by the dozen, once a program reads them one after another.
	smallObject = 256 << 10
	// neighbourhood is how many inodes on each side of a file count as its neighbours. A listing numbers them in order.
	neighbourhood = 32
	// maxIndexed is how many objects are remembered to have an index at their end.
	maxIndexed = 4096
)

func isSmall(o *record.Plain) bool {
	return 0 < o.GetSize() && o.GetSize() <= smallObject && !linkfs.IsFolder(o.GetKey())
}

// Stream follows the reads of one open file. The zero Stream is ready to use.
type Stream struct {
	mu       sync.Mutex
	detector readahead.Detector
}

// readInOrder is like ReadAt, but first starts to fetch what follows if the stream is being read in order.
func (l *Link) readInOrder(ctx context.Context, s *Stream, object *record.Plain, p []byte, offset int64) error {
	if s != nil && object.GetSize() > chunkSize {
		l.readAhead(s, object, offset, int64(len(p)))
	}
	return l.ReadAt(ctx, object, p, offset)
}

func (l *Link) readAhead(s *Stream, object *record.Plain, offset, n int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	policy := readahead.Policy{MinBytes: 512 << 10, MinReads: 2, Growth: 16, MaxWindow: l.window}
	perRequest := int64(fetch.MaxChunks)
	if l.isIndexed(object, offset+n) {
		policy.Growth, perRequest = 0.125, 1
	}
	sequential := s.detector.Observe(offset, n, policy)
	if !sequential {
		return
	}
	from, to := s.detector.Pending()
	chunks := (object.GetSize() + chunkSize - 1) / chunkSize
	next, end := from/chunkSize, min(to/chunkSize, chunks)
	// Only the request at the end of the object may be short.
	for next+perRequest <= end || next < end && end == chunks {
		taken, ok := l.prefetch(l.chunked(object), next, min(fetch.MaxChunks, end-next))
		if !ok {
			return
		}
		next += max(taken, 1)
		s.detector.Requested(from, next*chunkSize)
	}
}

// isIndexed notes a read that ends at an offset, and reports whether the object's end was read before its middle. Such
// an object has an index there, as a Parquet file does, and its readers want only some ranges of it.
func (l *Link) isIndexed(object *record.Plain, end int64) bool {
	o, lastChunk := l.chunked(object), (object.GetSize()-1)/chunkSize
	if _, found := l.indexed.Get(o.prefix); found {
		return true
	}
	if end <= object.GetSize()-chunkSize || l.fetcher.Missing(o, max(0, lastChunk-2), 1) == 0 {
		return false
	}
	l.indexed.Add(o.prefix, struct{}{}, 1)
	return true
}

// prefetch starts to fetch up to n chunks that the cache lacks, and returns how many. It reports false if too much is
// under way, or if the bucket is failing.
func (l *Link) prefetch(o *chunkedObject, first, n int64) (taken int64, ok bool) {
	missing := l.fetcher.Missing(o, first, n)
	if missing == 0 {
		return 0, true
	}
	cost := max(o.chunkBytes(first, missing), smallObject) // The minimum bounds the number of requests too.
	if l.bucket.readError() != nil || !l.ahead.TryAcquire(cost) {
		return 0, false
	}
	bulk := missing > 1 && o.Size() >= bulkObject
	taken = l.fetcher.Prefetch(o, first, missing, bulk, func(int64) { l.ahead.Release(cost) })
	if taken == 0 {
		l.ahead.Release(cost)
	}
	return taken, true
}

// ReadRemote fills in the parts of p that filesys.ReadExtents leaves, from a file's source.
func (ld *Loader) ReadRemote(
	ctx context.Context, s *Stream, ino filesys.Ino, object *record.Plain,
	p []byte, offset int64, extents []filesys.Extent,
) error {
	l, end := ld.link, offset+int64(len(p))
	inOneExtent := len(extents) == 1 && extents[0].From <= offset && end <= min(extents[0].To, object.GetSize())
	if object.GetSize() <= smallObject && inOneExtent {
		if l.readSmall(object, p, offset) {
			l.cache.Hits.Add(1)
			return nil
		}
		ld.noteWant(wantsBytes)
		if ld.misses.reads.near(ino) || ld.walk.isUnderWay(l.now()) {
			ld.fetchAround(ino)
		}
	}
	return l.readRemote(ctx, s, object, p, offset, extents)
}

// ReadCached reads a small object into p, which has its size, and reports whether the cache had it.
func (ld *Loader) ReadCached(object *record.Plain, p []byte) bool {
	if !isSmall(object) || !ld.link.readSmall(object, p, 0) {
		return false
	}
	ld.link.cache.Hits.Add(1)
	return true
}

// fetchAround starts to fetch the small files whose inode numbers are near ino.
func (ld *Loader) fetchAround(ino filesys.Ino) {
	l := ld.link
	var objects []*record.Plain
	_ = ld.tree().Read(func(view filesys.View) error { // The real reads will report any error.
		objects = objects[:0]
		for other := range around(ino) {
			source, err := linkfs.Source(view, other)
			if err != nil {
				return err
			}
			if o := source.GetObject(); isSmall(o) {
				objects = append(objects, o)
			}
		}
		return nil
	})
	for _, o := range objects {
		l.prefetch(l.chunked(o), 0, 1)
	}
}
