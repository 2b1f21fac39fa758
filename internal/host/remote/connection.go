package remote

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// silenceTimeout is how long a server may send nothing before it is taken for lost.
const silenceTimeout = 3*wire.Pulse + 100*time.Millisecond

// errDisconnected is for a request whose connection ended first. It may or may not have taken effect.
var errDisconnected = errors.New("the connection was lost")

// connection carries a session's requests to one server, until either side fails.
type connection struct {
	socket     net.Conn
	out        *wire.Writer
	notices    chan []*wire.Place
	ended      context.Context // cancelled, with the reason, when it is lost
	disconnect context.CancelCauseFunc
	drained    chan struct{} // closed once every call has had its outcome

	// These are set by the greeting.
	rules    uint32
	cacheKey []byte

	stream      *stream
	delegation  atomic.Pointer[delegation]
	hasStreamed atomic.Bool // set once it has had a delegation
	offers      chan struct{}
	demands     demands
	ahead       filesAhead

	mu     sync.Mutex
	lastID uint64
	calls  map[uint64]*call // nil once drained
	spaces map[address.Epoch]*scopedSpace
}

// call is one attempt at a request.
type call struct {
	request *wire.Request
	payload []byte
	// file is the open file that the request is about or that it opens, if any.
	file *file
	// into, if set, is where the reply's payload goes.
	into []byte
	// answered runs before any later reply is read, and before the connection is drained. It must not wait.
	answered func(*wire.Reply)

	done  chan struct{}
	reply *wire.Reply // nil if the connection was lost
	data  []byte
}

func newConnection(socket net.Conn) *connection {
	conn := &connection{
		socket: socket, out: wire.NewWriter(socket), notices: make(chan []*wire.Place, 1),
		drained: make(chan struct{}), calls: map[uint64]*call{}, spaces: map[address.Epoch]*scopedSpace{},
		offers: make(chan struct{}, 1), demands: demands{arrived: make(chan struct{}, 1)},
	}
	conn.stream = newStream(conn)
	conn.ahead = filesAhead{files: map[vfs.Ino]*fileAhead{}, wantClose: make(chan struct{}, 1)}
	conn.ended, conn.disconnect = context.WithCancelCause(context.Background())
	context.AfterFunc(conn.ended, func() { _ = socket.Close() })
	go func() {
		conn.disconnect(conn.receive(wire.NewReader(conn, wire.MaxReply)))
		conn.mu.Lock()
		defer conn.mu.Unlock()
		for _, c := range conn.calls {
			close(c.done)
		}
		conn.calls = nil
		close(conn.drained)
	}()
	return conn
}

// Read extends the deadline before every read, so that a slow network is not mistaken for a silent server.
func (conn *connection) Read(p []byte) (int, error) {
	if err := conn.socket.SetReadDeadline(time.Now().Add(silenceTimeout)); err != nil {
		return 0, err
	}
	return conn.socket.Read(p)
}

func (conn *connection) receive(in *wire.Reader) error {
	for {
		reply := &wire.Reply{}
		n, err := in.Next(reply)
		if err != nil {
			return err
		}
		if reply.GetId() != 0 {
			err = conn.finish(in, reply, n)
		} else {
			err = conn.takePush(reply, n)
		}
		if err != nil {
			return err
		}
	}
}

// takePush takes a frame that answers no request.
func (conn *connection) takePush(push *wire.Reply, payload int) error {
	switch {
	case payload > 0 || len(conn.notices) > 0 && len(push.GetNotices()) > 0:
		return errors.New("the server sent an invalidation that the protocol does not allow here")
	case len(push.GetNotices()) > 0:
		for _, n := range push.GetNotices() {
			conn.ahead.invalidate(n.Inode())
		}
		conn.notices <- push.GetNotices()
	case push.GetOffer():
		signal(conn.offers)
	case push.GetProgress() != nil:
		conn.stream.acknowledge(push.GetProgress())
	case push.GetDemand() != nil:
		conn.demands.add(push.GetDemand())
	}
	return nil
}

// acquire takes a slot of one of the session's semaphores, or reports false if the connection is lost first.
func (conn *connection) acquire(slots chan struct{}) bool {
	select {
	case slots <- struct{}{}:
		return true
	case <-conn.ended.Done():
		return false
	}
}

func (conn *connection) finish(in *wire.Reader, reply *wire.Reply, payload int) error {
	conn.mu.Lock()
	c := conn.calls[reply.GetId()]
	conn.mu.Unlock()
	switch {
	case c == nil || c.into != nil && payload > len(c.into):
		return fmt.Errorf("the server's reply %d matches no request", reply.GetId())
	case c.into != nil:
		c.data = c.into[:payload]
	default:
		c.data = make([]byte, payload)
	}
	if err := in.Payload(c.data); err != nil {
		return err
	}
	c.reply = reply
	if c.answered != nil {
		c.answered(reply)
	}
	conn.mu.Lock()
	defer conn.mu.Unlock()
	delete(conn.calls, reply.GetId())
	close(c.done)
	return nil
}

// start sends a call's request, and returns without waiting for the reply. If the connection is lost, the call
// fails with errDisconnected.
func (conn *connection) start(c *call) *call {
	c.done, c.reply = make(chan struct{}), nil
	conn.mu.Lock()
	if conn.calls == nil {
		conn.mu.Unlock()
		close(c.done)
		return c
	}
	conn.lastID++
	c.request.Id, conn.calls[conn.lastID] = conn.lastID, c
	conn.mu.Unlock()
	conn.send(c.request, c.payload)
	return c
}

func (conn *connection) send(r *wire.Request, payload []byte) {
	if err := conn.out.Send(r, payload); err != nil {
		conn.disconnect(err)
	}
}

func (c *call) wait() error {
	<-c.done
	if c.reply == nil {
		return errDisconnected
	}
	return c.reply.GetError().Err()
}

// roundTrip sends a request that has no payload, and waits for its reply.
func (conn *connection) roundTrip(r *wire.Request) (*wire.Reply, error) {
	c := conn.start(&call{request: r})
	err := c.wait()
	return c.reply, err
}
