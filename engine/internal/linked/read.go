package linked

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// maxFlight is the most chunks in one request.
	maxFlight = 4
	// bulkObject is the size from which an object is cached past the host's page cache, where it would push out
	// what other disks use. Its read-ahead stays in memory for its reader, up to maxLayover.
	bulkObject = 16 << 20
	maxLayover = time.Second
)

// ErrGone is for an object that the bucket no longer has, and that was not kept.
var ErrGone = errs.New(errs.ErrStale, "somebody else has replaced or deleted the object in the linked bucket")

var flightBuffers [maxFlight + 1]sync.Pool // by number of chunks

// reader has the requests for chunks that are under way.
type reader struct {
	mu      sync.Mutex
	flights map[string]*flight // by the name of each chunk
}

// flight is a request for neighbouring chunks. Whoever wants one of them reads from its buffer, until they are in the cache.
type flight struct {
	first  int64
	landed chan struct{}
	err    error
	served atomic.Int64
	spent  chan struct{} // closed once all its bytes have been read

	mu      sync.RWMutex
	fetched []byte
}

func (f *flight) readAt(p []byte, offset int64) bool {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if f.fetched == nil {
		return false
	}
	n, size := int64(copy(p, f.fetched[offset-f.first*chunkSize:])), int64(len(f.fetched))
	if served := f.served.Add(n); served >= size && served-n < size {
		close(f.spent)
	}
	return true
}

func (f *flight) hold(fetched []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.fetched = fetched
}

// ReadAt fills p from one version of an object.
func (l *Link) ReadAt(ctx context.Context, object *record.Plain, p []byte, offset int64) error {
	if offset+int64(len(p)) > object.GetSize() {
		return errs.New(errs.ErrDamaged, "a file has bytes past the end of its object %q", object.GetKey())
	}
	for o := l.cached(object); len(p) > 0; {
		n := min(int64(len(p)), chunkSize-offset%chunkSize)
		if err := l.readWithin(ctx, o, p[:n], offset); err != nil {
			return err
		}
		p, offset = p[n:], offset+n
	}
	return nil
}

// readWithin reads from one chunk.
func (l *Link) readWithin(ctx context.Context, o cached, p []byte, offset int64) error {
	index := offset / chunkSize
	l.reader.mu.Lock()
	f := l.reader.flights[o.chunkName(index)]
	l.reader.mu.Unlock()
	if f == nil {
		if l.readChunk(o, index, p, offset%chunkSize) {
			l.cache.Hits.Add(1)
			return nil
		}
		f, _ = l.launch(o, index, 1, func() {})
	}
	select {
	case <-f.landed:
		l.cache.Hits.Add(1)
	default:
		l.cache.Misses.Add(1)
	}
	if err := l.bucket.await(ctx, f.landed, l.bucket.patience()); err != nil {
		return err
	} else if f.err != nil || f.readAt(p, offset) || l.readChunk(o, index, p, offset%chunkSize) {
		return f.err
	}
	return l.fetch(ctx, o.Plain, p, offset) // the cache has no room
}

// launch returns the flight of a chunk. If there is none, it starts one for up to n that are not on their way,
// and calls done when that has ended. It returns how many it took.
func (l *Link) launch(o cached, first, n int64, done func()) (f *flight, took int64) {
	r := &l.reader
	r.mu.Lock()
	defer r.mu.Unlock()
	if f = r.flights[o.chunkName(first)]; f != nil {
		done()
		return f, 0
	} else if r.flights == nil {
		r.flights = map[string]*flight{}
	}
	f = &flight{first: first, landed: make(chan struct{}), spent: make(chan struct{})}
	for ; took < n && r.flights[o.chunkName(first+took)] == nil; took++ {
		r.flights[o.chunkName(first+took)] = f
	}
	if !l.Go(func() {
		defer done()
		l.fly(f, o, took)
	}) {
		f.err = errs.ErrClosed
		close(f.landed)
	}
	return f, took
}

func (l *Link) fly(f *flight, o cached, n int64) {
	size := o.chunkBytes(f.first, n)
	var buffer []byte
	if size < n*chunkSize {
		buffer = make([]byte, size)
	} else {
		pooled, _ := flightBuffers[n].Get().(*[]byte)
		if pooled == nil {
			pooled = new(make([]byte, size))
		}
		defer flightBuffers[n].Put(pooled)
		buffer = *pooled
	}
	if f.err = l.fetch(l.ended, o.Plain, buffer, f.first*chunkSize); f.err == nil {
		f.hold(buffer)
	}
	forget := func() {
		l.reader.mu.Lock()
		defer l.reader.mu.Unlock()
		for i := range n {
			delete(l.reader.flights, o.chunkName(f.first+i))
		}
	}
	if f.err != nil { // so that whoever tries again makes a new request
		forget()
		close(f.landed)
		return
	}
	close(f.landed)
	put, bulk := l.cache.Put, n > 1 && o.GetSize() >= bulkObject
	if bulk {
		put = l.cache.PutBulk
	}
	for i := range n {
		l.storeChunk(o, f.first+i, buffer[i*chunkSize:][:o.chunkBytes(f.first+i, 1)], put)
	}
	if bulk {
		select {
		case <-f.spent:
		case <-time.After(maxLayover):
		case <-l.ended.Done():
		}
	}
	forget()
	f.hold(nil)
}

// file reads an inode of a tree that does not change, or whose inode does not.
type file struct {
	ctx    context.Context
	link   *Link
	tree   Tree
	ino    filesys.Ino
	source *record.Plain
	stream *Stream
}

func (f file) ReadAt(p []byte, offset int64) (int, error) {
	extents, err := get(f.tree, func(v filesys.View) (extents []filesys.Extent, err error) {
		err = v.Extents(f.ino, offset, offset+int64(len(p)), func(e filesys.Extent) bool {
			extents = append(extents, e)
			return true
		})
		return extents, err
	})
	if err == nil {
		err = filesys.ReadExtents(f.link.host, p, offset, extents)
	}
	if err == nil {
		err = f.link.readRemote(f.ctx, f.stream, f.source, p, offset, extents)
	}
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

func (l *Link) readRemote(ctx context.Context, s *Stream, object *record.Plain, p []byte, offset int64, extents []filesys.Extent) error {
	for _, e := range extents {
		if e = e.Clip(offset, offset+int64(len(p))); e.Remote {
			if err := l.readInOrder(ctx, s, object, p[e.From-offset:e.To-offset], e.From); err != nil {
				return err
			}
		}
	}
	return nil
}
