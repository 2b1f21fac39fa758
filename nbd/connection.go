package nbd

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
)

const (
	// bufferSize holds a queue of 32 requests of 4 KiB, or their replies.
	bufferSize = 132 << 10
	// maxBackground limits the syncs and cold reads that one connection runs on other goroutines.
	maxBackground = 64
)

// connection is the transmission phase with one client.
type connection struct {
	negotiated
	server     *Server
	socket     net.Conn
	in         *bufio.Reader
	out        []byte // replies not yet sent
	batch      writeBatch
	habit      flushHabit
	background errgroup.Group
	// confirmed is set once the disk is known to be current for every request that has come so far.
	confirmed bool

	sendMu sync.Mutex // keeps replies from different goroutines from interleaving
}

func newConnection(s *Server, socket net.Conn, a negotiated) *connection {
	c := &connection{negotiated: a, server: s, socket: socket, out: make([]byte, 0, bufferSize)}
	c.in = bufio.NewReaderSize(c, bufferSize)
	c.background.SetLimit(maxBackground)
	return c
}

// Read feeds c.in. It sends the waiting replies first, since the client may be waiting for them.
func (c *connection) Read(p []byte) (int, error) {
	if err := c.flush(nil); err != nil {
		return 0, err
	}
	c.confirmed = false
	c.anticipate()
	return c.socket.Read(p)
}

// flush sends the waiting replies, then a payload too large to be copied in with them.
func (c *connection) flush(payload []byte) error {
	if len(c.out) == 0 {
		return nil
	}
	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	replies := c.out
	c.out = c.out[:0]
	if len(payload) == 0 {
		_, err := c.socket.Write(replies)
		return err
	}
	_, err := (&net.Buffers{replies, payload}).WriteTo(c.socket) // One vectored write wakes the client once.
	return err
}

func (c *connection) run(ctx context.Context) error {
	for {
		more, err := c.serveNext(ctx)
		if err == nil && !more {
			err = c.flush(nil)
		}
		if err != nil {
			_ = c.socket.Close() // This unblocks background requests that are sending replies.
		}
		if err != nil || !more {
			return errors.Join(err, c.background.Wait())
		}
	}
}

func (c *connection) serveNext(ctx context.Context) (more bool, err error) {
	head, err := c.consume(nbdwire.RequestSize)
	if err != nil {
		return false, err
	}
	r, ok := nbdwire.ParseRequest(head)
	if !ok {
		return false, errors.New("a request has the wrong magic number")
	}
	if len(c.out)+maxReplyHead > bufferSize {
		if err := c.flush(nil); err != nil {
			return false, err
		}
	}
	c.habit.note(r)
	switch r.Command {
	case nbdwire.CmdDisconnect:
		return false, nil
	case nbdwire.CmdRead:
		return true, c.read(ctx, r)
	case nbdwire.CmdWrite:
		return true, c.serveWrite(ctx, r)
	case nbdwire.CmdBlockStatus:
		c.blockStatus(r)
	default:
		c.replyStatus(r, c.execute(r, nil))
	}
	return true, nil
}

// consume consumes n bytes, which are valid until the next read.
func (c *connection) consume(n int) ([]byte, error) {
	b, err := c.in.Peek(n)
	if err == nil {
		_, err = c.in.Discard(n)
	}
	return b, err
}

// serveWrite reads all of a write's payload before it changes anything.
func (c *connection) serveWrite(ctx context.Context, r nbdwire.Request) error {
	switch n := int(r.Length); {
	case n > maxRequest:
		return fmt.Errorf("a write of %d bytes is larger than the limit of %d", n, maxRequest)
	case n <= bufferSize:
		payload, err := c.consume(n)
		if err != nil {
			return err
		}
		if c.isPlainWrite(r) {
			return c.serveQueuedWrites(r, payload)
		}
		c.replyStatus(r, c.execute(r, payload))
		return nil
	}
	var outcome error
	err := c.server.buffers.Borrow(ctx, int(r.Length), func(payload []byte) error {
		err := c.withStallTimeout(func() error {
			_, err := io.ReadFull(c.in, payload)
			return err
		})
		if err == nil {
			outcome = c.execute(r, payload)
		}
		return err
	})
	if err == nil {
		c.replyStatus(r, outcome) // The buffer has been returned by now, since this may wait for the client.
	}
	return err
}

// withStallTimeout runs a transfer under a deadline, since it holds memory that other connections may be waiting for.
func (c *connection) withStallTimeout(transfer func() error) error {
	if err := c.socket.SetDeadline(time.Now().Add(stallTimeout)); err != nil {
		return err
	}
	err := transfer()
	return errors.Join(err, c.socket.SetDeadline(time.Time{}))
}

// replyStatus replies to a request that returns no data, after a sync if it asked for one.
func (c *connection) replyStatus(r nbdwire.Request, err error) {
	switch {
	case err != nil || !r.WantsSync():
		c.out = c.appendStatus(c.out, r, err)
	case c.in.Buffered() == 0 && len(c.out) == 0:
		c.out = c.appendStatus(c.out, r, c.disk.Sync())
	default:
		c.background.Go(func() error { return c.send(c.appendStatus(nil, r, c.disk.Sync())) })
	}
}

// send sends the reply of a background request. If sending stalls, it closes the connection.
func (c *connection) send(parts ...[]byte) error {
	stalled := time.AfterFunc(stallTimeout, func() { _ = c.socket.Close() })
	defer stalled.Stop()
	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	_, err := (*net.Buffers)(&parts).WriteTo(c.socket)
	return err
}
