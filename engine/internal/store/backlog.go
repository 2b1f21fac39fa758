package store

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
)

// These bound what a crash leaves to replay. A commit starts at any of them.
const (
	commitOps   = 50_000
	commitBytes = 256 << 20
	// stallAt is the multiple of those limits at which writers wait for the commit, or fail if it did.
	stallAt = 2
	// stallCatalogAt is that multiple for checkpoints and the like, which add little, and so need not queue behind
	// writers.
	stallCatalogAt = 3
	// refuseDeletesAt is the highest multiple, since deletes may be what lets commits work again.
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
	failure   error         // why the last commit failed, or nil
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

func (s *Store) workSoFar() work {
	return work{s.backlog.ops.Load(), s.backlog.bytes.Load(), s.trees.Dirtied()}
}

// commitsDue is how many commits' worth of work has built up.
func (s *Store) commitsDue() int64 {
	base, now := s.backlog.committed.Load(), s.workSoFar()
	return max(
		(now.ops-base.ops)/commitOps,
		(now.bytes-base.bytes)/commitBytes,
		(now.dirty-base.dirty)/s.opts.dirtyBytes(),
	)
}

// Admit holds a writer back while syncs, commits or flushes are behind. The caller holds no lock.
func (s *Store) Admit(priority journal.Priority) error { return s.admitBelow(stallAt, priority) }

// AdmitCatalogChange is Admit for a checkpoint or the like, which need not queue behind writers.
func (s *Store) AdmitCatalogChange(priority journal.Priority) error {
	return s.admitBelow(stallCatalogAt, priority)
}

func (s *Store) admitBelow(waitAt int64, priority journal.Priority) error {
	s.activity.Add(1)
	if err := s.requireWritable(); err != nil {
		return err
	}
	if err := s.awaitRoom(priority); err != nil {
		return err
	}
	if unsynced := s.journal.Unsynced(); unsynced > maxUnsynced {
		if err := s.journal.SyncAll(); err != nil {
			return err
		}
	} else if unsynced > eagerSyncBytes {
		lifetime.Wake(s.backlog.wantSync)
	}
	if s.commitsDue() == 0 {
		return nil
	}

	for {
		attempted, failure := s.backlog.lastAttempt()
		lifetime.Wake(s.backlog.wantCommit)
		switch due := s.commitsDue(); {
		case due < stallAt, failure == nil && due < waitAt:
			return nil
		case failure != nil && priority == journal.Freeing && due < refuseDeletesAt:
			return nil
		case failure != nil:
			return failure
		}
		select {
		case <-attempted:
		case <-s.life.Done():
			return context.Cause(s.life)
		}
	}
}
