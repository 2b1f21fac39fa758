// Package fetch reads a bucket's objects through the cache, a chunk at a time. It makes one request for a chunk however
// many readers want it, and serves them from the request's buffer until the chunk is in the cache.
//
// It verifies nothing. Each kind of Object checks its own bytes.
package fetch

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// ChunkSize is the least that one request fetches, and what one file of the cache holds. It takes little longer to
	// fetch than 4 KiB would, and neighbouring bytes tend to be read together.
	ChunkSize = 1 << 20
	// MaxChunks is the most chunks in one request. Larger requests cost less for each byte, but their readers wait
	// longer.
	MaxChunks = 4
)

// Object is an object that never changes. Its chunks are numbered from zero.
type Object interface {
	Size() int64
	// ChunkName returns the name of a chunk in the cache. No other bytes may ever have that name.
	ChunkName(index int64) string
	// Download fills p from the bucket.
	Download(ctx context.Context, p []byte, offset int64) error
	// WriteCached passes a chunk to put, in the form that ReadCached expects.
	WriteCached(index int64, chunk []byte, put Put)
	// ReadCached fills p from a chunk in the cache, from skip bytes into it, and reports whether it could.
	ReadCached(index int64, p []byte, skip int64) bool
}

// Put stores a piece in the cache.
type Put func(name string, piece []byte, form cache.Form)

// Options configure a Fetcher.
type Options struct {
	Cache *cache.Cache
	// Go runs work in the background, and reports whether it could.
	Go func(work func()) bool
	// Await, if set, waits until done is closed, or returns an error to abandon the read. The read's request then runs
	// in the background, so that it can outlive the read. Without Await, a read makes its request itself.
	Await func(ctx context.Context, done <-chan struct{}) error
	// Reads, if set, limits the requests that reads make. Read-ahead does not count against it.
	Reads *semaphore.Weighted
}

// Fetcher reads objects through the cache. It is safe for concurrent use.
type Fetcher struct {
	opts Options
	life context.Context

	mu     sync.Mutex
	active map[string]*request // by the name of each of a request's chunks
}

// New returns a Fetcher whose requests end with life.
func New(life context.Context, opts Options) *Fetcher {
	return &Fetcher{opts: opts, life: life, active: map[string]*request{}}
}

// Read fills p from an object. If it would have to wait for the bucket and may not, it fails with errs.ErrCold.
func (f *Fetcher) Read(ctx context.Context, o Object, p []byte, offset int64, wait bool) error {
	if offset+int64(len(p)) > o.Size() {
		return errs.New(errs.ErrDamaged, "a read of %d bytes at %d passes the end of an object of %d", len(p), offset,
			o.Size())
	}
	for len(p) > 0 {
		index, skip := offset/ChunkSize, offset%ChunkSize
		part := p[:min(int64(len(p)), ChunkSize-skip)]
		switch {
		case f.readLocal(o, index, part, skip):
			f.opts.Cache.Hits.Add(1)
		case !wait:
			return errs.ErrCold
		default:
			f.opts.Cache.Misses.Add(1)
			if err := f.readRemote(ctx, o, index, part, skip); err != nil {
				return err
			}
		}
		p, offset = p[len(part):], offset+int64(len(part))
	}
	return nil
}

// View passes n bytes of an object to use, with no copy, if a request has them in memory. It reports whether it did.
// The bytes must be neither changed nor kept.
func (f *Fetcher) View(o Object, offset, n int64, use func([]byte)) bool {
	r := f.join(o, offset/ChunkSize)
	if r == nil {
		return false
	}
	defer r.release()
	skip := offset - r.first*ChunkSize
	if !r.succeeded() || skip+n > int64(len(r.data)) {
		return false
	}
	f.opts.Cache.Hits.Add(1)
	use(r.data[skip:][:n])
	r.noteServed(n)
	return true
}

// readLocal fills p from a request's buffer or from the cache, and reports whether it could.
func (f *Fetcher) readLocal(o Object, index int64, p []byte, skip int64) bool {
	if r := f.join(o, index); r != nil {
		defer r.release()
		if r.succeeded() {
			r.copyTo(p, index, skip)
			return true
		}
	}
	return o.ReadCached(index, p, skip)
}

// readRemote fills p from the request for a chunk, which it makes if there is none.
func (f *Fetcher) readRemote(ctx context.Context, o Object, index int64, p []byte, skip int64) error {
	for {
		r, isNew := f.joinOrAdd(o, index, 1)
		if isNew && o.ReadCached(index, p, skip) { // Another request has ended since the caller looked.
			f.fail(r, errUnneeded)
			r.release()
			return nil
		}
		if isNew {
			f.startForRead(r)
		}
		err := f.await(ctx, r)
		if err == nil {
			r.copyTo(p, index, skip)
		}
		r.release()
		if err != errUnneeded { //nolint:errorlint // It is never wrapped.
			return err
		}
	}
}

func (f *Fetcher) startForRead(r *request) {
	work := func() {
		if limit := f.opts.Reads; limit != nil {
			if err := limit.Acquire(f.life, 1); err != nil {
				f.fail(r, err)
				return
			}
			defer limit.Release(1)
		}
		f.run(r, false)
	}
	if f.opts.Await == nil {
		work()
	} else if !f.opts.Go(work) {
		f.fail(r, errs.ErrClosed)
	}
}

// await returns the outcome of a request.
func (f *Fetcher) await(ctx context.Context, r *request) error {
	if f.opts.Await != nil {
		if err := f.opts.Await(ctx, r.done); err != nil {
			return err
		}
	}
	<-r.done
	return r.err
}

// Missing returns how many consecutive chunks, from first and up to n, are neither cached nor being fetched.
func (f *Fetcher) Missing(o Object, first, n int64) (missing int64) {
	for ; missing < n; missing++ {
		name := o.ChunkName(first + missing)
		f.mu.Lock()
		_, requested := f.active[name]
		f.mu.Unlock()
		if requested || f.opts.Cache.Has(name) {
			break
		}
	}
	return missing
}

// Prefetch starts one request for up to n chunks, where n is at most MaxChunks. It stops short of any chunk that is
// already being fetched. It returns how many it took, and unless that is zero, passes the same number to ended once
// the request has ended. Only a read that waits for the request learns of its failure.
//
// Bulk chunks are expected to be read once, in order. They bypass the host's page cache, and so stay in memory for a
// moment for their reader.
func (f *Fetcher) Prefetch(o Object, first, n int64, bulk bool, ended func(chunks int64)) int64 {
	if n == 0 {
		return 0
	}
	r, isNew := f.joinOrAdd(o, first, n)
	r.release()
	if !isNew {
		return 0
	}
	taken := int64(len(r.names))
	started := f.opts.Go(func() {
		defer ended(taken)
		f.run(r, bulk)
	})
	if !started {
		f.fail(r, errs.ErrClosed)
		ended(taken)
	}
	return taken
}

// Evict forgets the chunks that hold n bytes at an offset, so that the next read of them goes to the bucket.
func (f *Fetcher) Evict(o Object, offset, n int64) {
	for index := offset / ChunkSize; index*ChunkSize < offset+n; index++ {
		if r := f.join(o, index); r != nil {
			if r.succeeded() {
				r.stopRetaining()
				<-r.ended
			}
			r.release()
		}
		f.opts.Cache.Drop(o.ChunkName(index))
	}
}
