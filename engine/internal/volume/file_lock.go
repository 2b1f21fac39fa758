package volume

import (
	"cmp"
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/locks"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// claim returns a lock with its owner. A remote client's locks belong to its lease, and so outlast its connections.
func (f *File) claim(l vfs.Lock) locks.Claim {
	if remote := f.session.remote; remote != nil {
		return locks.Claim{Lock: l, File: uint64(f.ino), Session: remote, Handle: RemoteHandle{remote, f.handle}}
	}
	return locks.Claim{Lock: l, File: uint64(f.ino), Session: f.session, Handle: f}
}

// TestLock returns a lock that stands in the way of the given one, if there is any.
func (f *File) TestLock(l vfs.Lock) (vfs.Lock, bool, error) {
	v := f.session.volume
	blocker, blocked := v.locks.Test(f.claim(l))
	return blocker, blocked, v.group.Store.Confirm()
}

// TryLock takes, changes or drops a lock at once, or returns ErrLocked.
func (f *File) TryLock(l vfs.Lock) error {
	table := &f.session.volume.locks
	switch {
	case f.virtual != nil: // Nobody can write the file, so a lock guards nothing.
		return nil
	case f.session.remote != nil:
		return f.lock(l, f.tryRemoteLock)
	case l.Mode == vfs.LockNone && !table.Holds(uint64(f.ino)):
		return nil
	}
	return f.lock(l, table.Try)
}

// Lock is TryLock, but waits until it can.
func (f *File) Lock(ctx context.Context, l vfs.Lock) error {
	if f.virtual != nil {
		return nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stop := context.AfterFunc(f.ended, func() { cancel(context.Cause(f.ended)) })
	defer stop()
	if f.session.remote != nil {
		return f.lock(l, func(c locks.Claim) error { return f.awaitRemoteLock(ctx, c) })
	}
	return f.lock(l, func(c locks.Claim) error { return f.session.volume.locks.Wait(ctx, c) })
}

func (f *File) lock(l vfs.Lock, set func(locks.Claim) error) error {
	if l.First < 0 || l.Last < l.First {
		return errs.New(errs.ErrInvalid, "a lock's range is empty")
	}
	if l.Mode < vfs.LockNone || l.Mode > vfs.LockExclusive {
		return errs.New(errs.ErrInvalid, "%d is not a lock's mode", l.Mode)
	}
	s, v := f.session, f.session.volume
	if l.Mode != vfs.LockExclusive { // This may let others in, who must see what was written under the lock.
		v.AwaitCaches(s)
	}
	if err := set(f.claim(l)); err != nil {
		return cmp.Or(v.group.Store.Confirm(), err)
	}
	if s.remote != nil {
		return s.remote.Sync()
	}
	if err := f.err(); err != nil && l.Mode != vfs.LockNone { // The file was closed while this call waited.
		v.locks.Release(uint64(f.ino), f)
		return err
	}
	return nil
}

func (f *File) tryRemoteLock(c locks.Claim) error {
	s, v := f.session, f.session.volume
	v.Lock()
	defer v.Unlock()
	if err := s.Err(); err != nil {
		return err
	}
	if c.Mode != vfs.LockNone {
		if err := f.err(); err != nil {
			return err
		}
		if !s.remote.HasRoomForLock() {
			return errs.ErrNoLocks
		}
	}
	refusal := v.locks.Try(c) // Even a refusal may have dropped an flock, as Linux does when it converts one.
	if err := s.remote.RecordLocks(f.ino); err != nil {
		return err
	}
	return refusal
}

func (f *File) awaitRemoteLock(ctx context.Context, c locks.Claim) error {
	for {
		if err := f.tryRemoteLock(c); !errors.Is(err, errs.ErrLocked) {
			return err
		}
		if err := f.session.volume.locks.AwaitFree(ctx, c); err != nil {
			return err
		}
	}
}
