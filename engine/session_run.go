package engine

import (
	"cmp"
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
)

// This file holds the two ways in which a session runs an operation: read and change.

// read runs a read of the file system, for as long as alive is.
func read[T any](alive context.Context, s *Files, get func(filesys.View) (T, error)) (T, error) {
	result, err := readUnconfirmed(alive, s, get)
	return result, cmp.Or(s.Confirm(), err)
}

// Confirm returns once the session is known not to have been stale at some moment since the call. Only
// TryReadAt needs it, and only in a cluster.
func (s *Files) Confirm() error {
	if s.frozen || s.d.info.Load().GetDisk() != 0 { // it never changes
		return nil
	}
	return s.e.confirm()
}

func readUnconfirmed[T any](alive context.Context, s *Files, get func(filesys.View) (T, error)) (result T, err error) {
	err = s.visiting(alive, false, func(wait bool, guard filesys.ImportGuard) (err error) {
		result, err = readOnce(alive, s, wait, guard, get)
		return err
	})
	return result, err
}

// readTree is readUnconfirmed for a read with no result.
func (s *Files) readTree(alive context.Context, read func(filesys.View) error) error {
	_, err := readUnconfirmed(alive, s, func(v filesys.View) (struct{}, error) { return struct{}{}, read(v) })
	return err
}

func readOnce[T any](alive context.Context, s *Files, wait bool, guard filesys.ImportGuard, get func(filesys.View) (T, error)) (result T, err error) {
	s.e.store.NoteActivity()
	s.d.mu.RLock()
	defer s.d.mu.RUnlock()
	if err := causeOf(alive); err != nil {
		return result, err
	}
	v := s.e.view(&s.d.tree, wait)
	v.Guard = guard
	return get(v)
}

// admit lets a change that adds n bytes through, once there is room for it.
func (s *Files) admit(alive context.Context, priority journal.Priority, n int64) error {
	if err := causeOf(alive); err != nil {
		return err
	} else if s.readOnly {
		return ErrReadOnly
	} else if !s.current.replays() {
		if err := s.d.awaitGrace(alive); err != nil {
			return err
		}
	}
	s.e.paceCaches(s.d, s)
	return s.d.account.admit(priority, n)
}

// change runs one operation on the file system, if alive still is. It may be run more than once.
func (s *Files) change(alive context.Context, priority journal.Priority, operate func(*filesys.Txn) error) error {
	if err := s.admit(alive, priority, 0); err != nil {
		return err
	}
	return s.changeAdmitted(alive, priority, nil, operate)
}

// changeAdmitted takes a renew for retryIfCommitCameFirst.
func (s *Files) changeAdmitted(alive context.Context, priority journal.Priority, renew func() error, operate func(*filesys.Txn) error) error {
	err := s.visiting(alive, s.current.replays(), func(wait bool, guard filesys.ImportGuard) error {
		return s.e.retryIfCommitCameFirst(renew, func() error {
			if err := s.d.takeTurn(s.lease); err != nil {
				return err
			}
			defer s.d.turn.Unlock()
			s.d.mu.Lock()
			defer s.d.mu.Unlock()
			if err := causeOf(alive); err != nil {
				return err
			}
			t := s.e.newTxn(s.d, wait)
			t.Guard = guard
			return s.e.editTree(t, s.d, s, priority, operate)
		})
	})
	return s.kind.finishEdit(s, err)
}

// confirmFailure makes sure that a refusal did not come from stale state.
func (s *Files) confirmFailure(err error) error {
	if err == nil || errors.Is(err, ErrUnavailable) {
		return err
	}
	return cmp.Or(s.Confirm(), err)
}
