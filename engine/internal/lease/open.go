package lease

import (
	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Options describe a session whose client is another process.
type Options struct {
	// OpenOptions take no Cache, and are not Frozen.
	volume.OpenOptions
	// ID is the client's choice, at random. It is good only with the same token.
	ID uint64
	// Resume is set once the client has had the lease. The lease is then never made anew, nor taken by force.
	Resume bool
	// Device says that the session is a kernel's block device. That refuses a files disk, and a client that writes must
	// keep calling AwaitPause.
	Device bool
}

// Check returns an ErrInvalid unless the options can describe a lease.
func (o Options) Check() error {
	switch {
	case o.ID == 0:
		return errs.New(errs.ErrInvalid, "a lease needs an id")
	case o.Frozen || o.Cache != nil:
		return errs.New(errs.ErrInvalid,
			"a session with a lease cannot be frozen, and has its cache in its own process")
	case len(o.Holder) > vfs.MaxHolder || len(o.Machine) > vfs.MaxHolder:
		return errs.New(errs.ErrInvalid,
			"the names of a lease's holder and machine are at most %d bytes", vfs.MaxHolder)
	}
	return nil
}

// Open starts or resumes a lease, and ends any other connection's use of it. It needs the volume locked for writing,
// and the exclusive barrier. The caller must release those and call Conn.Opened before it answers the client.
func (t *Table) Open(a volume.Applicant, opts Options) (*Conn, error) {
	v, l := t.volume, t.byID[opts.ID]
	switch {
	case l != nil && !l.belongsTo(a.Caller):
		return nil, errs.New(errs.ErrDenied, "the session is another token's")
	case l == nil && opts.Resume && !t.manager.ReadOnly:
		return nil, errs.New(errs.ErrStale,
			"%s has no record of the session: it was replaced or restored, or the session ended long ago", a.Ref)
	case opts.Device && !v.IsBlock():
		return nil, errs.New(errs.ErrInvalid, "%s is a files disk, and only a block disk can be a device; "+
			"mount it with no --fs, or create one with --block", a.Ref)
	}
	if opts.Device && (t.manager.ReadOnly || !a.Caller.Has(auth.MayWrite)) {
		a.Exclusive, a.Force = false, false
	}
	if l == nil || l.standing() == record.Standing_STANDING_LAPSED {
		if err := t.grant(a, opts); err != nil {
			return nil, err
		}
		l = t.byID[opts.ID]
	}

	c := &Conn{
		lease: l, device: opts.Device, Applied: l.stored.GetSequence(), Results: map[uint64]uint64{},
		Blank: v.IsBlock() && !v.Totals().Written,
	}
	for _, step := range l.stored.GetRecent() {
		c.Results[step.GetSequence()] = step.GetResult()
	}
	switch l.standing() {
	case record.Standing_STANDING_HELD:
		if err := l.endAbsence(); err != nil {
			return nil, err
		}
		l.connect(a.Caller)
		l.session.NoteBeginning()
		t.window.Load().noteReturn(l)
		c.Session = l.session
	case record.Standing_STANDING_EVICTED:
		c.Refusal = volume.ErrEvicted
	default:
		c.Refusal = errForfeited
	}
	return c, nil
}

// grant makes a lease, or renews one that has lapsed.
func (t *Table) grant(a volume.Applicant, opts Options) (err error) {
	change := &record.LeaseChange{}
	if t.byID[opts.ID] == nil {
		change.Removes, err = t.makeRoom()
		if err != nil {
			return err
		}
	}
	replacesAnother := a.Force && t.volume.HasRemoteWriter()
	if !replacesAnother {
		if err := t.manager.checkRoom(a.Caller, t.volume.Tenant()); err != nil {
			return err
		}
	}
	granted, err := t.volume.Admit(a)
	if err != nil {
		return err
	}
	terms := &record.Terms{
		Holder: granted.Holder, Machine: granted.Machine, ReadOnly: granted.ReadOnly, Exclusive: granted.Exclusive,
		Buffered: opts.Device && !granted.ReadOnly,
	}
	change.Puts = []*record.Lease{{Id: opts.ID, Token: a.Caller.Token().GetId(), Terms: terms}}
	place, err := t.change(change)
	if err != nil {
		return err
	}
	l := t.byID[opts.ID]
	l.lastWrite.Store(place)
	l.start()
	return nil
}

// belongsTo reports whether a caller may resume the lease. Any administrator may resume the operator's, which is what
// an administrator's own lease becomes when its tenant moves.
func (l *lease) belongsTo(caller *auth.Caller) bool {
	token := l.stored.GetToken()
	return token == caller.Token().GetId() || token == 0 && caller.Admin()
}
