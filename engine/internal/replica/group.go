package replica

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	tick           = 50 * time.Millisecond
	heartbeatTicks = 2
	// electionTicks has a follower stand 0.7 to 1.4 s after it last heard from a leader.
	electionTicks = 14
	// A follower is sent about maxMessage bytes at a time, and maxInflight before it must answer.
	maxMessage, maxInflight = 1 << 20, 16 << 20
)

// errLostLog ends a Group whose files lack what it once acknowledged. It must never vote again.
var errLostLog = errs.New(errs.ErrDamaged, "this replica has lost part of its log")

// Group is a node's part in Raft, under one id.
type Group struct {
	node    *Node
	id      uint64
	cluster *Cluster
	files   *journal.Copy
	life    context.Context
	fail    context.CancelCauseFunc
	tasks   sync.WaitGroup
	writer  writer

	leaderless context.Context // ends once the group has first had a leader
	noteLeader context.CancelFunc

	settings     atomic.Pointer[Settings] // as of applied
	behindBucket atomic.Bool
	hotPages     atomic.Pointer[HotPages]

	mu        sync.Mutex
	raft      *raft.RawNode
	log       *log
	hard      *pb.HardState
	applied   uint64     // committed, and durable here
	members   memberList // as of applied
	peers     map[uint64]*peer
	leader    uint64
	term      *Term             // while it leads
	lastLed   uint64            // the last term that it led
	bestLog   *Point            // what a restored node must match, once it knows
	otherLogs map[uint64]*Point // the ends of running voters' logs, by id, until there has been a leader
	eligible  bool
	waiting   waiting
	news      chan struct{}
	inline    *inlineWork // belongs to the goroutine that holds mu; may be nil
}

func newGroup(ctx context.Context, n *Node, state *State, files *journal.Copy, l *log) (*Group, error) {
	g := &Group{
		node: n, id: state.GetId(), cluster: state.GetCluster(), files: files, log: l,
		applied: l.baseIndex(), members: l.base.GetMembers(), peers: map[uint64]*peer{}, news: make(chan struct{}, 1),
		otherLogs: map[uint64]*Point{},
	}
	// The stored commit lags. But a leader changes the members only once its last change is committed.
	commit := max(state.GetCommit(), g.applied, l.lastNote(max(1, l.lastNote(l.last.Index))-1))
	l.hard = &pb.HardState{Term: new(state.GetTerm()), Vote: new(state.GetVote()), Commit: &commit}
	g.hard = l.hard
	g.settings.Store(l.base.GetSettings())
	g.writer = writer{
		g: g, state: state, written: l.last, wake: make(chan struct{}, 1), lock: make(chan struct{}, 1),
		compactions: make(chan compaction),
	}
	var err error
	g.raft, err = raft.NewRawNode(&raft.Config{
		ID: g.id, Storage: l, Applied: g.applied, ElectionTick: electionTicks, HeartbeatTick: heartbeatTicks,
		AsyncStorageWrites: true, PreVote: true, CheckQuorum: true, ReadOnlyOption: raft.ReadOnlySafe,
		DisableProposalForwarding: true, StepDownOnRemoval: true,
		MaxSizePerMsg: maxMessage / placeholderScale, MaxInflightBytes: maxInflight / placeholderScale,
		MaxInflightMsgs:          queueLength / 2,
		MaxCommittedSizePerReady: 1 << 20,
		Logger:                   &raft.DefaultLogger{Logger: slog.NewLogLogger(n.opts.Log.Handler(), slog.LevelDebug)},
	})
	if err != nil {
		return nil, err
	}
	g.life, g.fail = context.WithCancelCause(ctx)
	g.leaderless, g.noteLeader = context.WithCancel(g.life)
	for _, m := range g.otherVoters() {
		g.tasks.Go(func() { g.watchLog(m) })
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.connectToMembers()
	g.advance(nil)
	g.tasks.Go(g.runTicker)
	g.tasks.Go(g.writer.run)
	return g, nil
}

// close returns why the group ended, once nothing of it runs.
func (g *Group) close(reason error) error {
	g.fail(reason)
	g.mu.Lock()
	g.setLeader(raft.None)
	g.mu.Unlock()
	g.tasks.Wait()
	return context.Cause(g.life)
}

// Cluster identifies the cluster that the group belongs to.
func (g *Group) Cluster() *Cluster { return g.cluster }

// News is signalled when there are commits to read, when the log's base has jumped, and when Elected has a term.
func (g *Group) News() <-chan struct{} { return g.news }

// SetEligible says whether the node could serve, and so may stand for election.
func (g *Group) SetEligible(eligible bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.eligible = eligible
}

// mayCampaign reports whether the node may stand for election. The caller holds mu.
func (g *Group) mayCampaign() bool {
	return g.eligible && g.waiting.isHeld() && !g.node.restored.Load() && !g.knowsBetterLog(pointOf(g.log.last))
}

// latestMembers returns the members, with any change that is not yet known to be committed. With no leader, a node may
// never learn that it is.
func (g *Group) latestMembers() memberList {
	g.mu.Lock()
	defer g.mu.Unlock()
	latest, err := g.log.membersAt(g.log.last.Index)
	if err != nil { // Applying that change ends the group.
		return g.members
	}
	return latest.GetMembers()
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (g *Group) runTicker() {
	ticks := g.node.opts.Environment.Ticker(g.life, tick)
	for {
		select {
		case <-ticks:
			g.mu.Lock()
			g.raft.Tick()
			g.advance(nil)
			g.term.resignIfStalled()
			g.mu.Unlock()
		case <-g.life.Done():
			g.mu.Lock()
			defer g.mu.Unlock()
			g.endTerm(errs.New(errs.ErrUnavailable, "this node has stopped: %v", context.Cause(g.life)))
			return
		}
	}
}

// receive takes a message from a peer.
func (g *Group) receive(in *incoming, own *inlineWork) {
	g.mu.Lock()
	defer g.mu.Unlock()
	m := in.message
	if g.peers[m.GetFrom()] == nil { // A new replica's member list may not have its leader yet.
		g.connectTo(in.sender)
	}
	if p := g.peers[m.GetFrom()]; p != nil {
		p.noteMessage(m, g.log)
	}
	if g.life.Err() != nil || !g.admits(in) {
		return
	}
	_ = g.raft.Step(m) // Raft refuses only messages from a node that is no longer a member.
	g.inline = own
	g.advance(in)
	g.inline = nil
}

// admits reports whether Raft may be given a message. It may end the group instead. The caller holds mu.
func (g *Group) admits(in *incoming) bool {
	switch m := in.message; {
	case m.GetType() == pb.MsgTimeoutNow:
		return g.mayCampaign()
	case m.GetType() == pb.MsgVote, m.GetType() == pb.MsgPreVote:
		return g.mayVoteFor(m)
	case !isFromLeader(m) || m.GetTerm() < g.hard.GetTerm():
		return true
	case len(in.lineage) > 0 && uint64(in.lineage.Last().GetEpoch()) != m.GetTerm():
		return false // The connection is from before the term, and its leader has made a new one.
	}
	err := g.checkLeader(in.message, in.sender, in.lineage)
	if err != nil {
		g.fail(err)
	}
	return err == nil
}

// advance does or queues all that Raft wants done. It follows every call on Raft, under mu. If that call was for a
// peer's message, in is the message.
func (g *Group) advance(in *incoming) {
	// Followers hear of commits with the next batch or heartbeat, so a sync wakes each of them only once.
	quiet := in != nil && in.message.GetType() == pb.MsgAppResp && !in.message.GetReject()
	for g.life.Err() == nil && g.raft.HasReady() {
		ready := g.raft.Ready()
		newVote := ready.HardState != nil &&
			(ready.GetTerm() != g.hard.GetTerm() || ready.GetVote() != g.hard.GetVote())
		g.hard = cmp.Or(ready.HardState, g.hard)
		if newVote || ready.SoftState != nil {
			g.noteRole()
		}
		for _, m := range ready.Messages {
			switch {
			case m.GetTo() == raft.LocalAppendThread:
				g.store(m, newVote, in)
			case m.GetTo() == raft.LocalApplyThread:
				g.apply(m)
			case !quiet || m.GetType() != pb.MsgApp || len(m.GetEntries()) > 0:
				g.send(m)
			}
		}
		for _, read := range ready.ReadStates {
			g.term.noteConfirmed(read.RequestCtx)
		}
	}
}

func (g *Group) noteRole() {
	status := g.raft.BasicStatus()
	switch t := g.term; {
	case t != nil && t.number != status.GetTerm():
		g.endTerm(errs.New(errs.ErrUnavailable, "this node no longer leads the cluster"))
	case t != nil && status.RaftState != raft.StateLeader:
		g.endTerm(errs.New(errs.ErrUnavailable, "node %s cannot reach a majority of the cluster", g.node.opts.Name))
	}
	if g.term == nil && status.RaftState == raft.StateLeader {
		g.beginTerm(status.GetTerm())
	}
	g.setLeader(status.Lead)
}

func (g *Group) setLeader(id uint64) {
	if id == g.leader {
		return
	}
	leader := g.members.withID(id)
	if p := g.peers[id]; p != nil {
		leader = p.member
	}
	if id != raft.None {
		g.noteLeader()
	}
	g.leader = id
	g.node.opts.OnLeader(leader)
}

// store brings the log up to date at once, and queues the writes that make it so.
func (g *Group) store(m *pb.Message, newVote bool, in *incoming) {
	w := write{responses: m.GetResponses()}
	if newVote {
		w.vote = g.hard
	}
	if m.GetSnapshot() != nil {
		w.base, w.keep = &Base{}, new(g.log.at(max(g.applied, g.log.baseIndex())))
		if err := proto.Unmarshal(m.GetSnapshot().GetData(), w.base); err != nil {
			g.fail(errs.New(errs.ErrDamaged, "the leader sent a malformed snapshot: %w", err))
			return
		}
		*g.log = *newLog(w.base)
		g.waiting.lacking = nil
		g.waiting.snapshots++
		g.setMembers(w.base.members())
	}
	for i, entry := range m.GetEntries() {
		if i == 0 && entry.GetIndex() <= g.log.last.Index {
			g.log.truncate(entry.GetIndex() - 1)
			w.keep = new(g.log.last)
		}
		b, bytes := g.batchOf(entry, in)
		if !b.Follows(g.log.last) {
			g.fail(errs.New(errs.ErrDamaged, "batch %d of term %d does not follow this replica's log, as happens when "+
				"nodes are put back to snapshots. To export what this node holds, start it with --alone --read-only. "+
				"To have it rejoin, start it on an empty data directory", entry.GetIndex(),
				entry.GetTerm()))
			return
		}
		if i == 0 && bytes != nil {
			w.offset, w.bytes, w.done = b.Start, bytes, in.keep()
		}
		g.log.append(b)
		w.last = &b
	}
	if w.vote != nil || w.base != nil || w.last != nil || len(w.responses) > 0 {
		g.writer.add(w)
	}
}

// batchOf returns an entry's batch. Unless the files already have them, it also returns the bytes from that batch on.
func (g *Group) batchOf(entry *pb.Entry, in *incoming) (journal.Batch, []byte) {
	switch t := g.term; {
	case t == nil:
		return in.from(entry.GetIndex())
	case entry.GetIndex() == t.opening.Index:
		return t.opening, t.openingBytes
	default:
		return t.proposed, nil
	}
}

func (g *Group) apply(m *pb.Message) {
	for _, entry := range m.GetEntries() {
		if entry.GetType() != pb.EntryConfChangeV2 {
			continue
		}
		change, members, err := decodeChange(entry.GetData())
		if err != nil {
			g.fail(err)
			return
		}
		for _, step := range withoutAutoLeave(change) {
			g.raft.ApplyConfChange(step)
		}
		g.setMembers(members)
	}
	before := g.applied
	g.applied = m.GetEntries()[len(m.GetEntries())-1].GetIndex()
	if t := g.term; t != nil {
		t.noteApplied(before)
	} else if len(g.commitsBetween(before, g.applied)) > 0 {
		signal(g.news)
	}
	g.deliver(m.GetResponses())
}

func (g *Group) deliver(responses []*pb.Message) {
	for _, m := range responses {
		if m.GetTo() == g.id {
			_ = g.raft.Step(m) // Raft refuses it only if this node is no longer a member.
		} else {
			g.send(m)
		}
	}
}

func (g *Group) setMembers(latest *Members) {
	members := memberList(latest.GetMembers())
	g.settings.Store(latest.GetSettings())
	if g.members.withID(g.id) != nil && members.withID(g.id) == nil {
		g.node.opts.Log.Warn("this node has been removed from its cluster, and can be stopped")
	}
	g.members = members
	g.connectToMembers()
}
