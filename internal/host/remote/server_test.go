package remote

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// scriptedServer speaks just enough of the protocol to test a session alone, and can misbehave as no engine does.
// Its disk is the list of the writes that it has applied. The engine's lease tests run a session against a real server.
type scriptedServer struct {
	mu      sync.Mutex
	writes  []appliedWrite
	durable int       // how many of the writes a crash keeps
	ops     []wire.Op // the requests on the newest connection, apart from renewals
	conns   []net.Conn
	down    bool
	// tamper, if set, may change a reply, or return false to withhold it.
	tamper func(*wire.Request, *wire.Reply) (send bool)

	dropped []vfs.Notice // what the session has told its cache to drop
}

type appliedWrite struct {
	sequence uint64
	data     string
}

const fileIno vfs.Ino = 7

// withSession runs a test on a fake clock, with a session that has one file open.
func withSession(t *testing.T, test func(*testing.T, *scriptedServer, vfs.FileSystem, vfs.File)) {
	synctest.Test(t, func(t *testing.T) {
		server := &scriptedServer{}
		fs, err := Opener(t.Context(), server.dial, Options{Ref: vfs.Ref{Disk: "a"}})(server)
		require.NoError(t, err)
		defer func() {
			_ = fs.Close() // Some tests leave the session failed.
			require.Zero(t, backlogs.Load(), "a session that has ended still counts against the others")
		}()
		file, err := fs.Open(fileIno, true)
		require.NoError(t, err)
		test(t, server, fs, file)
	})
}

// change runs f with the server's state locked.
func (s *scriptedServer) change(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *scriptedServer) dial(context.Context) (net.Conn, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.down {
		return nil, errors.New("unreachable")
	}
	client, server := net.Pipe()
	s.conns, s.ops = append(s.conns, server), nil
	go s.serve(server)
	return client, nil
}

func (s *scriptedServer) serve(conn net.Conn) {
	defer conn.Close()
	in, out := wire.NewReader(conn, wire.MaxRequest), wire.NewWriter(conn)
	for {
		request := &wire.Request{}
		n, err := in.Next(request)
		payload := make([]byte, n)
		if err != nil || in.Payload(payload) != nil {
			return
		}
		reply, send := s.answer(request, payload)
		if send && out.Send(reply, nil) != nil {
			return
		}
	}
}

func (s *scriptedServer) answer(request *wire.Request, payload []byte) (reply *wire.Reply, send bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if request.GetOp() != wire.Op_OP_RENEW {
		s.ops = append(s.ops, request.GetOp())
	}
	reply = &wire.Reply{Id: request.GetId()}
	switch request.GetOp() {
	case wire.Op_OP_HELLO:
		reply.Welcome = &wire.Welcome{Results: map[uint64]uint64{}}
		for _, w := range s.writes {
			reply.Welcome.Applied, reply.Welcome.Results[w.sequence] = w.sequence, 0
		}
	case wire.Op_OP_WRITE:
		s.writes = append(s.writes, appliedWrite{request.GetStep().GetSequence(), string(payload)})
		reply.Step = request.GetStep()
	case wire.Op_OP_SYNC, wire.Op_OP_SETTLE:
		s.durable = len(s.writes)
	case wire.Op_OP_OPEN, wire.Op_OP_STAT, wire.Op_OP_LOOKUP:
		reply.Attr = &wire.Attr{Ino: uint64(fileIno)}
	}
	return reply, s.tamper == nil || s.tamper(request, reply)
}

// crash loses the writes that are not durable, and every connection.
func (s *scriptedServer) crash() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.writes = s.writes[:s.durable]
	for _, conn := range s.conns {
		_ = conn.Close()
	}
}

// tamperOnce applies f to the next request of one kind.
func (s *scriptedServer) tamperOnce(op wire.Op, f func(*wire.Reply) (send bool)) {
	s.change(func() {
		s.tamper = func(request *wire.Request, reply *wire.Reply) bool {
			if request.GetOp() != op {
				return true
			}
			s.tamper = nil
			return f(reply)
		}
	})
}

func (s *scriptedServer) disk() (data []string) {
	s.change(func() {
		for _, w := range s.writes {
			data = append(data, w.data)
		}
	})
	return data
}

func (s *scriptedServer) requests() (ops []wire.Op) {
	s.change(func() { ops = slices.Clone(s.ops) })
	return ops
}

func (s *scriptedServer) connections() (n int) {
	s.change(func() { n = len(s.conns) })
	return n
}

func (s *scriptedServer) droppedNotices() (dropped []vfs.Notice) {
	s.change(func() { dropped = slices.Clone(s.dropped) })
	return dropped
}

func (s *scriptedServer) InvalidateInode(ino vfs.Ino) { s.InvalidateName(ino, "") }

func (s *scriptedServer) InvalidateName(dir vfs.Ino, name string) {
	s.change(func() { s.dropped = append(s.dropped, vfs.Notice{Ino: dir, Name: name}) })
}
