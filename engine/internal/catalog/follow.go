package catalog

import (
	"context"
	"errors"
	"slices"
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

// FollowInterval is how often a read-only server reads the bucket's HEAD.
const FollowInterval = 2 * time.Second

// FollowWithdrawals runs in the background of a read-only server, until the store closes.
func (c *Catalog) FollowWithdrawals() {
	if c.Store.InFolder() { // The data directory's lock keeps any other server from changing this store.
		return
	}
	// This is a second view of the bucket, since the store's own must keep describing the state that is being served.
	latest := c.Store.NewBucketView()
	// The data directory may be ahead of this flush, so only a later flush says that anything has been withdrawn.
	startedFrom := c.Store.Flushed().Mark
	life, tick := c.Store.Lifetime(), time.NewTicker(FollowInterval)
	defer tick.Stop()
	for failing := false; ; {
		err := c.followOnce(latest, startedFrom)
		switch {
		case life.Err() != nil:
			return
		case errors.Is(err, errs.ErrWrongKey) || errors.Is(err, errs.ErrNewerFormat):
			c.Log.Error("this server can no longer learn of revocations, "+
				"so it refuses every token until it is restarted", "error", err)
			c.dropAccessMissingFrom(packs.Contents{})
			return
		case err != nil && !failing:
			c.Log.Warn("cannot read the bucket, so revocations will arrive late", "error", err)
		case err == nil && failing:
			c.Log.Info("revocations are arriving from the bucket again")
		}
		failing = err != nil
		if !life.Await(tick.C, nil) {
			return
		}
	}
}

func (c *Catalog) followOnce(latest *packs.Store, startedFrom packs.Mark) error {
	ctx, cancel := context.WithTimeout(c.Store.Lifetime(), store.FlushTimeout)
	defer cancel()
	moved, err := latest.MovedOn(ctx)
	if err != nil || !moved {
		return err
	}
	if err := latest.Load(ctx); err != nil {
		return err
	}
	if _, found := latest.Head(); !found {
		return errs.New(errs.ErrBucket, "%s has no HEAD", c.Store.Status().Bucket)
	}
	if contents := latest.Contents(); contents.Mark != startedFrom {
		c.dropAccessMissingFrom(contents)
	}
	return nil
}

// dropAccessMissingFrom ends the tokens and the images that a flush does not hold, and the sessions of those tokens.
func (c *Catalog) dropAccessMissingFrom(flush packs.Contents) {
	c.Lock()
	defer c.Unlock()
	for _, token := range slices.Collect(c.Registry.Tokens()) {
		if !c.holdsToken(flush, token) {
			c.removeID(token.GetId())
			c.Log.Info("the store's owner has ended a token", "token", token.GetName())
		}
	}
	for id, image := range c.images {
		if !entryIn(flush, id).GetImage() {
			info := image.CopyInfo()
			info.Image = false
			image.SetInfo(info)
			delete(c.images, id)
		}
	}
}

// holdsToken reports whether a flush has a token with the same secret, and has not deleted what the token covers here.
func (c *Catalog) holdsToken(flush packs.Contents, token *record.Entry) bool {
	if !proto.Equal(entryIn(flush, token.GetId()).GetToken(), token.GetToken()) {
		return false
	}
	for e := c.entries[c.targetOf(token)]; e != nil; e = c.DiskOf(e) {
		if flushed := entryIn(flush, e.ID()); flushed == nil || token.GetId() <= flushed.GetTokensEndedThrough() {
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
