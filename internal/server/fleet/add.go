package fleet

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

const maxMembers, maxURLs = 256, 16

// AddCluster is part of the FleetService.
func (f *Fleet) AddCluster(ctx context.Context, r *coppicev1.AddClusterRequest) (*coppicev1.AddClusterResponse, error) {
	if err := engine.CheckName(r.GetName()); err != nil {
		return nil, err
	}
	if err := checkURLs(r.GetUrls()); err != nil {
		return nil, err
	}
	if err := f.awaitLoaded(ctx); err != nil {
		return nil, err
	}
	if err := f.found(ctx, r); err != nil {
		return nil, err
	}
	if d := f.directory.Load(); d != nil {
		return &coppicev1.AddClusterResponse{}, d.add(ctx, r)
	}
	return askDirectory[*coppicev1.AddClusterResponse](ctx, f, r)
}

func checkURLs(urls []string) error {
	if len(urls) == 0 || len(urls) > maxURLs {
		return errs.New(engine.ErrInvalid, "a cluster has 1 to %d URLs", maxURLs)
	}
	for _, text := range urls {
		u, err := url.Parse(text)
		if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" ||
			text != u.Scheme+"://"+u.Host {
			return errs.New(engine.ErrInvalid, "a cluster's URL is like https://host:7070, with nothing more")
		}
	}
	return nil
}

// found starts a fleet whose only member is this cluster, unless it is in one. If the request is for another cluster,
// this one takes a name that a later request can change. It starts nothing if that other cluster could not join.
func (f *Fleet) found(ctx context.Context, r *coppicev1.AddClusterRequest) error {
	if err := f.adding.acquire(ctx); err != nil {
		return err
	}
	defer f.adding.release()
	if f.membership.Load().Me() != nil || f.directory.Load() != nil {
		return nil
	}
	founder, err := f.describeFounder(ctx, r)
	if err != nil {
		return err
	}
	if err := f.adopting.acquire(ctx); err != nil {
		return err
	}
	defer f.adopting.release()
	if f.membership.Load().Me() != nil {
		return errs.New(engine.ErrBusy, "this cluster has just been added to another fleet")
	}
	if f.membership.Load() != nil {
		if err := f.leave(); err != nil {
			return err
		}
	}
	// Revisions start from the time, so that a tenant's generations still rise if it has been in an earlier fleet.
	founder.Id = uint64(time.Now().UnixMilli())
	view := &message.View{
		Fleet: rand.Text(), Revision: founder.GetId(), Directory: founder.GetId(), Members: []*message.Member{founder},
	}
	if err := f.records.write(directoryFile, &message.Membership{Format: recordsFormat, View: view}); err != nil {
		return err
	}
	f.startDirectory(view)
	return nil
}

func (f *Fleet) describeFounder(ctx context.Context, r *coppicev1.AddClusterRequest) (*message.Member, error) {
	own, err := f.inspect(ctx, &message.Inspect{})
	if err != nil {
		return nil, err
	}
	other, err := f.inspectCandidate(ctx, r, nil)
	if err != nil {
		return nil, err
	}
	founder := &message.Member{Name: r.GetName(), Urls: r.GetUrls(), Region: f.opts.Region}
	if other.GetInstance() == f.instance {
		return founder, nil
	}
	if other.GetFleet() != "" {
		return nil, errOtherFleet(r.GetName())
	}
	founder.Name, founder.Urls, founder.Unnamed = "main", nil, true
	if r.GetName() == founder.GetName() {
		founder.Name = "directory"
	}
	if f.opts.URLs != nil {
		founder.Urls = f.opts.URLs()
	}
	const advice = "first add this cluster itself, with 'coppice fleet add NAME=URL'"
	if len(founder.GetUrls()) == 0 {
		return nil, errs.New(engine.ErrInvalid, "this cluster does not know the URL at which others reach it; "+advice)
	}
	if _, err := f.inspectCandidate(ctx, r, founder); err != nil {
		return nil, fmt.Errorf("%w; "+advice, err)
	}
	if err := f.checkCandidateImages(ctx, r.GetName(), other); err != nil {
		return nil, err
	}
	isOwn := map[string]bool{}
	for _, tenant := range own.GetTenants() {
		isOwn[tenant] = true
	}
	return founder, checkClashes(r.GetName(), other.GetTenants(), func(tenant string) (bool, error) {
		return isOwn[tenant], nil
	})
}

// inspectCandidate asks the cluster at a request's URLs who it is, and whether it can reach a member if one is given.
func (f *Fleet) inspectCandidate(
	ctx context.Context, r *coppicev1.AddClusterRequest, reach *message.Member,
) (*message.Identity, error) {
	candidate := &message.Member{Name: r.GetName(), Urls: r.GetUrls()}
	identity, err := ask[*message.Identity](ctx, f, candidate, &message.Inspect{Reach: reach})
	if errors.Is(err, engine.ErrWrongKey) {
		return nil, errs.New(engine.ErrWrongKey, "cluster %s has another fleet key; every cluster of a fleet needs "+
			"the same --fleet-key-file", r.GetName())
	}
	if silent, ok := errors.AsType[unreachable](err); ok { // The URL may be wrong, so a client should not retry.
		return nil, errs.New(engine.ErrInvalid, "%v", silent)
	}
	if err != nil {
		return nil, fmt.Errorf("cluster %s cannot be added: %w", r.GetName(), err)
	}
	return identity, nil
}

func errOtherFleet(name string) error {
	return errs.New(engine.ErrExists, "cluster %s is a member of another fleet; remove it from that one first", name)
}

// checkClashes refuses a cluster if any of its tenants' names is taken.
func checkClashes(cluster string, tenants []string, isTaken func(tenant string) (bool, error)) error {
	var clashes []string
	for _, tenant := range tenants {
		taken, err := isTaken(tenant)
		if err != nil {
			return err
		}
		if taken {
			clashes = append(clashes, tenant)
		}
	}
	if len(clashes) == 0 {
		return nil
	}
	const shown = 10
	if len(clashes) > shown {
		clashes = append(clashes[:shown], fmt.Sprint("and ", len(clashes)-shown, " more"))
	}
	return errs.New(engine.ErrExists, "cluster %s cannot join, since the fleet already has tenants of the same names "+
		"as its own: %s", cluster, strings.Join(clashes, ", "))
}

func (d *directory) add(ctx context.Context, r *coppicev1.AddClusterRequest) error {
	if err := d.f.adding.acquire(ctx); err != nil {
		return err
	}
	defer d.f.adding.release()
	for _, m := range d.latest().GetMembers() { // The founder, or one that a crash has interrupted, comes first.
		if err := d.finishJoin(ctx, m.GetId()); err != nil && d.latest().Member(m.GetId()) != nil {
			return err
		}
	}
	view, err := d.publish(ctx)
	if err != nil {
		return err
	}
	identity, err := d.f.inspectCandidate(ctx, r, nil)
	if err != nil {
		return err
	}
	if identity.GetFleet() == view.GetFleet() {
		return d.update(ctx, identity.GetMember(), r)
	}
	if err := d.checkCandidate(ctx, r, identity); err != nil {
		return err
	}
	joining := &message.Member{Name: r.GetName(), Urls: r.GetUrls(), Region: identity.GetRegion()}
	if err := d.change(ctx, func(view *message.View) error {
		joining.Id = view.GetRevision()
		view.Members = append(view.Members, joining)
		return nil
	}); err != nil {
		return err
	}
	return d.finishJoin(ctx, joining.GetId())
}

// checkCandidate refuses a cluster that could not join, before anything has been changed.
func (d *directory) checkCandidate(
	ctx context.Context, r *coppicev1.AddClusterRequest, identity *message.Identity,
) error {
	view := d.latest()
	if identity.GetFleet() != "" {
		return errOtherFleet(r.GetName())
	}
	if view.MemberNamed(r.GetName()) != nil {
		return errNameTaken(r.GetName())
	}
	if len(view.GetMembers()) >= maxMembers {
		return errs.New(engine.ErrTooLarge, "a fleet has at most %d clusters", maxMembers)
	}
	if _, err := d.f.inspectCandidate(ctx, r, view.Member(view.GetDirectory())); err != nil {
		return err
	}
	if err := d.f.checkCandidateImages(ctx, r.GetName(), identity); err != nil {
		return err
	}
	return checkClashes(r.GetName(), identity.GetTenants(), func(tenant string) (bool, error) {
		return d.isTaken(ctx, tenant)
	})
}

func errNameTaken(name string) error {
	return errs.New(engine.ErrExists, "the fleet already has another cluster named %s", name)
}

// update gives a member new URLs, names it if nobody has, and stops its drain.
func (d *directory) update(ctx context.Context, id uint64, r *coppicev1.AddClusterRequest) error {
	return d.change(ctx, func(view *message.View) error {
		m := view.Member(id)
		switch {
		case m == nil:
			return errs.New(engine.ErrUnavailable, "cluster %s is still leaving the fleet; try again", r.GetName())
		case m.GetName() == r.GetName():
		case !m.GetUnnamed():
			return errs.New(engine.ErrExists, "that cluster is already in the fleet, as %s", m.GetName())
		case view.MemberNamed(r.GetName()) != nil:
			return errNameTaken(r.GetName())
		case view.MoveInvolving(id) != nil:
			return errMoving(view, view.MoveInvolving(id))
		}
		m.Name, m.Urls, m.Unnamed = r.GetName(), r.GetUrls(), false
		m.State, m.DrainFailure = message.State_STATE_ACTIVE, ""
		return nil
	})
}

// resumeJoin ends a join that no request is attending to.
func (d *directory) resumeJoin(id uint64) error {
	if err := d.f.adding.acquire(d.ctx); err != nil {
		return err
	}
	defer d.f.adding.release()
	return d.finishJoin(d.ctx, id)
}

// finishJoin makes a joining member active, or else drops it. It needs the adding lock.
func (d *directory) finishJoin(ctx context.Context, id uint64) error {
	view, err := d.publish(ctx)
	if err != nil || !view.Member(id).Joining() {
		return err
	}
	failure := d.recordTenants(ctx, view, view.Member(id))
	if failure == nil {
		return d.changeMember(ctx, id, func(m *message.Member) { m.State = message.State_STATE_ACTIVE })
	}
	if id == view.GetDirectory() {
		return failure
	}
	return errors.Join(failure, d.change(d.ctx, func(view *message.View) error {
		view.DropMember(id)
		return nil
	}))
}

func (d *directory) recordTenants(ctx context.Context, view *message.View, m *message.Member) error {
	identity, err := ask[*message.Identity](ctx, d.f, m, &message.Join{Member: m.GetId(), View: view})
	if err != nil {
		return err
	}
	return checkClashes(m.GetName(), identity.GetTenants(), func(tenant string) (bool, error) {
		err := d.reserve(ctx, tenant, m.GetId())
		return errors.Is(err, engine.ErrExists), ignore(engine.ErrExists, err)
	})
}
