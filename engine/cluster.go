package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/internal/errs"
)

// Cluster describes a cluster, as one of its nodes sees it.
type Cluster struct {
	// Leader is empty if the node knows of none.
	Leader string
	// Term rises with each election.
	Term  uint64
	Nodes []Node
}

// Node describes a member of a cluster.
type Node struct {
	Peer
	Zone string
	// Votes is false for a spare, and for a node that is catching up. Both keep a copy all the same.
	Votes bool
	// Leaving is set while it is being removed or replaced.
	Leaving bool
	// Up and Behind, the bytes of the journal that it lacks, are known only to the leader.
	Up     bool
	Behind int64
}

// Cluster describes the cluster as this replica sees it, and needs no leader. It is empty until the replica has found
// its cluster.
func (r *Replica) Cluster() Cluster { return describeCluster(r.node.Status()) }

func describeCluster(status replica.Status) Cluster {
	c := Cluster{Leader: status.Leader, Term: status.Term}
	for _, m := range status.Members {
		c.Nodes = append(c.Nodes, Node{
			Peer: Peer{Name: m.GetName(), Address: m.GetAddress()}, Zone: m.GetZone(),
			Votes: m.GetVotes(), Leaving: m.GetLeaving(), Up: m.Up, Behind: m.Behind,
		})
	}
	return c
}

func (a *Access) requireCluster(ctx context.Context) error {
	if err := a.caller.Require(ctx, auth.MayAdminister); err != nil || a.engine.leadership != nil {
		return err
	}
	return errs.New(ErrInvalid,
		"this server is not in a cluster; to grow it into one, start it again with --node, --zone and --peers")
}

// Cluster describes the cluster as its leader sees it.
func (a *Access) Cluster(ctx context.Context) (_ Cluster, err error) {
	defer a.auditRefusal(&err, "describe cluster", "")
	if err := a.requireCluster(ctx); err != nil {
		return Cluster{}, err
	}
	status, err := a.engine.leadership.Status()
	return describeCluster(status), err
}

// AddNode makes a running node a member. It votes once it has caught up, if that makes 3 or 5 voters with no
// majority in one zone, and otherwise it is a spare. It replaces any node of its name that is down.
func (a *Access) AddNode(ctx context.Context, node Peer) (err error) {
	defer a.audit(&err, "add node", node.Name, "address", node.Address)
	if err := a.requireCluster(ctx); err != nil {
		return err
	}
	if err := node.check(); err != nil {
		return err
	}
	return a.engine.leadership.Add(ctx, node.Name, node.Address)
}

// RemoveNode has a node leave, which takes a moment more. The rest must make a cluster.
func (a *Access) RemoveNode(ctx context.Context, name string) (err error) {
	defer a.audit(&err, "remove node", name)
	if err := a.requireCluster(ctx); err != nil {
		return err
	}
	return a.engine.leadership.Remove(ctx, name)
}

// TransferLead begins to hand the lead to a node, or with no name to the best one, and returns its name.
// This Engine then closes.
func (a *Access) TransferLead(ctx context.Context, name string) (_ string, err error) {
	defer a.audit(&err, "transfer lead", name)
	if err := a.requireCluster(ctx); err != nil {
		return "", err
	}
	return a.engine.leadership.Transfer(ctx, name)
}
