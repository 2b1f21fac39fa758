package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// A follower's engine has no catalog and no trees of its own. It gives its index the leader's commits, and
// learns from the bucket what its journal may let go of.

// logSlack is how much of the flushed journal stays in the log, so that a replica which was away for a
// moment keeps its index. A start reads all of the log.
const logSlack = 256 << 20

// behindBucketInterval is how often a follower that is behind the bucket looks whether it has caught up.
const behindBucketInterval = 100 * time.Millisecond

// standBy returns when the node is elected.
func (e *Engine) standBy(ctx context.Context) (*replica.Term, error) {
	if err := e.openStandby(ctx); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	bucketNews := make(chan struct{}, 1)
	e.background.Go(func() { cancel(e.followBucket(ctx, bucketNews)) })
	e.background.Go(func() {
		if err := e.confirmBucket(ctx); err != nil {
			cancel(err)
		}
		wake(bucketNews)
	})
	for {
		if term := e.group.Elected(); term != nil {
			return term, nil
		} else if _, err := e.followLog(e.group.ReplayCommits); err != nil {
			return nil, err
		}
		holds, err := e.reviewEligibility()
		if err != nil {
			return nil, err
		}
		var again <-chan time.Time
		if !holds {
			again = time.After(behindBucketInterval)
		}
		select {
		case <-e.group.News():
		case <-bucketNews:
		case <-again:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// reviewEligibility lets the node stand for election only if its log holds all that it knows the bucket to hold, which
// it also reports.
func (e *Engine) reviewEligibility() (bool, error) {
	holds, err := e.logHolds(e.packs.Latest())
	if err != nil {
		return false, err
	}
	e.group.SetBehindBucket(!holds)
	e.group.SetEligible(holds && e.replica.bucketConfirmed.Load() && e.replica.retiring.Err() == nil)
	return holds, nil
}

func (e *Engine) openStandby(ctx context.Context) error {
	e.trees = tree.NewStore((*dataLog)(e), e.opts.nodeCacheBytes())
	if err := e.openBucket(); err != nil {
		return err
	} else if last := e.replica.bucket; last != nil {
		e.packs.Inherit(last)
	}
	if _, loaded := e.packs.Head(); !loaded || e.replica.bucketMoved.Load() || !e.group.Reaches(e.flushed().Position.Byte) {
		patient, cancel := context.WithTimeout(ctx, startPatience)
		defer cancel()
		if err := e.followHead(patient); err != nil {
			return err
		}
		e.replica.bucketMoved.Store(false)
	}
	if e.opts.Key != nil && !e.packs.HasKey() {
		return errs.New(ErrWrongKey, "%s is not encrypted, and a cluster's store keeps the kind of key that it was founded with", e.opts.BucketName)
	} else if !e.group.Reaches(e.flushed().Position.Byte) {
		return errs.New(ErrDamaged, "%s is older than the cluster's journal; if it is an old copy, give this node the --bucket "+
			"of the others, and otherwise restore the bucket's latest objects", e.opts.BucketName)
	}
	_ = e.dir.ballast.Hold() // a full host disk must not stop a start

	if err := e.openIndex(); err != nil {
		return err
	} else if at := e.index.Applied().GetPosition(); at != nil && !e.group.Reaches(at.GetByte()) {
		return fmt.Errorf("%w: it is older than the log", index.ErrCorrupt)
	}
	return nil
}

// followLog gives the index the commits that it lacks, and returns what follows them.
func (e *Engine) followLog(replay func(after int64, to journal.Replayer) error) (*tail, error) {
	e.commitMu.Lock()
	defer e.commitMu.Unlock()
	found, _, err := e.startOfTail()
	if err != nil {
		return nil, err
	} else if err := replay(found.position.Byte, found); err != nil {
		return nil, err
	}
	return found, e.absorb(found)
}

// followBucket returns only what ends the standby.
func (e *Engine) followBucket(ctx context.Context, news chan struct{}) error {
	tick := time.NewTicker(flushInterval)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
		case <-ctx.Done():
			return nil
		}
		if e.index.Applied().GetPosition().GetByte() > e.flushed().Position.Byte || e.replica.Leader().Name == "" {
			if err := e.packs.Follow(ctx, e.admitToFollow); errors.Is(err, ErrFenced) || errors.Is(err, ErrWrongKey) {
				return err
			}
			wake(news)
		}
		e.fitHost(true)
		e.replica.noteRoom(e)
		_ = e.finishCounting(ctx) // what a follower cannot count waits until it leads
		e.trees.Trim(e.opts.nodeCacheBytes() / 4)
	}
}

// releaseLog is Trim in a cluster. The index of a follower may be behind the bucket.
func (e *Engine) releaseLog(before int64) error {
	held := min(e.flushed().Position.Byte, e.index.Applied().GetPosition().GetByte())
	head, _ := e.packs.Head()
	if runs, _ := e.group.Lineage(); lineage.Compare(runs, head.Lineage, held) == lineage.Different {
		return nil // The bucket holds another history, so this log may be the only copy of its own.
	}
	return e.group.Release(min(held, max(before, held-logSlack)), before)
}
