package lease

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/internal/errs"
)

// A write to an attached disk may return while it is only in the kernel of the attachment's host. So whatever saves
// such a disk's state first asks for a pause: the client writes back what its kernel holds, freezes any file system of
// its own, and stays so until the state is saved. The client goes on by itself if its connection ends, so no failure
// here leaves it frozen.

// pauseTimeout is how long a client has to begin a pause.
const pauseTimeout = 2 * time.Minute

// pause is a client's offer to pause once.
type pause struct {
	disconnected <-chan struct{}
	begun        chan error // gets the outcome of the client's write-back
	over         chan struct{}
}

// AwaitPause returns when the volume's state is about to be saved. The client must then write back all that it holds,
// and call hold with the outcome. Hold returns once the client may go on.
func (c *Conn) AwaitPause(ctx context.Context) (hold func(error), err error) {
	v := c.Session.Volume()
	v.RLock()
	offers := c.lease.pauses
	v.RUnlock()
	p := &pause{disconnected: ctx.Done(), begun: make(chan error, 1), over: make(chan struct{})}
	select {
	case offers <- p:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-c.Session.Context().Done():
		return nil, c.Session.Err()
	}
	return func(outcome error) {
		p.begun <- outcome
		select {
		case <-p.over:
		case <-p.disconnected:
		}
	}, nil
}

// device is what it takes to pause the client of one lease.
type device struct {
	offers <-chan *pause
	ended  context.Context
	holder string
}

// findDevice returns the attachment that writes the volume, or nil.
func (t *Table) findDevice() *device {
	if !t.volume.IsBlock() {
		return nil
	}
	t.volume.RLock()
	defer t.volume.RUnlock()
	for _, l := range t.byID {
		if terms := l.stored.GetTerms(); l.held() && terms.GetBuffered() {
			return &device{offers: l.pauses, ended: l.ended, holder: terms.GetHolder()}
		}
	}
	return nil
}

// HoldsWritesBack reports whether Gather would have to wait for a client. The caller holds no lock.
func (t *Table) HoldsWritesBack() bool { return t.recalls.holder() != nil || t.findDevice() != nil }

// Gather returns once the volume has every write that has returned to the users of its attachment, or of a client with
// its delegation. An attachment writes nothing more until resume is called. The caller holds no lock.
func (t *Table) Gather(ctx context.Context) (resume func(), err error) {
	d := t.findDevice()
	if d == nil {
		return func() {}, t.Drain(ctx)
	}
	// A device says that it has paused behind the writes that it has answered, so it needs no drain.
	ctx, cancel := context.WithTimeoutCause(ctx, pauseTimeout, errors.New("it took longer than "+pauseTimeout.String()))
	defer cancel()
	stop := context.AfterFunc(d.ended, cancel)
	defer stop()

	resume, err = takePause(ctx, d.offers)
	leaseEnded, closed := lifetime.Cause(d.ended), lifetime.Cause(t.manager.Store.Lifetime())
	switch {
	case err == nil:
		return resume, nil
	case errors.Is(leaseEnded, errReleased): // The client wrote everything back as it left.
		return func() {}, nil
	case closed != nil:
		return nil, closed
	case leaseEnded != nil:
		return nil, errs.New(errs.ErrBusy, "the attachment of %s has ended without writing its cache back; "+
			"try again to go on with what survived", t.volume.Name())
	}
	return nil, errs.New(errs.ErrBusy,
		"%s is in use by %s, which has not written its cache back: %v", t.volume.Name(), d.holder, err)
}

// takePause takes a client's offer and waits for its write-back. If the connection ends first, it asks again on the
// next.
func takePause(ctx context.Context, offers <-chan *pause) (resume func(), err error) {
	for {
		var p *pause
		select {
		case p = <-offers:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		resume = sync.OnceFunc(func() { close(p.over) })
		select {
		case err = <-p.begun:
		case <-ctx.Done():
			err = context.Cause(ctx)
		case <-p.disconnected:
			continue
		}
		if err != nil {
			resume()
		}
		return resume, err
	}
}
