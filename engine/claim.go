package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file is how a single server becomes the owner of a bucket, and how any owner learns that it no longer is.

// claimTries allows for an owner that flushes while it is being taken over.
const claimTries = 10

// claim swaps HEAD to a new token, once the journal is open. That fences any other server, and any request that an
// earlier run still has on its way. Such a request may get in first.
func (e *Engine) claim(ctx context.Context) error {
	for try := 1; ; try++ {
		lost := e.claimOnce(ctx)
		if !errors.Is(lost, ErrFenced) || try == claimTries {
			return lost
		}
		if err := e.packs.Load(ctx); err != nil {
			return err
		}
		if !e.isLateRequest() {
			return lost
		}
	}
}

// claimFolder is claim for the folder in the data directory. A copy of the directory has a folder of its own, and shares
// only tenants' buckets with its original.
func (e *Engine) claimFolder() error {
	known, isCopy := e.dir.owner.state(), e.dir.owner.isCopy()
	if homes := e.allHomes(); isCopy && len(homes) > 0 && !known.GetReleased() && !e.opts.TakeOver {
		return e.errIsCopy(fmt.Sprintf("the bucket of tenant %q", homes[0].name()))
	}
	if isCopy || known.GetBucket() != bucketDir || !e.packs.MayKeep() {
		return patiently(e.claim)
	}
	e.packs.Keep(e.newClaim("")) // The directory's lock keeps others out, and this works on a full host disk.
	return e.dir.owner.update(func(next *record.Owner) { next.Released = false })
}

// isLateRequest reports whether a HEAD that got in first is from an earlier run of this data directory. A flush that
// the journal or the index lacks comes from a running copy.
func (e *Engine) isLateRequest() bool {
	head, _ := e.packs.Head()
	if !isOfCluster(e.dir.cluster, head) && !e.dir.owner.knows(head.Owner) {
		return false
	}
	standing, err := e.standing()
	return err == nil && standing == holdsBucket && e.journalMeetsBucket() &&
		e.packs.Contents().End.Byte <= e.index.Applied().GetEnd().GetByte()
}

// claimOnce fails with ErrFenced if HEAD has changed since it was loaded.
func (e *Engine) claimOnce(ctx context.Context) error {
	head, _ := e.packs.Head()
	isCopy := e.dir.owner.isCopy()
	token, err := e.dir.owner.draw(head.Owner)
	if err != nil {
		return err
	}
	claim := e.newClaim(token)
	if isCopy { // The original must not take this claim for its own.
		claim.Directory = lineage.NewID()
	}
	if err := e.packs.Claim(ctx, claim); err != nil {
		return err
	}
	head, _ = e.packs.Head()
	if e.packs.SpareHeadHasOldKey() { // The operator may throw the old key away once this start has succeeded.
		if err := e.packs.RenewSpareHead(ctx); err != nil {
			return err
		}
	}
	return e.dir.owner.update(func(next *record.Owner) {
		next.Tokens, next.Directory, next.Generation = []string{token}, claim.Directory, head.Generation
		next.Bucket, next.Encrypted, next.Released = e.bucketID(), e.packs.HasKey(), false
		next.Location = e.dir.owner.location()
	})
}

func (e *Engine) newClaim(token string) packs.Claim {
	known := e.dir.owner.state()
	return packs.Claim{
		Journal: e.dir.id.Journal, Owner: token, Directory: known.GetDirectory(), Generation: known.GetGeneration(),
		Lineage: known.GetLineage(),
	}
}

// fence is called once the bucket has shown that this engine no longer owns it.
func (e *Engine) fence(reason error) {
	if e.replica != nil {
		e.giveUpLead(reason)
		return
	}
	if e.handOver.released.Load() {
		e.opts.Log.Info("the store has been handed over with every write, and this server can be stopped")
	} else {
		e.opts.Log.Error("writes have stopped; what had not been flushed stays in this data directory", "error", reason)
	}
	e.journal.Stop(reason)
	if errors.Is(reason, packs.ErrSuperseded) {
		if err := e.dir.owner.disown(); err != nil {
			e.opts.Log.Warn("the data directory does not record that it was taken over", "error", err)
		}
	}
}
