package linked

import (
	"context"
	"sync"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
)

const (
	// minStreak is how much of an object must be read in order before anything is read ahead.
	minStreak = 512 << 10
	// Objects up to smallObject are fetched by the dozen, once a program reads them one after another.
	smallObject = 256 << 10
	// neighbourhood is how many inodes to each side are looked at for that, and for their traits. A listing
	// numbers them in order.
	neighbourhood = 32
)

// Stream follows the reads of one open file. The zero Stream is ready to use.
type Stream struct {
	mu           sync.Mutex
	next, streak int64 // where reads have got to, and how much they have read in order
	asked        int64 // the chunk that read-ahead has got to
}

// readInOrder is ReadAt, but first starts to fetch what follows if the stream is being read in order.
func (l *Link) readInOrder(ctx context.Context, s *Stream, object *record.Plain, p []byte, offset int64) error {
	if s != nil && object.GetSize() > chunkSize {
		l.readAhead(s, l.cached(object), offset, int64(len(p)))
	}
	return l.ReadAt(ctx, object, p, offset)
}

func (l *Link) readAhead(s *Stream, o cached, offset, n int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slack := min(32*n, 16<<20); offset < s.next-slack || offset > s.next+slack { // a deep queue reorders them
		s.next, s.streak, s.asked = offset, 0, 0
	}
	if s.next, s.streak = max(s.next, offset+n), s.streak+n; s.streak < max(minStreak, 2*n) {
		return
	}
	end := min((s.next+min(16*s.streak, l.window))/chunkSize, o.chunks())
	for s.asked = max(s.asked, s.next/chunkSize); s.asked+maxFlight <= end || s.asked < end && end == o.chunks(); {
		took, ok := l.prefetch(o, s.asked, min(maxFlight, end-s.asked))
		if !ok {
			return
		}
		s.asked += max(took, 1)
	}
}

// prefetch starts to fetch up to n chunks that the cache lacks, and returns how many. It fails if too much is under way.
func (l *Link) prefetch(o cached, first, n int64) (took int64, ok bool) {
	var wanted int64
	for wanted < n && !l.cache.Has(o.chunkName(first+wanted)) {
		wanted++
	}
	size := max(o.chunkBytes(first, wanted), smallObject) // which bounds the number of requests too
	if wanted == 0 {
		return 0, true
	} else if l.bucket.trouble() != nil || !l.ahead.TryAcquire(size) {
		return 0, false
	}
	_, took = l.launch(o, first, wanted, func() { l.ahead.Release(size) })
	return took, true
}

// ReadRemote fills in the parts of p that filesys.ReadExtents leaves, from a file's source.
func (v *Visitor) ReadRemote(
	ctx context.Context, s *Stream, ino filesys.Ino, object *record.Plain, p []byte, offset int64, extents []filesys.Extent,
) error {
	if l := v.link; object.GetSize() <= smallObject && len(extents) == 1 && extents[0].From <= offset && offset+int64(len(p)) <= min(extents[0].To, object.GetSize()) {
		if l.readSmall(object, p, offset) {
			l.cache.Hits.Add(1)
			return nil
		} else if v.misses.reads.near(ino) {
			v.fetchAround(ino)
		}
	}
	return v.link.readRemote(ctx, s, object, p, offset, extents)
}

// fetchAround starts to fetch the small files beside one.
func (v *Visitor) fetchAround(ino filesys.Ino) {
	l := v.link
	var objects []*record.Plain
	_ = v.tree().Read(func(view filesys.View) error { // the reads themselves will meet any error
		objects = objects[:0]
		for other := range around(ino) {
			source, err := linkfs.Source(view, other)
			if o := source.GetObject(); err != nil {
				return err
			} else if 0 < o.GetSize() && o.GetSize() <= smallObject && !linkfs.IsFolder(o.GetKey()) {
				objects = append(objects, o)
			}
		}
		return nil
	})
	for _, o := range objects {
		l.prefetch(l.cached(o), 0, 1)
	}
}
