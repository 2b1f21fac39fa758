package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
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
	d, err := a.lookUp(ctx, Ref{Disk: ref.Disk}, mayWrite)
	if err != nil {
		return done, err
	} else if d.isLinkedDisk() {
		return done, errs.New(ErrInvalid, "rolling %q back would rewrite its linked bucket; branch the checkpoint instead", ref.Disk)
	} else if err := d.awaitOrphanedTry(ctx); err != nil {
		return done, err
	}
	defer a.pinCheckpoint(ctx, ref)()
	a.e.collectMappedWrites(d)
	var swapped treeSwap
	// Not UserData, because returning to a good state must work on a full host disk.
	err = a.changeCatalog(ctx, mayWrite, journal.Metadata, d, func(c *catalogChange) error {
		target, err := c.rollbackTarget(d, ref)
		if err != nil {
			return err
		} else if writer := d.writer(); writer != nil && d.isBlock() && !opts.Force {
			return errs.New(ErrBusy, "%s is being written by %s", ref.Disk, writer.holder)
		}
		c.savesState = true
		saved := c.automatic(d, "before-rollback-", "before the rollback to "+target.info.Load().GetName())
		swapped, err = c.swapTree(d, target, saved)
		c.after = func() {
			done = Rollback{To: a.describeCheckpoint(target), Saved: a.describeCheckpoint(c.byID[saved.GetId()])}
			swapped.endStale()
		}
		return err
	})
	if err != nil {
		return done, err
	}
	return done, swapped.tellCaches(d)
}

// treeSwap is a change from one state of a disk to another, which its sessions must hear of.
type treeSwap struct {
	before, after tree.Ref
	stale         []*File
}

// swapTree has the op return a disk to a checkpoint, once it has been saved in another.
func (c *catalogChange) swapTree(d, target *entry, saved *record.Entry) (treeSwap, error) {
	if target == nil {
		return treeSwap{}, errs.New(ErrNotFound, "the checkpoint to return to is gone")
	}
	info := d.copyInfo()
	info.Parent, info.Ancestors = target.id(), target.info.Load().GetAncestors()
	return c.swapTreeAs(d, info, target, saved)
}

// swapTreeAs is swapTree, given the disk's next description.
func (c *catalogChange) swapTreeAs(d *entry, info *record.Entry, target *entry, saved *record.Entry) (s treeSwap, err error) {
	if err := d.ready(); err != nil {
		return s, err
	}
	if err := target.ready(); err != nil {
		return s, err
	}
	if err := c.requireUnlocked(d); err != nil {
		return s, err
	}
	to := target.info.Load()
	if c.inheritLink(info, to); d.isBlock() {
		info.Size = to.GetSize()
	}
	c.put(info, to.GetId())
	c.op.Rollback = &record.Rollback{Disk: d.id(), Before: saved.GetId(), After: to.GetId(), UnixNano: c.now}
	s.before, s.after = d.tree.Freeze(), target.tree.Freeze()
	s.stale, err = c.e.changedFiles(d, s.before, s.after)
	return s, err
}

func (s treeSwap) endStale() {
	for _, f := range s.stale {
		f.end(errRolledBack)
	}
}

// tellCaches needs no lock. The zero treeSwap has nothing to tell.
func (s treeSwap) tellCaches(d *entry) error {
	if s.before.Same(s.after) {
		return nil
	} else if err := d.account.e.invalidateDiff(d, s.before, s.after); err != nil {
		return fmt.Errorf("the disk has been changed, but mounts may show old files until they are mounted again: %w", err)
	}
	return nil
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
