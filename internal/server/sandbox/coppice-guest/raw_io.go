package main

import (
	"io"
	"net"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// After an idle moment, an ordinary system call wakes the Go runtime's monitor thread. A relay is idle before each
// message, and those switches between threads would be most of its cost. So it makes raw calls, which must not block.

// rawCall reads or writes a buffer that is not empty.
func rawCall(trap, fd uintptr, p []byte) (int, error) {
	for {
		n, _, errno := unix.RawSyscall(trap, fd, uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)))
		if errno == 0 {
			return int(n), nil
		}
		if errno != unix.EINTR {
			return 0, errno
		}
	}
}

// rawIO reads and writes a descriptor that is non-blocking, and waits for it in the runtime's poller.
type rawIO struct{ descriptor syscall.RawConn }

func (r rawIO) Read(p []byte) (n int, err error) {
	waitErr := r.descriptor.Read(func(fd uintptr) bool {
		n, err = rawCall(unix.SYS_READ, fd, p)
		return err != unix.EAGAIN //nolint:errorlint // It is a bare errno.
	})
	if waitErr != nil {
		return 0, waitErr
	}
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (r rawIO) Write(p []byte) (n int, err error) {
	waitErr := r.descriptor.Write(func(fd uintptr) bool {
		for err = nil; n < len(p) && err == nil; {
			var written int
			written, err = rawCall(unix.SYS_WRITE, fd, p[n:])
			n += written
		}
		return err != unix.EAGAIN //nolint:errorlint // It is a bare errno.
	})
	if waitErr != nil {
		return n, waitErr
	}
	return n, err
}

// rawConn is a connection that uses rawIO.
type rawConn struct {
	net.Conn
	raw rawIO
}

func (c rawConn) Read(p []byte) (int, error)  { return c.raw.Read(p) }
func (c rawConn) Write(p []byte) (int, error) { return c.raw.Write(p) }
