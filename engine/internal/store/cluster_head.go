package store

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file decides whether a node of a cluster may follow its bucket, and whether it may claim it.
//
// A cluster's HEAD is owned by its id, and after the first election by that and a term. A leader takes it from any
// earlier leader whose commit its own log holds, and from nobody else. A take-over fences them all.

func (s *Store) termClaim(term *replica.Term) packs.Claim {
	runs, _ := s.group.Lineage()
	token := fmt.Sprintf("%s/%d", s.group.Cluster().GetId(), term.Number())
	return packs.Claim{Journal: s.dir.id.Journal, Owner: token, Lineage: runs}
}

// termIn returns the term that claimed a HEAD, or zero if no cluster's leader did.
func termIn(head packs.Head) uint64 {
	_, number, _ := strings.Cut(head.Owner, "/")
	term, _ := strconv.ParseUint(number, 10, 64)
	return term
}

// isOfCluster reports whether a HEAD belongs to the given cluster. It is false for a nil cluster.
func isOfCluster(c *replica.Cluster, head packs.Head) bool {
	id, _, _ := strings.Cut(head.Owner, "/")
	return c != nil && id == c.GetId() && uint32(head.Journal) == c.GetJournal()
}

func (s *Store) errNotTheClusters() error {
	return errs.New(errs.ErrFenced, "%s holds another store than this cluster's; check --bucket and --data",
		s.opts.BucketName)
}

func (s *Store) errTakenFromCluster(head packs.Head) error {
	return errs.New(errs.ErrFenced, "a server on %q has taken over %s from this cluster; to copy out what the cluster "+
		"had not flushed, start a replica with --alone --read-only. To join that server's cluster, use an empty data "+
		"directory", head.Host, s.opts.BucketName)
}

// admitToFollow refuses a HEAD that is not the cluster's.
func (s *Store) admitToFollow(head packs.Head, _ packs.Contents) error {
	switch {
	case head.Journal != s.dir.id.Journal:
		return s.errNotTheClusters()
	case !isOfCluster(s.cluster, head):
		return s.errTakenFromCluster(head)
	}
	return nil
}

// admitToClaim refuses a HEAD that is not the cluster's, or whose bucket holds anything that this node's log lacks.
func (s *Store) admitToClaim(head packs.Head, held packs.Contents) error {
	if err := s.admitToFollow(head, held); err != nil {
		return err
	}
	holds, err := s.logHolds(head, held)
	if err == nil && !holds {
		return errs.New(errs.ErrFenced, "%s has been claimed by a leader whose writes this node lacks",
			s.opts.BucketName)
	}
	return err
}

// logHolds reports whether the log has the bucket's commit, and the opening of the term that last claimed it. That
// term may have acknowledged writes which the bucket does not have yet.
func (s *Store) logHolds(head packs.Head, held packs.Contents) (bool, error) {
	runs, end := s.group.Lineage()
	place := held.End.Byte
	if termIn(head) > 0 && len(head.Lineage) > 0 {
		place = max(place, head.Lineage.Last().GetStart()+1)
	}
	if by := held.CleanedBy; by.Binds(runs.Last().GetEpoch()) {
		if end < by.End.Byte || runs.Last().GetEpoch() < by.End.Epoch.Number() {
			return false, nil
		}
	}
	if end < place || uint64(runs.Last().GetEpoch()) < termIn(head) ||
		lineage.Compare(runs, head.Lineage, place) == lineage.Different {
		return false, nil
	}
	// A HEAD of release 1 has no lineage, so the term of its commit must do.
	if writer := runs.Before(held.End.Byte).Last(); writer != nil && held.End.Byte > s.group.Cluster().GetGenesis() &&
		writer.GetEpoch() != uint32(held.End.Epoch) {
		return false, nil
	}
	_, otherRecord, err := compareNonce(s.group.Files(), held)
	return !otherRecord, err
}

// giveUpLead ends the term of a leader that has found HEAD claimed by somebody else.
func (s *Store) giveUpLead(reason error) {
	if deposed := s.Confirm(); deposed != nil { // It was a mere failover, and clients go on elsewhere.
		s.life.End(deposed)
		return
	}
	s.opts.Log.Warn("this node gives up the lead", "reason", reason)
	s.member.bucketMoved.Store(true)
	s.journal.Stop(reason)
	s.life.End(reason)
}

// followHead loads the cluster's HEAD. Under Options.Salvage, it first writes one that has been lost.
func (s *Store) followHead(ctx context.Context) error {
	err := s.packs.Follow(ctx, s.admitToFollow)
	if !errors.Is(err, packs.ErrNoHead) || !s.opts.Salvage {
		return err
	}
	spare := s.newPacks(s.opts.Bucket, s.opts.BucketName)
	if err := spare.LoadSpare(ctx, func(packs.Head, packs.Contents) bool { return true }); err != nil {
		return err
	}
	head, found := spare.Head()
	if !found {
		return err
	}
	if err := s.admitToFollow(head, spare.Contents()); err != nil {
		return err
	}
	// ErrFenced means that another node has restored HEAD first.
	if err := spare.RestoreHead(ctx); err != nil && !errors.Is(err, errs.ErrFenced) {
		return err
	}
	s.opts.Log.Warn("the bucket had lost its HEAD, which has been written again from the spare one in a manifest")
	return s.packs.Follow(ctx, s.admitToFollow)
}

// confirmBucket returns once this node is known to have the same bucket as the rest of its cluster.
func (s *Store) confirmBucket(ctx context.Context) error {
	if s.member.bucketConfirmed.Load() {
		return nil
	}
	key := bucketspec.NewProbeKey()
	defer func() {
		tidy, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
		defer cancel()
		_ = s.opts.Bucket.Delete(tidy, key) // A cleaning removes one that is left.
	}()
	err := s.group.RequireSameBucket(ctx, func(ctx context.Context) (string, error) {
		ctx, cancel := context.WithTimeout(ctx, StartTimeout)
		defer cancel()
		if _, err := s.opts.Bucket.Put(ctx, key, backends.Text(key), backends.Condition{}); err != nil {
			return "", errs.New(errs.ErrBucket, "%s: %w", s.opts.BucketName, err)
		}
		return key, nil
	})
	s.member.bucketConfirmed.Store(err == nil)
	return err
}
