package attach

import (
	"context"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/socket"
)

const diskSize = 8 << 20

// testServer is an engine in this process, with its control socket and the block disk "a".
type testServer struct {
	*engine.Engine
	t      *testing.T
	dir    string
	client *client.Client
	stop   func()
}

func newTestServer(t *testing.T) *testServer {
	s := &testServer{t: t, dir: t.TempDir()}
	s.start()
	t.Cleanup(func() { s.stop() })
	_, err := s.Create(t.Context(), "a", engine.CreateOptions{Kind: engine.KindBlock, Size: diskSize})
	require.NoError(t, err)
	s.client, err = client.New(client.Options{DataDir: s.dir})
	require.NoError(t, err)
	t.Cleanup(func() { s.client.Close() })
	return s
}

func (s *testServer) start() {
	e, err := engine.Open(s.dir, engine.Options{})
	require.NoError(s.t, err)
	l, err := socket.Listen(context.Background(), s.dir, socket.Control)
	require.NoError(s.t, err)
	server := &http.Server{Handler: control.Handler(e, nil)}
	go func() { _ = server.Serve(l) }()
	s.Engine, s.stop = e, func() {
		require.NoError(s.t, server.Close())
		require.NoError(s.t, e.Close())
	}
}

func (s *testServer) restart() {
	s.stop()
	s.start()
}

// read returns the first n bytes of a disk or a checkpoint, as the engine has them.
func (s *testServer) read(ref engine.Ref, n int) []byte {
	files, err := s.OpenFiles(s.t.Context(), ref, engine.OpenOptions{ReadOnly: true})
	require.NoError(s.t, err)
	defer files.Close()
	attr, err := files.Lookup(engine.Root, engine.ImageName)
	require.NoError(s.t, err)
	image, err := files.Open(attr.Ino, false)
	require.NoError(s.t, err)
	data := make([]byte, n)
	_, err = image.ReadAt(data, 0)
	require.NoError(s.t, err)
	return data
}
