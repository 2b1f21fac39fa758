package catalog

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/lease"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/vfs"
)

// This file opens sessions, and waits for those that a call must not overtake. Its callers hold no lock.

// OpenSession starts a session for a client in this process.
func (c *Catalog) OpenSession(
	ctx context.Context, caller *auth.Caller, ref vfs.Ref, opts volume.OpenOptions,
) (s *volume.Session, err error) {
	if err := c.awaitOpening(ctx, caller, ref, opts); err != nil {
		return nil, err
	}
	release, err := c.recallForOpening(ctx, caller, ref, opts, 0)
	if err != nil {
		return nil, err
	}
	defer release()
	if opts.Frozen {
		resume, err := c.GatherWrites(ctx, caller, ref)
		if err != nil {
			return nil, err
		}
		defer resume()
	}
	err = c.Volumes.RetryCold(func(bool) error {
		return c.withEntryLocked(ctx, caller, ref, func(e *Entry) (err error) {
			s, err = e.Open(volume.NewApplicant(ctx, caller, ref, opts))
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	if opts.Force { // No restart may give the disk back to those that it was taken from.
		err = c.Store.SyncAll()
	} else {
		s.SyncNotes()
		err = c.Store.Confirm()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// OpenLease starts or resumes the session of a client in another process.
func (c *Catalog) OpenLease(
	ctx context.Context, caller *auth.Caller, ref vfs.Ref, opts lease.Options,
) (conn *lease.Conn, err error) {
	if err := opts.Check(); err != nil {
		return nil, err
	}
	if opts.Resume { // It must not wait for a try's rollback, which in turn waits for the clients that resume.
		opts.Force = false
	} else if err := c.awaitOpening(ctx, caller, ref, opts.OpenOptions); err != nil {
		return nil, err
	}
	release, err := c.recallForOpening(ctx, caller, ref, opts.OpenOptions, opts.ID)
	if err != nil {
		return nil, err
	}
	defer release()
	applicant := volume.NewApplicant(ctx, caller, ref, opts.OpenOptions)
	applicant.Resuming = opts.Resume
	err = c.Volumes.RetryCold(func(bool) error {
		done, err := c.Leases.BeginOpening(ctx)
		if err != nil {
			return err
		}
		defer done()
		return c.withEntryLocked(ctx, caller, ref, func(e *Entry) (err error) {
			conn, err = e.Leases.Open(applicant, opts)
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	return conn, conn.Opened()
}

// awaitOpening lets a try's rollback that is on its way happen before a new session that may write. It lets clients
// replay before a session takes the disk from them by force. A bad ref is left for the caller to report.
func (c *Catalog) awaitOpening(ctx context.Context, caller *auth.Caller, ref vfs.Ref, opts volume.OpenOptions) error {
	if opts.ReadOnly || opts.Frozen {
		return nil
	}
	e, _ := c.LookUp(ctx, caller, ref, auth.MayWrite)
	if e == nil {
		return nil
	}
	if opts.Force {
		if err := e.AwaitReplays(ctx); err != nil {
			return err
		}
	}
	return e.AwaitOrphanedTry(ctx)
}

// recallForOpening ends the delegation that a new session which may write would break, unless that is the session's own
// lease's. None begins until release is called, and by then the session is there to prevent it. A bad ref is left for
// the caller to report.
func (c *Catalog) recallForOpening(
	ctx context.Context, caller *auth.Caller, ref vfs.Ref, opts volume.OpenOptions, leaseID uint64,
) (release func(), err error) {
	if opts.ReadOnly || opts.Frozen {
		return func() {}, nil
	}
	e, _ := c.LookUp(ctx, caller, ref, auth.MayWrite)
	switch {
	case e == nil || e.Leases.IsDelegatedTo(leaseID):
		return func() {}, nil
	case opts.Force:
		return e.Leases.RecallBriefly(ctx), nil
	}
	return e.Leases.RecallForSession(ctx)
}

// withEntryLocked calls open with an entry whose tree is ready, with the entry locked and the barrier held exclusively.
func (c *Catalog) withEntryLocked(
	ctx context.Context, caller *auth.Caller, ref vfs.Ref, open func(*Entry) error,
) error {
	openIfPresent := func(e *Entry) (present bool, err error) {
		e.Lock()
		defer e.Unlock()
		c.Lock()
		defer c.Unlock()
		if e.Removed() {
			return false, nil
		}
		if err := e.Ready(); err != nil {
			return true, err
		}
		c.endAbsences(e)
		return true, open(e)
	}
	defer c.syncReturns()
	for {
		e, err := c.LookUp(ctx, caller, ref, auth.MayRead)
		if err != nil {
			return err
		}
		if present, err := openIfPresent(e); present {
			return err
		}
	}
}

// GatherWrites is Entry.GatherWrites for a name. A bad ref is left for the caller to report.
func (c *Catalog) GatherWrites(ctx context.Context, caller *auth.Caller, ref vfs.Ref) (resume func(), err error) {
	e, _ := c.LookUp(ctx, caller, ref, auth.MayRead)
	if e == nil {
		return func() {}, nil
	}
	return e.GatherWrites(ctx)
}

// GatherWrites returns once the disk has every write that has returned to any client. An attachment writes nothing more
// until resume is called. The caller holds no lock.
func (e *Entry) GatherWrites(ctx context.Context) (resume func(), err error) {
	if err := e.AwaitReplays(ctx); err != nil {
		return nil, err
	}
	return e.Leases.Gather(ctx)
}

// maxPausesAtOnce is how many clients DrainClients waits for at one time.
const maxPausesAtOnce = 16

// DrainClients gathers the writes that a disk's attachment or delegation holds back. With no name, it does so for each
// disk that the caller may see. An administrator's flush covers other tenants too, so their delegations are drained.
func (c *Catalog) DrainClients(ctx context.Context, caller *auth.Caller, name string) error {
	var inUse []*Entry
	c.RLock()
	for _, disk := range c.coveredDisks(caller) {
		if (name == "" || disk.Name() == name) && len(disk.Sessions()) > 0 {
			inUse = append(inUse, disk)
		}
	}
	var ofOthers []*Entry
	if name == "" && caller.Admin() {
		ofOthers = c.Select(func(e *Entry) bool { return e.Tenant() != caller.Tenant() && len(e.Sessions()) > 0 })
	}
	c.RUnlock()
	var pauses errgroup.Group
	pauses.SetLimit(maxPausesAtOnce)
	for _, disk := range ofOthers {
		pauses.Go(func() error { return disk.Leases.Drain(ctx) })
	}
	for _, disk := range inUse {
		pauses.Go(func() error {
			resume, err := disk.Leases.Gather(ctx)
			if err == nil {
				resume()
			}
			return err
		})
	}
	return pauses.Wait()
}
