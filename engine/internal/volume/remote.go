package volume

import (
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/locks"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file is what differs for a session whose client is another process. Package lease has the other half.

// Remote is the lease of such a client. It outlasts the client's connections, each of which is one Session.
type Remote interface {
	// ID returns the lease's id.
	ID() uint64
	// Silence returns the time since the client was last heard from.
	Silence() time.Duration
	// Sync returns once everything that the lease has done is durable.
	Sync() error
	// Evict ends the lease with ErrEvicted. It is called with the volume locked and the barrier held exclusively.
	Evict() error
	// HasRoomForLock reports whether the lease may take another lock. It is called with the volume locked.
	HasRoomForLock() bool
	// RecordLocks journals the lease's locks on a file, if they have changed. If it cannot, it changes them back. It is
	// called with the volume locked, so that no prefix of the journal shows two leases with one lock.
	RecordLocks(ino vfs.Ino) error
}

// Request is the change that a session's client is making. A remote client numbers its changes, so that it can replay
// those that a crash loses. One change may take several edits.
type Request interface {
	// IsReplay reports whether the change was made before, and lost.
	IsReplay() bool
	// Overdraw reports whether a change that adds n bytes may use the reserves, because the client was promised room
	// for it and has answered it already.
	Overdraw(n int64) bool
	// BeginEdit is called before each operation runs, and may refuse it.
	BeginEdit(*filesys.Txn) error
	// Step returns what the op of an operation's edits says about the change.
	Step(*filesys.Txn) *record.Step
	// EndEdit is called once the edits have been applied.
	EndEdit(*filesys.Txn)
}

// localRequest is the Request of a client in this process, which dies with the server and so replays nothing.
type localRequest struct{}

func (localRequest) IsReplay() bool                 { return false }
func (localRequest) Overdraw(int64) bool            { return false }
func (localRequest) BeginEdit(*filesys.Txn) error   { return nil }
func (localRequest) Step(*filesys.Txn) *record.Step { return nil }
func (localRequest) EndEdit(*filesys.Txn)           {}

// Serve calls run, whose edits through the session are part of a request. Calls must not overlap.
func (s *Session) Serve(request Request, run func()) {
	s.request = request
	run()
	s.request = localRequest{}
}

// Connect registers the session of a remote client's new connection. Until Reconnected is called, nobody knows which
// files the client has open. It needs the volume locked for writing, and the exclusive barrier.
func (v *Volume) Connect(caller *auth.Caller, opts OpenOptions, remote Remote, feed *CacheFeed) *Session {
	s := v.Register(caller, opts)
	s.remote, s.cache = remote, feed
	if v.reconnecting == nil {
		v.reconnecting = map[*Session]struct{}{}
	}
	v.reconnecting[s] = struct{}{}
	feed.startOver()
	return s
}

// Reconnected says that the client has reopened all of its files. It needs the volume locked for writing.
func (s *Session) Reconnected() {
	v := s.volume
	for _, ino := range slices.Clone(v.findWriter(s.writerID).GetOpen()) {
		s.noteOpenFile(vfs.Ino(ino))
	}
	s.noteRecovery()
	delete(v.reconnecting, s)
	v.MarkUnswept()
}

// IsOnlyWriter reports whether the session may write its volume and no other may, and its client has reopened its
// files and seen what others wrote to them. It needs the volume's lock and the barrier.
func (s *Session) IsOnlyWriter() bool {
	_, reconnecting := s.volume.reconnecting[s]
	isOtherWriter := func(other *Session) bool { return other != s && !other.readOnly }
	return !s.readOnly && !reconnecting && !s.cache.hasUnseen() &&
		!slices.ContainsFunc(s.volume.sessions, isOtherWriter)
}

// SetDelegated says whether the session's client has a delegation, so that its reads need no quorum.
func (s *Session) SetDelegated(delegated bool) { s.delegated.Store(delegated) }

// HasRemoteWriter reports whether a client in another process may write the volume. It needs the barrier.
func (v *Volume) HasRemoteWriter() bool {
	return slices.ContainsFunc(v.sessions, func(s *Session) bool { return s.remote != nil && !s.readOnly })
}

// Reopen opens a file that an earlier connection of the client had open. Born, unless it is zero, tells the file from
// another that has had its inode number since a crash. Unchanged runs with the volume locked, and may refuse the file.
func (s *Session) Reopen(ino vfs.Ino, writable bool, born time.Time, unchanged func() error) (f *File, err error) {
	switch {
	case writable && s.readOnly:
		return nil, errs.ErrReadOnly
	case ino == vfs.StatusIno: // Its content was made when it was opened, and is lost.
		return nil, errs.New(errs.ErrStale, "the status has changed")
	case vfs.IsVirtual(ino):
		return s.openVirtual(ino, writable)
	}
	v := s.volume
	err = v.group.RetryCold(func(wait bool) error {
		v.Lock()
		defer v.Unlock()
		if err := s.Err(); err != nil {
			return err
		}
		attr, err := v.View(wait).Stat(ino)
		if err != nil {
			return err
		}
		if filesys.RequireFile(attr) != nil || !born.IsZero() && !born.Equal(attr.Born) {
			return errs.New(errs.ErrStale, "inode %d is gone", ino)
		}
		if err := unchanged(); err != nil {
			return err
		}
		f = s.openFile(attr, writable)
		return nil
	})
	return f, err
}

// SetHandle gives a file that has just been opened its client's number for it, by which its locks are kept.
func (s *Session) SetHandle(f *File, handle uint64) {
	s.volume.Lock()
	defer s.volume.Unlock()
	f.handle = handle
}

// HasOpen reports whether the session has an inode open under a handle. It needs the volume's lock.
func (s *Session) HasOpen(ino vfs.Ino, handle uint64) bool {
	return slices.ContainsFunc(s.volume.open[ino], func(f *File) bool { return f.session == s && f.handle == handle })
}

// RemoteHandle is the Handle in a remote client's lock claims. It stands for an open file on any of its connections.
type RemoteHandle struct {
	Remote Remote
	Number uint64
}

// Locks returns the volume's advisory locks.
func (v *Volume) Locks() *locks.Table { return &v.locks }

// ReleaseLocks drops the locks that a remote client took through an open file. It needs the volume locked for writing.
func (s *Session) ReleaseLocks(ino vfs.Ino, handle uint64) error {
	if !s.volume.locks.Holds(uint64(ino)) {
		return nil
	}
	s.volume.locks.Release(uint64(ino), RemoteHandle{s.remote, handle})
	return s.remote.RecordLocks(ino)
}
