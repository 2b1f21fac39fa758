package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
)

type (
	// RemoveOptions can Force the removal of what is in use, refuse it unless IfEmpty holds, Purge it for good, and
	// with NoWait let a purge return before the bucket has it.
	RemoveOptions = catalog.RemoveOptions
	// RestoreOptions choose among deleted ones by ID, and may give a new Name.
	RestoreOptions = catalog.RestoreOptions
	// Restorable lists the deleted Disks and Checkpoints, each with its DeletedInfo, in the order of deletion.
	Restorable = catalog.Restorable
	// DeletedInfo is the ID of what was Deleted, and the time that it is RestorableUntil.
	DeletedInfo = catalog.DeletedInfo
)

// RestoreWindow is how long a deleted disk or checkpoint can be restored, unless its room is needed sooner.
const RestoreWindow = catalog.RestoreWindow

// Remove deletes a checkpoint, or a disk with its checkpoints. Branches made from them stay whole. A disk with a locked
// version fails with ErrRetained, whatever the options. Nothing is deleted in a linked bucket. Restore undoes the
// removal, within RestoreWindow and if KeepsDeleted.
//
// A removal that purges, or that ends a token or an image, succeeds only once the bucket has it.
func (a *Access) Remove(ctx context.Context, ref Ref, opts RemoveOptions) error {
	return a.RemoveWithin(ctx, ref, opts, func(remove func() error) error { return remove() })
}

// RemoveWithin is Remove for a caller that has its own cleaning up to do. Within must call remove, which succeeds if
// the entry is gone from this server. Any wait for the bucket comes after within has returned.
func (a *Access) RemoveWithin(
	ctx context.Context, ref Ref, opts RemoveOptions, within func(remove func() error) error,
) error {
	var endedAccess bool
	err := within(func() (err error) {
		defer a.audit(&err, "remove", ref, "purge", opts.Purge)
		endedAccess, err = a.engine.catalog.Remove(ctx, a.caller, ref, opts)
		return err
	})
	if endedAccess {
		a.confirmWithdrawal(ctx, &err, ref.String()+" is removed")
	} else if opts.Purge && !opts.NoWait {
		a.confirmPurge(ctx, &err, ref)
	}
	return err
}

// KeepsDeleted reports whether a removal can be undone. It cannot while a cluster has a node of release 1.
func (a *Access) KeepsDeleted() bool { return a.engine.catalog.KeepsDeleted() }

// ListDeleted returns the deleted disks and checkpoints that the caller may see.
func (a *Access) ListDeleted(ctx context.Context) (_ Restorable, err error) {
	defer a.auditAnswer(&err, "list deleted", "")
	if err := a.caller.Require(ctx, auth.MayRead); err != nil {
		return Restorable{}, err
	}
	return a.engine.catalog.ListDeleted(a.caller), nil
}

// Restore brings back a deleted disk with its checkpoints, or a deleted checkpoint. Tokens that were made for it stay
// dead, and an image is no longer shared. A time to live that has run out is lifted.
func (a *Access) Restore(ctx context.Context, ref Ref, opts RestoreOptions) (err error) {
	defer a.audit(&err, "restore", ref, "id", opts.ID, "name", opts.Name)
	return a.engine.history.Restore(ctx, a.caller, ref, opts)
}

// Purge removes a deleted disk or checkpoint for good. An id of zero is the last one that was deleted under the name.
// It succeeds only once the bucket has the purge.
func (a *Access) Purge(ctx context.Context, ref Ref, id uint64) (err error) {
	defer a.confirmPurge(ctx, &err, ref)
	defer a.audit(&err, "purge", ref, "id", id)
	return a.engine.catalog.Purge(ctx, a.caller, ref, id)
}
