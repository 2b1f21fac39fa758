package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Commits put off two kinds of reference counting: releasing the nodes of large deleted trees, and counting the nodes
// of a store that was restored from its bucket. This file does that work in small steps, between commits.

func (s *Store) updateIndex(step func() (index.Progress, error)) (index.Progress, error) {
	s.commitMu.Lock()
	defer s.commitMu.Unlock()
	return step()
}

// drainStep releases some of the deleted nodes. The caller holds commitMu.
func (s *Store) drainStep() (index.Progress, error) {
	return s.index.Drain(s.trees, s.tenantBucketIsDown)
}

// resetCounts makes the index count every reference again.
func (s *Store) resetCounts() error {
	s.commitMu.Lock()
	defer s.commitMu.Unlock()
	return s.index.Reset()
}

// drainLocal releases what was deleted, as far as it can without the bucket, until a commit is due.
func (s *Store) drainLocal() error {
	for {
		progress, err := s.updateIndex(s.drainStep)
		if err != nil || !progress.Moved || s.commitsDue() > 0 || s.life.Err() != nil {
			return err
		}
	}
}

// finishCounting counts what a take-over or a rebuild left, and releases all that was deleted, except
// in tenants' buckets that are down.
func (s *Store) finishCounting(ctx context.Context) error {
	// A deleted node that cannot be read is skipped. Its children then stay counted, which only wastes space.
	nodes := treesWithLostNodes{s.trees, map[journal.Range]bool{}}
	drain := func() (index.Progress, error) { return s.index.Drain(nodes, s.tenantBucketIsDown) }
	err := s.repeatUntilDone(ctx, drain, func(node journal.Range) error {
		if s.tenantBucketIsDown(node.Account.Home()) {
			return nil
		}
		err := s.trees.Fetch(node)
		// In a cluster, a leader that was ahead of this index may have cleaned the node away.
		if errors.Is(err, errs.ErrDamaged) && s.group != nil {
			return cmp.Or(s.resetCounts(), errRecount)
		}
		if errors.Is(err, errs.ErrDamaged) {
			nodes.lost[node] = true
			s.opts.Log.Error("references held by a damaged tree node are not released", "error", err)
		} else if !s.tenantBucketIsDown(node.Account.Home()) {
			return err
		}
		return nil
	})
	if err != nil && !errors.Is(err, errRecount) {
		return err
	}
	if err = s.countDownTo(ctx, journal.Addr{}); errors.Is(err, errs.ErrDamaged) {
		return fmt.Errorf("nothing is cleaned until a disk's damaged map is restored or deleted, and check names it: "+
			"%w", err)
	}
	return err
}

var errRecount = errors.New("the index must be counted again")

func (s *Store) countDownTo(ctx context.Context, addr journal.Addr) error {
	count := func() (index.Progress, error) { return s.index.Count(s.trees, addr) }
	return s.repeatUntilDone(ctx, count, s.trees.Fetch)
}

// repeatUntilDone repeats a step of work, and between steps fetches the nodes that it waits for.
func (s *Store) repeatUntilDone(
	ctx context.Context, step func() (index.Progress, error), fetch func(journal.Range) error,
) error {
	for ctx.Err() == nil {
		progress, err := s.updateIndex(step)
		if err != nil || !progress.Moved && len(progress.Cold) == 0 {
			return err
		}
		s.activity.Add(1) // The caches that this fills are then released once the store is idle.
		for _, node := range progress.Cold {
			if err := fetch(node); err != nil {
				return err
			}
		}
	}
	return context.Cause(ctx)
}

// treesWithLostNodes is a view of the trees in which a node that cannot be read has no children.
type treesWithLostNodes struct {
	*tree.Store
	lost map[journal.Range]bool
}

func (x treesWithLostNodes) Refs(node journal.Range, wait bool, child, data func(journal.Range)) error {
	if x.lost[node] {
		return nil
	}
	return x.Store.Refs(node, wait, child, data)
}

// ReleaseDeleted follows a commit, and returns once all that the tenant has deleted has stopped counting towards Used,
// even if that takes nodes from a bucket.
func (a *Account) ReleaseDeleted() error {
	s := a.store
	ctx, done, err := s.life.BeginCall(context.Background())
	if err != nil {
		return err
	}
	defer done()
	progress, err := s.updateIndex(s.drainStep)
	if err != nil {
		return err
	}
	if progress.Moved || len(progress.Cold) > 0 || s.index.Uncounted() != (journal.Addr{}) {
		ctx, cancel := context.WithTimeout(ctx, FlushTimeout)
		defer cancel()
		if err := s.cleaner.running.Lock(ctx); err != nil {
			return err
		}
		defer s.cleaner.running.Unlock()
		if err := s.finishCounting(ctx); err != nil {
			return err
		}
	}
	return a.Bucket.Failure()
}
