package fleet

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// tenantLoad counts one for the tenant, one for each open session, and one for each GiB.
func tenantLoad(sessions int, usedBytes int64) float64 {
	return 1 + float64(sessions) + float64(usedBytes)/(1<<30)
}

// measure describes this cluster's load and room.
func (f *Fleet) measure(ctx context.Context, call *message.Measure) (*message.Load, error) {
	busy := len(f.names.locked()) > 0 // This comes first, so that a tenant in the making shows in one way or the other.
	status, err := f.engine.Status(ctx)
	if err != nil {
		return nil, err
	}
	load := &message.Load{Busy: busy, RoomBytes: roomOf(status), Cluster: &coppicev1.FleetCluster{
		Up: true, Fault: errorText(status.Fault), UsedBytes: status.LiveBytes, FreeBytes: status.HostFreeBytes,
	}}
	tenants, err := f.tenantsToMeasure(ctx, call.GetTenant())
	if err != nil {
		return nil, err
	}
	for _, t := range tenants {
		sessions := f.countSessions(ctx, t)
		measured := &message.TenantLoad{
			Name: t.Name, Load: tenantLoad(sessions, t.Used), UsedBytes: t.Used, Regions: t.Regions,
			OwnBucket: t.Bucket.URL != "",
		}
		if t.Name == engine.DefaultTenant {
			load.Cluster.Load += measured.GetLoad() - tenantLoad(0, 0)
		}
		if StaysWithCluster(t.Name) {
			continue
		}
		load.Cluster.Load += measured.GetLoad()
		load.Cluster.Tenants++
		load.Cluster.Disks += int32(t.Disks)
		load.Cluster.Sessions += int32(sessions)
		if call.GetListTenants() || call.GetTenant() != "" {
			load.Tenants = append(load.Tenants, measured)
		}
	}
	return load, nil
}

// tenantsToMeasure returns every tenant, or else the one that is named if it is here.
func (f *Fleet) tenantsToMeasure(ctx context.Context, name string) ([]engine.Tenant, error) {
	if name == "" {
		return f.engine.Tenants(ctx)
	}
	tenant, err := f.engine.DescribeTenant(ctx, name)
	if err != nil {
		return nil, ignore(engine.ErrMoved, ignore(engine.ErrNotFound, err))
	}
	return []engine.Tenant{tenant}, nil
}

func roomOf(status engine.Status) int64 {
	if errors.Is(status.Fault, engine.ErrNoSpace) {
		return 0
	}
	if status.HostOnly {
		return status.HostFreeBytes
	}
	return math.MaxInt64
}

// countSessions counts none for a tenant that has just been sealed or removed.
func (f *Fleet) countSessions(ctx context.Context, t engine.Tenant) (sessions int) {
	if t.Disks == 0 {
		return 0
	}
	a, err := f.engine.In(t.Name)
	if err != nil {
		return 0
	}
	disks, _ := a.Disks(ctx)
	for _, disk := range disks {
		sessions += len(disk.Holders)
	}
	return sessions
}

// checkWelcome refuses a member that may not be given a tenant.
func checkWelcome(m *message.Member, tenant *message.TenantLoad) error {
	if !m.Active() {
		return errs.New(engine.ErrInvalid, "cluster %s is leaving the fleet, and takes no tenant", m.GetName())
	}
	if !Allows(tenant.GetRegions(), m.GetRegion()) {
		return errRegion(tenant.GetRegions(), m.GetName(), m.GetRegion())
	}
	return nil
}

func checkRoom(m *message.Member, load *message.Load, tenant *message.TenantLoad) error {
	if room := load.GetRoomBytes(); room == 0 || room < tenant.GetUsedBytes() && !tenant.GetOwnBucket() {
		return errs.New(engine.ErrNoSpace, "cluster %s is too full for tenant %q, which stores %s: it has room for %s",
			m.GetName(), tenant.GetName(), humanize.IBytes(uint64(tenant.GetUsedBytes())),
			humanize.IBytes(uint64(room)))
	}
	return nil
}

// loads are the members' answers to a Measure, by id. A member that did not answer has none.
type loads map[uint64]*message.Load

// lightest returns the member that is best for a tenant, or else why the last one that its regions allow is not fit.
func (l loads) lightest(members []*message.Member, tenant *message.TenantLoad) (*message.Member, error) {
	unfit := errs.New(engine.ErrInvalid, "no other cluster of the fleet can take tenant %q", tenant.GetName())
	if regions := tenant.GetRegions(); len(regions) > 0 {
		unfit = errs.New(engine.ErrInvalid, "no cluster that can take tenant %q is in the region %s",
			tenant.GetName(), strings.Join(regions, " or "))
	}
	var fit []*message.Member
	for _, m := range members {
		if checkWelcome(m, tenant) != nil {
			continue
		}
		if l[m.GetId()] == nil {
			unfit = errs.New(engine.ErrUnavailable, "cluster %s could take tenant %q, but does not answer",
				m.GetName(), tenant.GetName())
		} else if err := checkRoom(m, l[m.GetId()], tenant); err != nil {
			unfit = err
		} else {
			fit = append(fit, m)
		}
	}
	if len(fit) == 0 {
		return nil, unfit
	}
	return slices.MinFunc(fit, func(a, b *message.Member) int {
		x, y := l[a.GetId()].GetCluster(), l[b.GetId()].GetCluster()
		// One with no fault comes first.
		return cmp.Or(min(len(x.GetFault()), 1)-min(len(y.GetFault()), 1), cmp.Compare(x.GetLoad(), y.GetLoad()))
	}), nil
}

// add counts a tenant towards a member's load.
func (l loads) add(member uint64, tenant *message.TenantLoad) {
	l[member].Cluster.Load += tenant.GetLoad()
	l[member].RoomBytes = max(0, l[member].GetRoomBytes()-tenant.GetUsedBytes())
}

// loadCache keeps the members' loads for a millisecond for each tenant that was counted, so that measuring costs each
// placement the same in a fleet of any size. It keeps them longer if a member did not answer, since that is slow too.
type loadCache struct {
	mu      sync.Mutex
	loads   loads
	expires time.Time
}

// choose returns the lightest member by the cached loads, and counts the tenant towards it.
func (c *loadCache) choose(members []*message.Member, tenant *message.TenantLoad) (*message.Member, error) {
	m, err := c.loads.lightest(members, tenant)
	if err == nil {
		c.loads.add(m.GetId(), tenant)
	}
	return m, err
}

func (d *directory) leastLoaded(ctx context.Context, tenant *message.TenantLoad) (*message.Member, error) {
	c, members := &d.loads, d.latest().Serving()
	if m := c.chooseIfFresh(members, tenant); m != nil {
		return m, nil
	}
	measured, lifetime := loads{}, time.Duration(0)
	for r := range askEach[*message.Load](ctx, d.f, members, &message.Measure{}) {
		measured[r.from.GetId()] = r.answer
		lifetime += time.Duration(r.answer.GetCluster().GetTenants()) * time.Millisecond
		if r.err != nil {
			lifetime += quickTimeout
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.loads, c.expires = measured, time.Now().Add(lifetime)
	return c.choose(members, tenant)
}

func (c *loadCache) chooseIfFresh(members []*message.Member, tenant *message.TenantLoad) *message.Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !time.Now().Before(c.expires) || len(members) != len(c.loads) {
		return nil
	}
	m, _ := c.choose(members, tenant) // A refusal goes by new measurements.
	return m
}

const (
	maxSuggestions = 5
	// A move is suggested only if two loads differ by this fraction of the higher.
	toleratedImbalance = 0.2
)

// suggest returns a few moves that would even out the loads, which must list their tenants. It changes the loads.
func (l loads) suggest(view *message.View) (moves []*coppicev1.SuggestedMove) {
	for len(moves) < maxSuggestions {
		var best *message.TenantLoad
		var from, to *message.Member
		bestGain := 0.0
		for _, source := range view.GetMembers() {
			for _, tenant := range l[source.GetId()].GetTenants() {
				destination, gain := l.gainOfMoving(view, source, tenant)
				if gain > bestGain {
					best, from, to, bestGain = tenant, source, destination, gain
				}
			}
		}
		if best == nil {
			break
		}
		moves = append(moves, &coppicev1.SuggestedMove{Tenant: best.GetName(), From: from.GetName(), To: to.GetName()})
		source := l[from.GetId()]
		source.Tenants = slices.DeleteFunc(source.Tenants, func(t *message.TenantLoad) bool { return t == best })
		source.Cluster.Load -= best.GetLoad()
		l.add(to.GetId(), best)
	}
	return moves
}

// gainOfMoving returns the best member for a tenant, and how much a move there would lower the higher of the two loads.
// It is zero for a move that is not worth making.
func (l loads) gainOfMoving(
	view *message.View, source *message.Member, tenant *message.TenantLoad,
) (*message.Member, float64) {
	destination, err := l.lightest(view.GetMembers(), tenant)
	if err != nil || !source.Active() || view.MoveOf(tenant.GetName()) != nil {
		return nil, 0
	}
	high, low := l[source.GetId()].GetCluster().GetLoad(), l[destination.GetId()].GetCluster().GetLoad()
	gain := min(tenant.GetLoad(), high-low-tenant.GetLoad())
	if high-low < toleratedImbalance*high || gain < tenantLoad(0, 0)/2 {
		return nil, 0
	}
	return destination, gain
}
