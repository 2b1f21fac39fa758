package remote

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

func (f *file) lockCall(op wire.Op, l vfs.Lock) *call {
	c := f.newCall(op, 0)
	c.request.Lock = wire.NewLock(l)
	return c
}

func (f *file) TestLock(l vfs.Lock) (vfs.Lock, bool, error) {
	c := f.lockCall(wire.Op_OP_TEST_LOCK, l)
	err := f.s.do(c)
	blocker := c.reply.GetLock().VFS()
	return blocker, blocker.Mode != vfs.LockNone, err
}

// TryLock costs nothing for the unlock that comes with every close(2), unless its owner may hold a lock.
func (f *file) TryLock(l vfs.Lock) error {
	return f.lock(context.Background(), wire.Op_OP_TRY_LOCK, l, f.s.calls)
}

func (f *file) Lock(ctx context.Context, l vfs.Lock) error {
	return f.lock(ctx, wire.Op_OP_LOCK, l, f.s.lockWaits)
}

// noteOwner reports whether a lock's owner may already hold one on the file. For flock locks it always returns
// true. It also records the owner of a new fcntl lock.
func (f *file) noteOwner(l vfs.Lock) (mayHold bool) {
	if l.Flock {
		return true
	}
	f.s.mu.Lock()
	defer f.s.mu.Unlock()
	for _, same := range f.s.files[f.ino] {
		if _, noted := same.owners[l.Owner]; noted {
			mayHold = true
		}
	}
	if l.Mode != vfs.LockNone {
		if f.owners == nil {
			f.owners = map[uint64]struct{}{}
		}
		f.owners[l.Owner] = struct{}{}
	}
	return mayHold
}

func (f *file) forgetOwner(owner uint64) {
	f.s.mu.Lock()
	defer f.s.mu.Unlock()
	for _, same := range f.s.files[f.ino] {
		delete(same.owners, owner)
	}
}

// lock takes or releases a lock. It repeats the request on each new connection, which is harmless: an owner that asks
// for the same lock twice changes nothing.
func (f *file) lock(ctx context.Context, op wire.Op, l vfs.Lock, slots chan struct{}) error {
	mayHold := f.noteOwner(l)
	if l.Mode == vfs.LockNone && !mayHold {
		return nil
	}
	f.hasLocked.Store(true)
	if l.Mode == vfs.LockNone && !l.Flock && l.First == 0 && l.Last == vfs.LockToEnd {
		f.forgetOwner(l.Owner) // This comes first, since another of the owner's threads may take a lock meanwhile.
	}
	select {
	case slots <- struct{}{}:
		defer func() { <-slots }()
	case <-ctx.Done():
		return ctx.Err()
	}
	c := f.lockCall(op, l)
	f.s.noteDurable(c)
	for inDoubt := false; ; inDoubt = true {
		conn, err := f.s.await(ctx)
		if err == nil {
			err = conn.start(c).waitOrInterrupt(ctx, conn)
			if !errors.Is(err, errDisconnected) {
				return err
			}
			continue
		}
		// An fcntl lock that may have replaced others of its owner's cannot be taken back. It goes at close.
		mustUnlock := l.Mode == vfs.LockNone || inDoubt && (l.Flock || !mayHold)
		if !mustUnlock || f.unlockLater(l) {
			return err
		}
	}
}

// waitOrInterrupt waits for the server's reply even after ctx has ended, since the lock may have been granted.
func (c *call) waitOrInterrupt(ctx context.Context, conn *connection) error {
	select {
	case <-c.done:
	case <-ctx.Done():
		conn.send(&wire.Request{Op: wire.Op_OP_INTERRUPT, Count: int64(c.request.GetId())}, nil)
	}
	return c.wait()
}

// unlockLater queues an unlock for the next connection. It returns false if there is a connection already, on which
// the caller must try again.
func (f *file) unlockLater(l vfs.Lock) bool {
	s := f.s
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended.Err() != nil {
		return true
	}
	if s.conn != nil && s.conn.ended.Err() == nil {
		return false
	}
	if len(s.unlocks) >= wire.MaxLockWaits {
		s.end(
			failure{errors.New("too many locks were given up while there was no server"), len(s.backlog.unsynced) > 0},
		)
	}
	l.Mode = vfs.LockNone
	s.unlocks = append(s.unlocks, f.lockCall(wire.Op_OP_TRY_LOCK, l).request)
	return true
}
