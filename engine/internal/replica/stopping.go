package replica

import (
	"context"
	"time"
)

// A leader needs a majority to commit, and therefore to flush. So when a cluster is shut down, the nodes whose stop
// would take the majority away first wait for the leader to put everything in the bucket.
//
// Each node marks itself as stopping before it asks the others whether they are. Of several nodes that stop at once,
// the last to mark itself therefore sees all the others, and the nodes that wait always include a majority.
//
// None of this is needed for safety. If it fails, the cluster is left as it would be by a crash.

const (
	stopPollInterval = 20 * time.Millisecond
	// stopElectionTimeout is how long a stopping node waits for a leader. It allows for one failed election.
	stopElectionTimeout = 5 * electionTicks * tick
)

// headcount is what a round of calls found out about the voters.
type headcount struct {
	majority int
	// running counts the voters that answered, and staying those of them that are not about to stop.
	running, staying int
	hasLeader        bool
}

// PrepareToStop returns at once if a majority of the voters will go on without this node. Otherwise it waits for the
// leader's permission, for as long as the cluster has a leader or may soon elect one, and ctx has not ended.
func (n *Node) PrepareToStop(ctx context.Context) {
	n.stopping.Store(true)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(n.stopPermitted, cancel)()

	lastLed, mustAsk := time.Now(), false
	for time.Since(lastLed) < stopElectionTimeout {
		g := n.group.Load()
		if g == nil || !g.isVoter() || g.Settings().StoreFormat() < 2 { // A leader of release 1 gives no permission.
			return
		}
		count := g.countVoters(ctx, mustAsk)
		if count.staying >= count.majority || count.running < count.majority {
			return
		}
		if count.hasLeader {
			lastLed = time.Now()
		}
		if mustAsk && !sleep(ctx, stopPollInterval) {
			return
		}
		mustAsk = true
	}
}

func (g *Group) voters() memberList { return g.latestMembers().where((*Member).GetVotes) }

func (g *Group) otherVoters() memberList {
	return g.voters().where(func(m *Member) bool { return m.GetId() != g.id })
}

func (g *Group) isVoter() bool { return g.voters().withID(g.id) != nil }

// countVoters returns as soon as it has found a majority that is staying, so that a node which is down does not hold it
// up.
func (g *Group) countVoters(ctx context.Context, asksToStop bool) headcount {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	voters := g.voters()
	answers := g.callEach(ctx, voters, &Hello{AsksToStop: asksToStop})
	count := headcount{majority: len(voters)/2 + 1}
	for range voters {
		answer := <-answers
		if voters.withID(answer.GetId()) == nil {
			continue
		}
		count.running++
		count.hasLeader = count.hasLeader || answer.GetLeads()
		if !answer.GetStopping() {
			count.staying++
		}
		if count.staying >= count.majority {
			break
		}
	}
	return count
}

// noteStopMessage acts on what a call from a node of the same cluster says about stopping.
func (g *Group) noteStopMessage(call *Hello) {
	if call.GetPermitsStop() && g.node.stopping.Load() {
		g.node.permitStop()
	}
	if !call.GetAsksToStop() {
		return
	}
	if t := g.Elected(); t != nil {
		signal(t.stopRequests)
	}
}

// StopRequests is signalled when a node, which may be this one, waits for PermitStops.
func (t *Term) StopRequests() <-chan struct{} { return t.stopRequests }

// KeepsMajority reports whether a majority of the voters are running, and are not about to stop.
func (t *Term) KeepsMajority(ctx context.Context) bool {
	count := t.countVoters(ctx, false)
	return count.staying >= count.majority
}

// PermitStops ends the wait of every node that is in PrepareToStop.
func (t *Term) PermitStops() {
	others := t.otherVoters()
	permission := &Hello{PermitsStop: true}
	answers := t.callEach(t.life, others, permission)
	for range others {
		<-answers
	}
	t.noteStopMessage(permission) // This node goes last, since stopping would cut its calls short.
}
