// Package uncached moves bulk data without adding it to the host's page cache. There it would push out
// what other disks use, and in a virtual machine new pages can cost more than the disk does.
//
// Bytes that are cached already stay cached, and are always up to date. A kernel or a file system that cannot bypass
// the cache refuses the call, and then an ordinary call does the work, or meets the same error.
package uncached

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"
)

// File is an open file.
type File interface {
	io.ReaderAt
	io.WriterAt
	Fd() uintptr
}

// ReadAt is like f.ReadAt, but adds nothing to the page cache.
func ReadAt(f File, p []byte, offset int64) (int, error) {
	return transfer(f, unix.Preadv2, f.ReadAt, p, offset)
}

// WriteAt is like f.WriteAt, but adds nothing to the page cache. It does not make the bytes durable.
func WriteAt(f File, p []byte, offset int64) (int, error) {
	return transfer(f, unix.Pwritev2, f.WriteAt, p, offset)
}

// TryReadAt is like f.ReadAt, but fails with ErrWouldWait unless the page cache has all of the bytes. The kernel then
// starts to read them.
func TryReadAt(f File, p []byte, offset int64) (int, error) {
	n, err := unix.Preadv2(int(f.Fd()), [][]byte{p}, offset, unix.RWF_NOWAIT)
	if errors.Is(err, unix.EAGAIN) || err == nil && 0 < n && n < len(p) {
		return 0, ErrWouldWait
	}
	if err == nil && n == len(p) {
		return n, nil
	}
	return f.ReadAt(p, offset)
}

// ErrWouldWait is TryReadAt's error for bytes that are not in the page cache.
var ErrWouldWait = errors.New("the read would wait for the disk")

func transfer(
	f File, flagged func(int, [][]byte, int64, int) (int, error), plain func([]byte, int64) (int, error), p []byte,
	offset int64,
) (int, error) {
	done, err := flagged(int(f.Fd()), [][]byte{p}, offset, unix.RWF_DONTCACHE)
	if err != nil {
		done = 0
	} else if done == len(p) {
		return done, nil
	}
	rest, err := plain(p[done:], offset+int64(done))
	return done + rest, err
}
