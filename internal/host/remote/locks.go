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
	blocker := c.reply.GetLock().Engine()
	return blocker, blocker.Mode != vfs.LockNone, err
}

// TryLock costs nothing for the unlock that comes with every close(2), unless its owner may hold a lock.
func (f *file) TryLock(l vfs.Lock) error {
	return f.lock(context.Background(), wire.Op_OP_TRY_LOCK, l, f.s.calls)
}

func (f *file) Lock(ctx context.Context, l vfs.Lock) error {
	return f.lock(ctx, wire.Op_OP_LOCK, l, f.s.lockWaits)
}

// noteOwner reports whether a lock's owner may already hold one on the file. It takes flock's always to.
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

// lock asks again on each new link, since the same owner asking for the same lock changes nothing.
func (f *file) lock(ctx context.Context, op wire.Op, l vfs.Lock, places chan struct{}) error {
	mayHold := f.noteOwner(l)
	if l.Mode == vfs.LockNone && !mayHold {
		return nil
	} else if l.Mode == vfs.LockNone && !l.Flock && l.First == 0 && l.Last == vfs.LockToEnd {
		f.forgetOwner(l.Owner) // first, since another of its threads may take a lock meanwhile
	}
	select {
	case places <- struct{}{}:
		defer func() { <-places }()
	case <-ctx.Done():
		return ctx.Err()
	}
	c := f.lockCall(op, l)
	f.s.noteDurable(c)
	for inDoubt := false; ; inDoubt = true {
		link, err := f.s.await(ctx)
		if err == nil {
			if err = link.start(c).waitOrInterrupt(ctx, link); !errors.Is(err, errCut) {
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

// waitOrInterrupt waits for the server's word even after ctx has ended, since the lock may have been granted.
func (c *call) waitOrInterrupt(ctx context.Context, l *link) error {
	select {
	case <-c.done:
	case <-ctx.Done():
		l.send(&wire.Request{Op: wire.Op_OP_INTERRUPT, Count: int64(c.request.GetId())}, nil)
	}
	return c.wait()
}

// unlockLater leaves an unlock for the next link, unless that has come already.
func (f *file) unlockLater(l vfs.Lock) bool {
	s := f.s
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended.Err() != nil {
		return true
	} else if s.link != nil && s.link.ended.Err() == nil {
		return false
	} else if len(s.unlocks) >= wire.MaxLockWaits {
		s.end(failure{errors.New("too many locks were given up while there was no server"), len(s.backlog.unsynced) > 0})
	}
	l.Mode = vfs.LockNone
	s.unlocks = append(s.unlocks, f.lockCall(wire.Op_OP_TRY_LOCK, l).request)
	return true
}
