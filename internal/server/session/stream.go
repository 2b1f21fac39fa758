package session

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// This file serves a client that has a delegation, and so streams the requests that it has answered itself.

// A client that keeps the server busy is told of its progress after so many requests, or bytes.
const progressRequests, progressBytes = wire.MaxStreamed / 4, wire.MaxStreamedBytes / 8

// progressDelay is how long any other client waits to be told. Each report wakes it, and it seldom needs one.
const progressDelay = 20 * time.Millisecond

// stream counts a connection's streamed requests.
type stream struct {
	received uint64       // only the goroutine that reads requests uses it
	bytes    atomic.Int64 // the size of those that have been received and have not run

	// These count what has run since the client was last told. Only the goroutine that makes changes uses them.
	untold, untoldBytes int
	hasAmpleCredit      bool // the last that the client was told is more than it can have on its way

	mu      sync.Mutex
	done    uint64
	waiting []follower // in the order in which they came
}

// follower is a request that must not start until the streamed requests before it have run.
type follower struct {
	behind uint64
	start  func()
}

// receive counts a request, and reports false if the client has sent too much.
func (s *stream) receive(size int) bool {
	s.received++
	return s.bytes.Add(int64(size)) <= wire.MaxStreamedBytes
}

// advance counts a request that has run.
func (s *stream) advance(size int) {
	s.bytes.Add(-int64(size))
	s.untold++
	s.untoldBytes += size
	s.mu.Lock()
	defer s.mu.Unlock()
	s.done++
	for len(s.waiting) > 0 && s.waiting[0].behind <= s.done {
		s.waiting[0].start()
		s.waiting = s.waiting[1:]
	}
}

// afterStreamed runs work in the background, once every streamed request so far has run. If the connection ends first,
// it never does. Only the goroutine that reads requests may call it.
func (c *connection) afterStreamed(work func()) {
	s := &c.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.done == s.received {
		c.tasks.Go(work)
	} else { // Starting a goroutine that then had to wait would wake another thread for nothing.
		s.waiting = append(s.waiting, follower{s.received, func() { c.tasks.Go(work) }})
	}
}

// runStreamed runs a streamed request. If that fails it ends the connection, so that nothing behind the request runs.
// The client still has its changes, and learns the reason when it replays them.
func (c *connection) runStreamed(r request) {
	defer r.giveBack()
	if c.ctx.Err() != nil {
		return
	}
	if err := c.runAnswered(c.lease.Load(), r); err != nil {
		c.end(fmt.Errorf("%v, which the client has answered: %w", r.GetOp(), err))
		return
	}
	c.stream.advance(r.size)
}

func (c *connection) runAnswered(lease *engine.Lease, r request) error {
	switch op := r.GetOp(); {
	case op.IsChange():
		return c.makeChange(lease, r, &wire.Reply{})
	case op == wire.Op_OP_OPEN:
		return c.open(lease, r, &wire.Reply{})
	case op == wire.Op_OP_CLOSE:
		return c.closeFile(r.GetAt().GetHandle())
	case op == wire.Op_OP_FORGET:
		lease.Forget(r.GetAt().Inode())
		return nil
	case op == wire.Op_OP_DRAINED:
		lease.Drained(uint64(r.GetCount()))
		return nil
	case op == wire.Op_OP_RETURN:
		return lease.Return()
	}
	return invalid("%v cannot be streamed", r.GetOp())
}

// isReportDue reports whether the client may be waiting to be told of progress.
func (c *connection) isReportDue() bool {
	s := &c.stream
	isIdle := len(c.changes) == 0 && s.untold > 0
	return isIdle && !s.hasAmpleCredit || s.untold >= progressRequests || s.untoldBytes >= progressBytes
}

// reportProgress acknowledges the streamed requests that have run.
func (c *connection) reportProgress() {
	s, credit := &c.stream, c.lease.Load().Credit()
	s.untold, s.untoldBytes, s.hasAmpleCredit = 0, 0, credit >= 2*wire.MaxStreamedBytes
	c.send(&wire.Reply{Progress: &wire.Progress{Done: s.done, Credit: credit}}, nil)
}

func delegate(lease *engine.Lease, reply *wire.Reply) error {
	grant, err := lease.Delegate()
	if err == nil {
		reply.Grant = &wire.Grant{
			NextIno: uint64(grant.NextIno), Others: grant.Others, Era: grant.Era,
			Size: grant.Size, Credit: grant.Credit,
		}
	}
	return err
}

// pushOffers looks, after each renewal, at whether the client could have a delegation. That takes the disk's lock, for
// which a renewal must not wait.
func (c *connection) pushOffers(lease *engine.Lease) {
	for {
		select {
		case <-c.renewed:
			if lease.MayDelegate() {
				c.send(&wire.Reply{Offer: true}, nil)
			}
		case <-c.ctx.Done():
			return
		}
	}
}

// pushDemands tells the client what others want of its delegation.
func (c *connection) pushDemands(lease *engine.Lease) {
	for {
		demand, err := lease.AwaitDemand(c.ctx)
		if err != nil {
			return
		}
		c.send(&wire.Reply{Demand: &wire.Demand{Drain: demand.Drain, Recall: demand.Recall}}, nil)
	}
}
