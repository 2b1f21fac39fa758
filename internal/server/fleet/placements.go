package fleet

import (
	"context"
	"fmt"
	"slices"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// A placement may outlive its tenant, since a member can crash after a claim, and can remove a tenant while the
// directory is down. So before the directory refuses a name, it asks the member that has it.

// placement returns a tenant's record, which is empty if there is none.
func (d *directory) placement(tenant string) (*message.Placement, error) {
	if err := engine.CheckName(tenant); err != nil {
		return nil, err
	}
	p := &message.Placement{}
	_, err := d.f.records.read(placementFile(tenant), p)
	return p, err
}

// holder returns the member that has a tenant, or nil if the name is free. It needs the name's lock.
func (d *directory) holder(ctx context.Context, tenant string) (*message.Member, error) {
	view := d.latest()
	if move := view.MoveOf(tenant); move != nil {
		return view.Member(move.GetFrom()), nil
	}
	p, err := d.placement(tenant)
	if err != nil || p.GetMember() == 0 {
		return nil, err
	}
	if m := view.Member(p.GetMember()); m != nil {
		held, err := ask[*message.Held](ctx, d.f, m, &message.Holds{Tenant: tenant})
		if err != nil {
			return nil, fmt.Errorf("tenant %q was last on cluster %s, and may still be: %w", tenant, m.GetName(), err)
		}
		if held.GetHeld() {
			return m, nil
		}
	}
	return nil, d.f.records.remove(placementFile(tenant))
}

// place returns the member on which to make a tenant. If the tenant exists, that is the member that has it, which can
// tell a repeated request from a clash.
func (d *directory) place(ctx context.Context, call *message.Place) (*message.Member, error) {
	release, err := d.names.acquire(ctx, call.GetTenant())
	if err != nil {
		return nil, err
	}
	defer release()
	if holder, err := d.holder(ctx, call.GetTenant()); holder != nil || err != nil {
		return holder, err
	}
	tenant := &message.TenantLoad{Name: call.GetTenant(), Load: tenantLoad(0, 0), Regions: call.GetRegions()}
	if call.GetCluster() == "" {
		return d.leastLoaded(ctx, tenant)
	}
	m, err := memberNamed(d.latest(), call.GetCluster())
	if err != nil {
		return nil, err
	}
	return m, checkWelcome(m, tenant)
}

// claim gives a name to a member.
func (d *directory) claim(ctx context.Context, tenant string, id uint64) error {
	view, err := d.publish(ctx)
	if err != nil {
		return err
	}
	if m := view.Member(id); !m.Active() {
		return errs.New(engine.ErrUnavailable, "cluster %s is joining or leaving the fleet, and takes no new tenant",
			m.GetName())
	}
	if err := d.reserve(ctx, tenant, id); err != nil {
		return err
	}
	return d.f.records.flush(ctx)
}

// reserve records that a name is a member's, unless another has a tenant of that name.
func (d *directory) reserve(ctx context.Context, tenant string, id uint64) error {
	release, err := d.names.acquire(ctx, tenant)
	if err != nil {
		return err
	}
	defer release()
	p, err := d.placement(tenant)
	if err != nil {
		return err
	}
	if p.GetMember() != id || d.latest().MoveOf(tenant) != nil {
		holder, err := d.holder(ctx, tenant)
		if err != nil {
			return err
		}
		if holder != nil {
			return errs.New(engine.ErrExists, "tenant %q already exists, on cluster %s", tenant, holder.GetName())
		}
	}
	return d.f.records.write(placementFile(tenant), &message.Placement{Member: id})
}

// isTaken reports whether some member has a tenant, and frees the name if none has.
func (d *directory) isTaken(ctx context.Context, tenant string) (bool, error) {
	release, err := d.names.acquire(ctx, tenant)
	if err != nil {
		return false, err
	}
	defer release()
	holder, err := d.holder(ctx, tenant)
	return holder != nil, err
}

// holds answers the directory, which keeps the name's lock meanwhile. A creation that begins here after this check
// therefore makes its claim after the directory has acted on the answer.
func (f *Fleet) holds(ctx context.Context, tenant string) (*message.Held, error) {
	if err := f.engine.Confirm(); err != nil {
		return nil, err
	}
	if slices.Contains(f.names.locked(), tenant) || f.has(tenant) {
		return &message.Held{Held: true}, nil
	}
	return &message.Held{}, f.records.flush(ctx) // A restore from the bucket must not bring the tenant back.
}

// has reports whether this cluster serves a tenant, or has sealed it and is still sending it.
func (f *Fleet) has(tenant string) bool {
	where := f.engine.WhereIsTenant(tenant)
	return where.Here || where.MovedTo != ""
}
