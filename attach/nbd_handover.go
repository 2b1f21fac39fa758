package attach

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/internal/host/descriptor"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
	"github.com/coppicefs/coppice/vfs"
)

// This file stops the kernel's NBD connections between requests, so that another process can go on with the same
// sockets. A read deadline wakes a connection that is waiting.

// connectionState is where a connection stands in each of its two streams.
type connectionState struct {
	Unread    []byte // has been taken from the socket, and starts with a request
	SentAhead int
}

// suspension asks a connection to stop between requests.
type suspension struct {
	reached chan connectionState
	over    chan struct{}
}

// awaitRequest returns once the header of a request is in the buffer, and the connection is not suspended.
func (k *kernelConnection) awaitRequest(ctx context.Context) error {
	for {
		if s := k.suspension.Load(); s != nil {
			_ = k.running.Wait()                    // No request returns an error.
			unread, _ := k.in.Peek(k.in.Buffered()) // They are in the buffer.
			s.reached <- connectionState{Unread: slices.Clone(unread), SentAhead: k.sentAhead}
			select {
			case <-s.over:
				continue
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
		if _, err := k.in.Peek(nbdwire.RequestSize); !k.wasWoken(err) {
			return err
		}
	}
}

// readPayload reads the data of a write, which a suspension does not cut short.
func (k *kernelConnection) readPayload(data []byte) error {
	for {
		n, err := io.ReadFull(k.in, data)
		if !k.wasWoken(err) {
			return err
		}
		data = data[n:]
	}
}

// wasWoken reports whether a read failed only because of a suspension's deadline, which it then clears.
func (k *kernelConnection) wasWoken(err error) bool {
	return errors.Is(err, os.ErrDeadlineExceeded) && k.conn.SetReadDeadline(time.Time{}) == nil
}

// suspend returns once every connection has answered all the requests that it has taken. If it fails, they go on. It
// returns no states if the connections have ended.
func (k *kernelServer) suspend(ctx context.Context) (states []connectionState, err error) {
	for _, c := range k.conns {
		c.suspension.Store(&suspension{reached: make(chan connectionState, 1), over: make(chan struct{})})
		_ = c.conn.SetReadDeadline(time.Now()) // It fails only once the connections have ended.
	}
	for _, c := range k.conns {
		select {
		case state := <-c.suspension.Load().reached:
			states = append(states, state)
		case <-k.ended.Done():
			return nil, nil
		case <-ctx.Done():
			k.resume()
			return nil, errors.New("some requests are still waiting for their server")
		}
	}
	return states, nil
}

func (k *kernelServer) resume() {
	for _, c := range k.conns {
		close(c.suspension.Swap(nil).over)
	}
}

func (n *nbdDriver) suspend(ctx context.Context) (err error) {
	n.suspended, err = n.server.suspend(ctx)
	return err
}

func (n *nbdDriver) export(state *handoverState) ([]*os.File, error) {
	state.Image, state.Connections = remote.FileNumber(n.image), n.suspended
	var sockets []syscall.Conn
	for i := range n.suspended {
		sockets = append(sockets, n.server.conns[i].conn)
	}
	return descriptor.CopyAll(sockets...)
}

func (n *nbdDriver) resume()   { n.server.resume() }
func (n *nbdDriver) handOver() { n.server.end(errDisconnected) }

// inheritNBD returns the function that starts to serve the sockets.
func (a *Attachment) inheritNBD(state handoverState, image vfs.File, sockets []*os.File) (start func(), err error) {
	if image == nil || len(sockets) != len(state.Connections) {
		return nil, errors.New("the device's image or sockets are missing")
	}
	var conns []*net.UnixConn
	for _, f := range sockets {
		conn, err := descriptor.Conn(f)
		if err != nil {
			return nil, err
		}
		conns = append(conns, conn)
	}
	server := newKernelServer(image, conns, state.Connections)
	a.driver = &nbdDriver{folder: a.folder, device: a.device, image: image, server: server}
	return func() {
		if len(conns) > 0 {
			server.start()
			go a.failWithConnections(server)
		}
	}, nil
}
