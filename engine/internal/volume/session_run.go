package volume

import (
	"cmp"
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file holds the two ways in which a session runs an operation: read and change. Each takes the context of the
// session or of an open file, called alive, and fails once that has ended.

// read runs a read of the tree, and then confirms that its result was not stale.
func read[T any](alive context.Context, s *Session, get func(filesys.View) (T, error)) (T, error) {
	result, err := readUnconfirmed(alive, s, get)
	return result, cmp.Or(s.Confirm(), err)
}

// Confirm returns once this node is known to have led its cluster at some moment since the call. A deposed leader may
// not know that it is, so whatever it has read may be stale until then. On a single server it returns at once.
func (s *Session) Confirm() error {
	if s.frozen || s.volume.IsCheckpoint() { // What never changes cannot be stale.
		return nil
	}
	if s.delegated.Load() { // The client checks its lease, and no later leader changes the volume before that ends.
		return nil
	}
	return s.volume.group.Store.Confirm()
}

// readUnconfirmed runs a read of the tree, and fetches whatever the read lacks.
func readUnconfirmed[T any](
	alive context.Context, s *Session, get func(filesys.View) (T, error),
) (result T, err error) {
	err = s.retryMissing(alive, false, func(wait bool, guard filesys.ImportGuard) (err error) {
		result, err = readOnce(alive, s, wait, guard, get)
		return err
	})
	return result, err
}

// ReadTree runs a read of the tree that has no result. The caller must confirm it.
func (s *Session) ReadTree(read func(filesys.View) error) error {
	_, err := readUnconfirmed(s.ended, s, func(v filesys.View) (struct{}, error) { return struct{}{}, read(v) })
	return err
}

func readOnce[T any](
	alive context.Context, s *Session, wait bool, guard filesys.ImportGuard, get func(filesys.View) (T, error),
) (result T, err error) {
	v := s.volume
	v.group.Store.NoteActivity()
	v.RLock()
	defer v.RUnlock()
	if err := lifetime.Cause(alive); err != nil {
		return result, err
	}
	view := v.View(wait)
	view.Guard = guard
	return get(view)
}

// retryMissing is Group.RetryCold for an operation of a session. If the tree shows a linked bucket, whatever the
// operation lacks of that bucket is also imported with no lock held, and the operation starts again.
func (s *Session) retryMissing(
	alive context.Context, replay bool, operate func(wait bool, guard filesys.ImportGuard) error,
) error {
	g, link := s.volume.group, s.volume.Link()
	if link == nil {
		return g.RetryCold(func(wait bool) error { return operate(wait, nil) })
	}
	return link.Run(alive, replay, func(guard filesys.ImportGuard) error {
		return g.RetryCold(func(wait bool) error { return operate(wait, guard) })
	})
}

// admit returns once there is room for a change that adds n bytes.
func (s *Session) admit(alive context.Context, priority journal.Priority, n int64) error {
	if err := lifetime.Cause(alive); err != nil {
		return err
	}
	if s.readOnly {
		return errs.ErrReadOnly
	}
	if !s.request.IsReplay() {
		if err := s.volume.AwaitReplays(alive); err != nil {
			return err
		}
	}
	if s.transient { // This is the wait. The edit recalls too, but by then the request may hold what others need.
		release, err := s.volume.leases.RecallForWriter(alive)
		if err != nil {
			return err
		}
		defer release()
	}
	s.volume.paceCaches(s)
	err := s.volume.tenant.AdmitWrite(priority, n)
	if (errors.Is(err, errs.ErrQuota) || errors.Is(err, errs.ErrNoSpace)) && s.request.Overdraw(n) {
		return s.volume.tenant.Admit(max(priority, journal.Metadata)) // This leaves the quota out.
	}
	return err
}

// Change runs one operation that edits the tree. The operation may be run more than once.
func (s *Session) Change(priority journal.Priority, operate func(*filesys.Txn) error) error {
	return s.change(s.ended, priority, operate)
}

func (s *Session) change(alive context.Context, priority journal.Priority, operate func(*filesys.Txn) error) error {
	if err := s.admit(alive, priority, 0); err != nil {
		return err
	}
	return s.changeAdmitted(alive, priority, nil, operate)
}

// changeAdmitted is change after admit. PutAgain is as for retryIfCommitCameFirst.
func (s *Session) changeAdmitted(
	alive context.Context, priority journal.Priority, putAgain func() error, operate func(*filesys.Txn) error,
) error {
	v := s.volume
	if s.transient {
		release, err := v.leases.RecallForWriter(alive)
		if err != nil {
			return err
		}
		defer release()
	}
	err := s.retryMissing(alive, s.request.IsReplay(), func(wait bool, guard filesys.ImportGuard) error {
		return v.group.retryIfCommitCameFirst(putAgain, func() error {
			if err := v.LockWriter(s.remote); err != nil {
				return err
			}
			defer v.UnlockWriter()
			v.Lock()
			defer v.Unlock()
			if err := lifetime.Cause(alive); err != nil {
				return err
			}
			t := v.NewTxn(wait)
			t.Guard = guard
			return s.edit(t, priority, operate)
		})
	})
	if s.transient { // The request confirms its own outcome.
		return err
	}
	return s.confirmFailure(err)
}

// confirmFailure makes sure that a refusal did not come from stale state.
func (s *Session) confirmFailure(err error) error {
	if err == nil || errors.Is(err, errs.ErrUnavailable) {
		return err
	}
	return cmp.Or(s.Confirm(), err)
}
