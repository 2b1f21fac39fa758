package fleet

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// CreateTenant makes a tenant on the cluster that the request names, or on the least loaded that its regions allow.
func (f *Fleet) CreateTenant(
	ctx context.Context, r *coppicev1.CreateTenantRequest,
) (*coppicev1.CreateTenantResponse, error) {
	change := &message.ChangeTenant{Change: &message.ChangeTenant_Create{Create: r}}
	tenant, err := f.changeTenantAt(ctx, r.GetName(), change, func() (*message.Member, error) {
		regions := r.GetSettings().GetRegions().GetNames()
		place := &message.Place{Tenant: r.GetName(), Cluster: r.GetCluster(), Regions: regions}
		return askDirectory[*message.Member](ctx, f, place)
	})
	return &coppicev1.CreateTenantResponse{Tenant: tenant}, err
}

// SetTenant changes the settings of any cluster's tenant.
func (f *Fleet) SetTenant(ctx context.Context, r *coppicev1.SetTenantRequest) (*coppicev1.SetTenantResponse, error) {
	change := &message.ChangeTenant{Change: &message.ChangeTenant_Set{Set: r}}
	tenant, err := f.changeTenantAt(ctx, r.GetName(), change, f.findMember(ctx, r.GetName()))
	return &coppicev1.SetTenantResponse{Tenant: tenant}, err
}

// RemoveTenant removes any cluster's tenant.
func (f *Fleet) RemoveTenant(
	ctx context.Context, r *coppicev1.RemoveTenantRequest,
) (*coppicev1.RemoveTenantResponse, error) {
	change := &message.ChangeTenant{Change: &message.ChangeTenant_Remove{Remove: r}}
	_, err := f.changeTenantAt(ctx, r.GetName(), change, f.findMember(ctx, r.GetName()))
	if errors.Is(err, errNoTenant) { // It may be repeating a removal here, of which the engine has the receipt.
		_, err = f.changeTenant(ctx, change)
	}
	return &coppicev1.RemoveTenantResponse{}, err
}

// findMember returns a function that finds a tenant's member afresh.
func (f *Fleet) findMember(ctx context.Context, tenant string) func() (*message.Member, error) {
	return func() (*message.Member, error) {
		f.routes.forget(locator{tenant: tenant})
		route, err := f.RouteTenant(ctx, tenant, "")
		if err != nil {
			return nil, err
		}
		return memberNamed(f.membership.Load().GetView(), route.Cluster.Name)
	}
}

// changeTenantAt has a change made by the member that choose returns, or here if the tenant is no business of a fleet.
func (f *Fleet) changeTenantAt(
	ctx context.Context, name string, change *message.ChangeTenant, choose func() (*message.Member, error),
) (*coppicev1.Tenant, error) {
	if err := engine.CheckName(name); err != nil {
		return nil, err
	}
	if name == recordsTenant {
		return nil, errs.New(engine.ErrInvalid, "the tenant %q belongs to the server, for its fleet's records", name)
	}
	id, age := control.RequestID(ctx)
	change.RequestId, change.AgeNanos = []byte(id), int64(age)
	if StaysWithCluster(name) {
		return f.changeTenant(ctx, change)
	}
	if err := f.awaitLoaded(ctx); err != nil {
		return nil, err
	}
	if f.membership.Load().Me() == nil {
		return f.changeTenant(ctx, change)
	}
	m, err := choose()
	if err != nil {
		return nil, err
	}
	return ask[*coppicev1.Tenant](ctx, f, m, change)
}

// changeTenant makes a change to a tenant of this cluster, unless it has done so for the same request.
func (f *Fleet) changeTenant(ctx context.Context, call *message.ChangeTenant) (*coppicev1.Tenant, error) {
	var tenant engine.Tenant
	change := func(ctx context.Context) (err error) {
		switch c := call.GetChange().(type) {
		case *message.ChangeTenant_Create:
			tenant, err = f.createHere(ctx, c.Create)
		case *message.ChangeTenant_Set:
			tenant, err = f.setHere(ctx, c.Set)
		case *message.ChangeTenant_Remove:
			err = f.removeHere(ctx, c.Remove)
		default:
			err = errOlder
		}
		return err
	}
	if len(call.GetRequestId()) == 0 {
		err := change(ctx)
		return f.describe(tenant), err
	}
	receipt, err := f.engine.Once(ctx, "fleet "+string(call.GetRequestId()), time.Duration(call.GetAgeNanos()), change)
	if receipt == nil || err != nil {
		return f.describe(tenant), err
	}
	if call.GetCreate() == nil { // The first attempt may have ended before the bucket had its change.
		err = f.engine.ConfirmWithdrawal(ctx)
	}
	return f.describe(receipt.Tenant), err
}

func (f *Fleet) describe(t engine.Tenant) *coppicev1.Tenant {
	tenant := control.TenantMessage(t)
	tenant.Cluster = f.membership.Load().Me().GetName()
	return tenant
}

func (f *Fleet) createHere(ctx context.Context, r *coppicev1.CreateTenantRequest) (_ engine.Tenant, err error) {
	name, claimed := r.GetName(), false
	if f.has(name) {
		return engine.Tenant{}, errs.New(engine.ErrExists, "tenant %q already exists", name)
	}
	defer func() {
		if err != nil && claimed {
			f.releaseName(ctx, name)
		}
	}()
	release, err := f.lockUnmoving(ctx, name)
	if err != nil {
		return engine.Tenant{}, err
	}
	defer release()
	me := f.membership.Load().Me()
	if r.GetCluster() != "" && me == nil {
		return engine.Tenant{}, errNoFleet
	}
	if r.GetCluster() != "" && r.GetCluster() != me.GetName() {
		return engine.Tenant{}, errs.New(engine.ErrExists, "tenant %q already exists, on cluster %s",
			name, me.GetName())
	}
	if err := f.checkRegions(r.GetSettings()); err != nil {
		return engine.Tenant{}, err
	}
	if me != nil && !StaysWithCluster(name) {
		if _, err := askDirectory[*message.Done](ctx, f, &message.Claim{Tenant: name}); err != nil {
			return engine.Tenant{}, err
		}
		claimed = true
		if err := f.checkUnmoving(name); err != nil { // The view may be one that the answer failed to replace.
			return engine.Tenant{}, err
		}
		// The request's own context would give its receipt to this change.
		if err := f.discardArrival(f.ctx, name); err != nil {
			return engine.Tenant{}, err
		}
	}
	return f.engine.CreateTenant(ctx, name, control.TenantOptions(r.GetSettings()))
}

func (f *Fleet) setHere(ctx context.Context, r *coppicev1.SetTenantRequest) (engine.Tenant, error) {
	if r.GetSettings().GetRegions() != nil {
		defer f.tellToForget(ctx, r.GetName())
		release, err := f.lockUnmoving(ctx, r.GetName())
		if err != nil {
			return engine.Tenant{}, err
		}
		defer release()
		if err := f.checkRegions(r.GetSettings()); err != nil {
			return engine.Tenant{}, fmt.Errorf("%w; allow both regions, move the tenant, and then allow only one", err)
		}
	}
	return f.engine.SetTenant(ctx, r.GetName(), control.TenantOptions(r.GetSettings()))
}

func (f *Fleet) removeHere(ctx context.Context, r *coppicev1.RemoveTenantRequest) error {
	name := r.GetName()
	release, err := f.lockUnmoving(ctx, name)
	if err != nil {
		return err
	}
	err = f.opts.Removing(name, func() error {
		return f.engine.RemoveTenant(ctx, name, engine.RemoveOptions{Force: r.GetForce()})
	})
	release()
	if err == nil && !StaysWithCluster(name) {
		f.releaseName(ctx, name)
		f.tellToForget(ctx, name)
	}
	return err
}

// checkRegions refuses settings whose regions leave this cluster out.
func (f *Fleet) checkRegions(s *coppicev1.TenantSettings) error {
	regions := s.GetRegions().GetNames()
	if self, isMember := f.Self(); isMember && !Allows(regions, self.Region) {
		return errRegion(regions, self.Name, self.Region)
	}
	return nil
}

func errRegion(regions []string, cluster, region string) error {
	where := "in " + region
	if region == "" {
		where = "in no region"
	}
	return errs.New(engine.ErrInvalid, "the tenant may be only in the region %s, and cluster %s is %s",
		strings.Join(regions, " or "), cluster, where)
}

// lockUnmoving takes the lock of a tenant that has no unfinished move. A move that begins later waits for the lock.
func (f *Fleet) lockUnmoving(ctx context.Context, tenant string) (release func(), err error) {
	if f.checkUnmoving(tenant) != nil {
		f.greetDirectory(ctx) // The move may have just ended.
	}
	if err := f.checkUnmoving(tenant); err != nil {
		return nil, err
	}
	release, err = f.names.acquire(ctx, tenant)
	if err != nil {
		return nil, err
	}
	if err := f.checkUnmoving(tenant); err != nil {
		release()
		return nil, err
	}
	return release, nil
}

func (f *Fleet) checkUnmoving(tenant string) error {
	view := f.membership.Load().GetView()
	if move := view.MoveOf(tenant); move != nil {
		return errMoving(view, move)
	}
	return nil
}

func errMoving(view *message.View, move *message.Move) error {
	return errs.New(engine.ErrBusy, "tenant %q is moving to cluster %s; wait for the move, or abandon it",
		move.GetTenant(), view.Member(move.GetTo()).GetName())
}

// releaseName tells the directory that a name may be free. If that fails, the next claim of the name finds out.
func (f *Fleet) releaseName(ctx context.Context, tenant string) {
	ctx, cancel := context.WithTimeout(ctx, quickTimeout)
	defer cancel()
	_, _ = askDirectory[*message.Done](ctx, f, &message.Release{Tenant: tenant})
}

// tellToForget has each member drop its routes to a tenant. One that misses this does so within routeLifetime.
func (f *Fleet) tellToForget(ctx context.Context, tenant string) {
	f.tell(ctx, f.membership.Load().GetView().Serving(), &message.Forget{Tenant: tenant})
}

// ListTenants lists the tenants of every cluster that answers, and this cluster's own default tenant.
func (f *Fleet) ListTenants(
	ctx context.Context, r *coppicev1.ListTenantsRequest,
) (*coppicev1.ListTenantsResponse, error) {
	if _, err := rpc.DecodeCursor(r); err != nil {
		return nil, err
	}
	oneMore := proto.CloneOf(r) // The extra tenant shows whether another page follows.
	if r.GetLimit() > 0 {
		oneMore.Limit = max(r.GetLimit(), r.GetLimit()+1)
	}
	all, err := f.listOwnTenants(ctx, oneMore)
	if err != nil {
		return nil, err
	}
	for reply := range askEach[*coppicev1.ListTenantsResponse](ctx, f, f.others(), oneMore) {
		if reply.err != nil {
			all.UnreachableClusters = append(all.UnreachableClusters, reply.from.GetName())
		}
		all.Tenants = append(all.Tenants, slices.DeleteFunc(reply.answer.GetTenants(), func(t *coppicev1.Tenant) bool {
			return StaysWithCluster(t.GetName())
		})...)
	}
	slices.Sort(all.UnreachableClusters)
	slices.SortFunc(all.Tenants, func(a, b *coppicev1.Tenant) int { return strings.Compare(a.GetName(), b.GetName()) })
	// At the end of a move, both clusters list the tenant for a moment.
	all.Tenants = slices.CompactFunc(all.Tenants, func(a, b *coppicev1.Tenant) bool {
		return a.GetName() == b.GetName()
	})
	all.Tenants, all.NextCursor, err = rpc.Page(all.Tenants, r, (*coppicev1.Tenant).GetName)
	return all, err
}

// listOwnTenants returns a page of this cluster's tenants. Those that stay with it do not count towards the limit.
func (f *Fleet) listOwnTenants(
	ctx context.Context, r *coppicev1.ListTenantsRequest,
) (*coppicev1.ListTenantsResponse, error) {
	tenants, err := f.engine.Tenants(ctx)
	if err != nil {
		return nil, err
	}
	after, err := rpc.DecodeCursor(r)
	page, counted := &coppicev1.ListTenantsResponse{}, int32(0)
	for _, t := range tenants {
		if t.Name <= after || t.Name == recordsTenant {
			continue
		}
		page.Tenants = append(page.Tenants, f.describe(t))
		if StaysWithCluster(t.Name) {
			continue
		}
		counted++
		if counted == r.GetLimit() {
			break
		}
	}
	return page, err
}
