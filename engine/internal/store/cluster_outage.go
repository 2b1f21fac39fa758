package store

import (
	"context"
	"errors"
	"time"

	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is how a node of a cluster starts and leads while its bucket is down. It goes by its mirror of HEAD, and
// presumes that a bucket of the same name as last time is still the cluster's. It makes sure before it writes there.

// confirmBackoff is how long a node waits before it tries again to confirm a bucket that is down.
const confirmBackoff = 2 * time.Second

// hasLastBucket reports whether the cluster once confirmed a bucket of this name to be its own.
func (s *Store) hasLastBucket() bool { return s.dir.owner.state().GetFlushedTo() == s.bucketID() }

// followHeadOrMirror loads the cluster's HEAD. A node that has just started may make do with its mirror.
func (s *Store) followHeadOrMirror(ctx context.Context) error {
	_, loaded := s.packs.Head()
	mayUseMirror, timeout := !loaded && s.hasLastBucket() && s.packs.HasMirror() && !s.opts.Salvage, StartTimeout
	if mayUseMirror {
		timeout = outageTimeout
	}
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	outage := s.followHead(limited)
	if !isOutage(outage) || !mayUseMirror {
		return outage
	}
	if err := s.packs.LoadMirror(s.admitNodesMirror); err != nil {
		s.opts.Log.Warn("this node's copy of HEAD is of no use, so it waits for the bucket", "error", err)
		limited, cancel := context.WithTimeout(ctx, StartTimeout) // The bucket may only be slow.
		defer cancel()
		return s.followHead(limited)
	}
	s.opts.Log.Warn("the bucket is down, so this node starts with what is on its host", "error", outage)
	s.member.bucketPresumed.Store(true)
	return nil
}

func (s *Store) admitNodesMirror(head packs.Head, held packs.Contents) error {
	if !s.group.Reaches(held.Position.Byte) {
		return errors.New("it is older than the log")
	}
	if err := s.admitMirror(head, held); err != nil {
		return err
	}
	return s.admitToFollow(head, held)
}

// awaitSameBucket is confirmBucket for a follower. If that takes long, it calls presumed once the node may lead anyway.
func (s *Store) awaitSameBucket(ctx context.Context, presumed func()) error {
	if !s.hasLastBucket() {
		return s.confirmBucket(ctx)
	}
	presume := func() {
		s.member.bucketPresumed.Store(true)
		presumed()
	}
	defer time.AfterFunc(outageTimeout, presume).Stop()
	for {
		err := s.confirmBucket(ctx)
		if !isOutage(err) {
			return err
		}
		presume()
		select {
		case <-time.After(confirmBackoff):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// claimAsLeader claims the bucket for the term, and undoes any release that an earlier leader had begun.
func (s *Store) claimAsLeader(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, StartTimeout)
	defer cancel()
	err := s.confirmBucket(limited)
	switch {
	case errors.Is(err, errs.ErrInvalid): // The node gives up the lead, and then stops with the same error.
		s.member.bucketPresumed.Store(false)
		return errs.New(errs.ErrFenced, "%s", err.Error())
	case err != nil && !errors.Is(err, errs.ErrBucket):
		return errs.New(errs.ErrBucket, "most nodes have not confirmed that they reach %s: %w", s.opts.BucketName, err)
	case err != nil:
		return err
	}
	if err := s.packs.Succeed(ctx, s.termClaim(s.term), s.admitToClaim); err != nil {
		return err
	}
	if s.group.Settings().GetHandingOver() {
		if err := s.term.SetHandingOver(s.life, false); err != nil {
			return err
		}
	}
	s.allowWrites()
	return nil
}

// cancelHandOver is for a leader whose predecessor had begun to release the store. The store may have a new owner by
// now, so this leader takes no write until it has claimed the bucket. HEAD counts as well as the cluster's setting,
// since nodes that were restored from snapshots may have forgotten the setting.
func (s *Store) cancelHandOver() error {
	head, _ := s.packs.Head()
	if !head.Released && !s.group.Settings().GetHandingOver() {
		return nil
	}
	err := withTimeout(outageTimeout, s.packs.Verify)
	if !isOutage(err) {
		return err
	}
	s.refuseWritesUntilClaimed(err)
	return nil
}
