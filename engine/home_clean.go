package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
)

// homeCleaningTime is how long one tenant's bucket may keep the cleaner from the rest. What was done by
// then stays done.
const homeCleaningTime = time.Minute

// cleanHomes cleans tenants' own buckets, and erases those of removed tenants. A routine cleaning leaves
// alone those that have not been written since the start. It needs the cleaner's turn.
func (e *Engine) cleanHomes(ctx context.Context, effort packs.Effort, grace time.Duration, c *Collected) (failures error) {
	for _, h := range e.allHomes() {
		flushing, cleaning := h.setbacks()
		leaving := h.settings().GetLeaving()
		if known := h.connection.Load(); flushing.cause != nil && !leaving ||
			effort != packs.Thorough && (!cleaning.due() || !leaving && (known == nil || !known.claimed)) {
			continue
		}
		limited, cancel := ctx, func() {}
		if effort != packs.Thorough {
			limited, cancel = context.WithTimeout(ctx, homeCleaningTime)
		}
		var err error
		if leaving {
			err = h.leave(limited)
		} else {
			err = h.clean(limited, effort, grace, c)
		}
		if cancel(); err != nil {
			err = fmt.Errorf("the bucket of tenant %q: %w", h.name(), err)
		}
		h.mu.Lock()
		h.cleaning = h.cleaning.after(err)
		h.mu.Unlock()
		if effort == packs.Thorough { // otherwise the tenant's status has it
			failures = errors.Join(failures, err)
		}
	}
	return failures
}

func (h *home) clean(ctx context.Context, effort packs.Effort, grace time.Duration, total *Collected) error {
	c, err := h.connect(ctx, true)
	if err != nil {
		return err
	} else if err := c.FindLeftovers(ctx, effort == packs.Thorough); err != nil {
		return err
	}
	if effort == packs.Thorough || c.WorthCleaning(h.e.index.Usage(h.id)) {
		written, err := h.repack(ctx, c, effort)
		if total.Rewritten += written; err != nil {
			return err
		}
	}
	deleted, err := c.DeleteGarbage(ctx, grace)
	total.Deleted, total.Waiting = total.Deleted+deleted, total.Waiting+c.GarbageBytes()
	return err
}

// repack goes by a commit that both the server's bucket and the tenant's have reached.
func (h *home) repack(ctx context.Context, c *connection, effort packs.Effort) (int64, error) {
	e, id := h.e, h.id.Home()
	if c.Contents().Position != e.flushed().Homes[id].Flushed { // a take-over may have dropped what it holds
		h.outdated.Store(true)
	}
	commit, err := e.flush(ctx)
	if err != nil {
		return 0, err
	}
	var written int64
	if known := e.flushed().Homes[id]; !known.Behind && !h.outdated.Load() {
		written, err = c.Clean(ctx, commit, effort, func() error { return nil })
	}
	return written, errors.Join(err, commit.Close())
}

// leave erases a removed tenant's bucket once nothing needs it, not even a take-over, and then forgets
// the tenant. A bucket that is no longer ours to erase is left as it is.
func (h *home) leave(ctx context.Context) error {
	e := h.e
	if !decodeState(e.flushed().States[h.id.Tenant()]).GetEntry().GetSettings().GetLeaving() || e.index.Uncounted() != (journal.Addr{}) {
		return nil
	}
	if e.index.Usage(h.id) > 0 && h.trouble() == nil {
		return nil // its trees are still being released
	} else if e.index.Usage(h.id) > 0 { // and now they cannot be read
		if _, err := e.updateIndex(func() (index.Progress, error) { return index.Progress{}, e.index.Reset() }); err != nil {
			return err
		} else if err := e.finishCounting(ctx); err != nil {
			return err
		}
	}

	if err := h.erase(ctx); err != nil && (ctx.Err() != nil || errors.Is(err, ErrBucket) && !backends.Permanent(err)) {
		return err
	} else if err != nil {
		e.opts.Log.Warn("a removed tenant's bucket was not erased", "tenant", h.name(), "error", err)
	}
	return e.changeCatalog(ctx, mayAdminister, journal.Freeing, nil, func(c *catalogChange) error {
		return c.removeAll([]*entry{h.tenant}, RemoveOptions{})
	})
}

func (h *home) erase(ctx context.Context) error {
	if err := h.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer h.turn.Release(1)
	c, err := h.reconnect(ctx, false)
	if err != nil {
		return err
	}
	defer c.bucket.Close()
	if _, found := c.Head(); !found {
		return nil
	} else if err := h.claim(ctx, c); err != nil {
		return err
	}
	return c.Erase(ctx)
}
