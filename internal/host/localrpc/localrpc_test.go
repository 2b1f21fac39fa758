package localrpc

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/socket"
	"github.com/coppicefs/coppice/vfs"
)

const (
	name                        = "test.sock"
	echo Method[string, string] = "/coppice.local.Test/Echo"
)

func listen(t *testing.T) (dir string, l net.Listener) {
	dir = t.TempDir()
	l, err := socket.Listen(t.Context(), dir, name)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return dir, l
}

// serve answers echo with a handler until the test ends.
func serve(t *testing.T, l net.Listener, handle func(context.Context, string) (string, error)) {
	var server Server
	echo.Handle(&server, handle)
	served := make(chan error)
	go func() { served <- server.Serve(context.Background(), l) }()
	t.Cleanup(func() {
		_ = l.Close()
		require.NoError(t, <-served)
	})
}

func TestAnErrorKeepsItsTextAndItsKind(t *testing.T) {
	dir, l := listen(t)
	serve(t, l, func(_ context.Context, s string) (string, error) {
		switch s {
		case "busy":
			return "", errs.New(vfs.ErrBusy, "/dev/nbd0 is busy")
		case "refused":
			return "", syscall.ECONNREFUSED
		}
		return s, nil
	})
	answer, err := echo.Call(t.Context(), dir, name, "héllo")
	require.NoError(t, err)
	require.Equal(t, "héllo", answer)
	_, err = echo.Call(t.Context(), dir, name, "busy")
	require.ErrorIs(t, err, vfs.ErrBusy)
	require.EqualError(t, err, "/dev/nbd0 is busy")
	_, err = echo.Call(t.Context(), dir, name, "refused")
	require.EqualError(t, err, "connection refused")
	require.NotErrorIs(t, err, syscall.ECONNREFUSED, "the caller would take the process for dead")
}

func TestAHandlerThatClosesTheListenerStillAnswers(t *testing.T) {
	dir, l := listen(t)
	serve(t, l, func(_ context.Context, s string) (string, error) { return s, l.Close() })
	answer, err := echo.Call(t.Context(), dir, name, "last")
	require.NoError(t, err)
	require.Equal(t, "last", answer)
	_, err = echo.Call(t.Context(), dir, name, "too late")
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func TestAHandlersContextEndsWhenItsCallerLeaves(t *testing.T) {
	dir, l := listen(t)
	ctx, leave := context.WithCancel(t.Context())
	noticed := make(chan struct{})
	serve(t, l, func(ctx context.Context, _ string) (string, error) {
		leave()
		<-ctx.Done()
		close(noticed)
		return "", nil
	})
	_, err := echo.Call(ctx, dir, name, "")
	require.ErrorIs(t, err, context.Canceled)
	<-noticed
}

func TestAProcessThatEndsIsToldFromOneThatWasDeadAlready(t *testing.T) {
	dir := t.TempDir()
	file, err := socket.ListenForChild(t.Context(), dir, name)
	require.NoError(t, err)
	l, err := net.FileListener(file)
	require.NoError(t, errors.Join(err, file.Close()))
	go func() {
		if conn, err := l.Accept(); err == nil {
			_, _ = conn.Read(make([]byte, 1))
			_, _ = l.Close(), conn.Close()
		}
	}()
	_, err = echo.Call(t.Context(), dir, name, "")
	require.ErrorIs(t, err, ErrDisconnected)
	_, err = echo.Call(t.Context(), dir, name, "")
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
}

func TestAStoppedProcessIsSentOnlyThePing(t *testing.T) {
	dir, l := listen(t)
	ctx, giveUp := context.WithCancel(t.Context())
	received := make(chan string)
	go func() {
		defer close(received)
		if conn, err := l.Accept(); err == nil {
			defer conn.Close()
			first := make([]byte, 4096)
			n, _ := conn.Read(first)
			giveUp()
			rest, _ := io.ReadAll(conn)
			received <- string(first[:n]) + string(rest)
		}
	}()
	_, err := echo.Call(ctx, dir, name, "")
	require.ErrorIs(t, err, context.Canceled)
	sent := <-received
	require.Contains(t, sent, string(ping))
	require.NotContains(t, sent, string(echo))
}
