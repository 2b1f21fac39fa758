package replica

import (
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

// smallBatch is bytes that a socket takes without waiting.
const smallBatch = 20 << 10

// errand is what a small sync's goroutine does itself, once it has let go of Group.mu: the sending and
// storing that others would otherwise be woken for. Each wake-up costs about a tenth of such a sync.
// A nil one takes on nothing.
type errand struct {
	batch journal.Batch // that a leader has proposed
	lanes []*lane
	store bool
}

// carries takes on a message that has been queued, if it is an answer, or the batch for a peer that has kept up.
func (e *errand) carries(l *lane, m *pb.Message, to *peer) bool {
	if e == nil {
		return false
	}
	keptUp := m.GetType() == pb.MsgApp && m.GetIndex()+1 == e.batch.Index && e.batch.End-to.stored <= smallBatch
	if !keptUp && m.GetType() != pb.MsgAppResp {
		return false
	}
	e.lanes = append(e.lanes, l)
	return true
}

func (e *errand) stores() bool {
	if e != nil {
		e.store = true
	}
	return e != nil
}

func (g *Group) run(e *errand) {
	if e == nil {
		return
	}
	if g.carry(e); e.store {
		g.writer.inTurn(func() error { return g.writer.drain(e) })
		g.carry(e)
	}
}

func (g *Group) carry(e *errand) {
	for _, l := range e.lanes {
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
	e.lanes = e.lanes[:0]
}
