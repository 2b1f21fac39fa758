package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/standing"
	"github.com/coppicefs/coppice/internal/errs"
)

type (
	// Receiver is a server that takes pushes: its URL, the Tenant there, a Token and a CA or else a TokenFile and a
	// CAFile, and whether the connection may be Insecure, or AllowPrivate addresses.
	Receiver = standing.Receiver
	// Destination is where a disk's copy is: the receiver's URL, the Tenant there, and the name that it is kept As.
	Destination = standing.Destination
	// StandingCopy describes a push that the engine repeats: its Disk and Destination, that it runs Every so often,
	// when it was last known to be Copied, its Lag, and any Fault.
	StandingCopy = standing.Copy
	// StandingCopyOptions say which receiver a disk goes To, what it is kept As, and that it is pushed Every so often
	// after a FirstPush that the caller makes.
	StandingCopyOptions = standing.Options
	// StandingCopyTotals has the Count of standing copies, how many are Failing, the LongestLag, by how much one is
	// MostOverdue, and the Failures so far.
	StandingCopyTotals = standing.Totals
)

// CheckReceiver refuses a Receiver that only an administrator may name.
func (a *Access) CheckReceiver(to Receiver) (err error) {
	defer a.auditRefusal(&err, "push to", to.URL)
	return to.Check(a.caller)
}

// AddStandingCopy has the engine push a disk at an interval, in place of any standing copy with the same Destination.
// The catalog stores no secret, so a single server saves a Token in its data directory, and a cluster refuses one.
func (a *Access) AddStandingCopy(ctx context.Context, disk string, opts StandingCopyOptions) (err error) {
	defer a.audit(&err, "add standing copy", disk, "to", opts.To.URL)
	if a.engine.opts.DialReceiver == nil {
		return errs.New(ErrInvalid, "a standing copy needs an engine with Options.DialReceiver")
	}
	return a.engine.standing.Add(ctx, a.caller, disk, opts)
}

// StandingCopies describes a disk's standing copies, or with no name all that the caller may see.
func (a *Access) StandingCopies(ctx context.Context, disk string) (_ []StandingCopy, err error) {
	defer a.auditAnswer(&err, "list standing copies", disk)
	return a.engine.standing.List(ctx, a.caller, disk)
}

// StopStandingCopies stops the disk's standing copies that match each field of the filter that is set. It fails with
// ErrNotFound if none does.
func (a *Access) StopStandingCopies(ctx context.Context, disk string, filter Destination) (err error) {
	defer a.audit(&err, "stop standing copy", disk, "to", filter.URL)
	return a.engine.standing.Stop(ctx, a.caller, disk, filter)
}

func (e *Engine) newStandingCopies() *standing.Table {
	return standing.NewTable(standing.Config{
		Store: e.store, Catalog: e.catalog, Now: e.opts.now, Log: e.opts.Log, DataDir: e.opts.dir,
		Serves: func(tenant string) bool { return e.WhereIsTenant(tenant).Here },
		Push:   e.pushStandingCopy,
	})
}

func (e *Engine) pushStandingCopy(ctx context.Context, disk *catalog.Entry, to Receiver, as string) (Ref, error) {
	operator, err := e.In(disk.Tenant().Name())
	if err != nil {
		return Ref{}, err
	}
	conn, err := e.opts.DialReceiver(ctx, to)
	if err != nil {
		return Ref{}, err
	}
	opts := PushOptions{To: Destination{URL: to.URL, Tenant: to.Tenant, As: as}.String(), As: as}
	pushed, err := operator.Push(ctx, Ref{Disk: disk.Name()}, conn, opts)
	return pushed.Checkpoint, err
}
