package replica

import (
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

// smallBatch is about as many bytes as a socket takes without waiting.
const smallBatch = 20 << 10

// inlineWork is the sending and storing that a small sync's goroutine does itself, once it has released Group.mu.
// Other goroutines would otherwise be woken for it, and each wake-up costs about a tenth of such a sync. A nil
// inlineWork takes on nothing.
type inlineWork struct {
	batch    journal.Batch // the batch that a leader has proposed
	outboxes []*outbox
	store    bool
}

// takeSend takes on a queued message if it is an answer, or if it is the batch for a peer that has kept up. It reports
// whether it did.
func (e *inlineWork) takeSend(l *outbox, m *pb.Message, to *peer) bool {
	if e == nil {
		return false
	}
	keptUp := m.GetType() == pb.MsgApp && m.GetIndex()+1 == e.batch.Index && e.batch.End-to.stored <= smallBatch
	if !keptUp && m.GetType() != pb.MsgAppResp {
		return false
	}
	e.outboxes = append(e.outboxes, l)
	return true
}

// takeStore takes on the writer's queue, and reports whether it did.
func (e *inlineWork) takeStore() bool {
	if e != nil {
		e.store = true
	}
	return e != nil
}

// doInline does the work that a goroutine has taken on. The caller does not hold mu.
func (g *Group) doInline(e *inlineWork) {
	if e == nil {
		return
	}
	g.sendInline(e)
	if e.store {
		g.writer.withLock(func() error { return g.writer.drain(e) })
		g.sendInline(e)
	}
}

// sendInline writes the message that waits in each outbox, if the connection is idle. It wakes the outbox's own
// goroutine for anything else.
func (g *Group) sendInline(e *inlineWork) {
	for _, l := range e.outboxes {
		select {
		case conn := <-l.idle:
			if len(l.queue) == 1 {
				g.writeQueued(conn, l, 1)
			}
			l.idle <- conn
		default:
		}
		if len(l.queue) > 0 {
			signal(l.wake)
		}
	}
	e.outboxes = e.outboxes[:0]
}
