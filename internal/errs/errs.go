// Package errs holds the engine's one set of errors, so that every layer can return them.
// Package vfs exports and documents them.
package errs

import (
	"errors"
	"fmt"
	"io"
)

// The kinds of failure. Test for them with errors.Is.
var (
	ErrNotFound    = errors.New("not found")
	ErrExists      = errors.New("already exists")
	ErrInvalid     = errors.New("invalid argument")
	ErrBusy        = errors.New("in use")
	ErrTryRunning  = errors.New("a try is running")
	ErrNotDrained  = errors.New("a client has not sent its writes")
	ErrReadOnly    = errors.New("read-only")
	ErrDenied      = errors.New("not allowed")
	ErrBadToken    = errors.New("the token is not valid")
	ErrRetained    = errors.New("under Object Lock")
	ErrStale       = errors.New("the handle is stale")
	ErrNoSpace     = errors.New("no space left")
	ErrQuota       = errors.New("the tenant's quota is used up")
	ErrTooLarge    = errors.New("too large")
	ErrWouldLose   = errors.New("it would discard data")
	ErrNoBase      = errors.New("the merge has no base")
	ErrDamaged     = errors.New("stored data is damaged")
	ErrFailed      = errors.New("the host's storage failed")
	ErrBucket      = errors.New("the bucket failed")
	ErrUnreadable  = errors.New("the bucket does not let this object be read")
	ErrFenced      = errors.New("another server owns the bucket")
	ErrUnavailable = errors.New("the cluster has no leader here")
	ErrWrongKey    = errors.New("the key does not open the bucket")
	ErrCold        = errors.New("the data is only in the bucket")
	ErrNewerFormat = errors.New("stored in a newer format")
	ErrClosed      = errors.New("the engine is closed")

	ErrNotDir       = errors.New("not a directory")
	ErrIsDir        = errors.New("is a directory")
	ErrNotEmpty     = errors.New("directory not empty")
	ErrNameTooLong  = errors.New("name too long")
	ErrNotPermitted = errors.New("operation not permitted")
	ErrNoXattr      = errors.New("no such attribute")
	ErrNoData       = errors.New("no data past this offset")
	ErrLocked       = errors.New("locked by another owner")
	ErrNoLocks      = errors.New("too many locks on one file")
	ErrDeadlock     = errors.New("waiting for the lock would deadlock")
)

// The errors of a tenant's move between clusters.
var (
	ErrMoved  = New(ErrUnavailable, "the tenant is moving to another cluster, or has just moved")
	ErrSealed = New(ErrBusy, "the tenant has been sealed, so its move can only go forward")
)

// ErrExclusive is the ErrBusy of a session that cannot open a disk, because it or another writer wants exclusive use.
var ErrExclusive = New(ErrBusy, "exclusive use allows one writer")

// New returns an error of the given kind whose text is only the formatted message. It never matches
// io.EOF, which a dropped connection gives too, and which a reader would take for the end of its file.
func New(kind error, format string, args ...any) error {
	err := fmt.Errorf(format, args...)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = errors.New(err.Error())
	}
	return &kinded{kind: kind, error: err}
}

// Version refuses a structure that a later release wrote, and reports version zero as damage.
func Version(what string, stored, known uint64) error {
	switch {
	case stored == 0:
		return New(ErrDamaged, "%s has no format version", what)
	case stored > known:
		return New(ErrNewerFormat, "%s has format version %d, and this release reads up to %d; upgrade Coppice",
			what, stored, known)
	}
	return nil
}

type kinded struct {
	error
	kind error
}

func (k *kinded) Unwrap() []error { return []error{k.kind, k.error} }
