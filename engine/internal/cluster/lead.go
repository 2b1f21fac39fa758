package cluster

import (
	"context"
	"errors"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// standbyBackoff is how long a node that cannot stand by, or could not take the lead, leaves it to the others.
	standbyBackoff = 2 * time.Second
	// spaceInterval is how often a leader looks at its host's disk.
	spaceInterval = 200 * time.Millisecond
	// stopTimeout is how long a stopping node waits for the leader. It allows for an election before the last flush.
	stopTimeout = store.FlushTimeout + 5*time.Second
)

// serve runs one store after another, each of which follows the log and perhaps leads for a term, until the group ends
// or the node should stop.
func (r *Replica[S]) serve(ctx context.Context, g *replica.Group) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.stopping, cancel)()
	defer context.AfterFunc(r.retiring, func() { g.SetEligible(false) })()
	for logged := ""; ctx.Err() == nil; {
		err := r.serveOneTerm(ctx, g)
		g.SetEligible(false)
		switch {
		case err == nil, ctx.Err() != nil, errors.Is(err, replica.ErrCompacted), errors.Is(err, errs.ErrUnavailable):
			continue
		case !isTemporary(err):
			return err
		case err.Error() != logged:
			logged = err.Error()
			r.log.Error("this replica keeps its copy of the journal, but cannot lead for now", "error", err)
		}
		select {
		case <-time.After(standbyBackoff):
		case <-ctx.Done():
		}
	}
	return errs.ErrClosed
}

// isTemporary reports whether a failure is worth waiting out.
func isTemporary(err error) bool {
	return errors.Is(err, errs.ErrBucket) && !backends.Permanent(err) ||
		errors.Is(err, errs.ErrNoSpace) || errors.Is(err, context.DeadlineExceeded)
}

func (r *Replica[S]) serveOneTerm(ctx context.Context, g *replica.Group) error {
	s := r.member.NewStore(g)
	defer context.AfterFunc(ctx, func() { s.Lifetime().End(errs.ErrClosed) })()
	term, err := s.StandBy(ctx, store.Standby{
		MayLead:   func() bool { return r.retiring.Err() == nil },
		HasLeader: func() bool { return r.Leader().Name != "" },
		OnTick:    func() { r.noteSpace(s) },
	})
	if err != nil {
		return r.abandon(s, g, err)
	}
	leadership := &Leadership{name: r.name, node: r.node, term: term, store: s, transfers: r.transfers}
	service, err := r.opts.Serve(s, leadership)
	// The next store reads HEAD, and finds out whether the cluster has lost the bucket.
	if errors.Is(err, errs.ErrFenced) {
		err = errs.New(errs.ErrUnavailable, "%v", err)
	}
	if err != nil {
		return r.abandon(s, g, err)
	}
	r.lead(s, term, service)
	return nil
}

// abandon closes a store that never led. It returns nil if the cause has been put right.
func (r *Replica[S]) abandon(s *store.Store, g *replica.Group, cause error) error {
	if term := g.Elected(); term != nil {
		term.Resign()
	}
	_ = s.Close() // It has acknowledged nothing.
	if errors.Is(cause, index.ErrCorrupt) {
		r.log.Info("rebuilding the index from the bucket and the journal", "cause", cause)
		return r.member.DropIndex()
	}
	return cause
}

// lead publishes the service, and returns once the term has ended or been handed over.
func (r *Replica[S]) lead(s *store.Store, term *replica.Term, service S) {
	r.log.Info("this node leads the cluster", "term", term.Number())
	r.changeLeader(func(l *Leader[S]) {
		if l.Name == r.name {
			l.Service = service
		}
	})
	next := r.awaitSuccessor(s, term, service)
	r.changeLeader(func(l *Leader[S]) { *l = Leader[S]{Name: l.Name, Address: l.Address} })
	if next != nil && r.opts.Drain != nil {
		r.opts.Drain()
	}
	err := service.Close()
	if err == nil {
		err = term.Err()
	}
	if next == nil || errors.Is(err, errs.ErrUnavailable) {
		term.Resign()
		r.log.Info("this node no longer leads", "reason", term.Err())
		return
	}
	r.log.Info("handing the lead over", "to", next.GetName())
	term.Transfer(next)
}

// awaitSuccessor returns a node that has caught up and is to get the lead, or nil if the term must end without one.
func (r *Replica[S]) awaitSuccessor(s *store.Store, term *replica.Term, service S) *replica.Member {
	for {
		next := r.awaitReasonToHandOver(s, term, service)
		if next == nil {
			return nil
		}
		_ = s.Commit() // This leaves little to do while writers wait. The next leader replays whatever it leaves.
		caughtUp, err := term.Successor(s.Lifetime(), next.GetName())
		if err == nil || r.retiring.Err() != nil {
			return caughtUp
		}
	}
}

// awaitReasonToHandOver returns the node that should lead next, or nil if the term must end without a successor.
func (r *Replica[S]) awaitReasonToHandOver(s *store.Store, term *replica.Term, service S) (next *replica.Member) {
	life := s.Lifetime()
	tick := time.NewTicker(spaceInterval)
	defer tick.Stop()
	for next == nil {
		select {
		case <-life.Done():
			return nil
		case <-tick.C:
			next = r.successorWithSpace(s, term)
		case next = <-r.transfers:
		case <-term.Retiring():
			next, _ = term.Successor(life, "") // If there is none yet, the signal comes again.
		case <-term.StopRequests():
			if term.KeepsMajority(life) { // The node that asked cannot reach all that this one can.
				term.PermitStops()
				continue
			}
			r.releaseStore(s)
			term.PermitStops()
			return nil
		case <-r.retiring.Done():
			r.flushBeforeRetiring(s, service)
			next, _ = term.Successor(life, "")
			return next
		}
	}
	return next
}

// releaseStore is the last act of a leader whose cluster is being stopped.
func (r *Replica[S]) releaseStore(s *store.Store) {
	ctx, cancel := context.WithTimeout(s.Lifetime(), store.FlushTimeout)
	defer cancel()
	if err := s.Release(ctx); err != nil {
		r.log.Warn("the cluster stops without releasing its store, so keep the nodes' data directories",
			"unflushed_bytes", s.LocalBytes(), "error", err)
		return
	}
	r.log.Info("too few nodes will be left to go on, so the store has been flushed and released")
}

func (r *Replica[S]) flushBeforeRetiring(s *store.Store, service S) {
	ctx, cancel := context.WithTimeout(s.Lifetime(), store.FlushTimeout)
	defer cancel()
	if err := service.Flush(ctx); err != nil && s.LocalBytes() > 0 {
		r.log.Warn("some writes are only on the replicas, and reach the bucket from the next leader", "error", err)
	}
}

// successorWithSpace returns a node to hand over to if the host's disk is full. It does so once until there is space
// again, so that the lead comes to rest when every disk is full.
func (r *Replica[S]) successorWithSpace(s *store.Store, term *replica.Term) *replica.Member {
	r.noteSpace(s)
	if r.yieldedForSpace.Load() || !s.HostIsFull() {
		return nil
	}
	next, _ := term.Successor(s.Lifetime(), "") // If there is none, the next tick asks again.
	if next != nil {
		r.log.Warn("the host disk is full, so this node gives up the lead")
		r.yieldedForSpace.Store(true)
	}
	return next
}

func (r *Replica[S]) noteSpace(s *store.Store) {
	if r.yieldedForSpace.Load() && s.HostHasSpace() {
		r.yieldedForSpace.Store(false)
	}
}
