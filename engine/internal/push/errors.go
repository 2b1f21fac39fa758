package push

import (
	"errors"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/internal/errs"
)

// kinds are numbered in a Failure by their position here, so a new one goes at the end.
var kinds = []error{
	errs.ErrUnavailable, errs.ErrNotFound, errs.ErrExists, errs.ErrInvalid, errs.ErrBusy, errs.ErrReadOnly,
	errs.ErrDenied, errs.ErrBadToken, errs.ErrRetained, errs.ErrNoSpace, errs.ErrQuota, errs.ErrTooLarge,
	errs.ErrWouldLose, errs.ErrDamaged, errs.ErrBucket, errs.ErrNewerFormat, errs.ErrFenced, errs.ErrTryRunning,
}

// errCorrupt is for bytes that have changed on the way. None of them has been stored.
var errCorrupt = errs.New(errs.ErrDamaged, "the stream was corrupted on its way; run the command again to resume")

func newFailure(err error) *Failure {
	if errors.Is(err, errs.ErrClosed) {
		err = errs.New(errs.ErrUnavailable, "%v", err)
	}
	kind := slices.IndexFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
	return &Failure{Kind: uint32(kind + 1), Message: strings.ToValidUTF8(errs.Redact(err.Error()), "?")}
}

func (f *Failure) err() error {
	kind := errs.ErrFailed
	if n := int(f.GetKind()); 1 <= n && n <= len(kinds) {
		kind = kinds[n-1]
	}
	return errs.New(kind, "the receiver says: %.1000s", f.GetMessage())
}

// malformed is the error for a stream that no Coppice would send.
func malformed(problem string) error {
	return errs.New(errs.ErrInvalid, "the stream is malformed: %s", problem)
}

func errCut(cause error) error {
	return errs.New(errs.ErrUnavailable, "the connection between the two servers was cut: %w", cause)
}
