package lease

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Whoever reads a delegated volume from outside first drains the client, which then sends what it has answered. Whoever
// changes the volume first recalls the delegation. The callers of this file's exported methods hold no lock.

const (
	// drainTimeout is how long a client that keeps renewing its lease has to send its changes.
	drainTimeout = 3 * vfs.LeaseTime
	// forceTimeout is how long a client has to do so before it is cut off by force.
	forceTimeout = 2 * time.Second
)

// Demand is what others want of a client with a delegation.
type Demand struct {
	// Drain rises with each request for the client's changes. The client sends it back behind them.
	Drain uint64
	// Recall asks the client to return the delegation.
	Recall bool
}

// delegation is one period in which a client has a volume's delegation.
type delegation struct {
	lease     *lease
	holder    string
	exclusive bool
	// These are guarded by recalls.mu.
	recalled bool
	over     bool
	lost     error // set if it ended while the client may have had changes to send
}

// recalls is what a table knows of its delegation, and of those who are waiting for it. Its mutex is a leaf.
type recalls struct {
	mu             sync.Mutex
	current        *delegation
	asked, drained uint64        // the last Drain that was demanded, and the last that a client sent back
	holds          int           // calls that are keeping the volume from being delegated
	lastWriter     time.Time     // when a writer with no session was last at work
	changed        chan struct{} // closed when current or a Drain changes, if anyone is waiting
}

// wake needs mu.
func (r *recalls) wake() {
	if r.changed != nil {
		close(r.changed)
		r.changed = nil
	}
}

// await returns once done, which it calls under mu, reports true.
func (r *recalls) await(ctx context.Context, done func() bool) error {
	for {
		r.mu.Lock()
		if done() {
			r.mu.Unlock()
			return nil
		}
		if r.changed == nil {
			r.changed = make(chan struct{})
		}
		changed := r.changed
		r.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (r *recalls) isFree() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.current == nil && r.holds == 0 && time.Since(r.lastWriter) >= aloneTime
}

// holder returns the lease that has the delegation, or nil.
func (r *recalls) holder() *lease {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current == nil {
		return nil
	}
	return r.current.lease
}

func (r *recalls) isWith(l *lease) bool { return r.holder() == l }

// begin gives a lease the delegation, unless the volume is wanted. It needs the volume's lock.
func (r *recalls) begin(l *lease) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current != nil || r.holds > 0 {
		return false
	}
	terms := l.stored.GetTerms()
	r.current = &delegation{lease: l, holder: terms.GetHolder(), exclusive: terms.GetExclusive()}
	return true
}

// end takes the delegation from a lease, if that has it. Lost is nil if the client has sent all of its changes.
func (r *recalls) end(l *lease, lost error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if d := r.current; d != nil && d.lease == l {
		d.over, d.lost, r.current = true, lost, nil
		r.wake()
	}
}

// demandReturn asks for any delegation back, and does not wait.
func (r *recalls) demandReturn() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current != nil {
		r.current.recalled = true
		r.wake()
	}
}

// AwaitDemand returns once others want something of the client that this connection has not yet been told. Calls must
// not overlap.
func (c *Conn) AwaitDemand(ctx context.Context) (demand Demand, err error) {
	r := &c.lease.table.recalls
	err = r.await(ctx, func() bool {
		d := r.current
		if d == nil || d.lease != c.lease {
			return false
		}
		if c.toldOf != d {
			c.told, c.toldOf = Demand{Drain: r.drained}, d
		}
		demand = Demand{Drain: r.asked, Recall: d.recalled}
		isNew := demand.Drain > c.told.Drain || demand.Recall && !c.told.Recall
		c.told = demand
		return isNew
	})
	return demand, err
}

// Drained says that the volume has all that the client had answered when it got a Demand.
func (c *Conn) Drained(drain uint64) {
	r := &c.lease.table.recalls
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current != nil && r.current.lease == c.lease {
		r.drained = max(r.drained, min(drain, r.asked))
		r.wake()
	}
}

// Drain is part of volume.Leases. It fails if the client's session ends first, since changes may then be missing. The
// next call goes on without them.
func (t *Table) Drain(ctx context.Context) error {
	r := &t.recalls
	r.mu.Lock()
	d := r.current
	if d == nil {
		r.mu.Unlock()
		return nil
	}
	r.asked++
	wanted := r.asked
	r.wake()
	r.mu.Unlock()

	var lost error
	err := t.awaitClient(ctx, d, func() bool {
		if d.over {
			lost = d.lost
			return true
		}
		return r.drained >= wanted
	})
	if err == nil && lost != nil {
		return errs.New(errs.ErrNotDrained, "%s may have had more writes for %s, but %v; "+
			"try again to go on with what survived", d.holder, t.volume.Name(), lost)
	}
	return err
}

// Recall ends any delegation, and lets none begin until release is called. A client that has died is waited for until
// its lease expires.
func (t *Table) Recall(ctx context.Context) (release func(), err error) { return t.recall(ctx, false) }

// RecallForSession is Recall for a session that is about to open, and may write. It leaves a client with exclusive use
// alone, since the session will be refused.
func (t *Table) RecallForSession(ctx context.Context) (release func(), err error) {
	return t.recall(ctx, true)
}

// RecallForWriter is part of volume.Leases.
func (t *Table) RecallForWriter(ctx context.Context) (release func(), err error) {
	endHold, err := t.RecallForSession(ctx)
	if err != nil {
		return nil, err
	}
	return func() {
		t.recalls.mu.Lock()
		t.recalls.lastWriter = time.Now()
		t.recalls.mu.Unlock()
		endHold()
	}, nil
}

// RecallBriefly is Recall for a caller that is about to end the client's session by force, whether or not it answers.
func (t *Table) RecallBriefly(ctx context.Context) (release func()) {
	ctx, cancel := context.WithTimeout(ctx, forceTimeout)
	defer cancel()
	release, err := t.Recall(ctx)
	if err != nil {
		return func() {}
	}
	return release
}

// IsDelegatedTo reports whether the lease with an id has the delegation.
func (t *Table) IsDelegatedTo(id uint64) bool {
	l := t.recalls.holder()
	return l != nil && l.id == id
}

func (t *Table) recall(ctx context.Context, spareExclusive bool) (release func(), err error) {
	r := &t.recalls
	release = func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.holds--
	}
	r.mu.Lock()
	r.holds++
	d := r.current
	if d == nil || spareExclusive && d.exclusive {
		r.mu.Unlock()
		return release, nil
	}
	d.recalled = true
	r.wake()
	r.mu.Unlock()

	if err := t.awaitClient(ctx, d, func() bool { return d.over }); err != nil {
		release()
		return nil, err
	}
	return release, nil
}

var errDrainTimeout = errors.New("the client took too long")

// awaitClient is recalls.await, for no longer than drainTimeout or the store's life.
func (t *Table) awaitClient(ctx context.Context, d *delegation, done func() bool) error {
	life := t.manager.Store.Lifetime()
	timeout, cause := drainTimeout, errDrainTimeout
	if refusal := t.manager.Store.WriteRefusal(); refusal != nil { // A client that has changes cannot send them.
		timeout, cause = forceTimeout, refusal
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, cause)
	defer cancel()
	stop := context.AfterFunc(life, cancel)
	defer stop()
	err := t.recalls.await(ctx, done)
	switch {
	case err == nil:
		return nil
	case life.Err() != nil:
		return lifetime.Cause(life)
	case errors.Is(err, errDrainTimeout):
		return errs.New(errs.ErrNotDrained, "%s is in use by %s, which has not sent its writes in %v; try again",
			t.volume.Name(), d.holder, drainTimeout)
	}
	return err
}
