package replica

import (
	"cmp"
	"time"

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
	if g.knowsBetterLog(candidate) {
		return false
	}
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

// A node that was put back to a snapshot cannot know it, since that looks like a power cut. It must not wait for every
// voter, or no cluster could start while one node is down. But it can ask the voters that are up, and let the one with
// the best log lead. Two such nodes then cannot outvote a third that has what they have forgotten.

// betterLogTimeout is how long a node holds out for another's log. That other node may be unable to lead.
const betterLogTimeout = 5 * time.Second

// watchLog keeps track of the end of another voter's log, from the group's start until it first has a leader.
func (g *Group) watchLog(m *Member) {
	defer g.noteLog(m, nil)
	var firstAnswer time.Time
	for firstAnswer.IsZero() || time.Since(firstAnswer) < betterLogTimeout {
		answer, _ := g.node.greet(g.leaderless, m.GetAddress()) // A node that is down has no log to wait for.
		var last *Point
		if answer.GetId() == m.GetId() {
			last = answer.GetLast()
		}
		if last != nil && firstAnswer.IsZero() {
			firstAnswer = time.Now()
		}
		g.noteLog(m, last)
		if !sleep(g.leaderless, joinInterval) {
			return
		}
	}
}

func (g *Group) noteLog(m *Member, last *Point) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.otherLogs[m.GetId()] = last
}

// knowsBetterLog reports whether a running voter has a better log than the given one. The caller holds mu.
func (g *Group) knowsBetterLog(than *Point) bool {
	for _, last := range g.otherLogs {
		if last != nil && compareLogs(last, than) > 0 {
			return true
		}
	}
	return false
}
