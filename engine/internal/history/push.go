package history

import (
	"context"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is what a push does to a disk's history, at either end.

// CheckpointToPush returns a checkpoint with a disk's present state. It makes an automatic one if there is none.
func (h *History) CheckpointToPush(
	ctx context.Context, caller *auth.Caller, disk *catalog.Entry,
) (head *catalog.Entry, err error) {
	c := h.Catalog
	resume, err := disk.GatherWrites(ctx)
	if err != nil {
		return nil, err
	}
	defer resume()
	c.RLock()
	head = h.unchangedSince(disk)
	c.RUnlock()
	if head != nil && (h.ReadOnly || !caller.Has(auth.MayWrite)) {
		return head, nil
	}
	err = c.ChangeCheckpoints(ctx, caller, journal.Metadata, disk, func(ch *catalog.Change) error {
		ch.Privileged = false // The operator pushes every tenant's standing copies.
		info := h.addAutomaticIfChanged(ch, disk, "push-", "for a push")
		ch.After = func() { head = c.Entry(info.GetId()) }
		return nil
	})
	return head, err
}

// PushBaseName returns the name by which a checkpoint's push_bases list a receiver. It is never empty.
func PushBaseName(receiver string) string { return "to " + receiver }

// The rest of these need the catalog locked.

// MovePushBase has the op make a checkpoint the one that its disk keeps for the next push to a receiver. Edit returns
// the next record of one of the disk's checkpoints.
func MovePushBase(disk *catalog.Entry, base *record.Entry, receiver string, edit func(*catalog.Entry) *record.Entry) {
	if !slices.Contains(base.GetPushBases(), receiver) {
		base.PushBases = append(base.PushBases, receiver)
	}
	if disk == nil {
		return
	}
	for checkpoint := range disk.AllCheckpoints {
		if checkpoint.ID() != base.GetId() && slices.Contains(checkpoint.Info().GetPushBases(), receiver) {
			info := edit(checkpoint)
			info.PushBases = slices.DeleteFunc(info.PushBases, func(other string) bool { return other == receiver })
		}
	}
}

// SaveBeforePush has the op save a disk whose state a push is about to replace, unless a checkpoint has that state.
func (h *History) SaveBeforePush(ch *catalog.Change, disk *catalog.Entry) (saved *record.Entry, err error) {
	if writer := disk.ImageWriter(); writer != nil {
		return nil, errs.New(errs.ErrBusy, "%s is being written by %s", disk.Name(), writer.Holder())
	}
	if same := h.unchangedSince(disk); same != nil {
		return same.Info(), nil
	}
	saved = h.addAutomatic(ch, disk, "before-push-", "before a push replaced it")
	saved.Automatic, saved.ExpiresUnixNano = false, 0 // It may be the only copy of somebody's work.
	return saved, nil
}

// TakePushed has the op give a disk its next record, and the tree of a checkpoint that the op may be adding. Source has
// that tree already.
func TakePushed(
	ch *catalog.Change, disk, source *catalog.Entry, next, checkpoint, saved *record.Entry,
) (volume.Swap, error) {
	if err := disk.Ready(); err != nil {
		return volume.Swap{}, err
	}
	if err := ch.RequireUnlocked(disk); err != nil {
		return volume.Swap{}, err
	}
	ch.PutCopy(next, checkpoint)
	ch.Op.Rollback = &record.Rollback{
		Disk: disk.ID(), Before: saved.GetId(), After: checkpoint.GetId(), UnixNano: ch.Now,
	}
	return disk.PlanSwap(source.Volume)
}
