package replica

import (
	"sort"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/internal/errs"
)

// Raft assumes that no node forgets anything. A node that is put back to a snapshot does, and a majority with such a
// node in it can elect a leader that lacks committed batches, even under a term that has been used before. So a
// follower compares its lineage with a leader's before it lets that leader change its log.

// uncertainTail ends a Group whose leader would have it drop batches that may have been acknowledged. The node keeps a
// copy of its data directory, and then goes on.
type uncertainTail struct {
	last                    *Point
	base, committed, shared int64
}

func (*uncertainTail) Error() string { return "the leader lacks the end of this replica's log" }

func isFromLeader(m *pb.Message) bool {
	return m.GetType() == pb.MsgApp || m.GetType() == pb.MsgHeartbeat || m.GetType() == pb.MsgSnap
}

// checkLeader fails if the node must not pass a leader's message to Raft as things stand. The caller holds mu.
func (g *Group) checkLeader(m *pb.Message, sender *Member, theirs lineage.Lineage) error {
	shared := g.log.last.Index
	// A leader of release 1 sends no lineage.
	if len(theirs) > 0 && lineage.Compare(g.log.lineage, theirs, g.log.last.End) != lineage.Same {
		var err error
		shared, err = g.checkTail(sender, theirs)
		if err != nil {
			return err
		}
	}
	// A heartbeat commits only what the leader has seen this node store.
	if m.GetType() == pb.MsgHeartbeat && m.GetCommit() > shared {
		return errLostLog
	}
	return nil
}

// checkTail is for a leader that may lack the end of this node's log. It returns the last index that the two may share.
func (g *Group) checkTail(leader *Member, theirs lineage.Lineage) (shared uint64, err error) {
	l := g.log
	verdictAt := func(index uint64) lineage.Verdict { return lineage.Compare(l.lineage, theirs, l.at(index).End) }
	committed := max(g.hard.GetCommit(), l.baseIndex())
	if verdictAt(committed) == lineage.Different {
		if l.last.Index == l.baseIndex() && g.node.storedState().GetStart() == l.last.End {
			return 0, errLostLog // It has only just joined, through a node that had diverged, and holds nothing.
		}
		return 0, errs.New(errs.ErrFenced, "this node has diverged from its cluster: it holds committed writes "+
			"that the leader, node %s, lacks, as happens when other nodes are put back to backups or snapshots. Its "+
			"data directory has not been changed. To export what it holds, start it with --alone --read-only. To "+
			"have it rejoin, start it on an empty one", leader.GetName())
	}

	uncommitted := int(l.last.Index - committed)
	shared = committed + uint64(sort.Search(uncommitted, func(i int) bool {
		return verdictAt(committed+1+uint64(i)) == lineage.Different
	}))
	uncertain := verdictAt(l.last.Index) == lineage.Unknown || g.mayHaveAcknowledged(shared)
	if last := pointOf(l.last); uncertain && !g.node.hasKept(last) {
		return 0, &uncertainTail{
			last: last, base: l.base.GetPoint().GetPlace(), committed: l.at(committed).End, shared: l.at(shared).End,
		}
	}
	for _, ours := range l.lineage {
		// Raft would take the batches of two terms with one number for the same, and never replace them.
		if other := theirs.OfEpoch(ours.GetEpoch()); other != nil && !other.Is(ours) {
			return 0, errLostLog
		}
	}
	return shared, nil
}

// mayHaveAcknowledged reports whether any client may have been told that a batch after the given one is durable. The
// opening of a term holds no write, and a leader that is still running knows all that it has acknowledged.
func (g *Group) mayHaveAcknowledged(after uint64) bool {
	for index := after + 1; index <= g.log.last.Index; index++ {
		term := g.log.at(index).Term
		if term != g.lastLed && term == g.log.at(index-1).Term {
			return true
		}
	}
	return false
}

func (n *Node) hasKept(last *Point) bool {
	return n.kept.GetTerm() == last.GetTerm() && n.kept.GetPlace() == last.GetPlace()
}

// keepCopy is called while the node has no group.
func (n *Node) keepCopy(tail *uncertainTail) error {
	if err := n.host.KeepCopy(tail.base, tail.committed, tail.shared); err != nil {
		return err
	}
	n.kept = tail.last
	return nil
}

// Lineage returns the log's lineage, and the offset at which the log ends.
func (g *Group) Lineage() (lineage.Lineage, int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.log.lineage, g.log.last.End
}
