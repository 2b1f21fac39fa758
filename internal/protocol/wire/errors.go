package wire

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// kinds are numbered on the wire by their position here, so a new one goes at the end.
var kinds = []error{
	vfs.ErrNoXattr, vfs.ErrNotFound, vfs.ErrExists, vfs.ErrInvalid, vfs.ErrBusy, vfs.ErrReadOnly,
	vfs.ErrDenied, vfs.ErrBadToken, vfs.ErrStale, vfs.ErrNoSpace, vfs.ErrQuota, vfs.ErrTooLarge,
	vfs.ErrNotDir, vfs.ErrIsDir, vfs.ErrNotEmpty, vfs.ErrNameTooLong, vfs.ErrNotPermitted, vfs.ErrNoData,
	vfs.ErrLocked, vfs.ErrNoLocks, vfs.ErrDeadlock, context.Canceled, vfs.ErrUnreadable, vfs.ErrBucket,
}

// NewError converts an engine's error, which may be nil.
func NewError(err error) *Error {
	if err == nil {
		return nil
	}
	kind := slices.IndexFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
	return &Error{
		Kind:      uint32(kind + 1),
		Message:   strings.ToValidUTF8(errs.Redact(err.Error()), "?"),
		Exclusive: errors.Is(err, errs.ErrExclusive),
	}
}

// Err is the inverse of NewError.
func (e *Error) Err() error {
	if e == nil {
		return nil
	}
	if e.GetExclusive() {
		return kinded{e.GetMessage(), errs.ErrExclusive}
	}
	if e.GetKind() == 0 || e.GetKind() > uint32(len(kinds)) {
		return errors.New(e.GetMessage())
	}
	return kinded{e.GetMessage(), kinds[e.GetKind()-1]}
}

type kinded struct {
	message string
	kind    error
}

func (k kinded) Error() string { return k.message }
func (k kinded) Unwrap() error { return k.kind }
