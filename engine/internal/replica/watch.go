package replica

import (
	"errors"
	"slices"
	"time"

	"github.com/coppicefs/coppice/internal/errs"
)

// This file is how a node finds out that it is misplaced, or why its cluster has no leader.

// checkIdentity fails if the answers of some members show that this node is the one that is wrong.
func (n *Node) checkIdentity(state *State, members memberList, answers []answer) error {
	var wrongKey, otherCluster memberList
	for i, a := range answers {
		switch m := members[i]; {
		case m.GetName() == n.opts.Name && a.GetName() == n.opts.Name && a.GetInstance() != n.instance:
			return errs.New(errs.ErrExists, "another node named %q is running at %s; each needs a --node of its own",
				n.opts.Name, m.GetAddress())
		case m.GetName() == n.opts.Name:
		case errors.Is(a.err, errs.ErrWrongKey):
			wrongKey = append(wrongKey, m)
		case state.GetCluster() != nil && a.GetCluster() != nil && !a.inCluster(state):
			otherCluster = append(otherCluster, m)
		}
	}
	names := func(r memberList) string { return r[0].GetName() + " and " + r[1].GetName() }
	most := max(2, len(members)/2+1)
	if len(wrongKey) >= most {
		return errs.New(errs.ErrWrongKey, "nodes %s refuse the cluster key of node %s; every node needs the same "+
			"--cluster-key-file",
			names(wrongKey), n.opts.Name)
	}
	if len(otherCluster) >= most {
		return errs.New(errs.ErrInvalid, "this data directory belongs to another cluster than nodes %s do; "+
			"check --data and --peers, or give node %s an empty one", names(otherCluster), n.opts.Name)
	}
	return nil
}

// watch looks for the cause whenever a group has no leader, or is not a member.
func (n *Node) watch(g *Group, state *State) {
	for first := true; first || sleep(g.life, n.watchInterval()); first = false {
		g.mu.Lock()
		led, isMember := g.leader != 0, g.members.withID(g.id) != nil
		g.mu.Unlock()
		if led && isMember && !first && !n.restored.Load() {
			continue
		}
		members := g.latestMembers()
		answers := n.greetAll(g.life, members)
		if err := n.checkMembership(g, state, members, answers, first); err != nil {
			g.fail(err)
			return
		}
		if n.restored.Load() {
			n.reviewRestored(g, state, members, answers)
		}
		if i := slices.IndexFunc(answers, func(a answer) bool { return a.GetLeads() && a.inCluster(state) }); i >= 0 {
			n.warnIfUnknown(g, answers[i].GetMembers(), first)
			continue
		}
		n.warnIfMajorityIsLost(members, answers)
		if err := n.checkBehindBucket(g, state, members, answers); err != nil {
			sleep(g.life, 2*exitDelay)
			g.fail(err)
			return
		}
	}
}

// watchInterval is short while the node's vote waits for the answers.
func (n *Node) watchInterval() time.Duration {
	if n.restored.Load() {
		return 2 * joinInterval
	}
	return time.Second
}

// checkMembership runs checkIdentity on the members' answers. The first time, it also asks the peers from the command
// line.
func (n *Node) checkMembership(g *Group, state *State, members memberList, answers []answer, first bool) error {
	if err := n.checkIdentity(state, members, answers); err != nil || !first {
		return err
	}
	return n.checkIdentity(state, n.opts.Peers, n.greetAll(g.life, n.opts.Peers))
}

// warnIfUnknown warns if the leader's member list lacks this node, or has it at another address.
func (n *Node) warnIfUnknown(g *Group, known memberList, first bool) {
	add := "run 'coppice cluster add " + n.opts.Name + "=" + n.address + "' on another"
	if self := known.withID(g.id); self == nil && known.named(n.opts.Name).GetAddress() != n.address {
		n.warn("this node is not a member; to make it one, " + add)
	} else if self != nil && self.GetAddress() != n.address && !first {
		n.warn("the cluster looks for this node at " + self.GetAddress() + "; if it has moved, " + add)
	}
}

// warnIfMajorityIsLost is for a cluster in which too many voters have come back without their data.
func (n *Node) warnIfMajorityIsLost(members memberList, answers []answer) {
	var wiped memberList
	for i, a := range answers {
		if m := members[i]; m.GetVotes() && a.GetName() == m.GetName() && a.GetId() != m.GetId() {
			wiped = append(wiped, m)
		}
	}
	if 2*len(wiped) > len(members.where((*Member).GetVotes)) {
		n.warn("most of the cluster has lost its data, so it cannot elect a leader; stop every node, start one that "+
			"has kept its data with --alone, and grow the cluster from that", "lost", wiped.String())
	}
}
