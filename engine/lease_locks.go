package engine

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/locks"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// A lease's locks change only under entry.mu, with their record. So no prefix of the journal shows two
// leases with the same lock.

// maxLeasedLocks bounds what a lease adds to each commit.
const maxLeasedLocks = 4096

// leasedHandle is an open file, whichever connection it is on.
type leasedHandle struct {
	lease  *lease
	number uint64
}

func (f *File) tryLeased(c locks.Claim) error {
	d, l := f.s.d, f.s.lease
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := f.s.err(); err != nil {
		return err
	} else if err := causeOf(f.ended); err != nil && c.Mode != LockNone {
		return err
	} else if len(l.stored.GetLocks()) >= maxLeasedLocks && c.Mode != LockNone {
		return ErrNoLocks
	}
	refusal := d.locks.Try(c) // which may have let go of an flock
	if err := l.recordLocks(f.ino); err != nil {
		return err
	}
	return refusal
}

func (f *File) waitLeased(ctx context.Context, c locks.Claim) error {
	for {
		if err := f.tryLeased(c); !errors.Is(err, ErrLocked) {
			return err
		} else if err := f.s.d.locks.AwaitFree(ctx, c); err != nil {
			return err
		}
	}
}

// releaseLocks drops those that were taken through an open file. It needs entry.mu, as do the rest of these.
func (l *lease) releaseLocks(ino Ino, handle uint64) error {
	if len(l.stored.GetLocks()) == 0 {
		return nil
	}
	l.d.locks.Release(uint64(ino), leasedHandle{l, handle})
	return l.recordLocks(ino)
}

// recordLocks journals the lease's locks on a file, if they have changed. If it cannot, it changes them back.
func (l *lease) recordLocks(ino Ino) error {
	file := &record.FileLocks{Lease: l.id, Inode: uint64(ino)}
	for _, c := range l.d.locks.Of(uint64(ino), l) {
		file.Locks = append(file.Locks, &record.HeldLock{
			Inode: c.File, Handle: c.Handle.(leasedHandle).number, Owner: c.Owner,
			Exclusive: c.Mode == LockExclusive, Flock: c.Flock, First: c.First, Last: c.Last, Pid: c.PID,
		})
	}
	before := slices.DeleteFunc(slices.Clone(l.stored.GetLocks()), func(k *record.HeldLock) bool { return k.GetInode() != uint64(ino) })
	if slices.EqualFunc(before, file.GetLocks(), func(a, b *record.HeldLock) bool { return proto.Equal(a, b) }) {
		return nil
	}
	err := l.record(&record.LeaseChange{Locks: file})
	if err != nil {
		l.d.locks.Set(uint64(ino), l, l.claims(before)[uint64(ino)])
	}
	return err
}

func (l *lease) restoreLocks() {
	for ino, claims := range l.claims(l.stored.GetLocks()) {
		l.d.locks.Set(ino, l, claims)
	}
}

// claims returns stored locks by inode.
func (l *lease) claims(stored []*record.HeldLock) map[uint64][]locks.Claim {
	claims := map[uint64][]locks.Claim{}
	for _, k := range stored {
		lock := Lock{Mode: LockShared, First: k.GetFirst(), Last: k.GetLast(), Owner: k.GetOwner(), Flock: k.GetFlock(), PID: k.GetPid()}
		if k.GetExclusive() {
			lock.Mode = LockExclusive
		}
		claims[k.GetInode()] = append(claims[k.GetInode()],
			locks.Claim{Lock: lock, File: k.GetInode(), Session: l, Handle: leasedHandle{l, k.GetHandle()}})
	}
	return claims
}
