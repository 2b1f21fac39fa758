package replica

import (
	"bufio"
	"context"
	"errors"
	"net"
	"time"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/internal/errs"
)

const (
	queueLength = 512
	redialPause = 100 * time.Millisecond
)

// peer is the connections to another member. Batches have their own connection, so they never hold up a heartbeat.
type peer struct {
	member        *Member
	batches, rest *outbox
	stop          context.CancelFunc
	// When it last took part, and last answered a heartbeat. Guarded by Group.mu.
	heard, answered time.Time
	stored          int64 // the end of what it has said that it has, in this term
	waiting         *memberWaiting
}

func (p *peer) noteMessage(m *pb.Message, l *log) {
	if m.GetType() == pb.MsgPreVote { // A node campaigns when it hears nothing, so it does not count as up.
		return
	}
	p.heard = time.Now()
	switch m.GetType() {
	case pb.MsgHeartbeatResp:
		p.answered = p.heard
	case pb.MsgAppResp:
		if !m.GetReject() && l.baseIndex() <= m.GetIndex() && m.GetIndex() <= l.last.Index {
			p.stored = l.at(m.GetIndex()).End
		}
	}
}

// outbox is a queue of messages for a peer, and the connection that carries them whenever there is one.
type outbox struct {
	queue chan *pb.Message
	wake  chan struct{}
	// idle holds the connection while nobody is writing to it.
	idle chan net.Conn
	buf  []byte // belongs to whoever holds the connection
}

func newOutbox() *outbox {
	return &outbox{
		queue: make(chan *pb.Message, queueLength), wake: make(chan struct{}, 1), idle: make(chan net.Conn, 1),
	}
}

// connectToMembers connects to each member, and drops the peers that have left. The caller holds mu.
func (g *Group) connectToMembers() {
	for id, p := range g.peers {
		if g.members.withID(id) == nil && id != g.leader {
			time.AfterFunc(time.Second, p.stop) // The delay lets the peer learn that it has been removed.
			delete(g.peers, id)
		}
	}
	for _, m := range g.members {
		g.connectTo(m)
	}
}

// reconnect makes new connections to every peer, since a connection's hello is what tells the peer this node's lineage.
// The caller holds mu.
func (g *Group) reconnect() {
	old := g.peers
	g.peers = map[uint64]*peer{}
	for id, p := range old {
		p.stop()
		g.connectTo(p.member)
		if renewed := g.peers[id]; renewed != nil {
			renewed.heard, renewed.answered = p.heard, p.answered
		}
	}
}

func (g *Group) connectTo(m *Member) {
	old := g.peers[m.GetId()]
	if m.GetId() == g.id || g.life.Err() != nil || old != nil && old.member.GetAddress() == m.GetAddress() {
		return
	}
	if old != nil {
		old.stop()
	}
	ctx, stop := context.WithCancel(g.life)
	p := &peer{member: m, batches: newOutbox(), rest: newOutbox(), stop: stop, waiting: &memberWaiting{}}
	g.peers[m.GetId()] = p
	g.tasks.Go(func() { g.keepConnected(ctx, m, p.batches) })
	g.tasks.Go(func() { g.keepConnected(ctx, m, p.rest) })
}

// send queues a message for its peer. One that cannot be queued is lost, which Raft allows for. The caller holds mu.
func (g *Group) send(m *pb.Message) {
	p := g.peers[m.GetTo()]
	if p == nil || m.GetType() == pb.MsgPreVote && !g.mayCampaign() {
		return
	}
	l := p.rest
	if m.GetType() == pb.MsgApp {
		l = p.batches
	} else if m.GetType() == pb.MsgSnap {
		g.raft.ReportSnapshot(m.GetTo(), raft.SnapshotFinish) // A snapshot is small, and is sent again if it is lost.
		m.Snapshot, p.waiting = g.snapshotFor(p.member, m.GetSnapshot()), &memberWaiting{}
	}
	select {
	case l.queue <- m:
		if !g.inline.takeSend(l, m, p) {
			signal(l.wake)
		}
	default:
		g.raft.ReportUnreachable(m.GetTo())
	}
}

// snapshotFor makes a member that joined after the base one of its learners. Raft would refuse it otherwise.
func (g *Group) snapshotFor(m *Member, snapshot *pb.Snapshot) *pb.Snapshot {
	if base := proto.CloneOf(g.log.base); memberList(base.GetMembers()).withID(m.GetId()) == nil {
		base.Members = append(base.Members, &Member{
			Id: m.GetId(), Name: m.GetName(), Zone: m.GetZone(), Address: m.GetAddress(),
		})
		if widened, err := snapshotOf(base); err == nil {
			return widened
		}
	}
	return snapshot
}

func (g *Group) keepConnected(ctx context.Context, m *Member, l *outbox) {
	for {
		runs, _ := g.Lineage()
		err := g.node.call(ctx, m.GetAddress(), &Hello{MessagesFor: m.GetId(), Lineage: runs},
			func(conn net.Conn, answer *Hello) error {
				if answer.GetId() != m.GetId() || answer.GetCluster().GetId() != g.cluster.GetId() {
					return nil // Another node is at that address. The reconciler, or that node itself, deals with it.
				}
				return g.transmit(ctx, conn, l)
			})
		if errors.Is(err, errs.ErrWrongKey) || errors.Is(err, errs.ErrNewerFormat) {
			g.node.warn("cannot talk to a node", "node", m.GetName(), "error", err)
		}
		if !sleep(ctx, redialPause) {
			return
		}
		for len(l.queue) > 0 {
			<-l.queue
		}
		g.mu.Lock()
		g.raft.ReportUnreachable(m.GetId())
		g.mu.Unlock()
	}
}

func (g *Group) transmit(ctx context.Context, conn net.Conn, l *outbox) error {
	ctx, hungUp := context.WithCancel(ctx)
	defer hungUp()
	go func() { // Unless a hang-up is noticed at once, the first message after a peer's restart is lost.
		_, _ = conn.Read(make([]byte, 1))
		hungUp()
		_ = conn.Close()
	}()
	for ; ctx.Err() == nil; <-l.idle {
		for len(l.queue) > 0 && ctx.Err() == nil {
			g.writeQueued(conn, l, queueLength)
		}
		l.idle <- conn
		select {
		case <-l.wake:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// writeQueued sends at most so many of the queued messages. If it cannot, it ends the connection.
func (g *Group) writeQueued(conn net.Conn, l *outbox, most int) {
	for l.buf = l.buf[:0]; most > 0 && len(l.queue) > 0 && len(l.buf) < 64<<10; most-- {
		l.buf = g.appendPacket(l.buf, <-l.queue)
	}
	if _, err := conn.Write(l.buf); err != nil {
		_ = conn.Close()
	}
	if cap(l.buf) > 4*maxMessage {
		l.buf = nil
	}
}

// listen takes a peer's messages until the connection ends.
func (g *Group) listen(conn net.Conn, from *Hello) error {
	sender := &Member{Id: from.GetId(), Name: from.GetName(), Zone: from.GetZone(), Address: from.GetAddress()}
	defer context.AfterFunc(g.life, func() { _ = conn.Close() })()
	for in := bufio.NewReaderSize(conn, 16<<10); ; {
		a, err := g.readPacket(in)
		if err != nil {
			return err
		}
		a.sender, a.lineage = sender, from.GetLineage()
		var own *inlineWork
		if 0 < len(a.bytes) && len(a.bytes) < smallBatch && in.Buffered() == 0 {
			own = &inlineWork{}
		}
		g.receive(a, own)
		a.keep()()
		g.doInline(own)
	}
}
