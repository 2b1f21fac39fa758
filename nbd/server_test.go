package nbd

import (
	"bytes"
	"context"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
)

// These tests send what real clients never would. The e2e tests use real clients.

const diskSize = 64 << 20

func serve(t *testing.T) (address string) {
	e, err := engine.Open(t.TempDir(), engine.Options{})
	require.NoError(t, err)
	_, err = e.Create(t.Context(), "a", engine.CreateOptions{Kind: engine.KindBlock, Size: diskSize})
	require.NoError(t, err)
	_, err = e.Checkpoint(t.Context(), "a", engine.CheckpointOptions{Name: "c"})
	require.NoError(t, err)
	_, err = e.Create(t.Context(), "files", engine.CreateOptions{})
	require.NoError(t, err)
	return listen(t, e)
}

func listen(t *testing.T, e *engine.Engine) (address string) {
	dir, err := os.MkdirTemp("", "nbd") // The path of t.TempDir may be too long for a socket.
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	l, err := net.Listen("unix", filepath.Join(dir, "s"))
	require.NoError(t, err)
	ctx, stop := context.WithCancel(context.Background())
	var server sync.WaitGroup
	server.Go(func() { NewServer(e, nil).Serve(ctx, l) })
	t.Cleanup(func() {
		stop()
		server.Wait()
		require.NoError(t, e.Close())
	})
	return l.Addr().String()
}

type client struct {
	*net.UnixConn
	t *testing.T
}

func dial(t *testing.T, address string) client {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: address})
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	c := client{conn, t}
	c.serveWrite(18)
	c.send(be.AppendUint32(nil, nbdwire.FlagFixedNewstyle|nbdwire.FlagNoZeroes))
	return c
}

func connect(t *testing.T, address, export string) client {
	c := dial(t, address)
	c.send(appendOption(nbdwire.OptExportName, []byte(export)))
	require.EqualValues(t, diskSize, be.Uint64(c.serveWrite(10)))
	return c
}

func (c client) send(b []byte) {
	_, err := c.Write(b)
	require.NoError(c.t, err)
}

func (c client) serveWrite(n int) []byte {
	b := make([]byte, n)
	_, err := io.ReadFull(c, b)
	require.NoError(c.t, err)
	return b
}

func appendOption(option uint32, data []byte) []byte {
	return nbdwire.AppendCounted(be.AppendUint32(be.AppendUint64(nil, nbdwire.MagicOption), option), data)
}

func (c client) option(option uint32, data []byte) (kind uint32, text string) {
	c.send(appendOption(option, data))
	head := c.serveWrite(20)
	return be.Uint32(head[12:]), string(c.serveWrite(int(be.Uint32(head[16:]))))
}

func encode(r nbdwire.Request) []byte {
	b := be.AppendUint16(be.AppendUint16(be.AppendUint32(nil, nbdwire.MagicRequest), r.Flags), r.Command)
	return be.AppendUint32(be.AppendUint64(be.AppendUint64(b, r.Cookie), r.Offset), r.Length)
}

func (c client) do(r nbdwire.Request, payload []byte) (code uint32) {
	c.send(append(encode(r), payload...))
	return be.Uint32(c.serveWrite(16)[4:])
}

func (c client) read(offset uint64, n int) []byte {
	require.Zero(c.t, c.do(nbdwire.Request{Command: nbdwire.CmdRead, Offset: offset, Length: uint32(n)}, nil))
	return c.serveWrite(n)
}

func TestRefusedOptionsKeepTheHandshakeGoing(t *testing.T) {
	c := dial(t, serve(t))
	choose := func(name string) []byte { return append(nbdwire.AppendCounted(nil, []byte(name)), 0, 0) }
	for _, test := range []struct {
		option uint32
		data   []byte
		kind   uint32
		text   string
	}{
		{9999, []byte("anything"), nbdwire.RepErrUnsup, "unsupported"},
		{nbdwire.OptList, []byte("x"), nbdwire.RepErrInvalid, "no data"},
		{nbdwire.OptGo, []byte{0xff, 0xff, 0xff, 0xff}, nbdwire.RepErrInvalid, "malformed"},
		{nbdwire.OptGo, choose("absent"), nbdwire.RepErrUnknown, `no disk "absent"`},
		{nbdwire.OptGo, choose("a@"), nbdwire.RepErrUnknown, "names no checkpoint"},
		{nbdwire.OptInfo, choose("files"), nbdwire.RepErrUnknown, "not a block disk"},
		{nbdwire.OptSetMetaContext, append(choose("a"), 0, 0), nbdwire.RepErrInvalid, "structured replies first"},
		{nbdwire.OptGo, choose("a"), nbdwire.RepInfo, ""},
	} {
		kind, text := c.option(test.option, test.data)
		require.Equal(t, test.kind, kind, text)
		require.Contains(t, text, test.text)
	}
}

func TestBadRequestsGetErrorsAndTheConnectionGoesOn(t *testing.T) {
	address := serve(t)
	c, readOnly := connect(t, address, "a"), connect(t, address, "a@c")
	require.EqualValues(t, nbdwire.ErrInvalid,
		c.do(nbdwire.Request{Command: nbdwire.CmdRead, Offset: diskSize - 1, Length: 2}, nil))
	require.EqualValues(t, nbdwire.ErrInvalid,
		c.do(nbdwire.Request{Command: nbdwire.CmdRead, Offset: 1<<64 - 1, Length: 2}, nil))
	require.EqualValues(t, nbdwire.ErrInvalid,
		c.do(nbdwire.Request{Command: nbdwire.CmdRead, Length: maxRequest + 1}, nil))
	require.EqualValues(t, nbdwire.ErrNoSpace,
		c.do(nbdwire.Request{Command: nbdwire.CmdWrite, Offset: diskSize - 1, Length: 2}, []byte("no")))
	require.EqualValues(t, nbdwire.ErrInvalid,
		c.do(nbdwire.Request{Command: nbdwire.CmdWrite, Flags: 1 << 15, Length: 2}, []byte("no")))
	require.EqualValues(t, nbdwire.ErrInvalid, c.do(nbdwire.Request{Command: nbdwire.CmdBlockStatus, Length: 1}, nil))
	require.EqualValues(t, nbdwire.ErrInvalid, c.do(nbdwire.Request{Command: 99}, nil))
	require.EqualValues(t, nbdwire.ErrPerm,
		readOnly.do(nbdwire.Request{Command: nbdwire.CmdWrite, Length: 2}, []byte("no")))
	require.EqualValues(t, nbdwire.ErrPerm, readOnly.do(nbdwire.Request{Command: nbdwire.CmdTrim, Length: 2}, nil))

	largest := bytes.Repeat([]byte("01234567"), maxRequest/8)
	require.Zero(t, c.do(nbdwire.Request{
		Command: nbdwire.CmdWrite, Flags: nbdwire.CmdFlagFUA, Offset: 3, Length: maxRequest,
	}, largest))
	require.True(t, bytes.Equal(largest, c.read(3, maxRequest)))
	require.Equal(t, "\x00\x000", string(c.read(1, 3)))
}

func TestMalformedTrafficEndsOnlyItsConnectionAndChangesNothing(t *testing.T) {
	address := serve(t)
	bystander := connect(t, address, "a")
	for name, traffic := range map[string][]byte{
		"wrong magic":     make([]byte, nbdwire.RequestSize),
		"oversized write": encode(nbdwire.Request{Command: nbdwire.CmdWrite, Length: maxRequest + 1}),
		"cut small write": append(encode(nbdwire.Request{Command: nbdwire.CmdWrite, Length: 100}), "part"...),
		"cut large write": append(encode(nbdwire.Request{Command: nbdwire.CmdWrite, Length: 1 << 20}),
			bytes.Repeat([]byte("x"), 1<<19)...),
	} {
		c := connect(t, address, "a")
		c.send(traffic)
		require.NoError(t, c.CloseWrite())
		reply, _ := io.ReadAll(c)
		require.Empty(t, reply, name)
		require.Equal(t, make([]byte, 4), bystander.read(0, 4), name)
	}
}

func TestEveryRequestOfAQueueIsAnsweredBeforeADisconnect(t *testing.T) {
	const requests = 300
	c := connect(t, serve(t), "a")
	var queue []byte
	for i := range uint64(requests) {
		queue = append(
			append(queue,
				encode(nbdwire.Request{Command: nbdwire.CmdWrite, Flags: uint16(i % 2), Cookie: i, Length: 1})...), 'x')
	}
	c.send(append(queue, encode(nbdwire.Request{Command: nbdwire.CmdDisconnect})...))
	answered := map[uint64]bool{}
	for range requests {
		reply := c.serveWrite(16)
		require.Zero(t, be.Uint32(reply[4:]))
		answered[be.Uint64(reply[8:])] = true
	}
	require.Len(t, answered, requests)
}
