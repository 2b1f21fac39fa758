package fuse

import (
	"context"
	"errors"
	"syscall"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/coppicefs/coppice/engine"
)

var errnos = []struct {
	kind  error
	errno syscall.Errno
}{
	{engine.ErrNoXattr, syscall.ENODATA},
	{engine.ErrNotFound, syscall.ENOENT},
	{engine.ErrExists, syscall.EEXIST},
	{engine.ErrInvalid, syscall.EINVAL},
	{engine.ErrBusy, syscall.EBUSY},
	{engine.ErrReadOnly, syscall.EROFS},
	{engine.ErrStale, syscall.ESTALE},
	{engine.ErrNoSpace, syscall.ENOSPC},
	{engine.ErrQuota, syscall.EDQUOT},
	{engine.ErrTooLarge, syscall.EFBIG},
	{engine.ErrClosed, syscall.ENOTCONN},
	{engine.ErrNotDir, syscall.ENOTDIR},
	{engine.ErrIsDir, syscall.EISDIR},
	{engine.ErrNotEmpty, syscall.ENOTEMPTY},
	{engine.ErrNameTooLong, syscall.ENAMETOOLONG},
	{engine.ErrNotPermitted, syscall.EPERM},
	{engine.ErrNoData, syscall.ENXIO},
	{engine.ErrLocked, syscall.EAGAIN},
	{engine.ErrNoLocks, syscall.ENOLCK},
	{engine.ErrDeadlock, syscall.EDEADLK},
	{context.Canceled, syscall.EINTR},
}

// status maps an engine error. Anything else is EIO, and is logged, since an errno cannot say why.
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
