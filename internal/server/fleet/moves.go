package fleet

import (
	"context"
	"fmt"
	"slices"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// maxMoves bounds the view, which goes with every call.
const maxMoves = 64

// These are the stages of a coppicev1.TenantMove.
const (
	stageCopying   = "copying"
	stageSealed    = "sealed"
	stageDone      = "done"
	stageAbandoned = "abandoned"
	stageUnknown   = "unknown"
)

func hasEnded(status *coppicev1.TenantMove) bool {
	return status.GetStage() == stageDone || status.GetStage() == stageAbandoned
}

// statusOf describes a move as far as a view tells.
func statusOf(view *message.View, move *message.Move, stage string) *coppicev1.TenantMove {
	return &coppicev1.TenantMove{
		Tenant: move.GetTenant(), Generation: move.GetGeneration(), Stage: stage,
		From: view.Member(move.GetFrom()).GetName(), To: view.Member(move.GetTo()).GetName(),
	}
}

// move begins a move, once it has found nothing that would stop it.
func (d *directory) move(ctx context.Context, r *coppicev1.MoveTenantRequest) (*coppicev1.TenantMove, error) {
	if StaysWithCluster(r.GetTenant()) {
		return nil, errs.New(engine.ErrInvalid, "each cluster has its own tenant %q, which cannot move", r.GetTenant())
	}
	release, err := d.names.acquire(ctx, r.GetTenant())
	if err != nil {
		return nil, err
	}
	defer release()
	view, err := d.publish(ctx)
	if err != nil {
		return nil, err
	}
	to, err := memberNamed(view, r.GetCluster())
	if err != nil {
		return nil, err
	}
	if move := view.MoveOf(r.GetTenant()); move != nil {
		if move.GetTo() != to.GetId() {
			return nil, errMoving(view, move)
		}
		return statusOf(view, move, stageCopying), nil
	}
	from, tenant, err := d.measureTenant(ctx, view, r.GetTenant())
	if err != nil {
		return nil, err
	}
	move := &message.Move{Tenant: r.GetTenant(), From: from.GetId(), To: to.GetId(), BucketUrl: r.GetBucket()}
	if from == to {
		return statusOf(view, move, stageDone), nil
	}
	if err := d.checkDestination(ctx, to, tenant, r.GetBucket()); err != nil {
		return nil, err
	}
	err = d.change(ctx, func(view *message.View) error {
		if view.Member(from.GetId()) == nil || !view.Member(to.GetId()).Active() {
			return errs.New(engine.ErrBusy, "cluster %s or %s has just been removed", from.GetName(), to.GetName())
		}
		if len(view.GetMoves()) >= maxMoves {
			return errs.New(engine.ErrBusy, "a fleet makes at most %d moves at once; wait for one to end", maxMoves)
		}
		move.Generation = view.GetRevision()
		view.Moves = append(view.Moves, move)
		return nil
	})
	return statusOf(view, move, stageCopying), err
}

// measureTenant returns a tenant's member, and what that says of the tenant.
func (d *directory) measureTenant(
	ctx context.Context, view *message.View, name string,
) (*message.Member, *message.TenantLoad, error) {
	p, err := d.placement(name)
	if err != nil {
		return nil, nil, err
	}
	if m := view.Member(p.GetMember()); m != nil && !m.Joining() {
		load, err := ask[*message.Load](ctx, d.f, m, &message.Measure{Tenant: name})
		if err != nil {
			return nil, nil, err
		}
		if len(load.GetTenants()) == 1 {
			return m, load.GetTenants()[0], nil
		}
	}
	return nil, nil, errs.New(errNoTenant, "there is no tenant %q", name)
}

func (d *directory) checkDestination(
	ctx context.Context, to *message.Member, tenant *message.TenantLoad, bucketURL string,
) error {
	if err := checkWelcome(to, tenant); err != nil {
		return err
	}
	if err := checkBucket(tenant, bucketURL); err != nil {
		return err
	}
	load, err := ask[*message.Load](ctx, d.f, to, &message.Measure{Tenant: tenant.GetName()})
	if err != nil {
		return fmt.Errorf("tenant %q cannot move to cluster %s: %w", tenant.GetName(), to.GetName(), err)
	}
	return checkRoom(to, load, tenant)
}

func checkBucket(tenant *message.TenantLoad, bucketURL string) error {
	switch {
	case tenant.GetOwnBucket() && bucketURL == "":
		return errs.New(engine.ErrInvalid, "tenant %q has a bucket of its own, so it needs an empty place there to "+
			"move to: 'coppice tenant move %[1]s CLUSTER --bucket URL'", tenant.GetName())
	case bucketURL == "":
		return nil
	case !tenant.GetOwnBucket():
		return errs.New(engine.ErrInvalid, "tenant %q has no bucket of its own, so its move takes none",
			tenant.GetName())
	}
	if err := bucketspec.Check(bucketURL); err != nil {
		return errs.New(engine.ErrInvalid, "%w", err)
	}
	return nil
}

// describeMove describes a tenant's latest move, and can abandon it first.
func (d *directory) describeMove(ctx context.Context, tenant string, abandon bool) (*coppicev1.TenantMove, error) {
	view, err := d.publish(ctx)
	if err != nil {
		return nil, err
	}
	if move := view.MoveOf(tenant); move != nil {
		status, err := d.followMove(ctx, move, &message.Follow{Abandon: abandon, Wait: abandon})
		if err == nil || abandon {
			return status, err
		}
		if d.latest().MoveOf(tenant).GetGeneration() == move.GetGeneration() {
			status = statusOf(view, move, stageUnknown)
			status.Fault = errorText(err)
			return status, nil
		}
	}
	p, err := d.placement(tenant)
	if err != nil {
		return nil, err
	}
	if p.GetLastMove() == nil || abandon && p.GetLastMove().GetStage() != stageAbandoned {
		return nil, errs.New(engine.ErrNotFound, "tenant %q is not moving", tenant)
	}
	return p.GetLastMove(), nil
}

// awaitMove returns once a move has left the view.
func (d *directory) awaitMove(ctx context.Context, move *message.Move) error {
	isListed := func() bool { return d.latest().MoveOf(move.GetTenant()).GetGeneration() == move.GetGeneration() }
	for isListed() {
		if _, err := d.followMove(ctx, move, &message.Follow{Wait: true}); err != nil && isListed() {
			return err
		}
	}
	return nil
}

// followMove asks a move's source how it stands, and records the outcome if it has ended.
func (d *directory) followMove(
	ctx context.Context, move *message.Move, call *message.Follow,
) (*coppicev1.TenantMove, error) {
	call.Generation = move.GetGeneration()
	timeout := quickTimeout
	if call.GetWait() {
		timeout += followWait
	}
	asking, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	status, err := ask[*coppicev1.TenantMove](asking, d.f, d.latest().Member(move.GetFrom()), call)
	if err != nil || !hasEnded(status) {
		return status, err
	}
	return status, d.endMove(ctx, move, status)
}

func (d *directory) endMove(ctx context.Context, move *message.Move, outcome *coppicev1.TenantMove) error {
	release, err := d.names.acquire(ctx, move.GetTenant())
	if err != nil {
		return err
	}
	defer release()
	if d.latest().MoveOf(move.GetTenant()).GetGeneration() != move.GetGeneration() {
		_, err := d.publish(ctx)
		return err
	}
	p := &message.Placement{Member: move.GetFrom(), LastMove: outcome}
	if outcome.GetStage() == stageDone {
		p.Member = move.GetTo()
	}
	if err := d.f.records.write(placementFile(move.GetTenant()), p); err != nil {
		return err
	}
	return d.change(ctx, func(view *message.View) error {
		view.Moves = slices.DeleteFunc(view.Moves, func(m *message.Move) bool {
			return m.GetTenant() == move.GetTenant()
		})
		return nil
	})
}
