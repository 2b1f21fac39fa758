package lease

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/locks"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/vfs"
)

// This file keeps a lease's advisory locks in the journal.

// maxLocks bounds what one lease adds to each commit.
const maxLocks = 4096

func (l *lease) HasRoomForLock() bool { return len(l.stored.GetLocks()) < maxLocks }

func (l *lease) RecordLocks(ino vfs.Ino) error {
	table, inode := l.table.volume.Locks(), uint64(ino)
	now := &record.FileLocks{Lease: l.id, Inode: inode}
	for _, c := range table.Of(inode, l) {
		now.Locks = append(now.Locks, &record.HeldLock{
			Inode: c.File, Handle: c.Handle.(volume.RemoteHandle).Number, Owner: c.Owner,
			Exclusive: c.Mode == vfs.LockExclusive, Flock: c.Flock, First: c.First, Last: c.Last, Pid: c.PID,
		})
	}
	onOtherFile := func(lock *record.HeldLock) bool { return lock.GetInode() != inode }
	before := slices.DeleteFunc(slices.Clone(l.stored.GetLocks()), onOtherFile)
	if slices.EqualFunc(before, now.GetLocks(), func(a, b *record.HeldLock) bool { return proto.Equal(a, b) }) {
		return nil
	}
	err := l.record(&record.LeaseChange{Locks: now})
	if err != nil {
		table.Set(inode, l, l.claimsByInode(before)[inode])
	}
	return err
}

// restoreLocks puts the lease's stored locks in its volume's table, after a restart.
func (l *lease) restoreLocks() {
	for inode, claims := range l.claimsByInode(l.stored.GetLocks()) {
		l.table.volume.Locks().Set(inode, l, claims)
	}
}

func (l *lease) claimsByInode(stored []*record.HeldLock) map[uint64][]locks.Claim {
	claims := map[uint64][]locks.Claim{}
	for _, held := range stored {
		lock := vfs.Lock{
			Mode: vfs.LockShared, First: held.GetFirst(), Last: held.GetLast(), Owner: held.GetOwner(),
			Flock: held.GetFlock(), PID: held.GetPid(),
		}
		if held.GetExclusive() {
			lock.Mode = vfs.LockExclusive
		}
		inode, handle := held.GetInode(), volume.RemoteHandle{Remote: l, Number: held.GetHandle()}
		claims[inode] = append(claims[inode], locks.Claim{Lock: lock, File: inode, Session: l, Handle: handle})
	}
	return claims
}
