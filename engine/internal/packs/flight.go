package packs

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// maxFlight is the most chunks in one request. Larger ones cost the store less, and wait longer.
	maxFlight = 4
	// maxLayover is how long read-ahead stays in memory for its reader, who otherwise finds it in the cache.
	maxLayover = 500 * time.Millisecond
)

var flightBuffers [maxFlight + 1]sync.Pool // by number of chunks

// flight is a request for neighbouring chunks. Whoever else wants one of them waits for it, and reads
// from its buffer until the chunks are in the cache.
type flight struct {
	chunks []chunk
	landed chan struct{} // closed once there is fetched or err
	spent  chan struct{} // closed once nobody needs the buffer
	ended  chan struct{}
	spend  func()
	served atomic.Int64
	err    error

	mu      sync.RWMutex
	fetched []byte
}

func newFlight() *flight {
	f := &flight{landed: make(chan struct{}), spent: make(chan struct{}), ended: make(chan struct{})}
	f.spend = sync.OnceFunc(func() { close(f.spent) })
	return f
}

func (f *flight) hold(fetched []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.fetched = fetched
}

// readAt fills p from one of the chunks, and reports whether the buffer had it.
func (f *flight) readAt(c chunk, p []byte, skip int64) bool {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if f.fetched == nil {
		return false
	}
	n := copy(p, f.fetched[c.offset-f.chunks[0].offset+skip:])
	if f.served.Add(int64(n)) >= int64(len(f.fetched)) {
		f.spend()
	}
	return true
}

func (s *Store) flightOf(c chunk) (*flight, bool) {
	f, ok := s.flights.Load(c.name())
	if !ok {
		return nil, false
	}
	return f.(*flight), true
}

// board adds a chunk to a flight, unless it is on another, which it then returns.
func (s *Store) board(f *flight, c chunk) *flight {
	if other, taken := s.flights.LoadOrStore(c.name(), f); taken {
		return other.(*flight)
	}
	f.chunks = append(f.chunks, c)
	return nil
}

// fly makes the request, and gives the chunks to store. It keeps the buffer until layover returns.
func (s *Store) fly(f *flight, store func(name string, piece []byte), layover func()) error {
	n, first, last := len(f.chunks), f.chunks[0], f.chunks[len(f.chunks)-1]
	buf, _ := flightBuffers[n].Get().(*[]byte)
	if buf == nil {
		buf = new(make([]byte, n*chunkSize))
	}
	defer flightBuffers[n].Put(buf)
	fetched := (*buf)[:last.offset+last.size()-first.offset]
	if err := s.get(s.life, first.object, first.offset, fetched); err != nil {
		return s.cancel(f, err)
	}
	f.hold(fetched)
	close(f.landed)
	for _, c := range f.chunks {
		store(c.name(), fetched[c.offset-first.offset:][:c.size()])
	}
	layover()
	s.end(f)
	return nil
}

// flyAhead is for chunks that are about to be read once, in order.
func (s *Store) flyAhead(f *flight) {
	_ = s.fly(f, s.opts.Cache.PutBulk, func() { // a read that waits for it is told of a failure
		select {
		case <-f.spent:
		case <-s.life.Done():
		case <-time.After(maxLayover):
		}
	})
}

// cancel ends a flight that has fetched nothing.
func (s *Store) cancel(f *flight, err error) error {
	if f.err = err; err != nil && s.life.Err() != nil {
		f.err = errs.ErrClosed
	}
	s.end(f)
	close(f.landed)
	return f.err
}

func (s *Store) end(f *flight) {
	for _, c := range f.chunks {
		s.flights.Delete(c.name())
	}
	f.hold(nil)
	close(f.ended)
}
