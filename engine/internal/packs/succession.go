package packs

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/internal/errs"
)

// In a cluster, a store first follows what its leader flushes. If its node is elected, it claims HEAD when
// it first needs to, so a failover does not wait for the bucket.

// claimTries allows for a predecessor that is still flushing.
const claimTries = 10

// pendingClaim is a claim that is to be made before the store is first changed.
type pendingClaim struct {
	claim Claim
	admit Admit
}

// Admit fails for a HEAD that a node of a cluster must not go by.
type Admit func(Head, Contents) error

// ErrNoHead is the kind of ErrNotFound for a bucket that has no HEAD.
var ErrNoHead = errs.New(errs.ErrNotFound, "the bucket has no HEAD")

// Inherit starts from what an earlier Store knew of the same bucket.
func (s *Store) Inherit(from *Store) { s.current.Store(from.current.Load()) }

// Follow is Load, but keeps what it had if admit refuses the HEAD. It does nothing after Succeed.
func (s *Store) Follow(ctx context.Context, admit Admit) error {
	if err := s.swapping.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.swapping.Release(1)
	if s.pendingClaim.Load() != nil {
		return nil
	}
	return s.follow(ctx, admit)
}

func (s *Store) follow(ctx context.Context, admit Admit) error {
	e, err := s.load(ctx)
	if err != nil {
		return err
	}
	if e.head == nil {
		return errs.New(ErrNoHead, "%s holds no store; every node needs the cluster's --bucket, and if that has "+
			"lost its HEAD, start one node with --salvage", s.opts.Name)
	}
	if err := admit(e.describe(), e.Contents); err != nil {
		return err
	}
	s.current.Store(e)
	return nil
}

// Succeed has the store claimed before it is first changed, if admit allows the HEAD then.
func (s *Store) Succeed(claim Claim, admit Admit) { s.pendingClaim.Store(&pendingClaim{claim, admit}) }

// requireOwned makes the pending claim, unless this server already owns the store. The caller holds swapping.
func (s *Store) requireOwned(ctx context.Context) error {
	h := s.pendingClaim.Load()
	if s.owned.Load() {
		return nil
	}
	if h == nil {
		return errs.New(errs.ErrReadOnly, "this server is read-only")
	}
	for range claimTries {
		err := s.follow(ctx, h.admit)
		if errors.Is(err, errs.ErrFenced) {
			s.setFence(err)
		}
		if err != nil {
			return err
		}
		if err := s.Claim(ctx, h.claim); !errors.Is(err, errs.ErrFenced) {
			return err
		}
	}
	return errs.New(errs.ErrBucket, "%s: its HEAD keeps changing", s.opts.Name)
}
