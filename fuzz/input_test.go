//go:build fuzz

package fuzz

import (
	"archive/tar"
	"bytes"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/transfer"
	"github.com/coppicefs/coppice/nbd"
)

func openEngine(f *testing.F) *engine.Engine {
	e, err := engine.Open(f.TempDir(), engine.Options{})
	require.NoError(f, err)
	f.Cleanup(func() { _ = e.Close() })
	return e
}

func FuzzRef(f *testing.F) {
	f.Add("disk-1@c")
	f.Fuzz(func(t *testing.T, text string) {
		if ref, err := engine.ParseRef(text); err == nil {
			require.Equal(t, text, ref.String())
		} else {
			require.ErrorIs(t, err, engine.ErrInvalid)
		}
	})
}

// scriptedClient sends fixed bytes and ignores the replies.
type scriptedClient struct {
	net.Conn
	script io.Reader
	closed chan struct{}
}

func (c scriptedClient) Read(p []byte) (int, error) { return c.script.Read(p) }
func (scriptedClient) Write(p []byte) (int, error)  { return len(p), nil }
func (scriptedClient) SetDeadline(time.Time) error  { return nil }

func (c scriptedClient) Close() error {
	select {
	case c.closed <- struct{}{}:
	default:
	}
	return nil
}

// FuzzNBD requires that any traffic ends with the connection closed and the disk released.
func FuzzNBD(f *testing.F) {
	e := openEngine(f)
	_, err := e.Create(f.Context(), "a", engine.CreateOptions{Kind: engine.KindBlock, Size: 1 << 20})
	require.NoError(f, err)
	option := func(code byte, data string) string {
		return "IHAVEOPT\x00\x00\x00" + string([]byte{code, 0, 0, 0, byte(len(data))}) + data
	}
	request := func(command byte) string {
		return "\x25\x60\x95\x13\x00\x01\x00" + string([]byte{command}) +
			"a cookie\x00\x00\x00\x00\x00\x00\x00\x09\x00\x00\x00\x04"
	}
	const flags, export = "\x00\x00\x00\x03", "\x00\x00\x00\x01a"
	commands := request(1) + "data" + request(0) + request(3) + request(4) + request(6) + request(7) + request(2)
	f.Add([]byte(flags + option(1, "a") + commands))
	f.Add([]byte(
		flags + option(3, "") + option(8, "") + option(10, export+"\x00\x00\x00\x01\x00\x00\x00\x0fbase:allocation") +
			option(6, export+"\x00\x00") + option(7, export+"\x00\x01\x00\x03") + commands))

	server := nbd.NewServer(e, nil)
	f.Fuzz(func(t *testing.T, traffic []byte) {
		client := scriptedClient{script: bytes.NewReader(traffic), closed: make(chan struct{}, 1)}
		server.ServeConn(t.Context(), client)
		require.Len(t, client.closed, 1)
		disk, err := e.Disk(t.Context(), "a")
		require.NoError(t, err)
		require.Empty(t, disk.Holders)
	})
}

// FuzzTar requires that an archive makes a disk that can be read out again, or makes none.
func FuzzTar(f *testing.F) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, h := range []*tar.Header{
		{Name: "d/", Typeflag: tar.TypeDir}, {Name: "d/f"}, {Name: "l", Typeflag: tar.TypeSymlink, Linkname: "d"},
		{Name: "h", Typeflag: tar.TypeLink, Linkname: "d/f"},
		{Name: "x", PAXRecords: map[string]string{"SCHILY.xattr.user.a": "b"}},
	} {
		require.NoError(f, w.WriteHeader(h))
	}
	require.NoError(f, w.Close())
	f.Add(archive.Bytes())

	e := openEngine(f)
	f.Fuzz(func(t *testing.T, archive []byte) {
		ref := engine.Ref{Disk: "a"}
		_, importErr := e.Create(t.Context(), ref.Disk, engine.CreateOptions{Fill: func(files *engine.Files) error {
			_, err := transfer.ToDisk(files, transfer.FromTar(bytes.NewReader(archive)))
			return err
		}})
		files, err := e.OpenFiles(t.Context(), ref, engine.OpenOptions{})
		if importErr != nil {
			require.ErrorIs(t, err, engine.ErrNotFound)
			return
		}
		require.NoError(t, err)
		require.NoError(t, transfer.FromDisk(files)(func(*coppicev1.Piece) error { return nil }))
		require.NoError(t, e.Remove(t.Context(), ref, engine.RemoveOptions{Force: true}))
	})
}
