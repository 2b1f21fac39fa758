package remote

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

const (
	// maxBacklog is the bytes at which changes wait for a sync. One starts in the background at half of it.
	maxBacklog = 32 << 20
	// maxBacklogs is the bytes that a process's sessions keep together, beyond which each syncs at leastBacklog.
	maxBacklogs, leastBacklog = 96 << 20, 256 << 10
	// changeCost is what a change counts for besides its payload. It keeps the longest replay to 4,096 of them.
	changeCost = 8 << 10
	// settleTime is how long a change stays in the backlog if nobody syncs.
	settleTime = 500 * time.Millisecond
)

var errRestored = errors.New("the server lacks changes that were synced, so it was restored from an older state")

// backlogs is the bytes in those of all sessions that have not ended.
var backlogs atomic.Int64

// backlog is the changes that a crash of the server could take away. session.mu guards it.
type backlog struct {
	sequence uint64             // the last that was given out
	durable  uint64             // no server may lack a change up to this one
	awaited  map[uint64]*change // sent, with no reply yet
	unsynced []made             // in order
	bytes    int
	ended    bool
}

func (b *backlog) count(bytes int) {
	if b.bytes += bytes; !b.ended {
		backlogs.Add(int64(bytes))
	}
}

func (b *backlog) end() {
	if !b.ended {
		backlogs.Add(-int64(b.bytes))
	}
	b.ended = true
}

// made is a change that has returned, as it would be replayed.
type made struct {
	request *wire.Request
	payload []byte // borrowed
	ino     uint64 // with count, its outcome
	count   int64
}

// change is one that has not returned.
type change struct {
	call
	// survived is set if its reply was lost, and the next server had it all the same.
	survived bool
	result   uint64
	// succeeded, if set, runs under session.mu once it is known to have.
	succeeded func(*wire.Reply)
}

func (b *backlog) trim(durable uint64) {
	n := 0
	for ; n < len(b.unsynced) && b.unsynced[n].request.GetStep().GetSequence() <= durable; n++ {
		b.count(-changeCost - cap(b.unsynced[n].payload))
		bufpool.Put(b.unsynced[n].payload)
		b.durable = b.unsynced[n].request.GetStep().GetSequence()
	}
	b.unsynced = slices.Delete(b.unsynced, 0, n)
}

// reconcile leaves what a new server lacks, and tells each change that had no reply whether it has been made.
func (b *backlog) reconcile(welcome *wire.Welcome) error {
	if welcome.GetApplied() < b.durable {
		return errRestored
	}
	b.trim(welcome.GetApplied())
	b.durable = welcome.GetApplied()
	for sequence, c := range b.awaited {
		if c.result, c.survived = welcome.GetResults()[sequence]; c.survived && c.succeeded != nil {
			c.succeeded(&wire.Reply{Attr: &wire.Attr{Ino: c.result}, Era: welcome.GetEra()})
		}
	}
	clear(b.awaited)
	return nil
}

// change makes a change exactly once, on as many links as it takes. It does not keep the payload.
func (s *session) change(c *change) error {
	if s.readOnly {
		return vfs.ErrReadOnly
	} else if len(c.payload) > wire.MaxPayload {
		return fmt.Errorf("%w: one change carries at most %d bytes", vfs.ErrTooLarge, wire.MaxPayload)
	} else if err := s.awaitRoom(); err != nil {
		return err
	}
	s.changes <- struct{}{}
	defer func() { <-s.changes }()
	c.answered = func(reply *wire.Reply) { s.noteReply(c, reply) }
	for {
		l, err := s.await(context.Background())
		if s.hasSurvived(c, err != nil) {
			c.reply = &wire.Reply{Count: int64(c.result)}
			return nil
		} else if err != nil {
			return err
		} else if s.send(l, c) {
			if err := c.wait(); !errors.Is(err, errCut) {
				return err
			}
		}
	}
}

// hasSurvived reports on a change's last try, and forgets that if the caller is giving up.
func (s *session) hasSurvived(c *change, givingUp bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if givingUp {
		delete(s.backlog.awaited, c.request.GetStep().GetSequence())
	}
	return c.survived
}

// send numbers a change, unless the link is no longer the session's.
func (s *session) send(l *link, c *change) bool {
	s.ordering.Lock()
	defer s.ordering.Unlock()
	s.mu.Lock()
	b, current := &s.backlog, s.link == l
	if current {
		b.sequence++
		b.awaited[b.sequence] = c
		c.request.Step = &wire.Step{Sequence: b.sequence, Awaited: slices.Min(slices.Collect(maps.Keys(b.awaited)))}
	}
	s.mu.Unlock()
	if current {
		l.start(&c.call)
	}
	return current
}

// noteReply copies a change into the backlog before it can return.
func (s *session) noteReply(c *change, reply *wire.Reply) {
	var kept made
	if reply.GetStep() != nil {
		kept = made{proto.CloneOf(c.request), bufpool.Get(len(c.payload)), reply.GetAttr().GetIno(), reply.GetCount()}
		kept.request.Step = reply.GetStep()
		copy(kept.payload, c.payload)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	b := &s.backlog
	delete(b.awaited, c.request.GetStep().GetSequence())
	if reply.GetError() == nil && c.succeeded != nil {
		c.succeeded(reply)
	}
	if reply.GetOrphaned() != 0 {
		s.orphans[vfs.Ino(reply.GetOrphaned())] = struct{}{}
	}
	if kept.request == nil {
		return
	}
	b.unsynced = append(b.unsynced, kept)
	b.count(changeCost + cap(kept.payload))
	if len(b.unsynced) == 1 || b.bytes >= maxBacklog/2 {
		select {
		case s.wantSettle <- struct{}{}:
		default:
		}
	}
}

func (s *session) backlogBytes() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.backlog.bytes
}

// isFull depends on other sessions, but a sync of this one always ends it, so none waits for another's server.
func (s *session) isFull() bool {
	own := s.backlogBytes()
	return own >= maxBacklog || own >= leastBacklog && backlogs.Load() >= maxBacklogs
}

func (s *session) awaitRoom() error {
	for s.isFull() {
		if err := s.sync(&call{request: &wire.Request{Op: wire.Op_OP_SETTLE}}); err != nil {
			return err
		}
	}
	return nil
}

// noteDurable has a request's success trim the changes that have returned so far.
func (s *session) noteDurable(c *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var last uint64
	if n := len(s.backlog.unsynced); n > 0 {
		last = s.backlog.unsynced[n-1].request.GetStep().GetSequence()
	}
	c.answered = func(reply *wire.Reply) {
		if reply.GetError() == nil {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.backlog.trim(last)
		}
	}
}

// sync makes a request that succeeds only once the session's changes are durable.
func (s *session) sync(c *call) error {
	s.noteDurable(c)
	return s.do(c)
}

func (s *session) settleInBackground() {
	for failed := false; ; {
		var due <-chan time.Time
		bytes := s.backlogBytes()
		if bytes > 0 {
			due = time.After(settleTime)
		}
		if bytes < maxBacklog/2 || failed {
			select {
			case <-s.wantSettle:
				failed = false
				continue
			case <-due:
			case <-s.ended.Done():
				return
			}
		}
		failed = s.sync(&call{request: &wire.Request{Op: wire.Op_OP_SETTLE}}) != nil // the next fsync says why
	}
}
