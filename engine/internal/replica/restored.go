package replica

import (
	"cmp"

	pb "go.etcd.io/raft/v3/raftpb"
)

// A node whose data directory is a copy may have forgotten batches that it had acknowledged. Its vote could then elect
// a leader that lacks them. So until it has caught up, it votes only for a log that is as good as the leader's, or with
// no leader as good as every other voter's. Until it has learnt how good that is, it does not vote at all.

// compareLogs orders the ends of two logs as an election does.
func compareLogs(a, b *Point) int {
	return cmp.Or(cmp.Compare(a.GetTerm(), b.GetTerm()), cmp.Compare(a.GetIndex(), b.GetIndex()))
}

// mayVoteFor reports whether to pass on a request for this node's vote. The caller holds mu.
func (g *Group) mayVoteFor(request *pb.Message) bool {
	candidate := &Point{Term: request.GetLogTerm(), Index: request.GetIndex()}
	return !g.node.restored.Load() || g.bestLog != nil && compareLogs(candidate, g.bestLog) >= 0
}

// bestLogAmong returns the end of the log that a restored node must match, or else a voter that it has yet to hear
// from.
func (n *Node) bestLogAmong(state *State, members memberList, answers []answer) (best *Point, missing *Member) {
	best = &Point{}
	for i, a := range answers {
		switch m := members[i]; {
		case a.GetLeads() && a.inCluster(state):
			return cmp.Or(a.GetLast(), &Point{}), nil
		case m.GetId() == state.GetId() || !m.GetVotes() && !m.GetVoted():
		case a.err != nil, a.GetBase() != nil && a.GetLast() == nil && a.newestFormat() > 1:
			missing = m
		case a.inCluster(state) && compareLogs(a.GetLast(), best) > 0:
			best = a.GetLast()
		}
	}
	if missing != nil {
		return nil, missing
	}
	return best, nil
}

// reviewRestored lets a restored node take its full part again, once it has caught up.
func (n *Node) reviewRestored(g *Group, state *State, members memberList, answers []answer) {
	best, missing := n.bestLogAmong(state, members, answers)
	g.mu.Lock()
	// Having a leader's log as it once was is enough, since a busy leader is always ahead.
	if g.bestLog == nil || g.leader == 0 && best != nil {
		g.bestLog = best
	}
	caughtUp := g.bestLog != nil && compareLogs(pointOf(g.log.last), g.bestLog) >= 0
	waiting := g.bestLog == nil
	g.mu.Unlock()
	if caughtUp {
		n.restored.Store(false)
	} else if waiting {
		n.warn("this data directory is a copy, and may lack writes that its node had acknowledged, so it does not "+
			"vote until it has heard from a leader or from every voter. If that node is lost for good, start it on "+
			"an empty data directory", "waiting_for", missing.GetName())
	}
}
