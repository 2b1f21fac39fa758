package engine

import (
	"cmp"
	"context"

	"github.com/coppicefs/coppice/engine/internal/locks"
	"github.com/coppicefs/coppice/internal/errs"
)

func (f *File) claim(l Lock) locks.Claim {
	if held := f.s.lease; held != nil { // whose locks outlast its connections
		return locks.Claim{Lock: l, File: uint64(f.ino), Session: held, Handle: leasedHandle{held, f.handle}}
	}
	return locks.Claim{Lock: l, File: uint64(f.ino), Session: f.s, Handle: f}
}

// TestLock returns a lock that stands in the way of the given one, if there is any.
func (f *File) TestLock(l Lock) (Lock, bool, error) {
	blocker, blocked := f.s.d.locks.Test(f.claim(l))
	return blocker, blocked, f.s.e.confirm()
}

// TryLock takes, changes or drops a lock at once, or returns ErrLocked.
func (f *File) TryLock(l Lock) error {
	if f.virtual != nil { // nobody can write it
		return nil
	} else if f.s.lease != nil {
		return f.lock(l, f.tryLeased)
	} else if l.Mode == LockNone && !f.s.d.locks.Holds(uint64(f.ino)) {
		return nil
	}
	return f.lock(l, f.s.d.locks.Try)
}

// Lock is TryLock, but waits until it can. It returns ErrDeadlock if it never could.
func (f *File) Lock(ctx context.Context, l Lock) error {
	if f.virtual != nil {
		return nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(f.ended, func() { cancel(context.Cause(f.ended)) })()
	if f.s.lease != nil {
		return f.lock(l, func(c locks.Claim) error { return f.waitLeased(ctx, c) })
	}
	return f.lock(l, func(c locks.Claim) error { return f.s.d.locks.Wait(ctx, c) })
}

func (f *File) lock(l Lock, set func(locks.Claim) error) error {
	if l.First < 0 || l.Last < l.First {
		return errs.New(ErrInvalid, "a lock's range is empty")
	} else if l.Mode < LockNone || l.Mode > LockExclusive {
		return errs.New(ErrInvalid, "%d is not a lock's mode", l.Mode)
	}
	if l.Mode != LockExclusive { // whoever is let in must see what was written under the lock
		f.s.e.awaitCaches(f.s.d, f.s)
	}
	if err := set(f.claim(l)); err != nil {
		return cmp.Or(f.s.e.confirm(), err)
	} else if f.s.lease != nil {
		return f.s.lease.sync()
	} else if l.Mode == LockNone {
		return nil
	}
	err := causeOf(f.ended)
	if err != nil {
		f.s.d.locks.Release(uint64(f.ino), f)
	}
	return err
}
