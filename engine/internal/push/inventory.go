package push

import (
	"cmp"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// inventory is what a moving tenant has at its source. All of this file needs the catalog locked.
type inventory struct {
	*Service
	tenant *auth.Tenant
	// These are oldest first. The first are its disks, checkpoints and links, with the deleted ones.
	live, sealed, snapshots []*catalog.Entry
	// latest has the newest snapshot of each entry, by the entry's id.
	latest map[uint64]*catalog.Entry
}

func (s *Service) inventoryOf(tenant *auth.Tenant) inventory {
	inv := inventory{Service: s, tenant: tenant, latest: map[uint64]*catalog.Entry{}}
	for _, e := range s.Catalog.Select(func(e *catalog.Entry) bool { return e.Tenant() == tenant }) {
		switch subject := e.Info().GetStaging().GetSnapshotOf(); {
		case e.Name() != "":
			inv.live = append(inv.live, e)
		case e.Info().IsSealed():
			inv.sealed = append(inv.sealed, e)
		case subject != 0:
			inv.snapshots, inv.latest[subject] = append(inv.snapshots, e), e
		}
	}
	return inv
}

// recordOf returns an entry's record, or the one that it had until it was sealed.
func recordOf(e *catalog.Entry) *record.Entry {
	return cmp.Or(e.Info().GetStaging().GetSealed().GetEntry(), e.Info())
}

// foreignOrigins returns the other tenants' checkpoints that the tenant's disks grew from. They are or were images.
func (inv inventory) foreignOrigins() []*catalog.Entry {
	origins := map[*catalog.Entry]bool{}
	for _, e := range slices.Concat(inv.live, inv.sealed) {
		for _, ancestor := range recordOf(e).GetAncestors() {
			origin := inv.Catalog.Visible(ancestor.GetCheckpoint())
			if origin != nil && origin.Tenant() != inv.tenant {
				origins[origin] = true
			}
		}
	}
	return slices.SortedFunc(maps.Keys(origins), catalog.ByID)
}

// candidates returns the trees that the destination should have, each after those that it is likely to grow from.
func (inv inventory) candidates() (candidates []*candidate) {
	for _, origin := range inv.foreignOrigins() { // Even one that is not an image there keeps its branches sharing.
		candidates = append(candidates, inv.offeredAs(origin, true))
	}
	var last []*candidate
	all := slices.Concat(inv.live, inv.sealed, inv.snapshots)
	slices.SortFunc(all, catalog.ByID)
	for _, e := range all {
		t := &candidate{entry: e, identity: inv.Catalog.IdentityOf(e.Info()), subject: recordOf(e)}
		t.unixNano = t.subject.GetCreatedUnixNano()
		if subject := inv.Catalog.Entry(e.Info().GetStaging().GetSnapshotOf()); subject != nil {
			t.subject = recordOf(subject)
		}
		isFixed := t.subject.GetDisk() != 0 && t.subject.GetLinkedTo() == 0
		switch {
		case isFixed || e.Info().GetStaging().GetSnapshotOf() != 0:
			candidates = append(candidates, t)
		case e.Info().IsSealed():
			t.unixNano = e.Info().GetCreatedUnixNano()
			last = append(last, t)
		}
	}
	candidates = append(candidates, last...)
	for _, t := range candidates {
		t.wanted = true
	}
	return candidates
}

// twinOf returns an entry that never changes and has the same tree as a live one, or nil. It needs the exclusive
// barrier.
func (inv inventory) twinOf(e *catalog.Entry) *catalog.Entry {
	if isFixed(e) {
		return e
	}
	if snapshot := inv.latest[e.ID()]; snapshot != nil && e.HasTreeOf(snapshot.Volume) {
		return snapshot
	}
	parent := inv.Catalog.Entry(e.Info().GetParent())
	if parent != nil && parent.Tenant() == inv.tenant && isFixed(parent) && e.HasTreeOf(parent.Volume) {
		return parent
	}
	return nil
}

// takeSnapshots has the op pin each tree that has changed. The destination must have every earlier snapshot, since all
// but the newest of each entry are dropped.
func (m *tenantSender) takeSnapshots(ch *catalog.Change) error {
	if err := m.requireSending(); err != nil || m.tenant.Sealed() {
		return err
	}
	inv := m.inventoryOf(m.tenant)
	for _, snapshot := range inv.snapshots {
		subject := snapshot.Info().GetStaging().GetSnapshotOf()
		if inv.latest[subject] != snapshot || m.Catalog.Entry(subject) == nil {
			ch.Drop(snapshot.ID())
		}
	}
	for _, e := range inv.live {
		if inv.twinOf(e) == nil {
			ch.Stage(m.tenant, catalog.NewIdentity(), e).Staging.SnapshotOf = e.ID()
		}
	}
	return nil
}

// seal has the op seal the tenant.
func (m *tenantSender) seal(ch *catalog.Change) error {
	if err := m.requireSending(); err != nil {
		return err
	}
	inv := m.inventoryOf(m.tenant)
	if !m.tenant.Sealed() {
		for _, e := range inv.live {
			if e.Try() != nil { // The destination would roll it back.
				return errs.New(errs.ErrTryRunning,
					"a try is running on disk %q; move the tenant once that has ended", e.Name())
			}
		}
		// This comes first in the op, so that callers have ended by the time they find their disks gone.
		ch.EditTenant(m.tenant).Move.Stage = record.Move_STAGE_SEALED
	}
	ch.Seal(inv.live, func(e *catalog.Entry) catalog.Identity {
		if twin := inv.twinOf(e); twin != nil {
			return m.Catalog.IdentityOf(twin.Info())
		}
		return catalog.NewIdentity()
	})
	return nil
}

// install describes a sealed tenant.
func (inv inventory) install() *Install {
	c := inv.Catalog
	install := &Install{Tenant: inv.tenant.Info(), Receipts: c.ReceiptsToMove(inv.tenant), LastId: c.LastID()}
	for _, e := range inv.sealed {
		state := proto.CloneOf(e.Info().GetStaging().GetSealed())
		state.Entry.Identity = c.IdentityOf(state.GetEntry()).Bytes()
		install.Entries = append(install.Entries, &Moved{State: state, Tree: e.Info().GetIdentity()})
	}
	for token := range c.Registry.Tokens() {
		if token.GetTenant() == inv.tenant.ID() {
			install.Entries = append(install.Entries, &Moved{State: &record.State{Entry: token}})
		}
	}
	slices.SortFunc(install.GetEntries(), func(a, b *Moved) int {
		return cmp.Compare(a.GetState().GetEntry().GetId(), b.GetState().GetEntry().GetId())
	})
	var origins []*candidate
	for _, origin := range inv.foreignOrigins() {
		origins = append(origins, inv.offeredAs(origin, true))
	}
	install.Images = inv.listOffered(origins)
	return install
}
