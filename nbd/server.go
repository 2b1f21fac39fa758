// Package nbd serves block disks over the Network Block Device protocol. An export's name is a
// disk, or DISK@CHECKPOINT, which is read-only, after any TOKEN/ and TENANT/. The package translates
// and holds no storage logic.
//
// Each connection is one goroutine, which answers requests in order from a buffered socket and
// holds its replies until no request is waiting, or they fill a buffer. That costs one read and one
// write for a whole queue of small requests, and the writes among them share one op. Only a sync with
// requests behind it, or a read that must wait, is handed to another goroutine.
//
// A flush covers every connection to the disk. A connection that breaks the protocol is closed,
// and nothing else is affected.
package nbd

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
	"github.com/coppicefs/coppice/internal/socket"
)

const (
	// maxRequest is the largest size of one read or write, in bytes.
	maxRequest = engine.MaxWrite
	// MaxConnections is the number of clients that can be connected at once. Further clients are disconnected.
	MaxConnections = 1024

	// largeBuffers bounds the total memory of the requests that are too large for a connection's own buffers.
	largeBuffers = 2 * maxRequest
	// stallTimeout is how long a transfer may take while it holds some of that memory.
	stallTimeout = 30 * time.Second
)

// Server serves an engine's block disks.
type Server struct {
	// Forward, if it is set before the first client connects, is asked about each export that a client opens. It
	// returns a connection to the NBD server that has the export, with no TLS of NBD's own, or nil for this server. The
	// token is empty for the operator, and the tenant is empty unless the export names one.
	Forward func(ctx context.Context, token, tenant, from string) (net.Conn, error)

	engine     *engine.Engine
	remote     bool // clients need a token
	tls        *tls.Config
	log        *slog.Logger
	ioErrorLog rate.Sometimes
	warnings   *rate.Limiter
	slots      *semaphore.Weighted
	// Reads that wait for the bucket have their own budget, so that they hold up no other requests.
	buffers, coldBuffers *nbdwire.BufferBudget
}

// NewRemoteServer returns a server whose clients need a token, and TLS if config is set.
func NewRemoteServer(e *engine.Engine, log *slog.Logger, config *tls.Config) *Server {
	s := NewServer(e, log)
	s.remote, s.tls = true, config
	return s
}

// NewServer returns a server that treats every client as the operator. If log is nil, nothing is logged.
func NewServer(e *engine.Engine, log *slog.Logger) *Server {
	return &Server{
		engine: e, log: cmp.Or(log, slog.New(slog.DiscardHandler)), ioErrorLog: rate.Sometimes{Interval: time.Second},
		slots: semaphore.NewWeighted(MaxConnections), buffers: nbdwire.NewBufferBudget(largeBuffers),
		coldBuffers: nbdwire.NewBufferBudget(maxRequest), warnings: rate.NewLimiter(1, 100),
	}
}

// Serve accepts connections until ctx ends or the listener is closed. It closes the listener, and
// returns once its connections have ended.
func (s *Server) Serve(ctx context.Context, l net.Listener) {
	socket.Serve(ctx, l, s.log, s.ServeConn)
}

// ServeConn serves one client until it leaves or ctx ends, and closes the socket.
func (s *Server) ServeConn(ctx context.Context, socket net.Conn) {
	defer socket.Close()
	if !s.slots.TryAcquire(1) {
		s.warn("refused an NBD client: too many connections", "limit", MaxConnections)
		return
	}
	defer s.slots.Release(1)
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()

	if err := s.serve(ctx, socket); err != nil && !errors.Is(err, io.EOF) && ctx.Err() == nil {
		s.warn("an NBD connection ended", "error", engine.Redact(err.Error()))
	}
}

// warn logs at a limited rate, since any client can cause these warnings as often as it likes.
func (s *Server) warn(message string, attributes ...any) {
	if s.warnings.Allow() {
		s.log.Warn(message, attributes...)
	}
}

func (s *Server) serve(ctx context.Context, socket net.Conn) error {
	h := handshake{server: s}
	if err := socket.SetDeadline(time.Now().Add(nbdwire.HandshakeTime)); err != nil {
		return err
	}
	err := h.run(ctx, socket)
	if h.disk == nil {
		return err
	}
	stop := h.access.OnEnd(func() { _ = socket.Close() })
	if err == nil {
		err = socket.SetDeadline(time.Time{})
	}
	if err == nil {
		err = newConnection(s, h.Socket, h.negotiated).run(ctx)
	}
	ending := engine.EndedClean
	if err != nil && ctx.Err() != nil {
		ending = engine.EndedInterrupted
	} else if err != nil { // The client left without NBD_CMD_DISC.
		ending = engine.EndedCrash
	}
	if !stop() {
		err = errors.New("the client's token has ended, its tenant has moved, or the server has stopped serving")
	}
	return errors.Join(err, h.disk.CloseAs(ending))
}
