package auth

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file ends every caller of a tenant when the tenant is sealed for a move.

// Move returns the tenant's latest move, which may be nil.
func (t *Tenant) Move() *record.Move { return t.Settings().GetMove() }

// Sealed reports whether the tenant has left, and is kept only until its destination has flushed it.
func (t *Tenant) Sealed() bool { return t.Move().GetStage() == record.Move_STAGE_SEALED }

// Arriving reports whether the tenant is being copied here, and is still served elsewhere.
func (t *Tenant) Arriving() bool { return t.Move().GetStage() == record.Move_STAGE_ARRIVING }

// Served reports whether callers may act in the tenant.
func (t *Tenant) Served() bool { return !t.Sealed() && !t.Arriving() }

// visits holds a context for the operator, and for each administrator's token, that has acted in a tenant.
type visits struct {
	mu    sync.Mutex
	all   []visit // Most tenants have one, for which a map would take several times the memory.
	ended error
}

type visit struct {
	own, ctx context.Context
	cancel   context.CancelCauseFunc
}

// visit returns a context that ends with an administrator's own, or when the tenant is sealed.
func (t *Tenant) visit(own context.Context) context.Context {
	if t.ID() == record.DefaultTenant { // It never moves.
		return own
	}
	v := &t.visits
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, known := range v.all {
		if known.own == own {
			return known.ctx
		}
	}
	ctx, cancel := context.WithCancelCause(own)
	if v.ended != nil {
		cancel(v.ended)
		return ctx
	}
	v.all = slices.DeleteFunc(v.all, func(old visit) bool { return old.ctx.Err() != nil })
	v.all = append(v.all, visit{own, ctx, cancel})
	return ctx
}

func (v *visits) end(reason error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.ended = reason
	for _, visit := range v.all {
		visit.cancel(reason)
	}
}

// endVisitsSoon frees the contexts of a removed tenant. The request that removed it may be using one, and must finish.
func (t *Tenant) endVisitsSoon() {
	time.AfterFunc(time.Minute, func() {
		t.visits.end(errs.New(errs.ErrNotFound, "tenant %q was removed", t.Name()))
	})
}

// endCallers needs the registry locked.
func (r *Registry) endCallers(t *Tenant) {
	t.visits.end(errs.ErrMoved)
	for _, token := range r.tokens {
		if token.tenant == t {
			token.end(errs.ErrMoved)
		}
	}
}

// Moving returns the tenants that are being sent, are sealed or are arriving, in no order.
func (r *Registry) Moving() (tenants []*Tenant) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, t := range r.tenantsByName {
		if !t.Served() || t.Move().GetStage() == record.Move_STAGE_SENDING {
			tenants = append(tenants, t)
		}
	}
	return tenants
}
