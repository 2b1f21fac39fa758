package engine

import (
	"context"

	"github.com/coppicefs/coppice/internal/errs"
)

// sessionKind is what differs between the edits of a registered session and those of a transient one.
type sessionKind interface {
	// admitEdit is the last check before an edit is stored. It runs under entry.mu and Engine.mu.
	admitEdit(d *entry) error
	// finishEdit returns what the caller of an edit is told, given the edit's outcome.
	finishEdit(s *Files, err error) error
}

// registered is the kind of a session from OpenFiles. It is among its disk's sessions, and was admitted when it began.
type registered struct{}

func (registered) admitEdit(*entry) error { return nil }

func (registered) finishEdit(s *Files, err error) error { return s.confirmFailure(err) }

// transient is the kind of a session that the engine makes to serve one request, such as one of S3. It is not among
// its disk's sessions, and needs no closing. So each of its edits must be admitted by itself.
type transient struct{ tryKeys tryKeys }

func (t transient) admitEdit(d *entry) error {
	if err := d.admitRequest(t.tryKeys); err != nil {
		return err
	}
	return d.admitUnregisteredWriter()
}

// finishEdit leaves it to the request to confirm a failure.
func (transient) finishEdit(_ *Files, err error) error { return err }

// transientSession returns a session that can be used until alive ends. The keys are those of the request.
func (e *Engine) transientSession(alive context.Context, d *entry, keys tryKeys) *Files {
	return &Files{e: e, d: d, kind: transient{keys}, ended: alive}
}

// admitUnregisteredWriter refuses a change from outside any registered session if one has exclusive use. Otherwise
// it tells them that they share the disk. It needs Engine.mu.
func (d *entry) admitUnregisteredWriter() error {
	for _, s := range d.sessions {
		if s.exclusive {
			return errs.New(ErrBusy, "the disk is in exclusive use by %s", s.holder)
		}
		s.shared.Store(true)
	}
	return nil
}
