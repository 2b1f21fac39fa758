package fetch

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/errs"
)

// retention is how long bulk read-ahead stays in memory for its reader, who afterwards finds it in the cache.
const retention = 500 * time.Millisecond

// errUnneeded ends a request that was never sent. Anyone who has joined it tries again.
var errUnneeded = errors.New("the chunk is already in the cache")

// request is one download of consecutive chunks.
type request struct {
	object Object
	first  int64
	names  []string // of its chunks

	done chan struct{} // closed once data or err is set
	data []byte
	err  error

	served        atomic.Int64  // the bytes that readers have copied
	consumed      chan struct{} // closed once there is no reason to retain the data
	stopRetaining func()        // closes consumed
	ended         chan struct{} // closed once the request has left Fetcher.active

	// refs counts the readers that have joined, and one for Fetcher.active. The last to go recycles the buffer.
	refs   atomic.Int32
	buffer []byte // nil unless it is from a pool
}

// join returns the request for a chunk, or nil. The caller must release it.
func (f *Fetcher) join(o Object, index int64) *request {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.active) == 0 { // Reads from a warm cache need not build the chunk's name here.
		return nil
	}
	r := f.active[o.ChunkName(index)]
	if r != nil {
		r.refs.Add(1)
	}
	return r
}

// joinOrAdd is like join, but if the first chunk has no request, it adds one for up to n chunks that have none. The
// caller must then run the new request, or fail it.
func (f *Fetcher) joinOrAdd(o Object, first, n int64) (r *request, isNew bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if r := f.active[o.ChunkName(first)]; r != nil {
		r.refs.Add(1)
		return r, false
	}
	r = &request{
		object: o, first: first, done: make(chan struct{}), consumed: make(chan struct{}), ended: make(chan struct{}),
	}
	r.stopRetaining = sync.OnceFunc(func() { close(r.consumed) })
	r.refs.Store(2)
	for index := first; index < first+n; index++ {
		name := o.ChunkName(index)
		if f.active[name] != nil {
			break
		}
		f.active[name] = r
		r.names = append(r.names, name)
	}
	return r, true
}

// run downloads a request's chunks, and stores them in the cache.
func (f *Fetcher) run(r *request, bulk bool) {
	data := r.allocate()
	if err := r.object.Download(f.life, data, r.first*ChunkSize); err != nil {
		f.fail(r, err)
		return
	}
	r.data = data
	close(r.done)
	defer f.end(r)

	put := f.opts.Cache.Put
	if bulk {
		put = f.opts.Cache.PutBulk
	}
	for i := range r.names {
		r.object.WriteCached(r.first+int64(i), data[i*ChunkSize:min((i+1)*ChunkSize, len(data))], put)
	}
	if bulk {
		select {
		case <-r.consumed:
		case <-f.life.Done():
		case <-time.After(retention):
		}
	}
}

// fail ends a request before it wakes the readers, so that one who tries again makes a new request.
func (f *Fetcher) fail(r *request, err error) {
	r.err = err
	if f.life.Err() != nil {
		r.err = errs.ErrClosed
	}
	f.end(r)
	close(r.done)
}

func (f *Fetcher) end(r *request) {
	f.mu.Lock()
	for _, name := range r.names {
		delete(f.active, name)
	}
	f.mu.Unlock()
	close(r.ended)
	r.release()
}

// allocate returns space for the request's chunks.
func (r *request) allocate() []byte {
	size := min(int64(len(r.names))*ChunkSize, r.object.Size()-r.first*ChunkSize)
	r.buffer = bufpool.Get(int(size))
	return r.buffer
}

func (r *request) release() {
	if r.refs.Add(-1) == 0 {
		bufpool.Put(r.buffer)
	}
}

// succeeded reports whether the data has arrived. It does not wait.
func (r *request) succeeded() bool {
	select {
	case <-r.done:
		return r.err == nil
	default:
		return false
	}
}

// copyTo fills p from one of the chunks of a request that has succeeded.
func (r *request) copyTo(p []byte, index, skip int64) {
	r.noteServed(int64(copy(p, r.data[(index-r.first)*ChunkSize+skip:])))
}

func (r *request) noteServed(n int64) {
	if r.served.Add(n) >= int64(len(r.data)) {
		r.stopRetaining()
	}
}
