package socket

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"
)

const acceptPause = 100 * time.Millisecond

// Serve runs serve on a new goroutine for each connection, until ctx ends or the listener is closed. It closes the
// listener, and returns once every call of serve has returned.
func Serve(ctx context.Context, l net.Listener, log *slog.Logger, serve func(context.Context, net.Conn)) {
	var connections sync.WaitGroup
	defer connections.Wait()
	defer context.AfterFunc(ctx, func() { _ = l.Close() })()
	for {
		conn, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			log.Warn("cannot accept a client", "address", l.Addr(), "error", err)
			time.Sleep(acceptPause)
			continue
		}
		connections.Go(func() { serve(ctx, conn) })
	}
}

// Queue is a listener whose connections were accepted elsewhere.
type Queue struct {
	conns  chan net.Conn
	closed context.Context
	close  context.CancelFunc
}

// NewQueue returns an open Queue.
func NewQueue() *Queue {
	q := &Queue{conns: make(chan net.Conn)}
	q.closed, q.close = context.WithCancel(context.Background())
	return q
}

// Put waits for Accept, or closes the connection if the queue is closed.
func (q *Queue) Put(conn net.Conn) {
	select {
	case q.conns <- conn:
	case <-q.closed.Done():
		_ = conn.Close()
	}
}

// Accept is part of net.Listener.
func (q *Queue) Accept() (net.Conn, error) {
	select {
	case conn := <-q.conns:
		return conn, nil
	case <-q.closed.Done():
		return nil, net.ErrClosed
	}
}

// Close is part of net.Listener.
func (q *Queue) Close() error {
	q.close()
	return nil
}

// Addr is part of net.Listener.
func (q *Queue) Addr() net.Addr { return &net.UnixAddr{Net: "queue"} }
