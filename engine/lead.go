package engine

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is a replica's life: one Engine after another, each of which stands by, and then perhaps leads
// for one term. A deposed leader's memory may hold what the log has lost, so it is never kept.

const (
	// standbyPause is how long a replica that cannot stand by, or could not take over, leaves it to the others.
	standbyPause = 2 * time.Second
	// roomInterval is how often a leader looks at its host's disk.
	roomInterval = 200 * time.Millisecond
)

func (h *replicaHost) Serve(ctx context.Context, g *replica.Group) error {
	r := (*Replica)(h)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.stopping, cancel)()
	defer context.AfterFunc(r.retiring, func() { g.SetEligible(false) })()
	for logged := ""; ctx.Err() == nil; {
		err := r.serveOnce(ctx, g)
		g.SetEligible(false)
		switch {
		case err == nil || ctx.Err() != nil || errors.Is(err, replica.ErrCompacted) || errors.Is(err, ErrUnavailable):
			continue
		case !mayPass(err):
			return err
		case err.Error() != logged:
			logged = err.Error()
			r.opts.Log.Error("this replica keeps its copy of the journal, but cannot lead for now", "error", err)
		}
		select {
		case <-time.After(standbyPause):
		case <-ctx.Done():
		}
	}
	return ErrClosed
}

// mayPass reports whether a failure is worth waiting out.
func mayPass(err error) bool {
	return errors.Is(err, ErrBucket) && !backends.Permanent(err) || errors.Is(err, ErrNoSpace) || errors.Is(err, context.DeadlineExceeded)
}

func (r *Replica) serveOnce(ctx context.Context, g *replica.Group) error {
	dir := *r.dir
	dir.lock = noLock{}
	e := newEngine(r.opts, &dir)
	e.replica, e.group, e.journal, e.sightings = r, g, g.Reader(), &r.sightings
	defer context.AfterFunc(ctx, func() { e.beginClose(ErrClosed) })()

	term, err := e.standBy(ctx)
	if err == nil {
		go func() {
			<-term.Ended()
			e.beginClose(term.Err())
		}()
		err = e.takeLead(term)
		if errors.Is(err, ErrFenced) { // The next standby reads HEAD, and finds out whether the cluster has lost the bucket.
			err = errs.New(ErrUnavailable, "%v", err)
		}
	}
	if r.bucket = e.packs; err != nil {
		if term := g.Elected(); term != nil {
			term.Resign()
		}
		if _ = e.Close(); errors.Is(err, index.ErrCorrupt) { // it has written nothing
			r.opts.Log.Info("rebuilding the index from the bucket and the journal", "cause", err)
			return r.opts.fs.RemoveAll(dir.path(indexDir))
		}
		return err
	}

	r.opts.Log.Info("this node leads the cluster", "term", term.Number())
	r.changeLeader(func(l *Leader) {
		if l.Name == r.cluster.Node {
			l.Engine = e
		}
	})
	next := r.awaitSuccessor(e)
	r.changeLeader(func(l *Leader) { l.Engine = nil })
	if next != nil && r.cluster.Drain != nil {
		r.cluster.Drain()
	}
	if lost := cmp.Or(e.Close(), term.Err()); next == nil || errors.Is(lost, ErrUnavailable) {
		term.Resign()
		r.opts.Log.Info("this node no longer leads", "reason", term.Err())
		return nil
	}
	r.opts.Log.Info("handing the lead over", "to", next.GetName())
	term.Transfer(next)
	return nil
}

// awaitSuccessor returns the node to hand over to, or nil if the term must end without one.
func (r *Replica) awaitSuccessor(e *Engine) (next *replica.Member) {
	tick := time.NewTicker(roomInterval)
	defer tick.Stop()
	for next == nil {
		select {
		case <-tick.C:
			next = r.successorWithRoom(e)
		case <-e.closing.Done():
			return nil
		case next = <-r.handOver:
		case <-e.term.Retiring():
			next, _ = e.term.Successor(e.closing, "") // the steward asks again
		case <-r.retiring.Done():
			patient, cancel := context.WithTimeout(e.closing, flushPatience)
			defer cancel()
			if err := e.Flush(patient); err != nil && e.localBytes() > 0 {
				r.opts.Log.Warn("some writes are only on the replicas, and reach the bucket from the next leader", "error", err)
			}
			if next, _ = e.term.Successor(e.closing, ""); next == nil {
				return nil
			}
		}
	}
	_ = e.commit() // now, so that little is left to do while writers wait
	if caughtUp, err := e.term.Successor(e.closing, next.GetName()); err == nil || r.retiring.Err() != nil {
		return caughtUp
	}
	return r.awaitSuccessor(e)
}

// successorWithRoom returns a node to hand over to if the host's disk is full. It does so once until there
// is room again, so that the lead comes to rest when every disk is full.
func (r *Replica) successorWithRoom(e *Engine) *replica.Member {
	if r.noteRoom(e); r.gaveWay.Load() || !e.hostIsFull() {
		return nil
	}
	next, _ := e.term.Successor(e.closing, "") // the next tick asks again
	if next != nil {
		r.opts.Log.Warn("the host disk is full, so this node gives up the lead", "data", e.dir.root)
		r.gaveWay.Store(true)
	}
	return next
}

func (r *Replica) noteRoom(e *Engine) {
	if r.gaveWay.Load() {
		free, _ := e.hostFreeBytes()
		r.gaveWay.Store(free < e.hostNeeds())
	}
}

// takeLead is recover for a standby, whose index lacks only the last few seconds.
func (e *Engine) takeLead(term *replica.Term) error {
	found, err := e.followLog(e.group.Replay)
	if err != nil {
		return err
	}
	states, err := e.indexedStates()
	if err != nil {
		return err
	} else if err := term.Lead(e.journal); err != nil {
		return err
	}
	e.term = term
	e.packs.Succeed(e.termClaim(term), e.admitToClaim)
	if err := e.cancelHandOver(); err != nil {
		return err
	}
	if err := e.resumeFrom(found, states); err != nil {
		return err
	}
	e.startBackground()
	return nil
}
