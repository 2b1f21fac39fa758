// Package errs holds the engine's one set of errors, so that every layer can return them.
// Package engine exports and documents them.
package errs

import (
	"errors"
	"fmt"
)

// The kinds of failure. Test for them with errors.Is.
var (
	NotFound    = errors.New("not found")
	Exists      = errors.New("already exists")
	Invalid     = errors.New("invalid argument")
	Busy        = errors.New("in use")
	ReadOnly    = errors.New("read-only")
	Stale       = errors.New("the handle is stale")
	NoSpace     = errors.New("no space left")
	TooLarge    = errors.New("too large")
	WouldLose   = errors.New("it would discard data")
	Damaged     = errors.New("stored data is damaged")
	Failed      = errors.New("the host's storage failed")
	NewerFormat = errors.New("stored in a newer format")
	Closed      = errors.New("the engine is closed")

	NotDir       = errors.New("not a directory")
	IsDir        = errors.New("is a directory")
	NotEmpty     = errors.New("directory not empty")
	NameTooLong  = errors.New("name too long")
	NotPermitted = errors.New("operation not permitted")
	NoXattr      = errors.New("no such attribute")
	NoData       = errors.New("no data past this offset")
	Locked       = errors.New("locked by another owner")
	Deadlock     = errors.New("waiting for the lock would deadlock")
)

// New returns an error of the given kind whose text is only the formatted message.
func New(kind error, format string, args ...any) error {
	return &kinded{kind: kind, error: fmt.Errorf(format, args...)}
}

// Version refuses a structure that a later release wrote, and reports version zero as damage.
func Version(what string, stored, known uint64) error {
	switch {
	case stored == 0:
		return New(Damaged, "%s has no format version", what)
	case stored > known:
		return New(NewerFormat, "%s has format version %d, and this release reads up to %d; upgrade Coppice",
			what, stored, known)
	}
	return nil
}

type kinded struct {
	error
	kind error
}

func (k *kinded) Unwrap() []error { return []error{k.kind, k.error} }
