package push

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Receive takes one push into the caller's tenant, and returns the checkpoint that it made or found there.
func (s *Service) Receive(ctx context.Context, caller *auth.Caller, conn io.ReadWriteCloser) (ref vfs.Ref, err error) {
	err = s.receive(ctx, caller, conn, maxFrame, func(ctx context.Context, r *receiver) error {
		done, err := s.admitStream(caller.Tenant())
		if err != nil {
			return err
		}
		defer done()
		f, err := r.in.read()
		if err != nil {
			return err
		}
		ref, err = r.receiveDisk(ctx, f.GetOffer())
		return err
	})
	return ref, err
}

// diskReceiver takes one push.
type diskReceiver struct {
	*stock
	offer *Offer
	slots []*slot
	head  *slot

	// The method survey sets these. Disk is nil if the push makes it.
	disk *catalog.Entry
	// advances is set if the disk is to take the head's state.
	advances bool
}

func (r *receiver) receiveDisk(ctx context.Context, offer *Offer) (ref vfs.Ref, err error) {
	d := &diskReceiver{offer: offer}
	identities, err := d.checkOffer(ctx, r.caller)
	if err != nil {
		return ref, err
	}
	d.stock = r.takeStock(r.caller.Tenant(), identities)
	defer d.release()
	d.borrowed = maps.Clone(identities)
	for _, s := range d.slots {
		d.borrowed[catalog.ParseIdentity(s.GetIdentity())] = !s.requested
	}
	ref.Disk = offer.GetDisk().GetName()
	ref.Checkpoint, err = d.receive(ctx)
	if err != nil && !mayResume(err) {
		d.discard(ctx)
	}
	if err != nil {
		return ref, err
	}
	if offer.GetImage() && ref.Checkpoint != "" {
		if err := r.History.Share(ctx, r.caller, ref); err != nil {
			return ref, err
		}
	}
	return ref, r.out.write(&Frame{Done: true})
}

// checkOffer makes the slots, and returns every identity in the offer.
func (d *diskReceiver) checkOffer(ctx context.Context, caller *auth.Caller) (map[catalog.Identity]bool, error) {
	offer, identities, ids := d.offer, map[catalog.Identity]bool{}, map[uint64]bool{0: true}
	for i, offered := range slices.Concat(offer.GetCheckpoints(), offer.GetRelatives()) {
		identity, isOwn := catalog.ParseIdentity(offered.GetIdentity()), i < len(offer.GetCheckpoints())
		if identity == (catalog.Identity{}) || ids[offered.GetId()] || isOwn && identities[identity] {
			return nil, malformed("a checkpoint has no id or identity of its own")
		}
		identities[identity], ids[offered.GetId()] = true, true
	}
	for _, offered := range offer.GetCheckpoints() {
		s := &slot{Offered: offered, requested: offer.GetWholeDisk()}
		if offered.GetId() == offer.GetHead() {
			s.requested, d.head = true, s
		}
		d.slots = append(d.slots, s)
	}
	if d.head == nil || catalog.ParseIdentity(offer.GetDisk().GetIdentity()) == (catalog.Identity{}) {
		return nil, malformed("it offers no disk")
	}
	if offer.GetImage() {
		if err := caller.Require(ctx, auth.MayAdminister); err != nil {
			return nil, err
		}
	}
	return identities, vfs.CheckName(offer.GetDisk().GetName())
}

// receive returns the name that the head has here, or nothing if it has declined an optional offer.
func (d *diskReceiver) receive(ctx context.Context) (headName string, err error) {
	holdings, err := d.holdings()
	if err != nil {
		return "", err
	}
	d.Catalog.RLock()
	err = d.survey()
	d.Catalog.RUnlock()
	declines := errors.Is(err, errs.ErrExists) && d.offer.GetOptional()
	if err != nil && !declines {
		return "", err
	}
	for _, s := range d.slots {
		if s.added {
			holdings.Wanted = append(holdings.Wanted, s.GetId())
		}
	}
	if err := d.out.write(&Frame{Holdings: holdings}); err != nil {
		return "", err
	}
	f, err := d.receiveTrees(ctx)
	switch {
	case err != nil || declines:
		return "", err
	case f.GetFinish() == nil:
		return "", malformed("a push has no end")
	}
	return d.install(ctx, f.GetFinish())
}

// survey works out what the push would do to the disk as it is now, or refuses it. It needs the catalog locked.
func (d *diskReceiver) survey() error {
	c, offered := d.Catalog, d.offer.GetDisk()
	d.disk, _ = c.Named(d.tenant.ID(), vfs.Ref{Disk: offered.GetName()})
	copies := map[catalog.Identity]*record.Entry{}
	if d.disk != nil {
		info := d.disk.Info()
		if c.IdentityOf(info) != catalog.ParseIdentity(offered.GetIdentity()) || info.GetLinkedTo() != 0 ||
			info.GetKind() != offered.GetKind() {
			return errs.New(errs.ErrExists,
				"disk %q exists here, and is not a copy of the one that is pushed; push under another name",
				info.GetName())
		}
		for _, checkpoint := range d.disk.Checkpoints() {
			copies[c.IdentityOf(checkpoint.Info())] = checkpoint.Info()
		}
	}
	for _, s := range d.slots {
		s.copy = copies[catalog.ParseIdentity(s.GetIdentity())]
	}
	place(d.slots, d.head)

	switch {
	case d.disk == nil:
		d.advances = true
	case !d.offer.GetWholeDisk():
		d.advances = d.headIsNewest() && (d.offer.GetForce() || !d.hasDiverged())
	case d.hasDiverged() && !d.offer.GetForce():
		return errs.New(errs.ErrWouldLose,
			"disk %q has been changed here since it was last pushed; push under another name, "+
				"or with force, which saves its state in a checkpoint first", d.disk.Name())
	default:
		d.advances = true
	}
	return nil
}

// headIsNewest reports whether the head is new here, and no later checkpoint is here.
func (d *diskReceiver) headIsNewest() bool {
	later := d.slots[slices.Index(d.slots, d.head):]
	return !slices.ContainsFunc(later, func(s *slot) bool { return s.copy != nil })
}

// hasDiverged reports whether the disk has a state that did not come from a push, and that the sender does not have.
func (d *diskReceiver) hasDiverged() bool {
	parent := d.Catalog.Visible(d.disk.Info().GetParent())
	if parent == nil || d.disk.Edited() {
		return true
	}
	wasReceived := slices.Contains(parent.Info().GetPushBases(), received)
	return !wasReceived && !d.senderHas(parent)
}

// senderHas reports whether the offer lists one of the disk's checkpoints.
func (d *diskReceiver) senderHas(checkpoint *catalog.Entry) bool {
	return slices.ContainsFunc(d.slots, func(s *slot) bool { return s.copy.GetId() == checkpoint.ID() })
}

// received is in the push_bases of the checkpoint whose state a push last gave its disk.
const received = ""

func (d *diskReceiver) install(ctx context.Context, finish *Finish) (headName string, err error) {
	var in *installation
	request := catalog.Request{Right: auth.MayManage, Priority: journal.Metadata}
	if d.disk != nil && d.advances {
		request.Disk, request.NeedsMappedWrites = d.disk, true
	}
	err = d.Catalog.Change(ctx, d.caller, request, func(ch *catalog.Change) error {
		in = &installation{diskReceiver: d, ch: ch, edited: map[*catalog.Entry]*record.Entry{}}
		return in.build(finish, request.Disk)
	})
	if err != nil {
		return "", err
	}
	return in.records[d.head.GetId()].GetName(), in.swap.TellCaches()
}
