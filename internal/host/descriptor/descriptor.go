// Package descriptor prepares open files and sockets for another process, while this one goes on using them.
package descriptor

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Copy returns another descriptor of an open file or socket. Unlike the result of a socket's File method, it can be
// given to a child process without making the original blocking.
func Copy(original syscall.Conn) (*os.File, error) {
	raw, err := original.SyscallConn()
	if err != nil {
		return nil, err
	}
	var copied int
	controlErr := raw.Control(func(fd uintptr) { copied, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err := errors.Join(controlErr, err); err != nil {
		return nil, fmt.Errorf("copy a descriptor: %w", err)
	}
	return os.NewFile(uintptr(copied), "copy"), nil
}

// CopyAll copies each of the originals. If it fails, it leaves no copy open.
func CopyAll(originals ...syscall.Conn) (copies []*os.File, err error) {
	for _, original := range originals {
		copied, err := Copy(original)
		if err != nil {
			CloseAll(copies)
			return nil, err
		}
		copies = append(copies, copied)
	}
	return copies, nil
}

// CloseAll closes copies, through which nothing was written.
func CloseAll(copies []*os.File) {
	for _, copied := range copies {
		_ = copied.Close()
	}
}

// Inherited returns a descriptor that this process was started with, and keeps its own children from getting it.
func Inherited(fd int) *os.File {
	unix.CloseOnExec(fd)
	return os.NewFile(uintptr(fd), "inherited")
}

// Listener turns a file into the listening socket that it is, and closes the file. Closing the listener does not
// remove the socket's path.
func Listener(f *os.File) (*net.UnixListener, error) {
	defer f.Close()
	l, err := net.FileListener(f)
	if err != nil {
		return nil, err
	}
	unixListener, ok := l.(*net.UnixListener)
	if !ok {
		return nil, errors.Join(errors.New("the descriptor is not a Unix socket"), l.Close())
	}
	return unixListener, nil
}

// Conn turns a file into the connected socket that it is, and closes the file.
func Conn(f *os.File) (*net.UnixConn, error) {
	defer f.Close()
	conn, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	unixConn, ok := conn.(*net.UnixConn)
	if !ok {
		return nil, errors.Join(errors.New("the descriptor is not a Unix socket"), conn.Close())
	}
	return unixConn, nil
}

// SocketPair returns a connection for this process, and its other end for a child or for the kernel.
func SocketPair() (ours *net.UnixConn, theirs *os.File, err error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	theirs = os.NewFile(uintptr(pair[1]), "socket")
	ours, err = Conn(os.NewFile(uintptr(pair[0]), "socket"))
	if err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	return ours, theirs, nil
}
