package catalog

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file admits a Change, has it built, and journals and applies its op.

// Request says how a change is made.
type Request struct {
	// Right is what the caller needs.
	Right auth.Right
	// Priority says how much of the journal's reserve the op may use.
	Priority journal.Priority
	// Disk must be set if the op replaces or edits the tree of an existing disk. That disk is then locked too.
	Disk *Entry
	// KeepsTree says that the op changes neither the tree nor the size of Disk, so a delegation of it is only drained.
	KeepsTree bool
	// NeedsMappedWrites says that what has been written to Disk through mmap must come before the op.
	NeedsMappedWrites bool
	// Prepare, if it is set, runs before the catalog is locked, with only Disk locked.
	Prepare func() error
}

// Change journals and applies the op that build makes, and returns once it is durable. Build runs with the barrier held
// exclusively, and may be run more than once. The caller holds no lock.
func (c *Catalog) Change(ctx context.Context, caller *auth.Caller, r Request, build func(*Change) error) error {
	if err := c.ChangeUnsynced(ctx, caller, r, build); err != nil {
		return err
	}
	return caller.Tenant().Sync(c.lastChange.Load())
}

// ChangeUnsynced is Change without the sync. Any later sync makes the op durable.
func (c *Catalog) ChangeUnsynced(ctx context.Context, caller *auth.Caller, r Request, build func(*Change) error) error {
	return c.admitAndSubmit(ctx, caller, r, func() error { return c.submit(ctx, caller, r, build) })
}

// ChangeCheckpoints is Change for an op that only adds checkpoints of one disk, or changes the records of that disk and
// of its checkpoints. Such an op is appended with only that disk locked, so other disks' users do not wait for the
// journal.
//
// In three cases it holds the barrier exclusively instead, as other changes do: if it must purge other entries to make
// room, if the disk is linked, since its checkpoint also depends on the link's history, and if the disk's lock may be
// held by an operation that is waiting for a bucket.
func (c *Catalog) ChangeCheckpoints(
	ctx context.Context, caller *auth.Caller, priority journal.Priority, disk *Entry, build func(*Change) error,
) error {
	r := Request{Right: auth.MayWrite, Priority: priority}
	buildIfPresent := func(ch *Change) error {
		if disk.Removed() {
			return errJustRemoved(disk)
		}
		return build(ch)
	}
	err := c.admitAndSubmit(ctx, caller, r, func() error {
		if !disk.IsLinkedDisk() && !c.Volumes.WaitsWithVolumeLocked() {
			if err := c.submitShared(ctx, caller, priority, disk, buildIfPresent); !errors.Is(err, errNeedsRoom) {
				return err
			}
		}
		return c.submit(ctx, caller, r, buildIfPresent)
	})
	if err != nil {
		return err
	}
	return caller.Tenant().Sync(c.lastChange.Load())
}

func errJustRemoved(disk *Entry) error {
	return errs.New(errs.ErrNotFound, "disk %q was just removed", disk.Name())
}

func (c *Catalog) admitAndSubmit(ctx context.Context, caller *auth.Caller, r Request, submit func() error) error {
	if err := c.admit(ctx, caller, r); err != nil {
		return err
	}
	release, err := r.awaitClients(ctx)
	if err != nil {
		return err
	}
	defer release()
	attempt := func(bool) error { return submit() }
	err = c.Volumes.RetryCold(attempt)
	// A change of metadata is admitted without a look at the host's disk, which may have room again by now.
	if errors.Is(err, errs.ErrNoSpace) && r.Priority == journal.Metadata && c.Store.RequireHostSpace() == nil {
		err = c.Volumes.RetryCold(attempt)
	}
	if err == nil {
		caller.Tenant().NoteChange(0)
	}
	return err
}

// awaitClients drains or recalls the client that Disk is delegated to, and collects mapped writes if they are needed.
func (r Request) awaitClients(ctx context.Context) (release func(), err error) {
	switch {
	case r.Disk == nil:
		return func() {}, nil
	case r.KeepsTree:
		err := r.Disk.Leases.Drain(ctx)
		if err == nil && r.NeedsMappedWrites && r.Disk.CollectMappedWrites() {
			err = r.Disk.Leases.Drain(ctx) // The client has answered those writes by itself.
		}
		return func() {}, err
	}
	release, err = r.Disk.Leases.Recall(ctx)
	if err == nil && r.NeedsMappedWrites {
		r.Disk.CollectMappedWrites()
	}
	return release, err
}

// admit returns once the caller may make a change, and there is room for it.
func (c *Catalog) admit(ctx context.Context, caller *auth.Caller, r Request) error {
	if err := caller.Require(ctx, r.Right); err != nil {
		return err
	}
	if err := requireNoLostReceipt(ctx); err != nil {
		return err
	}
	if err := c.Store.AdmitCatalogChange(r.Priority); err != nil {
		return err
	}
	if r.Priority == journal.UserData && r.Right < auth.MayAdminister {
		if err := caller.Tenant().AdmitNewEntry(); err != nil {
			return err
		}
		if err := caller.Tenant().RequireQuota(r.Priority, 0); err != nil {
			return err
		}
	}
	if r.Disk != nil {
		return r.Disk.AwaitReplays(ctx)
	}
	return nil
}

// submit makes a change with the barrier held exclusively.
func (c *Catalog) submit(ctx context.Context, caller *auth.Caller, r Request, build func(*Change) error) error {
	if r.Disk != nil {
		if err := r.Disk.LockWriter(nil); err != nil {
			return err
		}
		defer r.Disk.UnlockWriter()
		r.Disk.Lock()
		defer r.Disk.Unlock()
	}
	if r.Prepare != nil {
		if err := r.Prepare(); err != nil {
			return err
		}
	}
	c.Lock()
	defer c.Unlock()
	ch, err := c.begin(ctx, caller)
	if err != nil {
		return err
	}
	if r.Disk != nil && r.Disk.Removed() {
		return errJustRemoved(r.Disk)
	}
	if err := build(ch); err != nil {
		return err
	}
	if r.Disk != nil && ch.changesStateOf(r.Disk) {
		if err := r.Disk.AdmitRequest(volume.TryKeysOf(ctx)); err != nil {
			return err
		}
	}
	ch.purgeForDisks()
	if err := ch.fitEntries(); err != nil {
		return err
	}
	end, err := ch.appendOp(ctx, r.Priority)
	if err != nil {
		return err
	}
	return ch.finish(end)
}

// errNeedsRoom is how submitShared declines an op for which the catalog may have no room.
var errNeedsRoom = errors.New("the catalog is nearly full")

// submitShared makes a change to one disk's checkpoints. The disk's lock keeps its tree and its records still, and the
// shared barrier keeps out commits and all other kinds of change. Other disks' checkpoints may be under way, so the
// op's ids and its room are reserved while it is appended.
func (c *Catalog) submitShared(
	ctx context.Context, caller *auth.Caller, priority journal.Priority, disk *Entry, build func(*Change) error,
) error {
	disk.Lock()
	defer disk.Unlock()
	c.Volumes.Barrier.RLock()
	defer c.Volumes.Barrier.RUnlock()
	ch, added, err := c.buildAndReserve(ctx, caller, build)
	if err != nil {
		return err
	}
	end, err := ch.appendOp(ctx, priority)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reserved -= added
	if err != nil {
		return err
	}
	return ch.finish(end)
}

func (c *Catalog) buildAndReserve(
	ctx context.Context, caller *auth.Caller, build func(*Change) error,
) (ch *Change, added int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	ch, err = c.begin(ctx, caller)
	if err != nil {
		return nil, 0, err
	}
	if err := build(ch); err != nil {
		return nil, 0, err
	}
	added = ch.added()
	if added > 0 {
		if ch.checkCount(ch.countAfter()) != nil {
			return nil, 0, errNeedsRoom
		}
		ch.namespace().overLimit = 0
	}
	c.lastID, c.reserved = ch.newestID, c.reserved+added
	return ch, added, nil
}

// begin returns an empty change, if the caller's token and tenant are still there.
func (c *Catalog) begin(ctx context.Context, caller *auth.Caller) (*Change, error) {
	if err := caller.Check(ctx); err != nil {
		return nil, err
	}
	if caller.Tenant().Removed() {
		return nil, errs.New(errs.ErrNotFound, "tenant %q was just removed", caller.Tenant().Name())
	}
	return &Change{
		catalog: c, caller: caller, Now: c.Now().UnixNano(), Privileged: caller.Admin(), newestID: c.lastID,
	}, nil
}

// appendOp journals the op, unless it is empty, and returns its end. It uses none of the catalog's tables.
func (ch *Change) appendOp(ctx context.Context, priority journal.Priority) (end int64, err error) {
	if ch.isEmpty() {
		return 0, nil
	}
	ch.addReceipt(ctx)
	position, err := ch.catalog.Store.AppendOp(&ch.Op, priority)
	return position.Byte, err
}

// finish applies the op that appendOp has journaled.
func (ch *Change) finish(end int64) error {
	c := ch.catalog
	if !ch.isEmpty() {
		if err := c.applyAppended(&ch.Op, end); err != nil {
			return err
		}
	}
	for _, s := range ch.endedSessions {
		s.End(volume.ErrRemoved)
	}
	for _, log := range ch.purgeLogs {
		log()
	}
	if ch.After != nil {
		ch.After()
	}
	return nil
}

// applyAppended applies an op that ends at a place in the journal.
func (c *Catalog) applyAppended(op *record.Op, end int64) error {
	c.lastChange.Store(max(end, c.lastChange.Load()))
	if err := c.apply(op); err != nil {
		return err
	}
	for _, put := range op.GetPuts() {
		if e := c.entries[put.GetEntry().GetId()]; e != nil {
			e.NoteWrite(end)
		}
	}
	return nil
}

// dropUnsynced journals and applies the removal of entries that nobody has asked to remove, so it needs no sync. It
// needs the exclusive barrier.
func (c *Catalog) dropUnsynced(ids []uint64) error {
	op := &record.Op{Removes: ids}
	end, err := c.Store.AppendOp(op, journal.Freeing)
	if err != nil {
		return err
	}
	return c.applyAppended(op, end.Byte)
}
