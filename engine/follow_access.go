package engine

import (
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// A read-only server shows the disks as they were when it started, but it must not go on granting access that the
// store's owner has withdrawn since. So it keeps reading the bucket's catalog, and drops each token and image that is
// no longer there. It never gains any.

// followInterval is how often a read-only server reads the bucket's HEAD.
const followInterval = 2 * time.Second

// followWithdrawals runs in the background of a read-only server.
func (e *Engine) followWithdrawals() {
	if e.store.InFolder() { // The data directory's lock keeps any other server from changing this store.
		return
	}
	// This is a second view of the bucket, since e.packs must keep describing the state that is being served.
	latest := e.store.NewBucketView()
	// The data directory may be ahead of this flush, so only a later one says that anything has been withdrawn.
	startedFrom := e.store.Flushed().Mark
	tick := time.NewTicker(followInterval)
	defer tick.Stop()
	for failing := false; ; {
		err := e.followOnce(latest, startedFrom)
		switch {
		case e.life.Err() != nil:
			return
		case errors.Is(err, ErrWrongKey) || errors.Is(err, ErrNewerFormat):
			e.opts.Log.Error("this server can no longer learn of revocations, so it refuses every token until it is "+
				"restarted", "error", err)
			e.dropAccessMissingFrom(packs.Contents{})
			return
		case err != nil && !failing:
			e.opts.Log.Warn("cannot read the bucket, so revocations will arrive late", "error", err)
		case err == nil && failing:
			e.opts.Log.Info("revocations are arriving from the bucket again")
		}
		failing = err != nil
		if !e.life.Await(tick.C, nil) {
			return
		}
	}
}

func (e *Engine) followOnce(latest *packs.Store, startedFrom packs.Mark) error {
	ctx, cancel := context.WithTimeout(e.life, store.FlushTimeout)
	defer cancel()
	moved, err := latest.MovedOn(ctx)
	if err != nil || !moved {
		return err
	}
	if err := latest.Load(ctx); err != nil {
		return err
	}
	if _, found := latest.Head(); !found {
		return errs.New(ErrBucket, "%s has no HEAD", e.opts.BucketName)
	}
	if contents := latest.Contents(); contents.Mark != startedFrom {
		e.dropAccessMissingFrom(contents)
	}
	return nil
}

// dropAccessMissingFrom ends the tokens and the images that a flush does not hold, and the sessions of those tokens.
func (e *Engine) dropAccessMissingFrom(flush packs.Contents) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for id, token := range e.catalog.tokens {
		if !e.catalog.holdsToken(flush, token.info.Load()) {
			e.catalog.remove(token)
			e.opts.Log.Info("the store's owner has ended a token", "token", id)
		}
	}
	for id, image := range e.catalog.images {
		if !entryIn(flush, id).GetImage() {
			info := image.copyInfo()
			info.Image = false
			image.info.Store(info)
			delete(e.catalog.images, id)
		}
	}
}

// holdsToken reports whether a flush has a token with the same secret, and has not deleted what the token covers here.
func (c *catalog) holdsToken(flush packs.Contents, token *record.Entry) bool {
	if !proto.Equal(entryIn(flush, token.GetId()).GetToken(), token.GetToken()) {
		return false
	}
	for d := c.byID[c.targetOf(token)]; d != nil; d = c.byID[d.info.Load().GetDisk()] {
		if now := entryIn(flush, d.id()); now == nil || token.GetId() <= now.GetTokensEndedThrough() {
			return false
		}
	}
	return true
}

// entryIn returns nil if the flush has no such entry.
func entryIn(flush packs.Contents, id uint64) *record.Entry {
	state := &record.State{}
	if record.Decode([]byte(flush.States[id]), state) != nil {
		return nil
	}
	return state.GetEntry()
}
