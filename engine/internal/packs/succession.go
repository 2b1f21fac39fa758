package packs

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/internal/errs"
)

// In a cluster, a store first follows what its leader flushes. If its node is elected, it claims HEAD when
// it first needs to, so a failover does not wait for the bucket. So does a single server that starts while its
// bucket is down.

// claimTries allows for a predecessor that is still flushing.
const claimTries = 10

// Admit fails for a HEAD that a node of a cluster must not go by.
type Admit func(Head, Contents) error

// ErrNoHead is the kind of ErrNotFound for a bucket that has no HEAD.
var ErrNoHead = errs.New(errs.ErrNotFound, "the bucket has no HEAD")

// Inherit starts from what an earlier Store knew of the same bucket.
func (s *Store) Inherit(from *Store) { s.current.Store(from.current.Load()) }

// Follow is Load, but keeps what it had if admit refuses the HEAD. It does nothing after ClaimLater.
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
		return errors.Join(err, s.ForgetMirror())
	}
	s.adopt(e)
	return nil
}

// ClaimLater has a function called before the store is first changed, and again until it succeeds. No swap runs
// meanwhile. The function must Claim the store, or Succeed. If it fails with ErrFenced, the store is fenced.
func (s *Store) ClaimLater(claim func(context.Context) error) { s.pendingClaim.Store(&claim) }

// HasClaimed reports whether this server has become the owner.
func (s *Store) HasClaimed() bool { return s.owned.Load() }

// requireOwned makes any pending claim. The caller holds swapping.
func (s *Store) requireOwned(ctx context.Context) error {
	claim := s.pendingClaim.Load()
	switch {
	case claim == nil && !s.owned.Load():
		return errs.New(errs.ErrReadOnly, "this server is read-only")
	case claim == nil || s.claimMade:
		return nil
	}
	err := (*claim)(ctx)
	if errors.Is(err, errs.ErrFenced) && s.fenced() == nil {
		s.setFence(err)
	}
	s.claimMade = err == nil
	return err
}

// Succeed claims the store from an earlier leader, if admit allows its HEAD. It is for ClaimLater's function.
func (s *Store) Succeed(ctx context.Context, claim Claim, admit Admit) error {
	for range claimTries {
		if err := s.follow(ctx, admit); err != nil {
			return err
		}
		if err := s.Claim(ctx, claim); !errors.Is(err, errs.ErrFenced) {
			return err
		}
	}
	return errs.New(errs.ErrBucket, "%s: its HEAD keeps changing", s.opts.Name)
}
