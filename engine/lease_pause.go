package engine

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/internal/errs"
)

// A write to an attached disk may return while it is only in the kernel of the attachment's host. So whatever saves such a
// disk's state first asks for a pause: the client writes back what its kernel holds, freezes any file system of its own,
// and stays so until the state is saved. It goes on by itself if its connection ends, so no failure here leaves it frozen.

// pauseTime is how long a client has to begin a pause.
const pauseTime = 2 * time.Minute

// pause is a client's offer to pause once.
type pause struct {
	gone  <-chan struct{} // its connection's
	begun chan error
	over  chan struct{}
}

// AwaitPause returns when the disk's state is about to be saved, or ctx ends. The client must then write back all that it holds, and
// call hold with the outcome. That returns once it may go on. Both are bound by ctx, which must end with the connection.
func (h *Lease) AwaitPause(ctx context.Context) (hold func(error), err error) {
	h.d.mu.RLock()
	offers := h.lease.pauses
	h.d.mu.RUnlock()
	p := &pause{gone: ctx.Done(), begun: make(chan error, 1), over: make(chan struct{})}
	select {
	case offers <- p:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-h.ended.Done():
		return nil, h.err()
	}
	return func(outcome error) {
		p.begun <- outcome
		select {
		case <-p.over:
		case <-p.gone:
		}
	}, nil
}

// gatherWrites is for a call that must see every write that has returned. It leaves a bad ref to that call.
func (a *Access) gatherWrites(ctx context.Context, ref Ref, want right) (resume func(), err error) {
	d, _ := a.lookUp(ctx, ref, want)
	if d == nil {
		return func() {}, nil
	} else if err := d.awaitGrace(ctx); err != nil {
		return nil, err
	}
	return d.pauseDevice(ctx)
}

// bufferedLease returns that of the disk's attachment, if one writes it. The caller holds no lock.
func (d *entry) bufferedLease() *lease {
	if !d.isBlock() {
		return nil
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	for _, l := range d.leases.byID {
		if l.held() && l.stored.GetTerms().GetBuffered() {
			return l
		}
	}
	return nil
}

// pauseDevice returns once the disk has all that was written to its attachment, if it has one. The caller holds no lock.
func (d *entry) pauseDevice(ctx context.Context) (resume func(), err error) {
	l := d.bufferedLease()
	if l == nil {
		return func() {}, nil
	}
	d.mu.RLock()
	offers, term, holder := l.pauses, l.feed.ended, l.stored.GetTerms().GetHolder()
	d.mu.RUnlock()
	ctx, cancel := context.WithTimeoutCause(ctx, pauseTime, errors.New("it took longer than "+pauseTime.String()))
	defer cancel()
	defer context.AfterFunc(term, cancel)()

	resume, err = takePause(ctx, offers)
	switch ended := causeOf(term); {
	case err == nil:
		return resume, nil
	case errors.Is(ended, errReleased): // it wrote everything back as it left
		return func() {}, nil
	case causeOf(d.account.e.life) != nil:
		return nil, causeOf(d.account.e.life)
	case ended != nil:
		return nil, errs.New(ErrBusy, "the attachment of %s has ended without writing its cache back; try again to go on with what survived", d.info.Load().GetName())
	}
	return nil, errs.New(ErrBusy, "%s is in use by %s, which has not written its cache back: %v", d.info.Load().GetName(), holder, err)
}

// takePause asks again on each new connection.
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
		case <-p.gone:
			continue
		}
		if err != nil {
			resume()
		}
		return resume, err
	}
}

// drainDevices has an attached disk pause for a moment, or with no name each that the caller may see.
func (a *Access) drainDevices(ctx context.Context, disk string) error {
	var disks []*entry
	a.e.mu.RLock()
	for name, d := range a.e.catalog.disks[a.tenant] {
		if (disk == "" || name == disk) && d.isBlock() && len(d.sessions) > 0 && a.covers(d) {
			disks = append(disks, d)
		}
	}
	a.e.mu.RUnlock()
	var pauses errgroup.Group
	pauses.SetLimit(16)
	for _, d := range disks {
		pauses.Go(func() error {
			resume, err := d.pauseDevice(ctx)
			if err == nil {
				resume()
			}
			return err
		})
	}
	return pauses.Wait()
}
