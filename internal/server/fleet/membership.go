package fleet

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// greetInterval is how often a member asks the directory for a change that it may have missed.
const greetInterval = 10 * time.Second

var errNoFleet = errs.New(engine.ErrInvalid, "this cluster is in no fleet; start one with 'coppice fleet add'")

// Self returns this cluster as its fleet knows it, and whether it is in one.
func (f *Fleet) Self() (Cluster, bool) {
	me := f.membership.Load().Me()
	return Cluster{Name: me.GetName(), Region: f.opts.Region, URLs: me.GetUrls()}, me != nil
}

// Others returns the other members that may have tenants.
func (f *Fleet) Others() (clusters []Cluster) {
	for _, m := range f.others() {
		clusters = append(clusters, clusterOf(m))
	}
	return clusters
}

// others returns none if this cluster is in no fleet.
func (f *Fleet) others() []*message.Member {
	m := f.membership.Load()
	if m.Me() == nil {
		return nil
	}
	return slices.DeleteFunc(m.GetView().Serving(), func(other *message.Member) bool { return other == m.Me() })
}

// routingView returns the view by which tenants are found, or nil. A cluster that has been drained goes on routing to
// its former fleet, since clients may know no other address, and their sessions would end if it refused their tokens.
func (f *Fleet) routingView() *message.View {
	if m := f.membership.Load(); m.Me() != nil {
		return m.GetView()
	}
	return f.former.Load()
}

func (f *Fleet) requireMember(ctx context.Context) (*message.Membership, error) {
	if err := f.awaitLoaded(ctx); err != nil {
		return nil, err
	}
	m := f.membership.Load()
	if m.Me() == nil {
		return nil, errNoFleet
	}
	return m, nil
}

// adopt stores a view and acts on it, if it is a later one of this cluster's fleet.
func (f *Fleet) adopt(ctx context.Context, view *message.View) error {
	if former := f.former.Load(); former != nil && view.Follows(former) {
		f.former.CompareAndSwap(former, view)
	}
	isNews := func() bool {
		m := f.membership.Load()
		return m.Me() != nil && view.Follows(m.GetView())
	}
	if !isNews() {
		return nil
	}
	if err := f.adopting.acquire(ctx); err != nil {
		return err
	}
	defer f.adopting.release()
	if !isNews() {
		return nil
	}
	return f.store(f.membership.Load().GetSelf(), view)
}

// enter makes this cluster the member of a fleet with the given id, unless it is that already.
func (f *Fleet) enter(ctx context.Context, self uint64, view *message.View) error {
	if err := f.adopting.acquire(ctx); err != nil {
		return err
	}
	defer f.adopting.release()
	m := f.membership.Load()
	if m.Me() != nil && m.GetView().GetFleet() == view.GetFleet() && m.GetSelf() == self {
		return nil
	}
	d := f.directory.Load()
	if d == nil && self == view.GetDirectory() {
		return errNoFleet // It has just been dissolved.
	}
	if m.Me() != nil || d != nil && d.latest().GetFleet() != view.GetFleet() {
		return errs.New(engine.ErrExists, "the cluster is a member of another fleet")
	}
	return f.store(self, view)
}

// store needs the adopting lock.
func (f *Fleet) store(self uint64, view *message.View) error {
	m := &message.Membership{Format: recordsFormat, Self: self, View: view}
	if err := f.records.write(membershipFile, m); err != nil {
		return err
	}
	if err := f.records.sync(); err != nil {
		return err
	}
	f.setMembership(m)
	return nil
}

func (f *Fleet) setMembership(m *message.Membership) {
	if m.Me() == nil && f.membership.Load().Me().Draining() {
		f.former.Store(m.GetView())
	}
	f.membership.Store(m)
	if m.Me() != nil {
		f.former.Store(nil)
	}
	for _, t := range f.updateTransfers(m) {
		f.spawn(func() { f.send(t) })
	}
	f.changed.send()
}

// followView keeps the view fresh, and clears away what each new one has made garbage.
func (f *Fleet) followView() {
	f.spawn(func() {
		for ticks := time.Tick(greetInterval); ; {
			f.greetDirectory(f.ctx)
			if err := f.checkCopies(f.ctx); err != nil && f.ctx.Err() == nil {
				f.opts.Log.Warn("could not end the copy of an image that is no longer shared", "error", err)
			}
			select {
			case <-ticks:
			case <-f.ctx.Done():
				return
			}
		}
	})
	for {
		select {
		case <-f.changed:
			_ = f.retry(f.ctx, "clean up after a change to the fleet", f.tidy)
		case <-f.ctx.Done():
			return
		}
	}
}

// greetDirectory adopts the directory's view, if the directory answers quickly.
func (f *Fleet) greetDirectory(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, quickTimeout)
	defer cancel()
	_, _ = askDirectory[*message.Done](ctx, f, &message.Greet{Region: f.opts.Region})
}

func (f *Fleet) tidy() error {
	if err := f.discardArrivals(); err != nil {
		return err
	}
	if err := f.adopting.acquire(f.ctx); err != nil {
		return err
	}
	defer f.adopting.release()
	if m := f.membership.Load(); m == nil || m.Me() != nil {
		return nil
	}
	return f.leave()
}

// leave forgets the fleet, and keeps every tenant. It needs the adopting lock.
func (f *Fleet) leave() error {
	if err := f.records.erase(); ignore(engine.ErrNotFound, err) != nil && !errors.Is(err, engine.ErrBucket) {
		return err
	}
	f.setMembership(nil)
	f.opts.Log.Info("this cluster has left its fleet")
	return nil
}

// inspect describes this cluster to a directory that may add it.
func (f *Fleet) inspect(ctx context.Context, call *message.Inspect) (*message.Identity, error) {
	if f.engine.ReadOnly() {
		return nil, errs.New(engine.ErrInvalid, "a read-only server cannot be in a fleet")
	}
	if other := call.GetReach(); other != nil {
		candidate := &message.Member{Name: other.GetName(), Urls: other.GetUrls()}
		if _, err := ask[*message.Identity](ctx, f, candidate, &message.Inspect{}); err != nil {
			return nil, errs.New(engine.ErrInvalid, "it cannot call the directory back at %v: %v", other.GetUrls(), err)
		}
	}
	identity := &message.Identity{Instance: f.instance, Region: f.opts.Region}
	if m := f.membership.Load(); m.Me() != nil {
		identity.Fleet, identity.Member = m.GetView().GetFleet(), m.GetSelf()
		if !m.Me().Joining() {
			return identity, nil
		}
	}
	tenants, err := f.engine.Tenants(ctx)
	for _, t := range tenants {
		if !StaysWithCluster(t.Name) {
			identity.Tenants = append(identity.Tenants, t.Name)
		}
	}
	if err != nil {
		return nil, err
	}
	identity.Images, err = f.ownImages(ctx)
	return identity, err
}

// join makes this cluster claim names from now on, and returns those that it took before.
func (f *Fleet) join(ctx context.Context, call *message.Join) (*message.Identity, error) {
	if err := f.enter(ctx, call.GetMember(), call.GetView()); err != nil {
		return nil, err
	}
	for _, name := range f.names.locked() { // These tenants may be in the making, with no claim.
		release, err := f.names.acquire(ctx, name)
		if err != nil {
			return nil, err
		}
		release()
	}
	identity, err := f.inspect(ctx, &message.Inspect{})
	if err != nil {
		return nil, err
	}
	return identity, f.records.flush(ctx)
}
