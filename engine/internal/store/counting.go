package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file does, a share at a time between commits, the counting that commits put off.

func (s *Store) updateIndex(share func() (index.Progress, error)) (index.Progress, error) {
	s.commitMu.Lock()
	defer s.commitMu.Unlock()
	return share()
}

// drainLocal releases what was deleted, as far as it can without the bucket, until a commit is due.
func (s *Store) drainLocal() error {
	for {
		progress, err := s.updateIndex(func() (index.Progress, error) { return s.index.Drain(s.trees, s.tenantBucketIsDown) })
		if err != nil || !progress.Moved || s.commitsDue() > 0 || s.life.Err() != nil {
			return err
		}
	}
}

// finishCounting counts what a take-over or a rebuild left, and releases all that was deleted, except
// in tenants' buckets that are down.
func (s *Store) finishCounting(ctx context.Context) error {
	// A node that is being deleted, and cannot be read, only leaves its children counted for ever.
	nodes := treesWithLostNodes{s.trees, map[journal.Range]bool{}}
	err := s.repeatUntilDone(ctx, func() (index.Progress, error) { return s.index.Drain(nodes, s.tenantBucketIsDown) }, func(node journal.Range) error {
		if s.tenantBucketIsDown(node.Account.Home()) {
			return nil
		}
		err := s.trees.Fetch(node)
		if errors.Is(err, errs.ErrDamaged) && s.group != nil { // a leader that was ahead of this index has cleaned it away
			_, err = s.updateIndex(func() (index.Progress, error) { return index.Progress{}, s.index.Reset() })
			return cmp.Or(err, errRecount)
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
		return fmt.Errorf("nothing is cleaned until a disk's damaged map is restored or deleted, and check names it: %w", err)
	}
	return err
}

var errRecount = errors.New("the index must be counted again")

func (s *Store) countDownTo(ctx context.Context, addr journal.Addr) error {
	return s.repeatUntilDone(ctx, func() (index.Progress, error) { return s.index.Count(s.trees, addr) }, s.trees.Fetch)
}

// repeatUntilDone repeats a share of work, and between shares fetches the nodes that it waits for.
func (s *Store) repeatUntilDone(ctx context.Context, share func() (index.Progress, error), fetch func(journal.Range) error) error {
	for ctx.Err() == nil {
		progress, err := s.updateIndex(share)
		if err != nil || !progress.Moved && len(progress.Cold) == 0 {
			return err
		}
		s.activity.Add(1) // so that the caches it fills are let go of afterwards
		for _, node := range progress.Cold {
			if err := fetch(node); err != nil {
				return err
			}
		}
	}
	return context.Cause(ctx)
}

// treesWithLostNodes is the trees, but takes the lost nodes to refer to nothing.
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
	progress, err := s.updateIndex(func() (index.Progress, error) { return s.index.Drain(s.trees, s.tenantBucketIsDown) })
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
