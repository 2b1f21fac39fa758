package engine

import "github.com/coppicefs/coppice/engine/internal/errs"

// Every error from this package matches one of these with errors.Is, or is a context's.
var (
	// ErrNotFound means that there is no such disk, checkpoint or file.
	ErrNotFound = errs.NotFound
	// ErrExists means that the name is taken.
	ErrExists = errs.Exists
	// ErrInvalid means that the request makes no sense as it stands.
	ErrInvalid = errs.Invalid
	// ErrBusy means that something else is using the disk or the data directory.
	ErrBusy = errs.Busy
	// ErrReadOnly means that the handle cannot write.
	ErrReadOnly = errs.ReadOnly
	// ErrStale means that what the handle referred to was removed or rolled back.
	ErrStale = errs.Stale
	// ErrNoSpace means that the disk, or the host's, is full.
	ErrNoSpace = errs.NoSpace
	// ErrTooLarge means that the request is past a stated limit.
	ErrTooLarge = errs.TooLarge
	// ErrWouldLose means that the request would discard data, and did not say that it may.
	ErrWouldLose = errs.WouldLose
	// ErrDamaged means that stored bytes did not verify.
	ErrDamaged = errs.Damaged
	// ErrFailed means that the host's storage returned an error.
	ErrFailed = errs.Failed
	// ErrNewerFormat means that a later release wrote the data.
	ErrNewerFormat = errs.NewerFormat
	// ErrClosed means that the engine or the handle was closed.
	ErrClosed = errs.Closed
)

// These mean what their POSIX namesakes do.
var (
	ErrNotDir       = errs.NotDir       // ENOTDIR
	ErrIsDir        = errs.IsDir        // EISDIR
	ErrNotEmpty     = errs.NotEmpty     // ENOTEMPTY
	ErrNameTooLong  = errs.NameTooLong  // ENAMETOOLONG
	ErrNotPermitted = errs.NotPermitted // EPERM
	ErrNoXattr      = errs.NoXattr      // ENODATA
	ErrNoData       = errs.NoData       // ENXIO, from a seek
	ErrLocked       = errs.Locked       // EAGAIN
	ErrDeadlock     = errs.Deadlock     // EDEADLK
)
