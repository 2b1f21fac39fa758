package engine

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
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is what a cluster and its bucket are to each other.
//
// A cluster's HEAD is owned by its id, and after the first election by that and a term. A leader takes it from any
// earlier leader whose commit its own log holds, and from nobody else. A take-over fences them all.

func (e *Engine) termClaim(term *replica.Term) packs.Claim {
	runs, _ := e.group.Lineage()
	token := fmt.Sprintf("%s/%d", e.group.Cluster().GetId(), term.Number())
	return packs.Claim{Journal: e.dir.id.Journal, Owner: token, Lineage: runs}
}

// termIn returns the term that claimed a HEAD, or zero if no cluster's leader did.
func termIn(head packs.Head) uint64 {
	_, number, _ := strings.Cut(head.Owner, "/")
	term, _ := strconv.ParseUint(number, 10, 64)
	return term
}

// isOfCluster reports whether a HEAD is the given cluster's. That may be nil.
func isOfCluster(c *replica.Cluster, head packs.Head) bool {
	id, _, _ := strings.Cut(head.Owner, "/")
	return c != nil && id == c.GetId() && uint32(head.Journal) == c.GetJournal()
}

func (e *Engine) errNotTheClusters() error {
	return errs.New(ErrFenced, "%s holds another store than this cluster's; check --bucket and --data", e.opts.BucketName)
}

func (e *Engine) errTakenFromCluster(head packs.Head) error {
	return errs.New(ErrFenced, "a server on %q has taken over %s from this cluster; to copy out what the cluster had "+
		"not flushed, start a replica with --alone --read-only", head.Host, e.opts.BucketName)
}

// admitToFollow refuses a HEAD that is not the cluster's.
func (e *Engine) admitToFollow(head packs.Head, _ packs.Contents) error {
	switch {
	case head.Journal != e.dir.id.Journal:
		return e.errNotTheClusters()
	case !isOfCluster(e.group.Cluster(), head):
		return e.errTakenFromCluster(head)
	}
	return nil
}

// admitToClaim also refuses a HEAD that leads to anything which the log lacks.
func (e *Engine) admitToClaim(head packs.Head, held packs.Contents) error {
	if err := e.admitToFollow(head, held); err != nil {
		return err
	}
	holds, err := e.logHolds(head, held)
	if err == nil && !holds {
		return errs.New(ErrFenced, "%s has been claimed by a leader whose writes this node lacks", e.opts.BucketName)
	}
	return err
}

// logHolds reports whether the log has the bucket's commit, and the opening of the term that last claimed it. That
// term may have acknowledged writes which the bucket does not have yet.
func (e *Engine) logHolds(head packs.Head, held packs.Contents) (bool, error) {
	runs, end := e.group.Lineage()
	place := held.End.Byte
	if termIn(head) > 0 && len(head.Lineage) > 0 {
		place = max(place, head.Lineage.Last().GetStart()+1)
	}
	if end < place || uint64(runs.Last().GetEpoch()) < termIn(head) ||
		lineage.Compare(runs, head.Lineage, place) == lineage.Different {
		return false, nil
	}
	// A HEAD of release 1 has no lineage, so the term of its commit must do.
	if writer := runs.Before(held.End.Byte).Last(); writer != nil && held.End.Byte > e.group.Cluster().GetGenesis() &&
		writer.GetEpoch() != uint32(held.End.Epoch) {
		return false, nil
	}
	_, otherRecord, err := compareNonce(e.group.Files(), held)
	return !otherRecord, err
}

// giveUpLead is fence in a cluster.
func (e *Engine) giveUpLead(reason error) {
	if deposed := e.confirm(); deposed != nil { // It was a mere failover, and clients go on elsewhere.
		e.beginClose(deposed)
		return
	}
	e.opts.Log.Warn("this node gives up the lead", "reason", reason)
	e.replica.bucketMoved.Store(true)
	e.journal.Stop(reason)
	e.beginClose(reason)
}

// followHead loads the cluster's HEAD. Under Options.Salvage, it first writes one that has been lost.
func (e *Engine) followHead(ctx context.Context) error {
	err := e.packs.Follow(ctx, e.admitToFollow)
	if !errors.Is(err, packs.ErrNoHead) || !e.opts.Salvage {
		return err
	}
	spare := e.newStore(e.opts.Bucket, e.opts.BucketName, nil)
	if err := spare.LoadSpare(ctx, func(packs.Head, packs.Contents) bool { return true }); err != nil {
		return err
	}
	head, found := spare.Head()
	if !found {
		return err
	}
	if err := e.admitToFollow(head, spare.Contents()); err != nil {
		return err
	}
	if err := spare.RestoreHead(ctx); err != nil && !errors.Is(err, ErrFenced) { // Another node may have been quicker.
		return err
	}
	e.opts.Log.Warn("the bucket had lost its HEAD, which has been written again from the spare one in a manifest")
	return e.packs.Follow(ctx, e.admitToFollow)
}

// confirmBucket returns once this node is known to have the same bucket as the rest of its cluster.
func (e *Engine) confirmBucket(ctx context.Context) error {
	if e.replica.bucketConfirmed.Load() {
		return nil
	}
	key := backends.NewProbeKey()
	defer func() {
		tidy, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
		defer cancel()
		_ = e.opts.Bucket.Delete(tidy, key) // A cleaning removes one that is left.
	}()
	err := e.group.RequireSameBucket(ctx, func(ctx context.Context) (string, error) {
		if _, err := e.opts.Bucket.Put(ctx, key, backends.Text(e.replica.cluster.Node), backends.Condition{}); err != nil {
			return "", errs.New(ErrBucket, "%s: %w", e.opts.BucketName, err)
		}
		return key, nil
	})
	e.replica.bucketConfirmed.Store(err == nil)
	return err
}

// HasObject is part of replica.Host.
func (h *replicaHost) HasObject(ctx context.Context, key string) (bool, error) {
	_, err := h.opts.Bucket.Get(ctx, key, 0, nil)
	if errors.Is(err, backends.ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}
