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

// peer is the way to another member. Batches have a connection of their own, so that they never hold up a heartbeat.
type peer struct {
	member        *Member
	batches, rest *lane
	stop          context.CancelFunc
	// When it last took part, and last answered a heartbeat. Guarded by Group.mu.
	heard, answered time.Time
	stored          int64 // the end of what it has said that it has, in this term
}

func (p *peer) hear(m *pb.Message, l *log) {
	if m.GetType() == pb.MsgPreVote { // it stands because it hears nothing, as when its address has changed
		return
	}
	switch p.heard = time.Now(); m.GetType() {
	case pb.MsgHeartbeatResp:
		p.answered = p.heard
	case pb.MsgAppResp:
		if !m.GetReject() && l.baseIndex() <= m.GetIndex() && m.GetIndex() <= l.last.Index {
			p.stored = l.at(m.GetIndex()).End
		}
	}
}

// lane is one connection to a peer, whenever there is one.
type lane struct {
	queue chan *pb.Message
	wake  chan struct{}
	// idle holds the connection while nobody is writing to it.
	idle chan net.Conn
	buf  []byte // goes with the connection
}

func newLane() *lane {
	return &lane{queue: make(chan *pb.Message, queueLength), wake: make(chan struct{}, 1), idle: make(chan net.Conn, 1)}
}

// meetMembers needs mu.
func (g *Group) meetMembers() {
	for id, p := range g.peers {
		if g.members.withID(id) == nil && id != g.leader {
			time.AfterFunc(time.Second, p.stop) // so that it hears that it has left
			delete(g.peers, id)
		}
	}
	for _, m := range g.members {
		g.meet(m)
	}
}

// reconnect makes new connections to every peer, since a connection's hello is what tells the peer this node's lineage.
// It needs mu.
func (g *Group) reconnect() {
	old := g.peers
	g.peers = map[uint64]*peer{}
	for id, p := range old {
		p.stop()
		g.meet(p.member)
		if renewed := g.peers[id]; renewed != nil {
			renewed.heard, renewed.answered = p.heard, p.answered
		}
	}
}

func (g *Group) meet(m *Member) {
	if old := g.peers[m.GetId()]; m.GetId() == g.id || g.life.Err() != nil || old != nil && old.member.GetAddress() == m.GetAddress() {
		return
	} else if old != nil {
		old.stop()
	}
	ctx, stop := context.WithCancel(g.life)
	p := &peer{member: m, batches: newLane(), rest: newLane(), stop: stop}
	g.peers[m.GetId()] = p
	g.tasks.Go(func() { g.keepConnected(ctx, m, p.batches) })
	g.tasks.Go(func() { g.keepConnected(ctx, m, p.rest) })
}

// send needs mu. A message that cannot be queued is lost, which Raft allows for.
func (g *Group) send(m *pb.Message) {
	p := g.peers[m.GetTo()]
	if p == nil || m.GetType() == pb.MsgPreVote && !g.mayStand() {
		return
	}
	l := p.rest
	if m.GetType() == pb.MsgApp {
		l = p.batches
	} else if m.GetType() == pb.MsgSnap {
		g.raft.ReportSnapshot(m.GetTo(), raft.SnapshotFinish) // it is small, and is sent again if it is lost
		m.Snapshot = g.snapshotFor(p.member, m.GetSnapshot())
	}
	select {
	case l.queue <- m:
		if !g.errand.carries(l, m, p) {
			signal(l.wake)
		}
	default:
		g.raft.ReportUnreachable(m.GetTo())
	}
}

// snapshotFor makes a member that joined after the base one of its learners. Raft would refuse it otherwise.
func (g *Group) snapshotFor(m *Member, snapshot *pb.Snapshot) *pb.Snapshot {
	if base := proto.CloneOf(g.log.base); roster(base.GetMembers()).withID(m.GetId()) == nil {
		base.Members = append(base.Members, &Member{Id: m.GetId(), Name: m.GetName(), Zone: m.GetZone(), Address: m.GetAddress()})
		if widened, err := snapshotOf(base); err == nil {
			return widened
		}
	}
	return snapshot
}

func (g *Group) keepConnected(ctx context.Context, m *Member, l *lane) {
	for {
		runs, _ := g.Lineage()
		err := g.node.call(ctx, m.GetAddress(), &Hello{MessagesFor: m.GetId(), Lineage: runs}, func(conn net.Conn, answer *Hello) error {
			if answer.GetId() != m.GetId() || answer.GetCluster().GetId() != g.cluster.GetId() {
				return nil // the steward, or that node itself, sees to it
			}
			return g.transmit(ctx, conn, l)
		})
		if errors.Is(err, errs.ErrWrongKey) || errors.Is(err, errs.ErrNewerFormat) {
			g.node.warn("cannot talk to a node", "node", m.GetName(), "error", err)
		}
		if !pause(ctx, redialPause) {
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

func (g *Group) transmit(ctx context.Context, conn net.Conn, l *lane) error {
	ctx, hungUp := context.WithCancel(ctx)
	defer hungUp()
	go func() { // otherwise the first message after a peer's restart would be lost, and it may be a vote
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
func (g *Group) writeQueued(conn net.Conn, l *lane, most int) {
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
		var own *errand
		if 0 < len(a.bytes) && len(a.bytes) < smallBatch && in.Buffered() == 0 {
			own = &errand{}
		}
		g.receive(a, own)
		a.keep()()
		g.run(own)
	}
}
