package replica

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/coppicefs/coppice/internal/errs"
)

// This file is how a node with no log finds its cluster.

const (
	joinInterval = 100 * time.Millisecond
	// exitDelay is how long a node that must stop still answers, so that the other nodes see the reason too.
	exitDelay = time.Second
)

// join returns once the state has a base. Any replica's base will do, since a base is committed. The node that
// supplies it is the sponsor.
func (n *Node) join(ctx context.Context, state *State) error {
	for began := time.Now(); ; {
		answers := n.greetAll(ctx, n.opts.Peers)
		if err := n.checkIdentity(state, n.opts.Peers, answers); err != nil {
			return err
		}
		for _, a := range answers {
			if errors.Is(a.err, errs.ErrNewerFormat) {
				return a.err
			}
		}
		var sponsor *Hello
		var missing memberList
		var why error
		for i, a := range answers {
			m := n.opts.Peers[i]
			switch {
			case m.GetName() == n.opts.Name:
				answers[i].Hello, _ = n.describe()
			case a.GetBase() != nil && (state.GetCluster() == nil || a.inCluster(state)):
				if sponsor == nil || a.GetLeads() {
					sponsor = a.Hello
				}
			case a.err != nil:
				missing, why = append(missing, m), a.err
			case a.GetName() != m.GetName() || a.GetCluster() != nil:
				missing, why = append(missing, m), errs.New(errs.ErrInvalid, "the node there is named %q", a.GetName())
			}
		}
		if sponsor == nil {
			sponsor = n.findSponsorElsewhere(ctx, state)
		}
		if sponsor != nil {
			return n.follow(ctx, state, sponsor)
		}
		if len(n.opts.Peers) == 2 && state.GetCluster() == nil && errors.Is(why, errs.ErrWrongKey) {
			// Two nodes are too few to found a cluster, so this one was meant to join the other.
			return errs.New(errs.ErrWrongKey, "node %s refuses the cluster key of node %s; every node needs the same "+
				"--cluster-key-file",
				missing[0].GetName(), n.opts.Name)
		}
		if len(missing) == 0 && state.GetCluster() == nil { // so no listed node has ever been in a cluster
			if done, err := n.found(ctx, state, answers); done || err != nil {
				return err
			}
		} else if len(missing) > 0 && time.Since(began) > helloTimeout {
			n.warn("waiting for a node, since a new cluster needs all of them",
				"node", missing[0].GetName(), "address", missing[0].GetAddress(), "error", why)
		}
		if !sleep(ctx, joinInterval) {
			return context.Cause(ctx)
		}
	}
}

// findSponsorElsewhere is for a member whose peers have all been replaced since it was configured. It returns nil
// unless another node counts it as a member.
func (n *Node) findSponsorElsewhere(ctx context.Context, state *State) *Hello {
	for _, a := range n.greetAll(ctx, n.knownMembers(state)) {
		ofCluster := state.GetCluster() == nil || a.inCluster(state)
		if a.GetBase() != nil && ofCluster && memberList(a.GetMembers()).named(n.opts.Name) != nil {
			return a.Hello
		}
	}
	return nil
}

// knownMembers returns the members that the node last knew, and any node that has called it since.
func (n *Node) knownMembers(state *State) memberList {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.caller == nil {
		return state.GetLastMembers()
	}
	return append(slices.Clip(state.GetLastMembers()), n.caller)
}

func (n *Node) noteCaller(call *Hello) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.caller = &Member{Name: call.GetName(), Address: call.GetAddress()}
}

// found founds the cluster, if that falls to this node: the one with a store, or else the first by name.
func (n *Node) found(ctx context.Context, state *State, answers []answer) (done bool, err error) {
	var members, owners memberList
	for i, a := range answers {
		m := &Member{
			Id: a.GetId(), Name: a.GetName(), Zone: a.GetZone(), Address: n.opts.Peers[i].GetAddress(), Votes: true,
		}
		members = append(members, m)
		if a.GetHasStore() {
			owners = append(owners, m)
		}
		if a.newestFormat() != n.opts.NewestFormat {
			sleep(ctx, exitDelay)
			return false, errs.New(errs.ErrInvalid, "nodes %s and %s run different releases; a new cluster needs the "+
				"same one on every node", n.opts.Name, a.GetName())
		}
	}
	slices.SortFunc(members, func(a, b *Member) int { return cmp.Compare(a.GetName(), b.GetName()) })
	err = members.checkVoters()
	if err == nil && len(owners) > 1 {
		err = errs.New(errs.ErrInvalid, "only one node of a new cluster may bring a store, and several have one (%v); "+
			"give the others empty data directories, and no --take-over", owners)
	}
	if err != nil {
		sleep(ctx, exitDelay)
		return false, err
	}
	if slices.Concat(owners, members)[0].GetId() != state.GetId() {
		return false, nil
	}

	cluster, genesis, err := n.host.Found()
	if err != nil {
		return false, err
	}
	n.opts.Log.Info("founded a cluster", "nodes", members.String())
	genesis.Point.Index, genesis.Members, genesis.Settings = 1, members, &Settings{Format: n.opts.NewestFormat}
	state.begin(cluster, genesis, 0) // its own files reach further back
	return true, n.save(state)
}

func (s *State) begin(cluster *Cluster, base *Base, start int64) {
	p := base.GetPoint()
	s.Cluster, s.Base, s.Start = cluster, base, start
	s.Term, s.Vote, s.Commit, s.Synced = p.GetTerm(), 0, p.GetIndex(), p
	s.Lineage, s.LastMembers = base.runs(), base.GetMembers()
}

// follow starts an empty log at another replica's base.
func (n *Node) follow(ctx context.Context, state *State, sponsor *Hello) error {
	members := memberList(sponsor.GetMembers())
	if state.GetCluster() == nil && n.opts.HasData {
		return errs.New(errs.ErrExists, "node %s is already in a cluster, and this data directory holds a store of "+
			"its own. To join that cluster, use an empty directory. To grow a new cluster from this store, as after "+
			"--alone, keep this directory and start the other nodes on empty ones", sponsor.GetName())
	}
	if err := n.checkIdentity(state, members, n.greetAll(ctx, members)); err != nil {
		return err
	}
	if m := members.withID(state.GetId()); m != nil && (m.GetName() != n.opts.Name || m.GetZone() != n.opts.Zone) {
		return errs.New(errs.ErrInvalid, "the cluster knows this data directory as node %s in zone %s", m.GetName(),
			m.GetZone())
	}
	state.Cluster = sponsor.GetCluster() // first, so that what Adopt leaves is never taken for a store
	if err := n.save(state); err != nil {
		return err
	}
	if err := n.host.Adopt(sponsor.GetCluster()); err != nil {
		return err
	}
	state.begin(sponsor.GetCluster(), sponsor.GetBase(), sponsor.GetBase().GetPoint().GetPlace())
	return n.save(state)
}
