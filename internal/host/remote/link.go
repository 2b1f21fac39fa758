package remote

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// silence is how long a server may send nothing before it is taken for lost.
const silence = 3*wire.Pulse + 100*time.Millisecond

// errCut is for a request whose connection ended first. It may or may not have taken effect.
var errCut = errors.New("the connection was lost")

// link is one connection.
type link struct {
	conn    net.Conn
	out     *wire.Writer
	notices chan []*wire.Place
	ended   context.Context // cancelled, with the reason, when it is cut
	cut     context.CancelCauseFunc
	drained chan struct{} // closed once every call has had its outcome

	mu     sync.Mutex
	lastID uint64
	calls  map[uint64]*call // nil once drained
}

// call is one try at a request.
type call struct {
	request *wire.Request
	payload []byte
	// into, if set, is where the reply's payload goes.
	into []byte
	// answered runs before any later reply is read, and before the link is drained. It must not wait.
	answered func(*wire.Reply)

	done  chan struct{}
	reply *wire.Reply // nil if the link was cut
	data  []byte
}

func newLink(conn net.Conn) *link {
	l := &link{
		conn: conn, out: wire.NewWriter(conn), notices: make(chan []*wire.Place, 1),
		drained: make(chan struct{}), calls: map[uint64]*call{},
	}
	l.ended, l.cut = context.WithCancelCause(context.Background())
	context.AfterFunc(l.ended, func() { _ = conn.Close() })
	go func() {
		l.cut(l.receive(wire.NewReader(l, wire.MaxReply)))
		l.mu.Lock()
		defer l.mu.Unlock()
		for _, c := range l.calls {
			close(c.done)
		}
		l.calls = nil
		close(l.drained)
	}()
	return l
}

// Read takes any byte for a sign of life, so that a slow network is not a silent one.
func (l *link) Read(p []byte) (int, error) {
	if err := l.conn.SetReadDeadline(time.Now().Add(silence)); err != nil {
		return 0, err
	}
	return l.conn.Read(p)
}

func (l *link) receive(in *wire.Reader) error {
	for {
		reply := &wire.Reply{}
		n, err := in.Next(reply)
		if err != nil {
			return err
		} else if reply.GetId() != 0 {
			err = l.finish(in, reply, n)
		} else if n > 0 || len(l.notices) > 0 && len(reply.GetNotices()) > 0 {
			err = errors.New("the server sent a notice out of turn")
		} else if len(reply.GetNotices()) > 0 {
			l.notices <- reply.GetNotices()
		}
		if err != nil {
			return err
		}
	}
}

func (l *link) finish(in *wire.Reader, reply *wire.Reply, payload int) error {
	l.mu.Lock()
	c := l.calls[reply.GetId()]
	l.mu.Unlock()
	switch {
	case c == nil || c.into != nil && payload > len(c.into):
		return fmt.Errorf("the server's reply %d fits no request", reply.GetId())
	case c.into != nil:
		c.data = c.into[:payload]
	default:
		c.data = make([]byte, payload)
	}
	if err := in.Payload(c.data); err != nil {
		return err
	}
	if c.reply = reply; c.answered != nil {
		c.answered(reply)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.calls, reply.GetId())
	close(c.done)
	return nil
}

// start returns once the request has been sent, or never will be.
func (l *link) start(c *call) *call {
	c.done, c.reply = make(chan struct{}), nil
	l.mu.Lock()
	if l.calls == nil {
		l.mu.Unlock()
		close(c.done)
		return c
	}
	l.lastID++
	c.request.Id, l.calls[l.lastID] = l.lastID, c
	l.mu.Unlock()
	l.send(c.request, c.payload)
	return c
}

func (l *link) send(r *wire.Request, payload []byte) {
	if err := l.out.Send(r, payload); err != nil {
		l.cut(err)
	}
}

func (c *call) wait() error {
	if <-c.done; c.reply == nil {
		return errCut
	}
	return c.reply.GetError().Err()
}

// ask makes one request that has no payload.
func (l *link) ask(r *wire.Request) (*wire.Reply, error) {
	c := l.start(&call{request: r})
	err := c.wait()
	return c.reply, err
}
