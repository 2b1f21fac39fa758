package attach

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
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
