package store

import (
	"context"
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is how a single server becomes the owner of a bucket, and how any owner learns that it no longer is.

// claimTries bounds the attempts at a claim. One fails whenever the old owner flushes while it is being taken over.
const claimTries = 10

// claim swaps HEAD to a new token, once the journal is open. That fences any other server, and any request that an
// earlier run still has on its way. Such a request may get in first.
func (s *Store) claim(ctx context.Context) error {
	for try := 1; ; try++ {
		lost := s.claimOnce(ctx)
		if !errors.Is(lost, errs.ErrFenced) || try == claimTries {
			return lost
		}
		if err := s.packs.Load(ctx); err != nil {
			return err
		}
		if !s.isLateRequest() {
			return lost
		}
	}
}

// claimFolder is claim for the folder in the data directory. A copy of the directory has a folder of its own, and
// shares only tenants' buckets with its original.
func (s *Store) claimFolder() error {
	known, isCopy := s.dir.owner.state(), s.dir.owner.isCopy()
	if buckets := s.tenantBuckets(); isCopy && len(buckets) > 0 && !known.GetReleased() && !s.opts.TakeOver {
		return s.errIsCopy(fmt.Sprintf("the bucket of tenant %q", buckets[0].tenantName()))
	}
	if isCopy || known.GetBucket() != bucketDir || !s.packs.MayKeep() {
		return withStartTimeout(s.claim)
	}
	if err := s.finishKeyChange(); err != nil {
		return err
	}
	s.packs.Keep(s.newClaim("")) // The directory's lock keeps others out, and this works on a full host disk.
	return s.dir.owner.update(func(next *record.Owner) { next.Released = false })
}

// isLateRequest reports whether a HEAD that got in first is from an earlier run of this data directory. A flush that
// the journal or the index lacks comes from a running copy.
func (s *Store) isLateRequest() bool {
	head, _ := s.packs.Head()
	if !isOfCluster(s.dir.cluster, head) && !s.dir.owner.knows(head.Owner) {
		return false
	}
	relation, err := s.relationToBucket()
	return err == nil && relation == holdsBucket && s.journalMeetsBucket() &&
		s.packs.Contents().End.Byte <= s.index.Applied().GetEnd().GetByte()
}

// claimOnce fails with ErrFenced if HEAD has changed since it was loaded.
func (s *Store) claimOnce(ctx context.Context) error {
	head, _ := s.packs.Head()
	isCopy := s.dir.owner.isCopy()
	token, err := s.dir.owner.draw(head.Owner)
	if err != nil {
		return err
	}
	claim := s.newClaim(token)
	if isCopy { // The original must not take this claim for its own.
		claim.Directory = lineage.NewID()
	}
	if err := s.packs.Claim(ctx, claim); err != nil {
		return err
	}
	head, _ = s.packs.Head()
	if s.packs.SpareHeadHasOldKey() { // The operator may throw the old key away once this start has succeeded.
		if err := s.packs.RenewSpareHead(ctx); err != nil {
			return err
		}
	}
	if err := s.finishKeyChange(); err != nil {
		return err
	}
	return s.dir.owner.update(func(next *record.Owner) {
		next.Tokens, next.Directory, next.Generation = []string{token}, claim.Directory, head.Generation
		next.Bucket, next.Encrypted, next.Released = s.bucketID(), s.packs.HasKey(), false
		next.Location = s.dir.owner.location()
	})
}

func (s *Store) newClaim(token string) packs.Claim {
	known := s.dir.owner.state()
	return packs.Claim{
		Journal: s.dir.id.Journal, Owner: token, Directory: known.GetDirectory(), Generation: known.GetGeneration(),
		Lineage: known.GetLineage(),
	}
}

// fence is called once the bucket has shown that this Store no longer owns it.
func (s *Store) fence(reason error) {
	if s.member != nil {
		s.giveUpLead(reason)
		return
	}
	if s.handOver.released.Load() {
		s.opts.Log.Info("the store has been handed over with every write, and this server can be stopped")
	} else {
		s.opts.Log.Error("writes have stopped; what had not been flushed stays in this data directory", "error", reason)
	}
	s.journal.Stop(reason)
	if err := s.packs.ForgetMirror(); err != nil {
		s.opts.Log.Warn("the data directory could still start while the bucket is down", "error", err)
	}
	if errors.Is(reason, packs.ErrSuperseded) {
		if err := s.dir.owner.disown(); err != nil {
			s.opts.Log.Warn("the data directory does not record that it was taken over", "error", err)
		}
	}
}
