package workspace

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/relay"
)

// A child asks its parent for each connection, with one byte on a socket that keeps messages apart. The answer has a
// descriptor, or else a Connect code in one byte and then an error's text.

// These are the connections that a child can ask for.
const toDisk, toEarlier, toGuest byte = 'd', 'e', 'g'

const (
	dialTimeout   = 10 * time.Second
	maxErrorBytes = 1000
)

// socketServer is the parent's side.
type socketServer struct {
	child *net.UnixConn
	dials map[byte]Dial
	guest atomic.Pointer[os.File]
	close context.CancelFunc
}

// socketPair returns one end as a connection, and the other as a file for a child.
func socketPair(kind int) (*net.UnixConn, *os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	theirs := os.NewFile(uintptr(pair[1]), "socket")
	ours, err := connOf(pair[0])
	if err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	return ours.(*net.UnixConn), theirs, nil
}

// connOf takes a socket's descriptor.
func connOf(fd int) (net.Conn, error) {
	file := os.NewFile(uintptr(fd), "socket")
	defer file.Close()
	return net.FileConn(file)
}

func serveSockets(disk, earlier Dial) (*socketServer, *os.File, error) {
	ours, theirs, err := socketPair(unix.SOCK_SEQPACKET)
	if err != nil {
		return nil, nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	context.AfterFunc(ctx, func() { _ = ours.Close() })
	s := &socketServer{child: ours, dials: map[byte]Dial{toDisk: disk, toEarlier: earlier}, close: cancel}
	go s.serve(ctx)
	return s, theirs, nil
}

func (s *socketServer) serve(ctx context.Context) {
	hangUps := map[byte]context.CancelFunc{} // A child has one connection of each kind at a time.
	for which := make([]byte, 1); ; {
		if _, err := s.child.Read(which); err != nil {
			return
		}
		if hangUp := hangUps[which[0]]; hangUp != nil {
			hangUp()
		}
		err := errors.New("there is no such connection")
		if dial := s.dials[which[0]]; dial != nil {
			connected, hangUp := context.WithCancel(ctx)
			hangUps[which[0]] = hangUp
			err = s.sendSession(connected, dial)
		} else if guest := s.guest.Swap(nil); guest != nil {
			err = s.send(guest)
		}
		if err != nil {
			text := err.Error()
			refusal := append([]byte{byte(connect.CodeOf(err))}, text[:min(len(text), maxErrorBytes)]...)
			_, _ = s.child.Write(refusal) // If this fails, so does the next read.
		}
	}
}

// sendSession gives the child a socket that is joined to a server until ctx ends.
func (s *socketServer) sendSession(ctx context.Context, dial Dial) error {
	dialing, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	server, err := dial(dialing)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	ours, theirs, err := socketPair(unix.SOCK_STREAM)
	if err != nil {
		return err
	}
	defer theirs.Close()
	context.AfterFunc(ctx, func() { _ = ours.Close() })
	go relay.Both(ours, server)
	return s.send(theirs)
}

func (s *socketServer) send(socket *os.File) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) {
		_, _, err = s.child.WriteMsgUnix([]byte{0}, unix.UnixRights(int(fd)), nil)
	})
	return errors.Join(err, controlErr)
}

// socketClient is the child's side.
type socketClient struct {
	mu     sync.Mutex
	parent *net.UnixConn
}

func (c *socketClient) ask(which byte) (net.Conn, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, err := c.parent.Write([]byte{which}); err != nil {
		return nil, err
	}
	text, control := make([]byte, 1+maxErrorBytes), make([]byte, unix.CmsgSpace(4))
	n, controlBytes, _, _, err := c.parent.ReadMsgUnix(text, control)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:controlBytes])
	if err != nil {
		return nil, err
	}
	if len(messages) == 0 {
		return nil, connect.NewError(connect.Code(text[0]), errors.New(string(text[1:max(n, 1)])))
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	return connOf(fds[0])
}

func (c *socketClient) dialer(which byte) func(context.Context) (net.Conn, error) {
	return func(context.Context) (net.Conn, error) { return c.ask(which) } // The parent has a timeout.
}
