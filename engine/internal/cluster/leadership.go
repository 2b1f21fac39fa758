package cluster

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// Leadership is what an administrator can do with a cluster through its leader, for one term.
type Leadership struct {
	name      string // this node's name
	node      *replica.Node
	term      *replica.Term
	store     *store.Store
	transfers chan<- *replica.Member
}

// Status describes the cluster, once a majority has agreed that this node still leads it.
func (l *Leadership) Status() (replica.Status, error) {
	if err := l.store.Confirm(); err != nil {
		return replica.Status{}, err
	}
	return l.node.Status(), nil
}

// Add makes the running node at an address a member.
func (l *Leadership) Add(ctx context.Context, name, address string) error {
	return l.term.Add(ctx, name, address)
}

// Remove has a member leave.
func (l *Leadership) Remove(ctx context.Context, name string) error { return l.term.Remove(ctx, name) }

// Transfer begins to hand the lead to a node, or with no name to the best one, and returns that node's name.
func (l *Leadership) Transfer(ctx context.Context, name string) (string, error) {
	if name == l.name {
		return name, l.store.Confirm()
	}
	next, err := l.term.Successor(ctx, name)
	if err != nil {
		return "", err
	}
	select {
	case l.transfers <- next:
		return next.GetName(), nil
	case <-l.store.Lifetime().Done():
		return "", errs.ErrClosed
	}
}
