// Package session answers a remote mount. It translates requests, and holds no storage logic: whatever
// must outlast a connection is the engine's Lease.
//
// One goroutine reads requests, and waits for nothing but room for their payloads, so renewals get through however
// busy the disk is. What bounds a connection is that it ends if its client passes one of the protocol's limits.
// The only lock, that of the tables of files and waits, is never held across a call.
package session

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// readBytes bounds the buffers of one connection's reads.
const readBytes = 8 * wire.MaxPayload

type connection struct {
	access *engine.Access
	ctx    context.Context
	end    context.CancelCauseFunc
	out    *wire.Writer
	tasks  sync.WaitGroup
	lease  atomic.Pointer[engine.Lease]
	idle   *time.Timer
	hold   atomic.Pointer[func(error)] // ends the pause that the client was last asked for

	stream   stream
	changes  chan request // with the streamed requests
	renewals chan request
	renewed  chan struct{}
	dropped  chan struct{}
	awaited  *semaphore.Weighted // the changes that are not streamed
	calls    *semaphore.Weighted
	waits    *semaphore.Weighted
	reads    *semaphore.Weighted

	forChange, forRead spare

	mu      sync.Mutex
	files   map[uint64]*engine.File
	waiting map[uint64]context.CancelFunc // cancels each waiting lock, by the id of its request
}

type request struct {
	*wire.Request
	payload  []byte
	giveBack func() // releases the payload's buffer
	size     int    // its wire.Size, if it is streamed
}

// Serve answers one connection until it ends or ctx does. It then closes the connection, and returns the reason. The
// session outlives the connection.
func Serve(ctx context.Context, access *engine.Access, conn io.ReadWriteCloser) error {
	c := &connection{
		access: access, out: wire.NewWriter(conn),
		changes: make(chan request, engine.MaxAwaited+wire.MaxStreamed), renewals: make(chan request, 1),
		renewed: make(chan struct{}, 1), dropped: make(chan struct{}, 1),
		awaited: semaphore.NewWeighted(engine.MaxAwaited),
		calls:   semaphore.NewWeighted(wire.MaxCalls), waits: semaphore.NewWeighted(wire.MaxLockWaits),
		reads:     semaphore.NewWeighted(readBytes),
		forChange: make(spare, 1), forRead: make(spare, 1), files: map[uint64]*engine.File{},
		waiting: map[uint64]context.CancelFunc{},
	}
	c.ctx, c.end = context.WithCancelCause(ctx)
	c.idle = time.AfterFunc(engine.LeaseTime, func() { c.end(errors.New("the client has stopped sending")) })
	defer c.idle.Stop()
	c.tasks.Go(func() {
		<-c.ctx.Done()
		_ = conn.Close() // The client asks again for any reply that was not sent.
	})
	c.tasks.Go(c.renew)
	c.tasks.Go(c.makeChanges)
	c.end(c.read(wire.NewReader(conn, wire.MaxRequest)))
	close(c.changes)
	c.tasks.Wait()
	return context.Cause(c.ctx)
}

func (c *connection) read(in *wire.Reader) error {
	for first := true; ; first = false {
		r := request{Request: &wire.Request{}}
		n, err := in.Next(r.Request)
		if err != nil {
			return err
		}
		if n > 0 && !r.GetOp().IsChange() || first != (r.GetOp() == wire.Op_OP_HELLO) {
			return fmt.Errorf("the client sent %v at a point where the protocol does not allow it", r.GetOp())
		}
		c.idle.Reset(engine.LeaseTime)
		if first {
			c.tasks.Go(func() { c.hello(r) })
			continue
		}
		if c.lease.Load() == nil {
			return fmt.Errorf("the client sent %v before it had a session", r.GetOp())
		}
		if r.payload, r.giveBack, err = c.borrow(c.forChange, n, c.standInForRenewals); err != nil {
			return err
		}
		err = in.Payload(r.payload)
		if err == nil && !c.start(r) {
			err = fmt.Errorf("the client has too many %v requests unanswered", r.GetOp())
		}
		if err != nil {
			r.giveBack()
			return err
		}
	}
}

// standInForRenewals renews the lease for a client whose own renewals are queued behind a payload that has not been
// read.
func (c *connection) standInForRenewals() {
	c.idle.Reset(engine.LeaseTime)
	if err := c.lease.Load().Renew(); err != nil {
		c.end(err)
	}
}

func offer[T any](queue chan T, value T) bool {
	select {
	case queue <- value:
		return true
	default:
		return false
	}
}

// start runs a request in the background. It returns false if the client has too many such requests unanswered.
func (c *connection) start(r request) bool {
	switch op := r.GetOp(); {
	case r.GetStreamed():
		r.size = wire.Size(r.Request, r.payload)
		return c.stream.receive(r.size) && offer(c.changes, r)
	case op.IsChange():
		return c.awaited.TryAcquire(1) && offer(c.changes, r)
	case op == wire.Op_OP_RENEW:
		return offer(c.renewals, r)
	case op == wire.Op_OP_DROPPED:
		return offer(c.dropped, struct{}{})
	case op == wire.Op_OP_INTERRUPT:
		c.stopWaiting(uint64(r.GetCount()))
	case op == wire.Op_OP_FORGET:
		c.lease.Load().Forget(r.GetAt().Inode())
	case op == wire.Op_OP_LOCK:
		return c.startLock(r)
	case c.calls.TryAcquire(1):
		c.afterStreamed(func() { c.call(r) })
	default:
		return false
	}
	return true
}

// answer sends the reply to a request. If the engine can no longer serve the disk, it ends the connection instead. The
// client then finds the server that can, and learns there whether the request took effect.
func (c *connection) answer(r request, reply *wire.Reply, payload []byte, err error) {
	if err != nil && errors.Is(c.access.Err(), engine.ErrMoved) { // The error may be only that the disk has gone.
		err = engine.ErrMoved
	}
	if errors.Is(err, engine.ErrUnavailable) || errors.Is(err, engine.ErrClosed) {
		c.end(err)
	}
	reply.Id, reply.Error = r.GetId(), wire.NewError(err)
	c.send(reply, payload)
}

func (c *connection) send(reply *wire.Reply, payload []byte) {
	if c.ctx.Err() != nil {
		return
	}
	if err := c.out.Send(reply, payload); err != nil {
		c.end(err)
	}
}

func (c *connection) hello(r request) {
	hello := r.GetHello()
	ref, err := engine.ParseRef(hello.GetRef())
	var lease *engine.Lease
	if err == nil {
		lease, err = c.access.OpenLease(c.ctx, ref, engine.LeaseOptions{
			ID: hello.GetLease(), Resume: hello.GetResume(), Device: hello.GetDevice(),
			OpenOptions: engine.OpenOptions{
				Holder: hello.GetHolder(), Machine: hello.GetMachine(),
				ReadOnly: hello.GetReadOnly(), Exclusive: hello.GetExclusive(), Force: hello.GetForce(),
			},
		})
	}
	if err != nil {
		c.answer(r, &wire.Reply{}, nil, err)
		return
	}
	reply := &wire.Reply{Welcome: &wire.Welcome{Applied: lease.Applied, Results: lease.Results, Blank: lease.Blank}}
	if lease.Refusal != nil {
		c.answer(r, reply, nil, lease.Refusal)
		return
	}
	reply.Welcome.ReadOnly, reply.Welcome.Era = lease.ReadOnly(), lease.Era()
	reply.Welcome.CacheNanos = int64(lease.CacheTime())
	reply.Welcome.Rules, reply.Welcome.CacheKey = filesys.RulesVersion, lease.CacheKey()
	c.lease.Store(lease)
	c.answer(r, reply, nil, nil)
	c.tasks.Go(func() { c.pushOffers(lease) })
	c.tasks.Go(func() { c.pushDemands(lease) })
	c.notify(lease)
}

// renew answers the client's renewals. It also sends the pulses, so that they stop while the engine cannot confirm that
// it leads.
func (c *connection) renew() {
	for {
		select {
		case r := <-c.renewals:
			err := c.lease.Load().Renew()
			c.answer(r, &wire.Reply{UnixNano: time.Now().UnixNano()}, nil, err)
			offer(c.renewed, struct{}{})
		case <-time.After(wire.Pulse):
			c.send(&wire.Reply{}, nil)
		case <-c.ctx.Done():
			return
		}
	}
}

// notify pushes what the client's cache must drop, one batch at a time.
func (c *connection) notify(lease *engine.Lease) {
	for {
		notices, delivered, err := lease.Notices(c.ctx)
		if err != nil { // The client learns the reason from its next renewal.
			return
		}
		reply := &wire.Reply{}
		for _, n := range notices {
			reply.Notices = append(reply.Notices, &wire.Place{Ino: uint64(n.Ino), Name: []byte(n.Name)})
		}
		c.send(reply, nil)
		select {
		case <-c.dropped:
			delivered()
		case <-c.ctx.Done():
			return
		}
	}
}
