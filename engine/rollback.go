package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// RollbackOptions adjust Rollback.
type RollbackOptions struct {
	// Force rolls a block disk back under its writers, whose handles then fail with ErrStale.
	Force bool
}

// Rollback is the outcome of a rollback.
type Rollback struct {
	// To is the checkpoint that the disk now matches.
	To Checkpoint
	// Saved holds the state that was replaced. Rolling back to it undoes the rollback.
	Saved Checkpoint
}

var errRolledBack = errs.New(ErrStale, "the disk was rolled back")

// Rollback returns a disk to one of its checkpoints, or to its last good one if ref names none.
// Sessions go on, and open files that changed fail with ErrStale. A block disk that is being
// written is refused, since its writer's cache would corrupt the older image.
func (a *Access) Rollback(ctx context.Context, ref Ref, opts RollbackOptions) (done Rollback, err error) {
	defer a.audit(&err, "rollback", ref)
	e := a.e
	d, err := a.lookUp(ctx, Ref{Disk: ref.Disk}, mayWrite)
	if err != nil {
		return done, err
	} else if d.isLinkedDisk() {
		return done, errs.New(ErrInvalid, "rolling %q back would rewrite its linked bucket; branch the checkpoint instead", ref.Disk)
	}
	var before, after tree.Ref
	// Not Ordinary, because returning to a good state must work on a full host disk.
	err = a.changeCatalog(ctx, mayWrite, journal.Adjusting, d, func(c *catalogChange) error {
		target, err := c.rollbackTarget(d, ref)
		if err != nil {
			return err
		} else if err := cmp.Or(d.ready(), target.ready(), c.requireUnlocked(d)); err != nil {
			return err
		}
		if writer := d.writer(); writer != nil && d.isBlock() && !opts.Force {
			return errs.New(ErrBusy, "%s is being written by %s", ref.Disk, writer.holder)
		}
		to := target.info.Load()
		saved := c.checkpoint(d, "before-rollback-")
		saved.Automatic, saved.Message = true, "before the rollback to "+to.GetName()
		info := d.copyInfo()
		if info.Parent = to.GetId(); d.isBlock() {
			info.Size = to.GetSize()
		}
		c.inheritLink(info, to)
		c.put(info, to.GetId())
		c.op.Rollback = &record.Rollback{Disk: d.id(), Before: saved.GetId(), After: to.GetId(), UnixNano: c.now}

		before, after = d.tree.Freeze(), target.tree.Freeze()
		changed, err := e.changedFiles(d, before, after)
		c.after = func() {
			done = Rollback{To: a.describeCheckpoint(target), Saved: a.describeCheckpoint(c.byID[saved.GetId()])}
			for _, f := range changed {
				f.end(errRolledBack)
			}
		}
		return err
	})
	if err != nil {
		return done, err
	}
	if err := e.invalidateDiff(d, before, after); err != nil {
		return done, fmt.Errorf("the rollback is done, but mounts may show old files until they are mounted again: %w", err)
	}
	return done, nil
}

func (c *catalog) rollbackTarget(d *entry, ref Ref) (*entry, error) {
	if ref.Checkpoint != "" {
		return c.find(d.info.Load().GetTenant(), ref)
	}
	if good := d.lastGood(); good != nil {
		return good, nil
	}
	return nil, errs.New(ErrNotFound, "disk %q has no checkpoint marked good; name one, as in %s@NAME", ref.Disk, ref.Disk)
}

// changedFiles returns the open files that a rollback makes stale.
func (e *Engine) changedFiles(d *entry, before, after tree.Ref) (changed []*File, err error) {
	was, is := e.trees.Open(before), e.trees.Open(after)
	for ino, files := range d.open {
		same := false
		if !d.isBlock() {
			if same, err = e.view(&was, false).Same(e.view(&is, false), ino); errors.Is(err, ErrCold) {
				return nil, err
			}
		}
		for _, f := range files {
			if !same && (!d.isBlock() || f.writable || !before.Same(after)) {
				changed = append(changed, f)
			}
		}
	}
	return changed, nil
}
