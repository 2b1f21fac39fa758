package engine

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

// These bound what a crash leaves to replay. A commit starts at any of them.
const (
	commitOps   = 50_000
	commitBytes = 256 << 20
	// stallAt is the multiple of them at which writers wait for the commit, or fail if it did.
	stallAt = 2
	// stallCatalogAt is for checkpoints and the like, which add little, and so need not queue behind writers.
	stallCatalogAt = 3
	// refuseDeletesAt is further out, since deletes may be what lets commits work again.
	refuseDeletesAt = 4
	// editBytesPerOp weighs an op by its edits, since replaying it takes that much longer.
	editBytesPerOp = 256
)

// These bound what one sync may have to write.
const (
	eagerSyncBytes = 8 << 20
	maxUnsynced    = 64 << 20
)

// work is a running total of what commits must cover.
type work struct{ ops, bytes, dirty int64 }

// backlog measures the work since the last commit, and wakes the background goroutines.
type backlog struct {
	ops, bytes atomic.Int64
	committed  atomic.Pointer[work]

	wantCommit, wantSync chan struct{}

	mu        sync.Mutex
	attempted chan struct{} // closed, and replaced, when a commit ends
	failure   error         // the last commit's
}

func (b *backlog) init() {
	b.committed.Store(&work{})
	b.wantCommit, b.wantSync, b.attempted = make(chan struct{}, 1), make(chan struct{}, 1), make(chan struct{})
}

func (b *backlog) add(ops, bytes int) {
	b.ops.Add(int64(ops))
	b.bytes.Add(int64(bytes))
}

// finish records the end of a commit that covered the given work.
func (b *backlog) finish(covered work, err error) {
	if err == nil {
		b.committed.Store(&covered)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	close(b.attempted)
	b.attempted, b.failure = make(chan struct{}), err
}

func (b *backlog) lastAttempt() (next <-chan struct{}, failure error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.attempted, b.failure
}

func wake(signal chan struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

func (e *Engine) workSoFar() work {
	return work{e.backlog.ops.Load(), e.backlog.bytes.Load(), e.trees.Dirtied()}
}

// commitsDue is how many commits' worth of work has built up.
func (e *Engine) commitsDue() int64 {
	base, now := e.backlog.committed.Load(), e.workSoFar()
	return max((now.ops-base.ops)/commitOps, (now.bytes-base.bytes)/commitBytes, (now.dirty-base.dirty)/e.opts.dirtyBytes())
}

// admit holds a writer back while syncs, commits or flushes are behind. The caller holds no lock.
func (e *Engine) admit(priority journal.Priority) error { return e.admitBelow(stallAt, priority) }

func (e *Engine) admitBelow(waitAt int64, priority journal.Priority) error {
	e.activity.Add(1)
	if e.opts.ReadOnly {
		return errReadOnlyEngine
	} else if err := e.awaitRoom(priority); err != nil {
		return err
	}
	if unsynced := e.journal.Unsynced(); unsynced > maxUnsynced {
		if err := e.journal.SyncAll(); err != nil {
			return err
		}
	} else if unsynced > eagerSyncBytes {
		wake(e.backlog.wantSync)
	}
	if e.commitsDue() == 0 {
		return nil
	}

	for {
		attempted, failure := e.backlog.lastAttempt()
		wake(e.backlog.wantCommit)
		switch due := e.commitsDue(); {
		case due < stallAt || failure == nil && due < waitAt || failure != nil && priority == journal.Freeing && due < refuseDeletesAt:
			return nil
		case failure != nil:
			return failure
		}
		select {
		case <-attempted:
		case <-e.closing.Done():
			return context.Cause(e.closing)
		}
	}
}
