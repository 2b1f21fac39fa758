package push

import (
	"context"
	"errors"
	"io"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A move goes through these stages at its source, each of which is in the journal:
//
//  1. Sending. The tenant works on. In each round, what has changed is pinned in snapshots and sent.
//  2. Sealed. One op has ended the tenant's callers, and put its entries aside. Once the bucket has that op, and the
//     destination has the last changes, the destination is told to install the tenant and serve it.
//  3. Gone, once the destination has flushed.
//
// The destination serves the tenant only after the seal, and nothing undoes a seal. So the tenant never has two
// writers, even if either store is restored from its bucket.

const (
	// shortRound is how long a round may take for the tenant to be sealed after it.
	shortRound = 100 * time.Millisecond
	// tryTimeout is how long a move waits for a moment at which no try is running.
	tryTimeout = time.Minute
)

// MoveOptions describe a move. engine.MoveOptions documents its fields.
type MoveOptions struct {
	To         string
	Generation uint64
	BucketURL  string
	Progress   func(Progress)
	BeforeSeal func(context.Context) error
}

// tenantSender is the source's end of a move.
type tenantSender struct {
	*sender
	opts   MoveOptions
	tenant *auth.Tenant
}

// SendTenant moves a tenant to the ReceiveTenant at the other end of a connection.
func (s *Service) SendTenant(ctx context.Context, name string, conn io.ReadWriteCloser, opts MoveOptions) error {
	return s.send(ctx, s.Catalog.Operator(), conn, opts.Progress, func(ctx context.Context, out *sender) error {
		tenant, err := s.beginSending(ctx, name, opts)
		if err != nil {
			return err
		}
		m := &tenantSender{sender: out, opts: opts, tenant: tenant}
		if !tenant.Sealed() {
			if err := m.sendUntilSealed(ctx); err != nil {
				return err
			}
		}
		return m.handOver(ctx)
	})
}

// operate makes a durable change as the operator. A move's changes add next to nothing, and may be what makes room.
func (s *Service) operate(ctx context.Context, build func(*catalog.Change) error) error {
	request := catalog.Request{Right: auth.MayAdminister, Priority: journal.Freeing}
	return s.Catalog.Change(ctx, s.Catalog.Operator(), request, build)
}

func (s *Service) beginSending(ctx context.Context, name string, opts MoveOptions) (tenant *auth.Tenant, err error) {
	if err := s.requireFormat(); err != nil {
		return nil, err
	}
	err = s.operate(ctx, func(ch *catalog.Change) error {
		tenant = s.Catalog.Registry.TenantNamed(name)
		if tenant == nil || tenant.Arriving() {
			return errs.New(errs.ErrNotFound, "there is no tenant %.80q", name)
		}
		if err := checkMove(tenant, opts); err != nil {
			return err
		}
		if tenant.Move().GetGeneration() < opts.Generation {
			move := &record.Move{Generation: opts.Generation, Stage: record.Move_STAGE_SENDING, To: opts.To}
			s.setMove(ch, tenant, move)
		}
		return nil
	})
	if errors.Is(err, errs.ErrNotFound) { // An earlier attempt may have removed it, and the caller will rely on that.
		if err := s.flush(ctx, nil); err != nil {
			return nil, err
		}
	}
	return tenant, err
}

func checkMove(t *auth.Tenant, opts MoveOptions) error {
	last := t.Move()
	goesOn := last.GetGeneration() == opts.Generation && last.GetTo() == opts.To &&
		(t.Sealed() || last.GetStage() == record.Move_STAGE_SENDING)
	switch {
	case t.ID() == record.DefaultTenant:
		return errs.New(errs.ErrInvalid, "each cluster keeps its own tenant %q", t.Name())
	case t.Bucket != nil && opts.BucketURL == "":
		return errs.New(errs.ErrInvalid,
			"tenant %q has a bucket of its own, which two clusters cannot share; name an empty one for it to use",
			t.Name())
	case t.Bucket == nil && opts.BucketURL != "":
		return errs.New(errs.ErrInvalid, "tenant %q has no bucket of its own, and cannot be given one", t.Name())
	case goesOn:
		return nil
	case t.Sealed():
		return errs.ErrSealed
	case last.GetGeneration() >= opts.Generation:
		return errMoveEnded(t)
	}
	return nil
}

func errMoveEnded(t *auth.Tenant) error {
	return errs.New(errs.ErrStale, "this move of tenant %q has been abandoned", t.Name())
}

// requireSending refuses to go on with a move that has been abandoned. It needs the catalog locked.
func (m *tenantSender) requireSending() error {
	if m.tenant.Removed() {
		return errs.New(errs.ErrNotFound, "tenant %q was just removed", m.tenant.Name())
	}
	move := m.tenant.Move()
	if move.GetGeneration() != m.opts.Generation || move.GetStage() == record.Move_STAGE_ABANDONED {
		return errMoveEnded(m.tenant)
	}
	return nil
}

// AbandonMove ends a move that has not been sealed, even one that has yet to begin.
func (s *Service) AbandonMove(ctx context.Context, name string, generation uint64) error {
	return s.operate(ctx, func(ch *catalog.Change) error {
		tenant := s.Catalog.Registry.TenantNamed(name)
		switch {
		case tenant == nil || !tenant.Served(): // It may have gone already.
			return errs.ErrSealed
		case tenant.Move().GetGeneration() <= generation && tenant.ID() != record.DefaultTenant:
			s.setMove(ch, tenant, &record.Move{Generation: generation, Stage: record.Move_STAGE_ABANDONED})
		}
		return nil
	})
}

// setMove has the op give a tenant another move, and drop the snapshots of the last.
func (s *Service) setMove(ch *catalog.Change, tenant *auth.Tenant, move *record.Move) {
	ch.EditTenant(tenant).Move = move
	for _, snapshot := range s.inventoryOf(tenant).snapshots {
		ch.Drop(snapshot.ID())
	}
}

func (m *tenantSender) sendUntilSealed(ctx context.Context) error {
	if err := m.pushImages(ctx); err != nil {
		return err
	}
	if err := m.round(ctx); err != nil { // This finishes what an earlier attempt began.
		return err
	}
	if err := m.catchUp(ctx); err != nil {
		return err
	}
	if m.opts.BeforeSeal != nil {
		if err := m.opts.BeforeSeal(ctx); err != nil {
			return err
		}
	}
	for began := time.Now(); ; {
		if err := m.catchUp(ctx); err != nil {
			return err
		}
		err := m.operate(ctx, m.seal)
		if !errors.Is(err, errs.ErrTryRunning) || time.Since(began) > tryTimeout {
			return err
		}
		select {
		case <-time.After(shortRound):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// pushImages shares, at the destination, the images that the tenant's disks grew from.
func (m *tenantSender) pushImages(ctx context.Context) error {
	m.Catalog.RLock()
	origins := m.inventoryOf(m.tenant).foreignOrigins()
	m.Catalog.RUnlock()
	for _, origin := range origins {
		if !origin.Info().GetImage() || origin.Info().GetImageFiles() == 0 {
			continue
		}
		offer := &Offer{Image: true, Optional: true}
		if _, err := m.pushDisk(ctx, m.Catalog.Operator(), origin, offer, ""); err != nil {
			return err
		}
	}
	return nil
}

// catchUp runs rounds until they are short, or no longer get shorter.
func (m *tenantSender) catchUp(ctx context.Context) error {
	var previous time.Duration
	for {
		began := time.Now()
		if err := m.operate(ctx, m.takeSnapshots); err != nil {
			return err
		}
		if err := m.round(ctx); err != nil {
			return err
		}
		took := time.Since(began)
		if took <= shortRound || previous > 0 && took > previous*4/5 {
			return nil
		}
		previous = took
	}
}

// round ends with both stores flushed. That shows that both buckets work, and leaves little to flush after the seal.
func (m *tenantSender) round(ctx context.Context) error {
	arrived, err := m.sendInventory(ctx)
	if err != nil {
		return err
	}
	if arrived {
		return errs.New(errs.ErrExists, "the destination serves tenant %q already", m.tenant.Name())
	}
	var flushes errgroup.Group
	flushes.Go(func() error { return m.flush(ctx, m.tenant) })
	flushes.Go(func() error { return m.askUntilDone(&Frame{Settle: true}) })
	return flushes.Wait()
}

// flush returns once the bucket has every op so far, and so has the tenant's own. The tenant may be nil.
func (s *Service) flush(ctx context.Context, tenant *auth.Tenant) error {
	if tenant != nil && tenant.Bucket != nil {
		return s.Store.Flush(ctx, tenant.Bucket)
	}
	if s.Store.InFolder() { // The data directory is the store.
		return s.Store.SyncAll()
	}
	return s.Store.AwaitFlush(ctx)
}

// sendInventory sends the trees that the destination lacks, unless it serves the tenant already.
func (m *tenantSender) sendInventory(ctx context.Context) (arrived bool, err error) {
	m.Catalog.RLock()
	candidates := m.inventoryOf(m.tenant).candidates()
	m.Catalog.RUnlock()
	arrival := &Arrival{
		Generation: m.opts.Generation,
		Tenant:     &record.Entry{Name: m.tenant.Name(), Identity: m.Catalog.IdentityOf(m.tenant.Info()).Bytes()},
	}
	if bucket := proto.CloneOf(m.tenant.Settings().GetBucket()); bucket != nil {
		bucket.Url, bucket.OldKeyFile = m.opts.BucketURL, ""
		arrival.Tenant.Settings = &record.Settings{Bucket: bucket}
	}
	for _, t := range candidates {
		arrival.Identities = append(arrival.Identities, t.identity.Bytes())
	}
	holdings, err := m.askForHoldings(&Frame{Arrival: arrival})
	if err != nil || holdings.GetArrived() {
		return holdings.GetArrived(), err
	}
	return false, m.sendTrees(ctx, candidates, holdings)
}

// handOver follows the seal. The tenant is paused until the destination has the install.
func (m *tenantSender) handOver(ctx context.Context) error {
	// This does nothing, unless a restore has rewound the tenant's entries to what its own bucket has.
	if err := m.operate(ctx, m.seal); err != nil {
		return err
	}
	var sealFlushed errgroup.Group
	sealFlushed.Go(func() error { return m.flush(ctx, m.tenant) })
	arrived, err := m.sendInventory(ctx)
	if err := errors.Join(err, sealFlushed.Wait()); err != nil {
		return err
	}
	if !arrived {
		m.Catalog.RLock()
		install := m.inventoryOf(m.tenant).install()
		m.Catalog.RUnlock()
		if err := m.write(&Frame{Install: install}); err != nil {
			return err
		}
	}
	if err := m.askUntilDone(&Frame{Settle: true}); err != nil {
		return err
	}
	err = m.operate(ctx, func(ch *catalog.Change) error {
		if m.tenant.Removed() {
			return nil
		}
		return ch.RemoveTenant(m.tenant, true)
	})
	if err != nil {
		return err
	}
	return m.flush(ctx, nil)
}
