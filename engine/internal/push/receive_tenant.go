package push

import (
	"bytes"
	"context"
	"errors"
	"io"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// tenantReceiver is the destination's end of a move.
type tenantReceiver struct {
	*receiver
	tenant *auth.Tenant // set by the first round
}

// ReceiveTenant serves one attempt of a SendTenant. It returns nil if the source hangs up between rounds.
func (s *Service) ReceiveTenant(ctx context.Context, conn io.ReadWriteCloser) error {
	return s.receive(ctx, s.Catalog.Operator(), conn, maxMoveFrame, func(ctx context.Context, r *receiver) error {
		m := &tenantReceiver{receiver: r}
		for {
			f, err := r.in.read()
			switch {
			case errors.Is(err, errs.ErrUnavailable):
				return nil
			case err != nil:
			case f.GetOffer() != nil:
				_, err = r.receiveDisk(ctx, f.GetOffer())
			case f.GetArrival() != nil:
				err = m.round(ctx, f.GetArrival())
			default:
				err = malformed("a round of a move has no beginning")
			}
			if err != nil {
				return err
			}
		}
	})
}

func (m *tenantReceiver) round(ctx context.Context, arrival *Arrival) (err error) {
	if m.tenant == nil {
		m.tenant, err = m.admitTenant(ctx, arrival)
		if err != nil {
			return err
		}
	}
	var f *Frame
	if m.tenant.Arriving() {
		f, err = m.receiveInventory(ctx, identitySet(arrival.GetIdentities()))
	} else {
		f, err = m.answer(&Holdings{Arrived: true})
	}
	if err != nil {
		return err
	}
	if !f.GetSettle() {
		return malformed("a round of a move has no end")
	}
	if err := m.flush(ctx, m.tenant); err != nil {
		return err
	}
	return m.out.write(&Frame{Done: true})
}

func (m *tenantReceiver) answer(holdings *Holdings) (next *Frame, err error) {
	if err := m.out.write(&Frame{Holdings: holdings}); err != nil {
		return nil, err
	}
	return m.in.read()
}

// admitTenant returns the tenant that this move has made here, or makes it.
func (m *tenantReceiver) admitTenant(ctx context.Context, arrival *Arrival) (tenant *auth.Tenant, err error) {
	offered, registry := arrival.GetTenant(), m.Catalog.Registry
	if err := vfs.CheckName(offered.GetName()); err != nil {
		return nil, err
	}
	tenant = registry.TenantNamed(offered.GetName())
	if tenant != nil && tenant.Move().GetGeneration() == arrival.GetGeneration() &&
		bytes.Equal(tenant.Info().GetIdentity(), offered.GetIdentity()) {
		return tenant, nil
	}
	if err := m.DiscardArrival(ctx, offered.GetName(), arrival.GetGeneration()-1); err != nil {
		return nil, err
	}
	settings := &record.Settings{
		Bucket: offered.GetSettings().GetBucket(), SelfContained: offered.GetSettings().GetBucket() != nil,
		Move: &record.Move{Generation: arrival.GetGeneration(), Stage: record.Move_STAGE_ARRIVING},
	}
	if settings.GetBucket() != nil {
		if err := m.Store.TryBucket(ctx, nil, settings.GetBucket()); err != nil {
			return nil, err
		}
	}
	err = m.operate(ctx, func(ch *catalog.Change) error {
		if registry.TenantNamed(offered.GetName()) != nil {
			return errs.New(errs.ErrExists, "tenant %q already exists", offered.GetName())
		}
		info := ch.Add(offered.GetName(), &record.Entry{Kind: record.Kind_KIND_TENANT})
		info.Tenant, info.Identity, info.Settings = 0, offered.GetIdentity(), settings
		ch.After = func() { tenant = registry.Tenant(info.GetId()) }
		return nil
	})
	if err == nil && tenant.Bucket != nil {
		tenant.Bucket.Reconnect(ctx)
	}
	return tenant, err
}

// DiscardArrival removes an arriving tenant, unless it belongs to a later move.
func (s *Service) DiscardArrival(ctx context.Context, name string, generation uint64) error {
	return s.operate(ctx, func(ch *catalog.Change) error {
		tenant := s.Catalog.Registry.TenantNamed(name)
		if tenant == nil || !tenant.Arriving() || tenant.Move().GetGeneration() > generation {
			return nil
		}
		return ch.RemoveTenant(tenant, true)
	})
}

// receiveInventory takes the trees of one round, and any install. It returns the frame that follows those.
func (m *tenantReceiver) receiveInventory(ctx context.Context, needed map[catalog.Identity]bool) (*Frame, error) {
	err := m.change(ctx, journal.Freeing, func(ch *catalog.Change) error {
		if err := m.requireArriving(); err != nil {
			return err
		}
		for e := range m.Catalog.All() {
			if e.Tenant() == m.tenant && !needed[catalog.ParseIdentity(e.Info().GetIdentity())] {
				ch.Drop(e.ID())
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	s := m.takeStock(m.tenant, needed)
	defer s.release()
	s.trusted = true
	holdings, err := s.holdings()
	if err != nil {
		return nil, err
	}
	if err := m.out.write(&Frame{Holdings: holdings}); err != nil {
		return nil, err
	}
	f, err := s.receiveTrees(ctx)
	if err != nil || f.GetInstall() == nil {
		return f, err
	}
	if err := m.operate(ctx, func(ch *catalog.Change) error { return m.install(ch, s, f.GetInstall()) }); err != nil {
		return nil, err
	}
	return m.in.read()
}

// requireArriving refuses to go on once the tenant has been discarded, or installed by another stream.
func (m *tenantReceiver) requireArriving() error {
	if m.tenant.Removed() || !m.tenant.Arriving() {
		return volume.ErrOvertaken
	}
	return nil
}

// install has the op turn the staged trees into the tenant's entries, and serve the tenant.
func (m *tenantReceiver) install(ch *catalog.Change, s *stock, sent *Install) error {
	if err := m.requireArriving(); err != nil {
		return err
	}
	c, install := m.Catalog, proto.CloneOf(sent) // The op may be built again.
	ch.Put(m.arrivedTenant(install.GetTenant()))
	renumber(ch, install, m.tenant.ID(), func(image *Offered) *record.Entry {
		if e := s.named[catalog.ParseIdentity(image.GetIdentity())]; e != nil && !e.Removed() {
			return e.Info()
		}
		return nil
	})
	for _, moved := range install.GetEntries() {
		put := &record.Put{Entry: moved.GetState().GetEntry()}
		if !auth.Holds(put.GetEntry()) {
			source, err := s.finished(moved.GetTree())
			if err != nil {
				return err
			}
			put.CopyOf, put.State = source.ID(), moved.GetState()
			put.State.Entry = nil
		}
		ch.UseSkippedID()
		ch.Op.Puts = append(ch.Op.Puts, put)
	}
	for e := range c.All() {
		if e.Tenant() == m.tenant {
			ch.Drop(e.ID())
		}
	}
	ch.Op.MovedReceipts, ch.Op.LastId = install.GetReceipts(), ch.NewestID()
	ch.PastLimit = true
	ch.After = func() {
		for _, put := range ch.Op.GetPuts() {
			if e := c.Entry(put.GetEntry().GetId()); e != nil {
				c.Welcome(e)
			}
		}
	}
	return nil
}

// arrivedTenant returns the tenant's next record, given the one that it had at the source.
func (m *tenantReceiver) arrivedTenant(source *record.Entry) *record.Entry {
	info, here := proto.CloneOf(m.tenant.Info()), m.tenant.Settings()
	info.FirstId, info.CreatedUnixNano = source.StableID(), source.GetCreatedUnixNano()
	info.Settings = source.GetSettings()
	info.Settings.Bucket, info.Settings.SelfContained = here.GetBucket(), here.GetSelfContained()
	info.Settings.Move = &record.Move{Generation: here.GetMove().GetGeneration(), Stage: record.Move_STAGE_ARRIVED}
	return info
}
