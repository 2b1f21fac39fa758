package history

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file removes the disks and checkpoints whose time to live has run out.

// RecheckTime is how soon an entry that has expired, but was still needed, is looked at again.
const RecheckTime = 5 * time.Second

func (h *History) expire(ctx context.Context, now int64) (err error) {
	if !h.timetable.takeDueExpiry(now) {
		return nil
	}
	expired, waiting, next := h.findExpired(now)
	h.timetable.expectExpiry(next)
	for some := range slices.Chunk(waiting, catalog.MaxRemovesPerOp) {
		err = errors.Join(err, h.Catalog.BeginAbsences(some))
	}
	byTenant := map[*auth.Tenant][]*catalog.Entry{}
	for _, e := range expired {
		byTenant[e.Tenant()] = append(byTenant[e.Tenant()], e)
	}
	for _, entries := range byTenant {
		for some := range slices.Chunk(entries, catalog.MaxRemovesPerOp) {
			err = errors.Join(err, h.removeExpired(ctx, some))
		}
	}
	return err
}

// findExpired returns the entries that can go now, oldest first, those that have just begun to wait for clients, and
// when to look again.
func (h *History) findExpired(now int64) (expired, waiting []*catalog.Entry, next int64) {
	c := h.Catalog
	c.RLock()
	defer c.RUnlock()
	needs := c.Needs()
	next = math.MaxInt64
	for e := range c.All() {
		expires := e.Info().GetExpiresUnixNano()
		switch {
		case expires == 0 || c.IsHidden(e) || e.Info().GetStaging() != nil:
		case expires > now || e.Name() == "":
			next = min(next, expires)
		default:
			next = min(next, now+int64(RecheckTime))
			switch {
			case needs.Has(e):
			case !c.AwaitsClient(e, now):
				expired = append(expired, e)
			case c.LacksAbsence(e, now):
				waiting = append(waiting, e)
			}
		}
	}
	slices.SortFunc(expired, catalog.ByID)
	return expired, waiting, next
}

// removeExpired is given entries of one tenant, and leaves any that Remove would refuse. A periodic checkpoint is
// purged at once, since its schedule says how many of those are kept.
func (h *History) removeExpired(ctx context.Context, expired []*catalog.Entry) error {
	c, operator := h.Catalog, h.operatorFor(expired[0])
	var gone []vfs.Ref
	request := catalog.Request{Right: auth.MayWrite, Priority: journal.Freeing}
	err := c.Change(ctx, operator, request, func(ch *catalog.Change) error {
		needs, going := c.Needs(), map[uint64]bool{}
		gone = nil
		for _, e := range expired {
			stillDue := !e.Removed() && e.Info().IsExpired(ch.Now) && !needs.Has(e) && !c.AwaitsClient(e, ch.Now)
			goesWithItsDisk := going[e.Info().GetDisk()]
			if !stillDue || goesWithItsDisk {
				continue
			}
			err := ch.Remove(e, catalog.RemoveOptions{Purge: e.Info().GetPeriodic()})
			if err == nil {
				going[e.ID()] = true
				gone = append(gone, c.RefOf(e.ID()))
			} else if errors.Is(err, errs.ErrCold) && e.Tenant().Bucket.Failure() == nil {
				return err // The change is built again once the node has been fetched.
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	for _, ref := range gone {
		h.Log.Info("expired", "target", ref.String(), "tenant", operator.Tenant().Name())
	}
	return nil
}
