package wire

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/engine"
)

// kinds are numbered by their place, so a new one goes at the end.
var kinds = []error{
	engine.ErrNoXattr, engine.ErrNotFound, engine.ErrExists, engine.ErrInvalid, engine.ErrBusy, engine.ErrReadOnly,
	engine.ErrDenied, engine.ErrBadToken, engine.ErrStale, engine.ErrNoSpace, engine.ErrQuota, engine.ErrTooLarge,
	engine.ErrNotDir, engine.ErrIsDir, engine.ErrNotEmpty, engine.ErrNameTooLong, engine.ErrNotPermitted, engine.ErrNoData,
	engine.ErrLocked, engine.ErrNoLocks, engine.ErrDeadlock, context.Canceled,
}

// NewError converts an engine's error, which may be nil.
func NewError(err error) *Error {
	if err == nil {
		return nil
	}
	kind := slices.IndexFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
	return &Error{Kind: uint32(kind + 1), Message: strings.ToValidUTF8(engine.Redact(err.Error()), "?")}
}

// Err is the inverse of NewError.
func (e *Error) Err() error {
	if e == nil {
		return nil
	} else if e.GetKind() == 0 || e.GetKind() > uint32(len(kinds)) {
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
