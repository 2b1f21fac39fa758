package store

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/packs"
)

// cleanBackoff is long, since cleaning is never urgent and may read a lot before it fails.
const cleanBackoff = 30 * time.Second

// cleaner lets one cleaning or check run at a time.
type cleaner struct {
	running jobLock[lockorder.Clean]
	wanted  chan struct{}
	failure atomic.Pointer[error] // why the last background cleaning failed, or nil
	full    fullBucket
}

func (c *cleaner) init() {
	c.running, c.wanted = newJobLock[lockorder.Clean](), make(chan struct{}, 1)
	c.failure.Store(new(error))
}

// Collected is the outcome of a cleaning, in bytes of the bucket.
type Collected struct {
	// Rewritten is the new packs that replaced sparse ones.
	Rewritten int64
	Deleted   int64
	// Waiting is no longer used, and is deleted once its grace period is over.
	Waiting int64
}

func (c *Collected) add(done packs.Cleaned) {
	c.Rewritten, c.Deleted = c.Rewritten+done.Written, c.Deleted+done.Released
}

// Collect flushes, and then gives back all the space that it can, in the buckets and in the journal. It deletes the
// objects that have been unused for the given time, or with nil for Options.Grace.
func (s *Store) Collect(ctx context.Context, grace *time.Duration) (Collected, error) {
	if err := s.cleaner.running.Lock(ctx); err != nil {
		return Collected{}, err
	}
	defer s.cleaner.running.Unlock()
	held := func() int64 { return s.LocalBytes() + s.packs.StoredBytes() + s.packs.GarbageBytes() }
	before := held()
	collected, err := s.clean(ctx, packs.Thorough, *cmp.Or(grace, &s.opts.Grace))
	if err != nil {
		return collected, err
	}
	s.sizeCaches(false)
	s.noteCleaning(nil)
	if s.isAllOnHost() { // What died before its first flush was never in a pack, but has taken the same space.
		collected.Deleted = max(collected.Deleted, before+collected.Rewritten-held())
	}
	return collected, nil
}

// Clean runs the light cleaning that otherwise happens in the background.
func (s *Store) Clean(ctx context.Context) error {
	if err := s.cleaner.running.Lock(ctx); err != nil {
		return err
	}
	defer s.cleaner.running.Unlock()
	effort := packs.Routine
	if s.folderIsFull(s.flusher.state().failure) {
		effort = packs.OutOfSpace
	}
	_, err := s.clean(ctx, effort, s.opts.Grace)
	return err
}

// clean runs one cleaning, and makes room for it if the bucket is full. The caller holds cleaner.running.
func (s *Store) clean(ctx context.Context, effort packs.Effort, grace time.Duration) (c Collected, err error) {
	if !s.bucketIsFull(s.flusher.state().failure) {
		s.cleaner.full = fullBucket{}
		c, err = s.cleanOnce(ctx, effort, grace)
		if !s.bucketIsFull(err) {
			return c, err
		}
	}
	if err := s.makeRoomInBucket(ctx, &c); err != nil {
		return c, err
	}
	err = s.cleanTenants(ctx, effort, grace, &c)
	return c, err
}

// cleanOnce stops at the first failure.
func (s *Store) cleanOnce(ctx context.Context, effort packs.Effort, grace time.Duration) (c Collected, err error) {
	if err := s.catalog.Sweep(true); err != nil {
		return c, err
	}
	if effort != packs.Routine {
		if err := s.Commit(); err != nil {
			return c, err
		}
	}
	if err := s.finishCounting(ctx); err != nil {
		return c, err
	}
	if err := s.packs.FindLeftovers(ctx, effort == packs.Thorough); err != nil {
		return c, err
	}
	deleteGarbage := func() error {
		deleted, err := s.packs.DeleteGarbage(ctx, grace)
		c.Deleted, c.Waiting = c.Deleted+deleted, s.packs.GarbageBytes()
		return err
	}
	if effort != packs.Routine || s.packs.WorthCleaning(s.flusher.state().live) {
		if err := s.repack(ctx, effort, &c, deleteGarbage); err != nil {
			return c, err
		}
	}
	if err := deleteGarbage(); err != nil || effort == packs.OutOfSpace {
		return c, err
	}
	if err := s.packs.ShrinkReserve(ctx); err != nil {
		return c, err
	}
	if err := s.packs.RecordUpkeep(ctx); err != nil {
		return c, err
	}
	if err := s.packs.PurgeVersions(ctx, effort == packs.Thorough); err != nil {
		return c, err
	}
	c.Waiting = s.packs.GarbageBytes()
	err = s.cleanTenants(ctx, effort, grace, &c)
	return c, err
}

// repack flushes, and rewrites the packs that are mostly dead. It adds what it did to c.
func (s *Store) repack(ctx context.Context, effort packs.Effort, c *Collected, deleteGarbage func() error) error {
	cleanBy := func(commit *index.Snapshot) error {
		done, err := s.packs.Clean(ctx, commit, effort, func() error {
			s.activity.Add(1)
			if s.InFolder() { // The next step may need the space.
				s.sizeCaches(true)
				return deleteGarbage()
			}
			return nil
		})
		c.add(done)
		return errors.Join(err, commit.Close())
	}
	commit, err := s.flush(ctx)
	if s.folderIsFull(err) {
		err = s.withFlushLock(ctx, func() (err error) {
			if err = s.cleanAheadOfFlush(cleanBy); err == nil || s.folderIsFull(err) {
				commit, err = s.upload(ctx)
			}
			return err
		})
	}
	if err == nil {
		err = cleanBy(commit)
	}
	return err
}

// cleanAheadOfFlush frees space in a folder that has no room for a flush. It drops what is dead as of the last commit,
// though that has not been flushed. That is safe only in the folder, which is never used without the journal beside it.
func (s *Store) cleanAheadOfFlush(cleanBy func(*index.Snapshot) error) error {
	// The ballast is given up only if there is no room even for a manifest.
	if free, _ := s.HostFreeBytes(); free < s.dir.ballast.Size/32 {
		s.dir.ballast.Spare()
	}
	commit, _, err := s.snapshot()
	if err != nil {
		return err
	}
	return cleanBy(commit)
}

// noteCleaning keeps for Status how a cleaning ended, and logs the first of a run of failures.
func (s *Store) noteCleaning(err error) {
	if last := s.cleaner.failure.Swap(&err); err != nil && *last == nil && !IsEnding(err) && s.life.Err() == nil {
		s.opts.Log.Error("cleaning failed, and will be retried", "error", err)
	}
}

func (s *Store) cleanInBackground() {
	for s.life.Await(nil, s.cleaner.wanted) {
		err := s.Clean(s.life)
		s.noteCleaning(err)
		if err != nil && !s.needsRoom(s.flusher.state().failure) && !s.folderIsFull(err) {
			s.life.Await(time.After(cleanBackoff), nil)
		}
	}
}
