// Package socket opens the Unix sockets in a data directory, and TCP listeners.
package socket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"
)

// These are the sockets' names.
const (
	Control = "control.sock"
	NBD     = "nbd.sock"
)

// withShortPath calls use with a short path to a socket. A socket's address holds only 107 bytes, and a data
// directory's path may be longer.
func withShortPath(dir, name string, use func(address string) error) error {
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer d.Close()
	err = use(fmt.Sprintf("/proc/self/fd/%d/%s", d.Fd(), name))
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return &fs.PathError{Op: "use the socket", Path: filepath.Join(dir, name), Err: errno}
	}
	return err
}

// Listen creates or replaces a socket that only its owner may use. The caller must hold the data directory's lock.
func Listen(ctx context.Context, dir, name string) (net.Listener, error) {
	path := filepath.Join(dir, name)
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	// The file takes its mode from the unbound socket, so it is never open to others.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) })
		return errors.Join(controlErr, err)
	}}
	var l net.Listener
	err := withShortPath(dir, name, func(address string) (err error) {
		l, err = config.Listen(ctx, "unix", address)
		return err
	})
	if err != nil {
		return nil, err
	}
	l.(*net.UnixListener).SetUnlinkOnClose(false)
	return listener{l, path}, nil
}

// ListenForChild is like Listen, for a socket that another process will serve and remove.
func ListenForChild(ctx context.Context, dir, name string) (*os.File, error) {
	l, err := Listen(ctx, dir, name)
	if err != nil {
		return nil, err
	}
	bare := l.(listener).Listener.(*net.UnixListener)
	f, err := bare.File()
	return f, errors.Join(err, bare.Close())
}

type listener struct {
	net.Listener
	path string
}

func (l listener) Close() error {
	if err := l.Listener.Close(); err != nil {
		return err
	}
	return os.Remove(l.path)
}

// Dial connects to the socket.
func Dial(ctx context.Context, dir, name string) (conn net.Conn, err error) {
	err = withShortPath(dir, name, func(address string) (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", address)
		return err
	})
	if err == nil {
		_ = conn.(*net.UnixConn).SetWriteBuffer(sendBuffer) // The default is only slower.
	}
	return conn, err
}

// sendBuffer holds a few of a mount's largest writes, so that its client need not wait for the server to take each.
const sendBuffer = 2 << 20
