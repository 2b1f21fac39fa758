package remote

import (
	"sync"
	"time"

	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// flushDelay is how long a streamed request waits for others to share its packet. Any other request sends it at once.
const flushDelay = 10 * time.Millisecond

// stream sends the requests that the client has answered itself, and keeps them within the server's window and credit.
type stream struct {
	conn *connection
	// turn is a lock that may be held while waiting for the server. It orders the stream, and guards the state of the
	// connection's delegation.
	turn     chan struct{}
	progress chan struct{} // signalled by each acknowledgement

	mu       sync.Mutex
	pending  []streamed // sent and not acknowledged, in order
	total    streamed   // the sum of those
	done     uint64
	credit   int64
	flushing bool // a flush is due within flushDelay
}

// streamed is what one request counts for against the window, and against the credit.
type streamed struct {
	size int
	cost int64
}

func newStream(conn *connection) *stream {
	return &stream{conn: conn, turn: make(chan struct{}, 1), progress: make(chan struct{}, 1)}
}

func (s *stream) lock()   { s.turn <- struct{}{} }
func (s *stream) unlock() { <-s.turn }

// acknowledge takes the server's report of its progress.
func (s *stream) acknowledge(p *wire.Progress) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; s.done < p.GetDone() && len(s.pending) > 0; s.done++ {
		s.total.size -= s.pending[0].size
		s.total.cost -= s.pending[0].cost
		s.pending = s.pending[1:]
	}
	s.credit = p.GetCredit()
	signal(s.progress)
}

func (s *stream) setCredit(credit int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.credit = credit
}

// send streams a request, which may add cost bytes to the disk. It first waits for room, and fails with errNotLocal if
// the credit will not cover the cost. The caller holds the stream's lock.
//
// Once there is room it does not fail. If the connection is lost after that, the request may or may not have arrived.
func (s *stream) send(r *wire.Request, payload []byte, cost int64) error {
	r.Id, r.Streamed = 0, true
	defer func() { r.Streamed = false }()
	if err := s.reserve(streamed{wire.Size(r, payload), cost}); err != nil {
		return err
	}
	if err := s.conn.out.Queue(r, payload); err != nil {
		s.conn.disconnect(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.flushing {
		s.flushing = true
		time.AfterFunc(flushDelay, s.flush)
	}
	return nil
}

func (s *stream) reserve(r streamed) error {
	for s.conn.ended.Err() == nil {
		fits, hopeless := s.tryReserve(r)
		if fits {
			return nil
		}
		if hopeless {
			return errNotLocal
		}
		s.flush()
		select {
		case <-s.progress:
		case <-s.conn.ended.Done():
		}
	}
	return errDisconnected
}

// tryReserve counts a request as pending if it fits. It is hopeless if no acknowledgement is still to come.
func (s *stream) tryReserve(r streamed) (fits, hopeless bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	inWindow := len(s.pending) < wire.MaxStreamed && s.total.size+r.size <= wire.MaxStreamedBytes
	if !inWindow || r.cost > 0 && r.cost > s.credit-s.total.cost {
		return false, len(s.pending) == 0
	}
	s.pending = append(s.pending, r)
	s.total.size += r.size
	s.total.cost += r.cost
	return true, false
}

func (s *stream) flush() {
	s.mu.Lock()
	s.flushing = false
	s.mu.Unlock()
	if err := s.conn.out.Flush(); err != nil {
		s.conn.disconnect(err)
	}
}

// signal wakes whoever waits on a channel that has room for one value, or else the next to wait.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
