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
	// maxBacklog is the size in bytes at which new changes wait for a sync. A background sync starts at half of it.
	maxBacklog = 32 << 20
	// maxBacklogs bounds the backlogs of all the process's sessions. Past it, each session syncs at leastBacklog.
	maxBacklogs, leastBacklog = 96 << 20, 256 << 10
	// changeCost is what a change counts for besides its payload. It limits a replay to 4,096 changes.
	changeCost = 8 << 10
	// syncDelay is how long a change stays in the backlog if nobody syncs.
	syncDelay = 500 * time.Millisecond
)

var errRestored = errors.New("the server lacks changes that were synced, so it was restored from an older state")

// backlogs counts the bytes in the backlogs of all sessions that have not ended.
var backlogs atomic.Int64

// backlog holds the changes that a crash of the server could take away. session.mu guards it.
type backlog struct {
	sequence uint64             // the number of the newest change
	durable  uint64             // no server may lack a change up to this one
	awaited  map[uint64]*change // sent, with no reply yet
	unsynced []pastChange       // in order
	bytes    int
	ended    bool
	// unwatched is set while the background sync has no timer, and so must be woken for a new change.
	unwatched bool
}

func (b *backlog) count(bytes int) {
	b.bytes += bytes
	if !b.ended {
		backlogs.Add(int64(bytes))
	}
}

func (b *backlog) end() {
	if !b.ended {
		backlogs.Add(-int64(b.bytes))
	}
	b.ended = true
}

// pastChange is a change that has returned to its caller, in the form in which it would be replayed.
type pastChange struct {
	request *wire.Request
	payload []byte // from bufpool
	ino     uint64 // ino and count are its outcome, which a replay must repeat
	count   int64
}

// change is a change whose caller is still waiting.
type change struct {
	call
	source *file // what a copy reads
	// survived is set if its reply was lost, and the next server had it all the same.
	survived bool
	result   uint64
	// succeeded, if set, runs under session.mu once the change is known to have succeeded.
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

// reconcile trims the backlog to what a new server lacks. It also records, for each change that had no reply, whether
// the server has it.
func (b *backlog) reconcile(welcome *wire.Welcome) error {
	if welcome.GetApplied() < b.durable {
		return errRestored
	}
	b.trim(welcome.GetApplied())
	b.durable = welcome.GetApplied()
	for sequence, c := range b.awaited {
		c.result, c.survived = welcome.GetResults()[sequence]
		if c.survived && c.succeeded != nil {
			c.succeeded(&wire.Reply{Attr: &wire.Attr{Ino: c.result}, Era: welcome.GetEra()})
		}
	}
	clear(b.awaited)
	return nil
}

// change makes a change exactly once, however often the connection is lost. It does not keep the payload.
func (s *session) change(c *change) error {
	if s.readOnly {
		return vfs.ErrReadOnly
	}
	if len(c.payload) > wire.MaxPayload {
		return fmt.Errorf("%w: one change carries at most %d bytes", vfs.ErrTooLarge, wire.MaxPayload)
	}
	if err := s.awaitBacklogSpace(); err != nil {
		return err
	}
	s.changes <- struct{}{}
	defer func() { <-s.changes }()
	c.answered = func(reply *wire.Reply) { s.noteReply(c, reply) }
	for {
		conn, err := s.await(context.Background())
		if s.hasSurvived(c, err != nil) {
			c.reply = &wire.Reply{Count: int64(c.result)}
			return nil
		}
		if err != nil {
			return err
		}
		if err := s.changeOn(conn, c); !errors.Is(err, errDisconnected) {
			return err
		}
	}
}

// changeOn makes a change on one connection. A change that its delegation cannot answer ends that delegation, since the
// view would not know what the server had done.
func (s *session) changeOn(conn *connection, c *change) error {
	if ino := c.request.GetAt().Inode(); ino != 0 {
		defer conn.ahead.invalidate(ino)
	}
	if d := conn.delegation.Load(); d != nil {
		if err := d.change(c); !errors.Is(err, errNotLocal) {
			return err
		}
		d.giveBack()
	}
	if !s.send(conn, c) {
		return errDisconnected
	}
	return c.wait()
}

// hasSurvived reports whether the server has a change whose reply was lost. If the caller is giving up, the change is
// no longer awaited.
func (s *session) hasSurvived(c *change, givingUp bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if givingUp {
		delete(s.backlog.awaited, c.request.GetStep().GetSequence())
	}
	return c.survived
}

// send numbers a change and sends it. It does nothing, and returns false, if conn is no longer the session's
// connection.
func (s *session) send(conn *connection, c *change) bool {
	s.ordering.Lock()
	defer s.ordering.Unlock()
	s.mu.Lock()
	b, current := &s.backlog, s.conn == conn
	if current {
		b.sequence++
		b.awaited[b.sequence] = c
		c.request.Step = &wire.Step{Sequence: b.sequence, Awaited: slices.Min(slices.Collect(maps.Keys(b.awaited)))}
	}
	s.mu.Unlock()
	if current {
		conn.start(&c.call)
	}
	return current
}

// noteReply copies a change into the backlog before it can return.
func (s *session) noteReply(c *change, reply *wire.Reply) {
	var kept pastChange
	if reply.GetStep() != nil {
		kept = pastChange{c.request, bufpool.Get(len(c.payload)), reply.GetAttr().GetIno(), reply.GetCount()}
		if c.request.GetStep() != reply.GetStep() { // Only a streamed request is ready to be replayed.
			kept.request = proto.CloneOf(c.request)
			kept.request.Step = reply.GetStep()
		}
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
	if b.unwatched || b.bytes >= maxBacklog/2 {
		b.unwatched = false
		signal(s.wantSync)
	}
}

func (s *session) backlogBytes() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.backlog.bytes
}

// isFull reports whether new changes must wait for a sync. That depends on other sessions too, but a sync of this
// session always makes room, so no session waits for another's server.
func (s *session) isFull() bool {
	own := s.backlogBytes()
	return own >= maxBacklog || own >= leastBacklog && backlogs.Load() >= maxBacklogs
}

func (s *session) awaitBacklogSpace() error {
	for s.isFull() {
		if err := s.sync(&call{request: &wire.Request{Op: wire.Op_OP_SETTLE}}); err != nil {
			return err
		}
	}
	return nil
}

// noteDurable arranges that, if the call succeeds, the changes that have returned so far leave the backlog.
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

// syncInBackground syncs when the backlog is half full, and within syncDelay of a change. A program that syncs its own
// writes wakes it only once in each syncDelay.
func (s *session) syncInBackground() {
	for failed := false; ; {
		s.mu.Lock()
		bytes := s.backlog.bytes
		s.backlog.unwatched = bytes == 0
		s.mu.Unlock()
		var due <-chan time.Time
		if bytes > 0 {
			due = time.After(syncDelay)
		}
		if bytes < maxBacklog/2 || failed {
			select {
			case <-s.wantSync:
				failed = false
				continue
			case <-due:
			case <-s.ended.Done():
				return
			}
		}
		// The next fsync reports the cause.
		failed = s.backlogBytes() > 0 && s.sync(&call{request: &wire.Request{Op: wire.Op_OP_SETTLE}}) != nil
	}
}
