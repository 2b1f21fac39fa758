package fleet

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// drainMoves is how many tenants a drain moves at once.
const drainMoves = 4

// RemoveCluster is part of the FleetService.
func (f *Fleet) RemoveCluster(
	ctx context.Context, r *coppicev1.RemoveClusterRequest,
) (*coppicev1.RemoveClusterResponse, error) {
	response, err := askDirectory[*coppicev1.RemoveClusterResponse](ctx, f, r)
	isForSelf := r.GetName() == f.membership.Load().Me().GetName() && f.directory.Load() == nil
	if _, silent := errors.AsType[unreachable](err); silent && r.GetForce() && isForSelf {
		return &coppicev1.RemoveClusterResponse{}, f.secede(ctx)
	}
	return response, err
}

// secede leaves a fleet without its directory's consent.
func (f *Fleet) secede(ctx context.Context) error {
	if err := f.adopting.acquire(ctx); err != nil {
		return err
	}
	defer f.adopting.release()
	for _, move := range f.engine.Moves() {
		return errs.New(engine.ErrBusy, "tenant %q is still being sent from or to this cluster", move.Tenant)
	}
	return f.leave()
}

func (d *directory) remove(ctx context.Context, r *coppicev1.RemoveClusterRequest) error {
	view, err := d.publish(ctx)
	if err != nil {
		return err
	}
	m, err := memberNamed(view, r.GetName())
	if err != nil {
		return err
	}
	if m.GetId() == view.GetDirectory() {
		return d.dissolve(ctx)
	}
	if r.GetForce() {
		return d.change(ctx, func(view *message.View) error {
			if move := view.MoveInvolving(m.GetId()); move != nil {
				return errMoving(view, move)
			}
			view.DropMember(m.GetId())
			return nil
		})
	}
	if err := d.checkDrain(ctx, view, m); err != nil {
		return fmt.Errorf("cluster %s cannot be drained: %w", m.GetName(), err)
	}
	return d.changeMember(ctx, m.GetId(), func(m *message.Member) {
		m.State, m.DrainFailure = message.State_STATE_DRAINING, ""
	})
}

// dissolve ends a fleet whose last member is the directory's own cluster.
func (d *directory) dissolve(ctx context.Context) error {
	for _, l := range []lock{d.f.adding, d.changing, d.f.adopting} {
		if err := l.acquire(ctx); err != nil {
			return err
		}
		defer l.release()
	}
	if view := d.latest(); len(view.GetMembers()) > 1 {
		return errs.New(engine.ErrInvalid, "cluster %s holds the fleet's directory, so it is the last to leave; "+
			"remove the others first, or keep it and move its tenants", view.Member(view.GetDirectory()).GetName())
	}
	if err := d.f.leave(); err != nil {
		return err
	}
	d.stop()
	d.f.directory.Store(nil)
	return nil
}

// checkDrain refuses a drain that could not end, before it has moved anything.
func (d *directory) checkDrain(ctx context.Context, view *message.View, m *message.Member) error {
	measured := loads{}
	var others []*message.Member
	for r := range askEach[*message.Load](ctx, d.f, view.Serving(), &message.Measure{ListTenants: true}) {
		measured[r.from.GetId()] = r.answer
		if r.from != m {
			others = append(others, r.from)
		} else if r.err != nil {
			return fmt.Errorf("%w; if it is lost for good, pass --force", r.err)
		}
	}
	for _, tenant := range measured[m.GetId()].GetTenants() {
		if view.MoveOf(tenant.GetName()) != nil {
			continue
		}
		if err := checkBucket(tenant, ""); err != nil {
			return err
		}
		to, err := measured.lightest(others, tenant)
		if err != nil {
			return err
		}
		measured.add(to.GetId(), tenant)
	}
	return nil
}

// drain moves a member's tenants away, and then drops it. If a tenant cannot be moved, the member stays, and is active
// again.
func (d *directory) drain(id uint64) error {
	for {
		view, err := d.publish(d.ctx)
		if err != nil || !view.Member(id).Draining() {
			return err
		}
		err = d.drainOnce(view, view.Member(id))
		if err != nil && isTransient(err) {
			return err
		}
		if err != nil {
			return d.changeMember(d.ctx, id, func(m *message.Member) {
				m.State, m.DrainFailure = message.State_STATE_ACTIVE, errorText(err)
			})
		}
	}
}

func (d *directory) drainOnce(view *message.View, m *message.Member) error {
	if move := view.MoveInvolving(m.GetId()); move != nil {
		return d.awaitMove(d.ctx, move)
	}
	load, err := ask[*message.Load](d.ctx, d.f, m, &message.Measure{ListTenants: true})
	if err != nil {
		return err
	}
	if len(load.GetTenants()) > 0 {
		moves, ctx := errgroup.WithContext(d.ctx)
		moves.SetLimit(drainMoves)
		for _, tenant := range load.GetTenants() {
			moves.Go(func() error { return d.evict(ctx, m.GetId(), tenant) })
		}
		return moves.Wait()
	}
	if load.GetBusy() {
		return backoff.Sleep(d.ctx, 50*time.Millisecond)
	}
	if err := d.keepImages(m); err != nil {
		return err
	}
	return d.change(d.ctx, func(next *message.View) error {
		if next.GetRevision() != view.GetRevision()+1 { // It may have been active again meanwhile, and taken a tenant.
			return errUnchanged
		}
		next.DropMember(m.GetId())
		return nil
	})
}

// keepImages copies the images of a member that is leaving to the directory's cluster, so that the fleet keeps them.
func (d *directory) keepImages(m *message.Member) error {
	images, err := ask[*message.Images](d.ctx, d.f, m, &message.ListImages{})
	if err != nil {
		return err
	}
	for _, image := range images.GetImages() {
		if image.GetIsCopy() {
			continue
		}
		ref, err := engine.ParseRef(image.GetRef())
		if err != nil {
			return err
		}
		if err := d.f.FetchImage(d.ctx, ref); ignore(engine.ErrNotFound, err) != nil { // It may have been unshared.
			return fmt.Errorf("keep its images on the directory's cluster: %w", err)
		}
	}
	return nil
}

// evict moves one tenant of a member that is still draining, and waits for the outcome.
func (d *directory) evict(ctx context.Context, id uint64, tenant *message.TenantLoad) error {
	if ctx.Err() != nil || !d.latest().Member(id).Draining() {
		return ctx.Err()
	}
	to, err := d.leastLoaded(ctx, tenant)
	if err != nil {
		return err
	}
	begun, err := d.move(ctx, &coppicev1.MoveTenantRequest{Tenant: tenant.GetName(), Cluster: to.GetName()})
	if err != nil {
		return ignore(errNoTenant, err)
	}
	if move := d.latest().MoveOf(tenant.GetName()); move != nil {
		if err := d.awaitMove(ctx, move); err != nil {
			return err
		}
	}
	p, err := d.placement(tenant.GetName())
	if last := p.GetLastMove(); last.GetGeneration() == begun.GetGeneration() && last.GetStage() == stageAbandoned {
		return fmt.Errorf("the move of tenant %q was abandoned: %s", tenant.GetName(), last.GetFault())
	}
	return err
}
