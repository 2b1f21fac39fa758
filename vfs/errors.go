package vfs

import "github.com/coppicefs/coppice/internal/errs"

// Every error from a FileSystem or from the engine matches one of these with errors.Is, or is a context's error.
var (
	// ErrNotFound means that there is no such disk, checkpoint or file.
	ErrNotFound = errs.ErrNotFound
	// ErrExists means that the name is taken.
	ErrExists = errs.ErrExists
	// ErrInvalid means that the request makes no sense as it stands.
	ErrInvalid = errs.ErrInvalid
	// ErrBusy means that something else is using the disk or the data directory.
	ErrBusy = errs.ErrBusy
	// ErrTryRunning means that a running try could undo the change, so it was not made. It can be made again later.
	ErrTryRunning = errs.ErrTryRunning
	// ErrNotDrained means that the disk is delegated to a client which has not sent its writes, so nothing was done.
	// The call can be made again.
	ErrNotDrained = errs.ErrNotDrained
	// ErrReadOnly means that the handle cannot write.
	ErrReadOnly = errs.ErrReadOnly
	// ErrDenied means that the caller's token does not allow it.
	ErrDenied = errs.ErrDenied
	// ErrBadToken means that the token is missing, wrong, expired or revoked.
	ErrBadToken = errs.ErrBadToken
	// ErrRetained means that Object Lock keeps a version that the request would destroy.
	ErrRetained = errs.ErrRetained
	// ErrStale means that what the handle referred to was removed or rolled back.
	ErrStale = errs.ErrStale
	// ErrNoSpace means that the disk, or the host's, is full.
	ErrNoSpace = errs.ErrNoSpace
	// ErrQuota means that the tenant stores as much as it may.
	ErrQuota = errs.ErrQuota
	// ErrTooLarge means that the request is past a stated limit.
	ErrTooLarge = errs.ErrTooLarge
	// ErrWouldLose means that the request would discard data, and did not say that it may.
	ErrWouldLose = errs.ErrWouldLose
	// ErrNoBase means that a merge must be told its base, since that is gone or not known.
	ErrNoBase = errs.ErrNoBase
	// ErrDamaged means that stored bytes did not verify.
	ErrDamaged = errs.ErrDamaged
	// ErrFailed means that the host's storage returned an error.
	ErrFailed = errs.ErrFailed
	// ErrBucket means that the bucket failed, refused, or did not answer.
	ErrBucket = errs.ErrBucket
	// ErrUnreadable means that a file's object in a linked bucket is forbidden or archived.
	ErrUnreadable = errs.ErrUnreadable
	// ErrFenced means that another server owns the bucket.
	ErrFenced = errs.ErrFenced
	// ErrUnavailable means that this node does not lead its cluster, or cannot reach a majority. A change
	// that fails with it may yet survive.
	ErrUnavailable = errs.ErrUnavailable
	// ErrMoved is the ErrUnavailable of a tenant that another cluster serves, or is about to.
	ErrMoved = errs.ErrMoved
	// ErrSealed is the ErrBusy of a tenant's move that can no longer be abandoned.
	ErrSealed = errs.ErrSealed
	// ErrWrongKey means that the key, or having none, does not suit the bucket.
	ErrWrongKey = errs.ErrWrongKey
	// ErrCold means that a read that must not wait would have had to wait.
	ErrCold = errs.ErrCold
	// ErrNewerFormat means that a later release wrote the data.
	ErrNewerFormat = errs.ErrNewerFormat
	// ErrClosed means that the engine or the handle was closed.
	ErrClosed = errs.ErrClosed
)

// These mean what their POSIX namesakes do.
var (
	ErrNotDir       = errs.ErrNotDir       // ENOTDIR
	ErrIsDir        = errs.ErrIsDir        // EISDIR
	ErrNotEmpty     = errs.ErrNotEmpty     // ENOTEMPTY
	ErrNameTooLong  = errs.ErrNameTooLong  // ENAMETOOLONG
	ErrNotPermitted = errs.ErrNotPermitted // EPERM
	ErrNoXattr      = errs.ErrNoXattr      // ENODATA
	ErrNoData       = errs.ErrNoData       // ENXIO, from a seek
	ErrLocked       = errs.ErrLocked       // EAGAIN
	ErrNoLocks      = errs.ErrNoLocks      // ENOLCK
	ErrDeadlock     = errs.ErrDeadlock     // EDEADLK
)

// ErrProtected is the ErrNotPermitted of a change that FlagImmutable or FlagAppendOnly forbids.
var ErrProtected = errs.New(ErrNotPermitted, "the file or its directory is immutable or append-only; see chattr(1)")
