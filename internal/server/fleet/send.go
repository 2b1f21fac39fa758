package fleet

import (
	"context"
	"errors"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// followWait is how long a move's source may keep the directory waiting for the outcome.
const followWait = 5 * time.Second

// send takes a move that starts here to its end. It can take up a move at any point, so a restart only runs it again.
func (f *Fleet) send(t *transfer) {
	release, err := f.names.acquire(t.ctx, t.move.GetTenant())
	if err != nil {
		return
	}
	defer release()
	_ = f.retry(t.ctx, "move tenant "+t.move.GetTenant(), func() error {
		err := f.sendOnce(t)
		t.locked(func() { t.fault = err })
		return err
	})
}

func (f *Fleet) sendOnce(t *transfer) error {
	tenant := t.move.GetTenant()
	ctx, cancel := t.newStream()
	defer cancel()
	if !t.isAbandoned() && f.has(tenant) {
		err := f.stream(ctx, t)
		if err != nil && !t.isAbandoned() {
			// A lasting failure ends the move, unless the tenant is sealed. From there it only goes forward.
			if isTransient(err) || f.abandon(t, err) != nil {
				return err
			}
		}
	}
	outcome := stageAbandoned
	if !t.isAbandoned() {
		outcome = stageDone
		if err := f.forgetSandboxes(t.ctx, tenant); err != nil {
			return err
		}
	}
	if err := f.records.flush(t.ctx); err != nil {
		return err
	}
	t.locked(func() { t.outcome = outcome })
	close(t.ended)
	f.opts.Log.Info("a tenant's move has ended", "tenant", tenant, "outcome", outcome)
	return nil
}

// stream connects to the destination, and has the engine send the tenant.
func (f *Fleet) stream(ctx context.Context, t *transfer) error {
	tenant, to := t.move.GetTenant(), f.membership.Load().GetView().Member(t.move.GetTo())
	if where := f.engine.WhereIsTenant(tenant); where.Here && !Allows(where.Regions, to.GetRegion()) {
		return errRegion(where.Regions, to.GetName(), to.GetRegion())
	}
	images, err := f.ownImages(ctx)
	if err != nil {
		return err
	}
	opening, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	conn, _, err := f.open(opening, to, &message.Receive{Generation: t.move.GetGeneration(), Images: images})
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	sandboxes := &sandboxMove{f: f, move: t.move}
	defer sandboxes.end()
	var sentBefore int64
	t.locked(func() { sentBefore = t.progress.SentBytes })
	return f.engine.SendTenant(ctx, tenant, conn, engine.MoveOptions{
		To: to.GetName(), Generation: t.move.GetGeneration(), BucketURL: t.move.GetBucketUrl(),
		BeforeSeal: sandboxes.beforeSeal,
		Progress: func(p engine.PushProgress) {
			p.SentBytes += sentBefore
			t.locked(func() { t.progress, t.fault = p, nil })
		},
	})
}

// abandon ends a move for a reason, unless its tenant is sealed or has gone.
func (f *Fleet) abandon(t *transfer, reason error) error {
	tenant := t.move.GetTenant()
	err := f.engine.AbandonMove(t.ctx, tenant, t.move.GetGeneration())
	if errors.Is(err, engine.ErrSealed) || !f.engine.WhereIsTenant(tenant).Here {
		return errs.New(engine.ErrInvalid, "it is too late to abandon the move of tenant %q, which is sealed; "+
			"let the move end, and then move the tenant back", tenant)
	}
	if err != nil {
		return err
	}
	t.locked(func() {
		if t.abandoned == nil {
			t.abandoned = reason
		}
		t.interrupt()
	})
	return nil
}

// follow describes a move that starts here.
func (f *Fleet) follow(ctx context.Context, call *message.Follow) (*coppicev1.TenantMove, error) {
	t, err := f.transfer(call.GetGeneration())
	if err != nil {
		return nil, err
	}
	if call.GetAbandon() {
		if err := f.abandon(t, errors.New("an administrator asked for that")); err != nil {
			return nil, err
		}
	}
	if call.GetWait() {
		select {
		case <-t.ended:
		case <-time.After(followWait):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return f.describeTransfer(t), nil
}
