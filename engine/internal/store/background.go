package store

import (
	"errors"
	"time"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
)

const (
	syncInterval   = 500 * time.Millisecond
	CommitInterval = 5 * time.Second
	commitBackoff  = 200 * time.Millisecond
	idleCacheBytes = 4 << 20
)

// StartBackground begins to sync, commit, flush and clean, which until then happen only when they are called for. It
// follows Start.
func (s *Store) StartBackground() {
	s.life.Go(s.syncInBackground)
	s.life.Go(s.commitInBackground)
	if s.opts.ReadOnly {
		return
	}
	s.flusher.update(func() { s.flusher.inBackground = true })
	// The first flush stores a spare HEAD for the new owner, and in a cluster it claims the bucket.
	lifetime.Wake(s.flusher.wanted)
	s.life.Go(s.flushInBackground)
	s.life.Go(s.cleanInBackground)
	s.life.Go(s.catchUpInBackground)
	s.life.Go(s.reclaimTenantBuckets)
	if !s.InFolder() {
		s.startAnswering()
	}
}

// syncInBackground makes writes durable that nobody syncs.
func (s *Store) syncInBackground() {
	tick := time.NewTicker(syncInterval)
	defer tick.Stop()
	for s.awaitSync(tick.C) {
		if err := s.measureSync(s.journal.SyncAll); err != nil {
			if !IsEnding(err) {
				s.opts.Log.Error("writes have stopped", "error", err)
			}
			return
		}
	}
}

func (s *Store) commitInBackground() {
	tick := time.NewTicker(CommitInterval)
	defer tick.Stop()
	var lastActivity uint64
	var failing, wasIdle bool
	for {
		err := s.Maintain()
		if err != nil && !failing && !IsEnding(err) {
			s.opts.Log.Error("background work failed, and will be retried", "error", err)
		}
		s.stampIfChanged()
		failing = err != nil
		if failing {
			s.life.Await(time.After(commitBackoff), nil)
		}
		if !s.awaitCommit(tick.C) {
			return
		}

		activity := s.activity.Load()
		idle := activity == lastActivity
		if idle && !wasIdle {
			s.releaseIdleMemory()
		}
		lastActivity, wasIdle = activity, idle
	}
}

// awaitCommit returns when a commit is due, or false once the store is closing. It ignores wake-ups that the last
// commit has already answered.
func (s *Store) awaitCommit(tick <-chan time.Time) bool {
	for {
		select {
		case <-tick:
			return true
		case <-s.backlog.wantCommit:
			if s.commitsDue() > 0 {
				return true
			}
		case <-s.life.Done():
			return false
		}
	}
}

// Maintain does the upkeep that needs nothing from a bucket: it sweeps, commits, and releases what was deleted.
func (s *Store) Maintain() error {
	sweepErr := s.catalog.Sweep(false) // The commit does not depend on it.
	if err := errors.Join(sweepErr, s.Commit()); err != nil {
		return err
	}
	return s.drainLocal()
}

// NoteActivity keeps the store from taking itself for idle.
func (s *Store) NoteActivity() { s.activity.Add(1) }

// WakeCleaner makes the cleaner run soon. Unlike Maintain, its sweep of the catalog may fetch from buckets.
func (s *Store) WakeCleaner() { lifetime.Wake(s.cleaner.wanted) }

// releaseIdleMemory shrinks the caches of a store that has become idle.
func (s *Store) releaseIdleMemory() {
	s.trees.Trim(idleCacheBytes)
	s.packMemory.Rest()
	s.catalog.Rest()
}
