package catalog

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/links"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// RemoveOptions adjust Remove.
type RemoveOptions struct {
	// Force removes a disk even if it is open, or has changes that its linked bucket lacks. Its handles fail with
	// ErrStale from then on.
	Force bool
	// IfEmpty fails with ErrNotEmpty if a disk has any file, version or checkpoint.
	IfEmpty bool
	// Purge removes it for good. If nothing has the name, the last disk or checkpoint deleted under it is purged.
	Purge bool
	// NoWait lets a purge return before the bucket has it, unless it ends a token or an image. It is for a purge that
	// only gives back space.
	NoWait bool
}

// Remove deletes or purges a checkpoint, or a disk with its checkpoints. It reports whether that ends a token or an
// image.
func (c *Catalog) Remove(
	ctx context.Context, caller *auth.Caller, ref vfs.Ref, opts RemoveOptions,
) (endedAccess bool, err error) {
	if e, _ := c.LookUp(ctx, caller, ref, auth.MayWrite); e != nil && opts.Force {
		defer e.Leases.RecallBriefly(ctx)() // A deleted disk can be restored, so it gets its client's last writes.
	}
	err = c.Change(ctx, caller, Request{Right: auth.MayWrite, Priority: journal.Freeing}, func(ch *Change) error {
		if named, _ := c.Named(caller.Tenant().ID(), ref); named == nil && opts.Purge {
			if deleted, _ := c.findDeleted(ctx, caller, ref, 0); deleted != nil {
				ch.Drop(deleted.ID())
				return nil
			}
		}
		e, err := c.findToRemove(ctx, caller, ref)
		if err != nil {
			return err
		}
		if opts.IfEmpty {
			if err := e.requireEmpty(); err != nil {
				return err
			}
		}
		endedAccess = len(c.imagesIn(e)) > 0 || c.isTargetOfToken(e)
		return ch.Remove(e, opts)
	})
	return endedAccess, err
}

// isTargetOfToken reports whether any token is limited to an entry, or to one of its checkpoints.
func (c *Catalog) isTargetOfToken(e *Entry) bool {
	for token := range c.Registry.Tokens() {
		target := c.entries[c.targetOf(token)]
		if target != nil && (target == e || c.DiskOf(target) == e) {
			return true
		}
	}
	return false
}

// Remove has the op delete or purge an entry, and end its sessions. If it fails, the op is unchanged.
func (ch *Change) Remove(e *Entry, opts RemoveOptions) error {
	c := ch.catalog
	if err := ch.RequireUnlocked(e); err != nil {
		return err
	}
	var sessions []*volume.Session
	for _, part := range append(slices.Collect(maps.Values(e.checkpoints)), e) {
		if open := part.Sessions(); len(open) > 0 && !opts.Force {
			return errs.New(errs.ErrBusy, "%s is in use by %s", c.RefOf(part.ID()), open[0].Holder())
		}
		sessions = append(sessions, part.Sessions()...)
	}
	if disk := c.DiskOf(e); disk != nil && disk.TriesFrom(e.Volume) {
		return errs.New(errs.ErrRetained,
			"a running try may yet return to %s; remove it once that has ended", c.RefOf(e.ID()))
	}
	if !opts.Force {
		if e.Try() != nil {
			return errs.New(errs.ErrBusy, "%s is in use by a try", c.RefOf(e.ID()))
		}
		if err := links.RequireWrittenBack(e.Volume); err != nil {
			return err
		}
	}
	if opts.Purge || !c.KeepsDeleted() {
		ch.Drop(e.ID())
	} else {
		ch.delete(e)
	}
	ch.endedSessions = append(ch.endedSessions, sessions...)
	return nil
}

// RequireUnlocked refuses to drop a disk's whole tree while the disk has versions under Object Lock.
func (ch *Change) RequireUnlocked(e *Entry) error {
	if e.Info().GetObjectLock() == nil || e.IsCheckpoint() {
		return nil
	}
	if err := e.Ready(); err != nil {
		return err
	}
	locked, err := objectfs.NewView(e.View(false), e.Info()).Locked(time.Unix(0, ch.Now))
	if locked {
		return errs.New(errs.ErrRetained,
			"disk %q has versions under Object Lock, so it cannot be removed or rolled back "+
				"until their retentions and holds end; branch a checkpoint to return to it", e.Name())
	}
	return err
}

// requireEmpty refuses a disk that S3's DeleteBucket must not remove. It needs the exclusive barrier.
func (e *Entry) requireEmpty() error {
	if err := e.Ready(); err != nil {
		return err
	}
	if e.Link() != nil {
		return errs.New(errs.ErrNotEmpty, "the disk shows a linked bucket")
	}
	empty, err := objectfs.NewView(e.View(false), e.Info()).Empty()
	switch {
	case err != nil:
		return err
	case !empty:
		return errs.New(errs.ErrNotEmpty, "the disk still has files or versions")
	case len(e.checkpoints) > 0:
		return errs.New(errs.ErrNotEmpty, "the disk still has checkpoints")
	}
	return nil
}
