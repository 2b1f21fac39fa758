package store

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/internal/errs"
)

// A follower's store has no catalog and no trees of its own. It gives its index the leader's commits, and
// learns from the bucket what its journal may let go of.

// logSlack is how much of the flushed journal stays in the log, so that a replica which was away for a
// moment keeps its index. A start reads all of the log.
const logSlack = 256 << 20

// behindBucketInterval is how often a follower that is behind the bucket looks whether it has caught up.
const behindBucketInterval = 100 * time.Millisecond

// Standby is what a follower asks of its node.
type Standby struct {
	// MayLead reports whether the node is still willing to lead.
	MayLead func() bool
	// HasLeader reports whether the node knows of a leader.
	HasLeader func() bool
	// OnTick is called every few seconds.
	OnTick func()
}

// StandBy follows the cluster's log, and returns when the node is elected. The store's lifetime then ends with the
// term.
func (s *Store) StandBy(ctx context.Context, node Standby) (*replica.Term, error) {
	term, err := s.awaitElection(ctx, node)
	s.member.lastBucket = s.packs
	if err != nil {
		return nil, err
	}
	s.term = term
	go func() {
		<-term.Ended()
		s.life.End(term.Err())
	}()
	return term, nil
}

// lead loads the catalog of a follower that has been elected. Its index lacks only the last few seconds.
func (s *Store) lead() error {
	found, err := s.followLog(s.group.Replay)
	if err != nil {
		return err
	}
	states, err := s.indexedStates()
	if err != nil {
		return err
	}
	s.runs, _ = s.group.Lineage() // Lead fails if the term has ended, so these end with this term.
	if err := s.term.Lead(s.journal); err != nil {
		return err
	}
	s.packs.ClaimLater(s.claimAsLeader)
	if err := s.cancelHandOver(); err != nil {
		return err
	}
	return s.loadCatalog(found, states)
}

func (s *Store) awaitElection(ctx context.Context, node Standby) (*replica.Term, error) {
	if err := s.openStandby(ctx); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	bucketNews := make(chan struct{}, 1)
	s.life.Go(func() { cancel(s.followBucket(ctx, node, bucketNews)) })
	s.life.Go(func() { s.followHotRanges(ctx) })
	lacksWaiting := make(chan struct{}, 1)
	s.life.Go(func() { s.copyWaitingData(ctx, lacksWaiting, bucketNews) })
	s.life.Go(func() {
		if err := s.awaitSameBucket(ctx, func() { lifetime.Wake(bucketNews) }); err != nil {
			cancel(err)
		}
		s.noteBucket(node)
		lifetime.Wake(bucketNews)
	})
	for {
		if term := s.group.Elected(); term != nil {
			return term, nil
		}
		if _, err := s.followLog(s.group.ReplayCommits); err != nil {
			return nil, err
		}
		if !s.noteWaiting() {
			lifetime.Wake(lacksWaiting)
		}
		suitsBucket, err := s.reviewEligibility(node)
		if err != nil {
			return nil, err
		}
		var again <-chan time.Time
		if !suitsBucket {
			again = time.After(behindBucketInterval)
		}
		select {
		case <-s.group.News():
		case <-bucketNews:
		case <-again:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// reviewEligibility lets the node stand for election only if its log holds all that it knows the bucket to hold, and
// that bucket is no old copy. It reports whether both are so.
func (s *Store) reviewEligibility(node Standby) (bool, error) {
	holds, err := s.logHolds(s.packs.Latest())
	if err != nil {
		return false, err
	}
	s.group.SetBehindBucket(!holds)
	// A leader vouches for the bucket, since a majority has confirmed that it has the same one.
	inDoubt := !node.HasLeader() && s.mayBeOldCopy()
	isClustersBucket := s.member.bucketConfirmed.Load() || s.member.bucketPresumed.Load()
	s.group.SetEligible(holds && !inDoubt && isClustersBucket && node.MayLead())
	return holds && !inDoubt, nil
}

func (s *Store) openStandby(ctx context.Context) error {
	if err := s.openBucket(); err != nil {
		return err
	}
	if last := s.member.lastBucket; last != nil {
		s.packs.Inherit(last)
	}
	_, loaded := s.packs.Head()
	if !loaded || s.member.bucketMoved.Load() || !s.group.Reaches(s.Flushed().Position.Byte) {
		if err := s.followHeadOrMirror(ctx); err != nil {
			return err
		}
		s.member.bucketMoved.Store(false)
	}
	if err := s.requireClustersKey(); err != nil {
		return err
	}
	if !s.group.Reaches(s.Flushed().Position.Byte) {
		return errs.New(errs.ErrDamaged, "%s is older than the cluster's journal; if it is an old copy, give this "+
			"node the --bucket of the others, and otherwise restore the bucket's latest objects", s.opts.BucketName)
	}
	if err := s.requireNoOldCopy(); err != nil {
		return err
	}
	_ = s.dir.ballast.Hold() // A full host disk must not stop a start.

	if err := s.openIndex(); err != nil {
		return err
	}
	if at := s.index.Applied().GetPosition(); at != nil && !s.group.Reaches(at.GetByte()) {
		return fmt.Errorf("%w: it is older than the log", index.ErrCorrupt)
	}
	return nil
}

// followLog gives the index the commits that it lacks, and returns what follows them.
func (s *Store) followLog(replay func(after int64, to journal.Replayer) error) (*replayed, error) {
	s.commitMu.Lock()
	defer s.commitMu.Unlock()
	found, _, err := s.startOfReplay()
	if err != nil {
		return nil, err
	}
	if err := replay(found.position.Byte, found); err != nil {
		return nil, err
	}
	return found, s.applyCommits(found)
}

// followBucket does a follower's periodic work, which includes reading HEAD. It fails only if the node must stop.
func (s *Store) followBucket(ctx context.Context, node Standby, news chan struct{}) error {
	tick := time.NewTicker(FlushInterval)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
		case <-ctx.Done():
			return nil
		}
		head, held := s.packs.Latest()
		mayHaveMoved := s.index.Applied().GetPosition().GetByte() > held.Position.Byte || len(held.Waiting) > 0
		if mayHaveMoved || head.Released || !node.HasLeader() {
			err := s.packs.Follow(ctx, s.admitToFollow)
			if errors.Is(err, errs.ErrFenced) || errors.Is(err, errs.ErrWrongKey) {
				return err
			}
			lifetime.Wake(news)
		}
		s.noteBucket(node)
		s.stampIfChanged()
		s.sizeCaches(true)
		node.OnTick()
		// Counting reads the bucket's nodes from the log first. What a follower cannot count waits until it leads.
		if !s.divergesBefore(s.Flushed().End.Byte) {
			_ = s.finishCounting(ctx)
		}
		s.trees.Trim(s.opts.nodeCacheBytes() / 4)
	}
}

// releaseLog trims a cluster's journal. It keeps what the index lacks, since a follower's may be behind the bucket.
func (s *Store) releaseLog(before int64, keep map[int64]bool) error {
	s.noteWaiting()
	held := min(s.Flushed().Position.Byte, s.index.Applied().GetPosition().GetByte())
	if s.divergesBefore(held) {
		return nil // The bucket holds another history, so this log may be the only copy of its own.
	}
	return s.group.Release(min(held, max(before, held-logSlack)), before, keep)
}

// divergesBefore reports whether the log and the bucket hold different histories before a place.
func (s *Store) divergesBefore(place int64) bool {
	head, _ := s.packs.Head()
	runs, end := s.group.Lineage()
	return lineage.Compare(runs, head.Lineage, min(place, end)) == lineage.Different
}
