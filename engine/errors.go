package engine

import "github.com/coppicefs/coppice/vfs"

// Every error from this package matches one of these with errors.Is, or is a context's error.
// Package vfs says what each means.
var (
	ErrNotFound     = vfs.ErrNotFound
	ErrExists       = vfs.ErrExists
	ErrInvalid      = vfs.ErrInvalid
	ErrBusy         = vfs.ErrBusy
	ErrTryRunning   = vfs.ErrTryRunning
	ErrNotDrained   = vfs.ErrNotDrained
	ErrReadOnly     = vfs.ErrReadOnly
	ErrDenied       = vfs.ErrDenied
	ErrBadToken     = vfs.ErrBadToken
	ErrUnreadable   = vfs.ErrUnreadable
	ErrRetained     = vfs.ErrRetained
	ErrStale        = vfs.ErrStale
	ErrNoSpace      = vfs.ErrNoSpace
	ErrQuota        = vfs.ErrQuota
	ErrTooLarge     = vfs.ErrTooLarge
	ErrWouldLose    = vfs.ErrWouldLose
	ErrNoBase       = vfs.ErrNoBase
	ErrDamaged      = vfs.ErrDamaged
	ErrFailed       = vfs.ErrFailed
	ErrBucket       = vfs.ErrBucket
	ErrFenced       = vfs.ErrFenced
	ErrUnavailable  = vfs.ErrUnavailable
	ErrMoved        = vfs.ErrMoved
	ErrSealed       = vfs.ErrSealed
	ErrWrongKey     = vfs.ErrWrongKey
	ErrCold         = vfs.ErrCold
	ErrNewerFormat  = vfs.ErrNewerFormat
	ErrClosed       = vfs.ErrClosed
	ErrNotDir       = vfs.ErrNotDir
	ErrIsDir        = vfs.ErrIsDir
	ErrNotEmpty     = vfs.ErrNotEmpty
	ErrNameTooLong  = vfs.ErrNameTooLong
	ErrNotPermitted = vfs.ErrNotPermitted
	ErrProtected    = vfs.ErrProtected
	ErrNoXattr      = vfs.ErrNoXattr
	ErrNoData       = vfs.ErrNoData
	ErrLocked       = vfs.ErrLocked
	ErrNoLocks      = vfs.ErrNoLocks
	ErrDeadlock     = vfs.ErrDeadlock
)
