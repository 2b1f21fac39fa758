package history

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// RollbackOptions adjust Rollback.
type RollbackOptions struct {
	// Force rolls a block disk back under its writers, whose handles then fail with ErrStale.
	Force bool
}

// Rollback is the outcome of a rollback.
type Rollback struct {
	// To is the checkpoint that the disk now matches.
	To catalog.Checkpoint
	// Saved holds the state that was replaced. Rolling back to it undoes the rollback.
	Saved catalog.Checkpoint
}

// Rollback returns a disk to one of its checkpoints, or to its last good one if ref names none.
func (h *History) Rollback(
	ctx context.Context, caller *auth.Caller, ref vfs.Ref, opts RollbackOptions,
) (done Rollback, err error) {
	c := h.Catalog
	disk, err := c.LookUp(ctx, caller, vfs.Ref{Disk: ref.Disk}, auth.MayWrite)
	if err != nil {
		return done, err
	}
	if disk.IsLinkedDisk() {
		return done, errs.New(errs.ErrInvalid,
			"rolling %q back would rewrite its linked bucket; branch the checkpoint instead", ref.Disk)
	}
	if err := disk.AwaitOrphanedTry(ctx); err != nil {
		return done, err
	}
	release := c.Hold(ctx, caller, ref)
	defer release()

	var swap volume.Swap
	// It has the priority of metadata, because returning to a good state must work on a full host disk.
	request := catalog.Request{Right: auth.MayWrite, Priority: journal.Metadata, Disk: disk, NeedsMappedWrites: true}
	err = c.Change(ctx, caller, request, func(ch *catalog.Change) error {
		target, err := h.rollbackTarget(disk, ref)
		if err != nil {
			return err
		}
		if writer := disk.ImageWriter(); writer != nil && !opts.Force {
			return errs.New(errs.ErrBusy, "%s is being written by %s", ref.Disk, writer.Holder())
		}
		ch.SavesState = true
		saved := h.addAutomatic(ch, disk, "before-rollback-", "before the rollback to "+target.Name())
		swap, err = rollBack(ch, disk, target, saved)
		ch.After = func() {
			done = Rollback{
				To: c.DescribeCheckpoint(caller, target), Saved: c.DescribeCheckpoint(caller, c.Entry(saved.GetId())),
			}
			swap.EndStaleFiles()
		}
		return err
	})
	if err != nil {
		return done, err
	}
	return done, swap.TellCaches()
}

func (h *History) rollbackTarget(disk *catalog.Entry, ref vfs.Ref) (*catalog.Entry, error) {
	if ref.Checkpoint != "" {
		return h.Catalog.Named(disk.Tenant().ID(), ref)
	}
	if good := disk.LastGood(); good != nil {
		return good, nil
	}
	return nil, errs.New(errs.ErrNotFound,
		"disk %q has no checkpoint marked good; name one, as in %s@NAME", ref.Disk, ref.Disk)
}

// rollBack has the op return a disk to a checkpoint. Saved is the checkpoint in which the op saves the disk first.
func rollBack(ch *catalog.Change, disk, target *catalog.Entry, saved *record.Entry) (volume.Swap, error) {
	if target == nil {
		return volume.Swap{}, errs.New(errs.ErrNotFound, "the checkpoint to return to is gone")
	}
	next := disk.CopyInfo()
	next.Parent, next.Ancestors = target.ID(), target.Info().GetAncestors()
	return replaceTree(ch, disk, next, target, saved)
}

// replaceTree has the op give a disk a checkpoint's tree, and its next record.
func replaceTree(
	ch *catalog.Change, disk *catalog.Entry, next *record.Entry, target *catalog.Entry, saved *record.Entry,
) (volume.Swap, error) {
	if err := disk.Ready(); err != nil {
		return volume.Swap{}, err
	}
	if err := target.Ready(); err != nil {
		return volume.Swap{}, err
	}
	if err := ch.RequireUnlocked(disk); err != nil {
		return volume.Swap{}, err
	}
	if disk.IsBlock() {
		next.Size = target.Info().GetSize()
	}
	ch.PutCopy(next, target.Info())
	ch.Op.Rollback = &record.Rollback{Disk: disk.ID(), Before: saved.GetId(), After: target.ID(), UnixNano: ch.Now}
	return disk.PlanSwap(target.Volume)
}
