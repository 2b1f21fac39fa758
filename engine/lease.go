package engine

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// LeaseOptions describe a session whose client is another process.
type LeaseOptions struct {
	// OpenOptions take no Cache, and are not Frozen.
	OpenOptions
	// ID is the client's choice, at random. It is good only with the same token.
	ID uint64
	// Resume is set once the client has had the lease. It is then never made anew, nor taken by force.
	Resume bool
	// Device says that the session is a kernel's block device. It refuses a files disk, and a client that writes
	// must keep calling AwaitPause.
	Device bool
}

// Lease is one connection's use of a session that is in the journal. The session, with its locks and its
// exclusive use, outlasts the connection and the engine, until it has not been renewed for LeaseTime.
//
// A client replays the changes after Applied, calls Replayed, reopens its files, and calls Resumed.
// It makes every change through Apply, and gives every file that it opens a number.
type Lease struct {
	*Files
	// Applied is the sequence of the last change that the disk has. It is durable.
	Applied uint64
	// Results holds the last changes that succeeded, by sequence: the inode that each made, if any.
	Results map[uint64]uint64
	// Refusal is set if the lease has been lost for good. Nothing but Applied can then be used.
	Refusal error
	// Blank is set for a block disk that has never been written, nor has any that it came from.
	Blank bool
}

// OpenLease starts or resumes a session, and ends any other connection's use of it.
func (a *Access) OpenLease(ctx context.Context, ref Ref, opts LeaseOptions) (h *Lease, err error) {
	action := "mount"
	if opts.Device {
		action = "attach"
	}
	defer func() {
		if err == nil && !opts.Resume && h.Refusal == nil {
			a.audit(&err, action, ref, "holder", opts.Holder, "read_only", h.readOnly, "exclusive", h.exclusive, "force", opts.Force)
		} else {
			a.auditRead(&err, action, ref)
		}
	}()
	if opts.ID == 0 || opts.Frozen || opts.Cache != nil || len(opts.Holder) > MaxHolder || len(opts.Machine) > MaxHolder {
		return nil, errs.New(ErrInvalid, "a lease has an id, and a holder of at most %d bytes, and is neither frozen nor cached here", MaxHolder)
	} else if opts.Force = opts.Force && !opts.Resume; opts.Force {
		if err := a.awaitGrace(ctx, ref); err != nil {
			return nil, err
		}
	}
	opts.tryKeys, opts.resumes = tryKeysOf(ctx), opts.Resume
	if !opts.Resume { // A rollback waits for the clients that resume.
		if err := a.awaitTryBeforeWriting(ctx, ref, opts.OpenOptions); err != nil {
			return nil, err
		}
	}
	var l *lease
	if err := a.e.warming(func(bool) (err error) {
		h, l, err = a.openLease(ctx, ref, opts)
		return err
	}); err != nil {
		return nil, err
	}
	return h, l.sync()
}

func (a *Access) openLease(ctx context.Context, ref Ref, opts LeaseOptions) (*Lease, *lease, error) {
	if err := a.e.leaseOpenings.Acquire(ctx, 1); err != nil {
		return nil, nil, err
	}
	defer a.e.leaseOpenings.Release(1)
	d, unlock, err := a.lockToOpen(ctx, ref)
	if err != nil {
		return nil, nil, err
	}
	defer unlock()
	l := d.leases.byID[opts.ID]
	if l != nil && l.stored.GetToken() != a.token.GetId() {
		return nil, nil, errs.New(ErrDenied, "the session is another token's")
	} else if l == nil && opts.Resume && !a.e.opts.ReadOnly {
		return nil, nil, errs.New(ErrStale, "%s has no record of the session: it was replaced or restored, or the session ended long ago", ref)
	}

	if opts.Device && !d.isBlock() {
		return nil, nil, errs.New(ErrInvalid, "%s is a files disk, and only a block disk can be a device; mount it with no --fs, or create one with --block", ref)
	} else if opts.Device && a.ReadOnly() {
		opts.Exclusive, opts.Force = false, false
	}

	h := &Lease{Results: map[uint64]uint64{}, Blank: d.isBlock() && !d.totals.Written}
	if l == nil || l.stored.GetTerms().GetStanding() == record.Standing_STANDING_LAPSED {
		if l, err = a.grantLease(d, ref, opts); err != nil {
			return nil, nil, err
		}
	}
	switch h.Applied = l.stored.GetSequence(); l.stored.GetTerms().GetStanding() {
	case record.Standing_STANDING_HELD:
		l.connect(a)
		l.files.noteBeginning()
		d.grace.Load().welcome(l)
		h.Files = l.files
	case record.Standing_STANDING_EVICTED:
		h.Refusal = errEvicted
	default:
		h.Refusal = errForfeited
	}
	for _, step := range l.stored.GetRecent() {
		h.Results[step.GetSequence()] = step.GetResult()
	}
	return h, l, nil
}

// grantLease makes a lease, or renews one that has lapsed. It needs the locks of lockToOpen.
func (a *Access) grantLease(d *entry, ref Ref, opts LeaseOptions) (_ *lease, err error) {
	change := &record.LeaseChange{}
	if d.leases.byID[opts.ID] == nil {
		change.Removes, err = d.leases.makeRoom(a.e.opts.now().UnixNano())
	}
	if err != nil {
		return nil, err
	} else if err := a.checkLeaseRoom(d, opts); err != nil {
		return nil, err
	} else if err := a.admitSession(d, ref, &opts.OpenOptions); err != nil {
		return nil, err
	}
	terms := &record.Terms{Holder: opts.Holder, ReadOnly: opts.ReadOnly, Exclusive: opts.Exclusive, Machine: opts.Machine}
	terms.Buffered = opts.Device && !opts.ReadOnly
	change.Puts = []*record.Lease{{Id: opts.ID, Token: a.token.GetId(), Terms: terms}}
	end, err := a.e.changeLeases(d, change)
	if err != nil {
		return nil, err
	}
	l := d.leases.byID[opts.ID]
	l.lastWrite.Store(end)
	l.start()
	return l, nil
}

// Confirm returns once this engine is known to have led its cluster, if it has one, at some moment since the call.
func (a *Access) Confirm() error { return a.e.confirm() }

// Renew extends the lease, and the client's right to its cache. It writes nothing.
func (h *Lease) Renew() error {
	if err := h.err(); err != nil {
		return err
	}
	h.lease.hear()
	return h.e.confirm()
}

// Settle is Sync, but waits for no cache.
func (h *Lease) Settle() error {
	if err := h.err(); err != nil {
		return err
	}
	return h.lease.sync()
}

// Notices waits until the client's cache has something to drop. The first of each connection is everything.
// Others' syncs wait until delivered is called.
func (h *Lease) Notices(ctx context.Context) (_ []Notice, delivered func(), err error) {
	for {
		h.d.mu.RLock() // so that a connection which has been replaced takes nothing from the next
		var queued map[Notice]struct{}
		if err = cmp.Or(h.err(), ctx.Err()); err == nil {
			queued, delivered = h.cache.take()
		}
		h.d.mu.RUnlock()
		if err != nil {
			lifetime.Wake(h.cache.wake) // in case this took the next connection's
			return nil, nil, err
		} else if len(queued) > 0 {
			return slices.Collect(maps.Keys(queued)), delivered, nil
		}
		select {
		case <-h.cache.wake:
		case <-h.ended.Done():
		case <-ctx.Done():
		}
	}
}

// Replayed says that the client has nothing more to replay, and returns once the disk's others have none.
func (h *Lease) Replayed() error {
	h.d.grace.Load().excuse(h.lease)
	return h.d.awaitGrace(h.ended)
}

// Resumed says that the client has reopened its files. The locks of those that it has not are dropped.
func (h *Lease) Resumed() error {
	d, l := h.d, h.lease
	d.mu.RLock()
	unlocks := len(h.abandonedLocks()) > 0
	d.mu.RUnlock()
	if unlocks {
		h.e.awaitCaches(d, h.Files)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := h.err(); err != nil {
		return err
	}
	for _, lock := range h.abandonedLocks() {
		if err := l.releaseLocks(Ino(lock.GetInode()), lock.GetHandle()); err != nil {
			return err
		}
	}
	for _, ino := range slices.Clone(d.writerNumbered(h.writer).GetOpen()) {
		h.noteOpen(Ino(ino))
	}
	delete(d.leases.away, l)
	h.e.catalog.markUnswept(d)
	return nil
}

// abandonedLocks needs entry.mu.
func (h *Lease) abandonedLocks() []*record.HeldLock {
	return slices.DeleteFunc(slices.Clone(h.lease.stored.GetLocks()), func(lock *record.HeldLock) bool {
		return slices.ContainsFunc(h.d.open[Ino(lock.GetInode())], func(f *File) bool { return f.s == h.Files && f.handle == lock.GetHandle() })
	})
}

// Close ends the session for good, and returns once that is durable.
func (h *Lease) Close() error { return h.closeFor(errReleased) }

// Abandon is Close for a client that has died or failed, and so may have lost writes.
func (h *Lease) Abandon() error { return h.closeFor(errLapsed) }

func (h *Lease) closeFor(why error) error {
	if !h.readOnly {
		h.e.awaitCaches(h.d, h.Files)
	}
	h.d.mu.Lock()
	h.e.mu.Lock()
	err := h.err()
	if err == nil {
		err = h.lease.remove(why)
	}
	h.e.mu.Unlock()
	h.d.mu.Unlock()
	if err != nil {
		return err
	}
	return h.lease.sync()
}
