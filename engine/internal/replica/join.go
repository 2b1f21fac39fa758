package replica

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/coppicefs/coppice/internal/errs"
)

// This file is how a node with no log finds its cluster, and how any node finds out that it is misplaced.

const (
	joinInterval = 100 * time.Millisecond
	// lastWords is how long a node that cannot found a cluster still answers, so that the others see why too.
	lastWords = time.Second
)

// join returns once the state has a base. Any replica's will do, since a base is committed.
func (n *Node) join(ctx context.Context, state *State) error {
	for began := time.Now(); ; {
		answers := n.greetAll(ctx, n.opts.Peers)
		if err := n.checkWelcome(state, n.opts.Peers, answers); err != nil {
			return err
		}
		var guide *Hello
		var missing roster
		var why error
		for i, a := range answers {
			m := n.opts.Peers[i]
			switch {
			case m.GetName() == n.opts.Name:
				answers[i].Hello, _ = n.describe()
			case a.GetBase() != nil && (state.GetCluster() == nil || a.inCluster(state)):
				if guide == nil || a.GetLeads() {
					guide = a.Hello
				}
			case a.err != nil:
				missing, why = append(missing, m), a.err
			case a.GetName() != m.GetName() || a.GetCluster() != nil:
				missing, why = append(missing, m), errs.New(errs.ErrInvalid, "the node there is named %q", a.GetName())
			}
		}
		if guide != nil {
			return n.follow(ctx, state, guide)
		} else if len(n.opts.Peers) == 2 && state.GetCluster() == nil && errors.Is(why, errs.ErrWrongKey) { // too few to be founders
			return errs.New(errs.ErrWrongKey, "node %s refuses the cluster key of node %s; every node needs the same --cluster-key-file",
				missing[0].GetName(), n.opts.Name)
		} else if len(missing) == 0 && state.GetCluster() == nil { // so no listed node has ever been in a cluster
			if done, err := n.found(ctx, state, answers); done || err != nil {
				return err
			}
		} else if len(missing) > 0 && time.Since(began) > helloPatience {
			n.warn("waiting for a node, since a new cluster needs all of them",
				"node", missing[0].GetName(), "address", missing[0].GetAddress(), "error", why)
		}
		if !pause(ctx, joinInterval) {
			return context.Cause(ctx)
		}
	}
}

// found founds the cluster, if that falls to this node: the one with a store, or else the first by name.
func (n *Node) found(ctx context.Context, state *State, answers []answer) (done bool, err error) {
	var members, owners roster
	for i, a := range answers {
		m := &Member{Id: a.GetId(), Name: a.GetName(), Zone: a.GetZone(), Address: n.opts.Peers[i].GetAddress(), Votes: true}
		if members = append(members, m); a.GetHasStore() {
			owners = append(owners, m)
		}
	}
	slices.SortFunc(members, func(a, b *Member) int { return cmp.Compare(a.GetName(), b.GetName()) })
	if err = members.checkVoters(); err == nil && len(owners) > 1 {
		err = errs.New(errs.ErrInvalid, "only one node of a new cluster may bring a store, and several have one (%v); "+
			"give the others empty data directories, and no --take-over", owners)
	}
	if err != nil {
		pause(ctx, lastWords)
		return false, err
	} else if slices.Concat(owners, members)[0].GetId() != state.GetId() {
		return false, nil
	}

	cluster, genesis, err := n.host.Found()
	if err != nil {
		return false, err
	}
	n.opts.Log.Info("founded a cluster", "nodes", members.String())
	genesis.Index = 1
	state.begin(cluster, &Base{Point: genesis, Members: members}, 0) // its own files reach further back
	return true, n.save(state)
}

func (s *State) begin(cluster *Cluster, base *Base, start int64) {
	p := base.GetPoint()
	s.Cluster, s.Base, s.Start, s.Term, s.Vote, s.Commit, s.Synced = cluster, base, start, p.GetTerm(), 0, p.GetIndex(), p
}

// follow starts an empty log at another replica's base.
func (n *Node) follow(ctx context.Context, state *State, guide *Hello) error {
	members := roster(guide.GetMembers())
	if state.GetCluster() == nil && n.opts.HasData {
		return errs.New(errs.ErrExists, "node %s is already in a cluster, and this data directory holds a store of its own; "+
			"a node joins with an empty one", guide.GetName())
	} else if err := n.checkWelcome(state, members, n.greetAll(ctx, members)); err != nil {
		return err
	} else if m := members.withID(state.GetId()); m != nil && (m.GetName() != n.opts.Name || m.GetZone() != n.opts.Zone) {
		return errs.New(errs.ErrInvalid, "the cluster knows this data directory as node %s in zone %s", m.GetName(), m.GetZone())
	}
	state.Cluster = guide.GetCluster() // first, so that what Adopt leaves is never taken for a store
	if err := n.save(state); err != nil {
		return err
	} else if err := n.host.Adopt(guide.GetCluster()); err != nil {
		return err
	}
	state.begin(guide.GetCluster(), guide.GetBase(), guide.GetBase().GetPoint().GetPlace())
	return n.save(state)
}

// checkWelcome fails if the answers of some members show that this node is the one that is wrong.
func (n *Node) checkWelcome(state *State, members roster, answers []answer) error {
	var wrongKey, otherCluster roster
	for i, a := range answers {
		switch m := members[i]; {
		case m.GetName() == n.opts.Name && a.GetName() == n.opts.Name && a.GetInstance() != n.instance:
			return errs.New(errs.ErrExists, "another node named %q is running at %s; each needs a --node of its own", n.opts.Name, m.GetAddress())
		case m.GetName() == n.opts.Name:
		case errors.Is(a.err, errs.ErrWrongKey):
			wrongKey = append(wrongKey, m)
		case state.GetCluster() != nil && a.GetCluster() != nil && !a.inCluster(state):
			otherCluster = append(otherCluster, m)
		}
	}
	names := func(r roster) string { return r[0].GetName() + " and " + r[1].GetName() }
	if most := max(2, len(members)/2+1); len(wrongKey) >= most {
		return errs.New(errs.ErrWrongKey, "nodes %s refuse the cluster key of node %s; every node needs the same --cluster-key-file",
			names(wrongKey), n.opts.Name)
	} else if len(otherCluster) >= most {
		return errs.New(errs.ErrInvalid, "this data directory belongs to another cluster than nodes %s do; "+
			"check --data and --peers, or give node %s an empty one", names(otherCluster), n.opts.Name)
	}
	return nil
}

// watch looks for the cause whenever a group has no leader, or is not a member.
func (n *Node) watch(g *Group, state *State) {
	for first := true; first || pause(g.life, time.Second); first = false {
		g.mu.Lock()
		led := g.leader != 0 && g.members.withID(g.id) != nil
		members, err := g.log.membersAt(g.log.last.Index) // with no leader, it may never learn that they were committed
		g.mu.Unlock()
		if led && !first || err != nil {
			continue
		}
		answers := n.greetAll(g.life, members)
		err = n.checkWelcome(state, members, answers)
		if err == nil && first {
			err = n.checkWelcome(state, n.opts.Peers, n.greetAll(g.life, n.opts.Peers))
		}
		if err != nil {
			g.fail(err)
		} else if i := slices.IndexFunc(answers, func(a answer) bool { return a.GetLeads() && a.inCluster(state) }); i >= 0 {
			known := roster(answers[i].GetMembers())
			add := "run 'coppice cluster add " + n.opts.Name + "=" + n.address + "' on another"
			if self := known.withID(g.id); self == nil && known.named(n.opts.Name).GetAddress() != n.address {
				n.warn("this node is not a member; to make it one, " + add)
			} else if self != nil && self.GetAddress() != n.address && !first {
				n.warn("the cluster looks for this node at " + self.GetAddress() + "; if it has moved, " + add)
			}
		}
	}
}
