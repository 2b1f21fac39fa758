package history

import (
	"context"
	"errors"
	"time"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/store"
)

const housekeepingInterval = 250 * time.Millisecond

// StartHousekeeping calls KeepHouse in the background, until the store closes.
func (h *History) StartHousekeeping() {
	h.Catalog.ExpectReturns()
	h.life.Go(func() {
		tick := time.NewTicker(housekeepingInterval)
		defer tick.Stop()
		for failing := false; h.life.Await(tick.C, nil); {
			err := h.KeepHouse(h.life)
			if !failing {
				h.logFailure("a periodic checkpoint, or the removal of what has expired, failed", err)
			}
			failing = err != nil
		}
	})
}

// logFailure logs an error of the background work, unless it is nil or only comes from a shutdown.
func (h *History) logFailure(message string, err error) {
	if err != nil && !store.IsEnding(err) && h.life.Err() == nil {
		h.Log.Warn(message, "error", err)
	}
}

// KeepHouse makes the periodic checkpoints that are due, removes what has expired, and purges what can no longer be
// restored. A failure in one of those does not stop the others.
func (h *History) KeepHouse(ctx context.Context) error {
	now := h.Now().UnixNano()
	periodicErr := h.checkpointDueDisks(ctx, now)
	expiryErr := errors.Join(h.Catalog.TickAbsenceClock(now), h.expire(ctx, now))
	purgeErr := h.Catalog.PurgeDeletedBefore(now-int64(catalog.RestoreWindow), "the day for restoring it is over")
	return errors.Join(periodicErr, expiryErr, purgeErr, h.Catalog.PurgeExpiredStaged(now))
}
