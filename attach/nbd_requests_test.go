package attach

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/descriptor"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
)

// kernelEnd is the end of a connection that the kernel's NBD client would hold.
type kernelEnd struct {
	net.Conn
	t *testing.T
}

// serveKernelEnds serves the disk "a" on two connections.
func serveKernelEnds(t *testing.T, s *testServer) (*kernelServer, []kernelEnd) {
	image, err := OpenImage(t.Context(), s.client, "a")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, image.Close()) })
	ours, theirs, err := socketPairs(2)
	require.NoError(t, err)
	var ends []kernelEnd
	for _, file := range theirs {
		conn, err := net.FileConn(file)
		require.NoError(t, err)
		require.NoError(t, file.Close())
		t.Cleanup(func() { _ = conn.Close() })
		ends = append(ends, kernelEnd{conn, t})
	}
	return serveKernel(image.file, ours...), ends
}

func (k kernelEnd) send(r nbdwire.Request, data []byte) {
	message, err := binary.Append(binary.BigEndian.AppendUint32(nil, nbdwire.MagicRequest), binary.BigEndian, r)
	require.NoError(k.t, err)
	_, err = k.Write(append(message, data...))
	require.NoError(k.t, err)
}

// receive reads a reply that must be a success, with n bytes of data.
func (k kernelEnd) receive(n int) (cookie uint64, data []byte) {
	const headSize = 16
	reply := make([]byte, headSize+n)
	_, err := io.ReadFull(k, reply)
	require.NoError(k.t, err)
	cookie = binary.BigEndian.Uint64(reply[8:])
	require.Equal(k.t, nbdwire.AppendSimpleHead(nil, nbdwire.Request{Cookie: cookie}, 0), reply[:headSize])
	return cookie, reply[headSize:]
}

func TestQueuedRequestsOnTwoConnectionsAreEachAnsweredOnce(t *testing.T) {
	const requests, size = 32, 128 << 10 // Together they exceed the budget for buffers.
	s := newTestServer(t)
	server, ends := serveKernelEnds(t, s)
	var want []byte
	var sent, answered []uint64
	for i := range uint64(requests) {
		data := bytes.Repeat([]byte{byte(i + 1)}, size)
		ends[i%2].send(nbdwire.Request{Command: nbdwire.CmdWrite, Cookie: i, Offset: i * size, Length: size}, data)
		want, sent = append(want, data...), append(sent, i)
	}
	for i := range requests {
		cookie, _ := ends[i%2].receive(0)
		answered = append(answered, cookie)
	}
	require.ElementsMatch(t, sent, answered)

	ends[0].send(nbdwire.Request{Command: nbdwire.CmdFlush}, nil)
	ends[0].receive(0)
	require.True(t, bytes.Equal(want, s.read(engine.Ref{Disk: "a"}, len(want))))
	ends[1].send(nbdwire.Request{Command: nbdwire.CmdRead, Length: uint32(len(want))}, nil)
	_, data := ends[1].receive(len(want))
	require.True(t, bytes.Equal(want, data))

	ends[0].send(nbdwire.Request{Command: nbdwire.CmdDisconnect}, nil)
	require.NoError(t, ends[0].Close())
	require.NoError(t, server.wait())
}

func TestOneBrokenConnectionClosesTheOthers(t *testing.T) {
	server, ends := serveKernelEnds(t, newTestServer(t))
	_, err := ends[0].Write(make([]byte, nbdwire.RequestSize))
	require.NoError(t, err)
	require.ErrorContains(t, server.wait(), "malformed request")
	_, err = io.ReadAll(ends[1])
	require.NoError(t, err)
}

func TestAnotherServerGoesOnWithSuspendedConnectionsWhereverTheyStand(t *testing.T) {
	s := newTestServer(t)
	server, ends := serveKernelEnds(t, s)
	disk, busy, idle := server.conns[0].disk, ends[0], ends[1]
	write := nbdwire.Request{Command: nbdwire.CmdWrite, Cookie: 1, Length: 4}
	message, err := binary.Append(binary.BigEndian.AppendUint32(nil, nbdwire.MagicRequest), binary.BigEndian, write)
	require.NoError(t, err)
	message = append(message, "kept"...)
	const inHeader, inPayload = 10, nbdwire.RequestSize + 2
	send := func(part []byte) {
		_, err := busy.Write(part)
		require.NoError(t, err)
		taken := func() bool { return unreadBytes(t, server.conns[0].conn) == 0 }
		require.Eventually(t, taken, time.Minute, time.Millisecond)
	}

	t.Log("a write whose data has not all come holds a suspension up, and then goes on")
	send(message[:inPayload])
	soon, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err = server.suspend(soon); err == nil { // The connection had read the request, but not yet begun it.
		server.resume()
	}
	send(message[inPayload:])
	cookie, _ := busy.receive(0)
	require.EqualValues(t, 1, cookie)

	t.Log("part of a header, and the first byte of a reply, go to the next server")
	copy(message[nbdwire.RequestSize:], "next")
	send(message[:inHeader])
	states, err := server.suspend(t.Context())
	require.NoError(t, err)
	require.Equal(t, []connectionState{{Unread: message[:inHeader]}, {Unread: []byte{}, SentAhead: 1}}, states)
	var conns []*net.UnixConn
	for _, c := range server.conns {
		copied, err := descriptor.Copy(c.conn)
		require.NoError(t, err)
		conn, err := descriptor.Conn(copied)
		require.NoError(t, err)
		conns = append(conns, conn)
	}
	server.end(errDisconnected)
	server = newKernelServer(disk, conns, states)
	server.start()
	send(message[inHeader:])
	busy.receive(0)
	idle.send(nbdwire.Request{Command: nbdwire.CmdRead, Cookie: 2, Length: 4}, nil)
	_, data := idle.receive(4)
	require.Equal(t, "next", string(data))
}

func unreadBytes(t *testing.T, conn *net.UnixConn) (n int) {
	raw, err := conn.SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.SIOCINQ) }))
	return n
}
