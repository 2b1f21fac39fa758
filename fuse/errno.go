package fuse

import (
	"context"
	"errors"
	"syscall"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/coppicefs/coppice/vfs"
)

var errnos = []struct {
	kind  error
	errno syscall.Errno
}{
	{vfs.ErrNoXattr, syscall.ENODATA},
	{vfs.ErrNotFound, syscall.ENOENT},
	{vfs.ErrExists, syscall.EEXIST},
	{vfs.ErrInvalid, syscall.EINVAL},
	{vfs.ErrBusy, syscall.EBUSY},
	{vfs.ErrReadOnly, syscall.EROFS},
	{vfs.ErrStale, syscall.ESTALE},
	{vfs.ErrNoSpace, syscall.ENOSPC},
	{vfs.ErrQuota, syscall.EDQUOT},
	{vfs.ErrTooLarge, syscall.EFBIG},
	{vfs.ErrClosed, syscall.ENOTCONN},
	{vfs.ErrNotDir, syscall.ENOTDIR},
	{vfs.ErrIsDir, syscall.EISDIR},
	{vfs.ErrNotEmpty, syscall.ENOTEMPTY},
	{vfs.ErrNameTooLong, syscall.ENAMETOOLONG},
	{vfs.ErrNotPermitted, syscall.EPERM},
	{vfs.ErrUnreadable, syscall.EACCES},
	{vfs.ErrNoData, syscall.ENXIO},
	{vfs.ErrLocked, syscall.EAGAIN},
	{vfs.ErrNoLocks, syscall.ENOLCK},
	{vfs.ErrDeadlock, syscall.EDEADLK},
	{context.Canceled, syscall.EINTR},
}

// status returns the errno for one of the engine's errors. Any other error becomes EIO, and is logged, since the errno
// cannot say what went wrong.
func (h *handler) status(err error) gofuse.Status {
	if err == nil {
		return gofuse.OK
	}
	for _, known := range errnos {
		if errors.Is(err, known.kind) {
			return gofuse.Status(known.errno)
		}
	}
	h.logged.Do(func() { h.log.Error("a request failed with EIO", "error", err) })
	return gofuse.EIO
}
