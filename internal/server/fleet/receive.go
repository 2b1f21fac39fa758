package fleet

import (
	"context"
	"net"

	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// receive takes a move's stream, in place of any earlier one whose end this cluster has not noticed.
func (f *Fleet) receive(call *message.Receive, accept func() (net.Conn, error)) error {
	t, err := f.transfer(call.GetGeneration())
	if err != nil {
		return err
	}
	ctx, cancel := t.newStream()
	defer cancel()
	release, err := f.names.acquire(ctx, t.move.GetTenant())
	if err != nil {
		return err
	}
	defer f.changed.send() // If the move has been abandoned meanwhile, this stream may have left garbage.
	defer release()
	if err := f.discardArrival(ctx, t.move.GetTenant()); err != nil {
		return err
	}
	for _, image := range call.GetImages().GetImages() {
		if err := f.noteCopy(ctx, image); err != nil {
			return err
		}
	}
	conn, err := accept()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	return f.engine.ReceiveTenant(ctx, conn)
}

// garbageOf returns the generation of the abandoned move for which some of a tenant has arrived, or zero.
func (f *Fleet) garbageOf(tenant string) uint64 {
	where := f.engine.WhereIsTenant(tenant)
	listed := f.membership.Load().GetView().MoveOf(tenant)
	if where.Here || where.MovedTo != "" || where.Generation == listed.GetGeneration() {
		return 0
	}
	return where.Generation
}

// discardArrival drops what has arrived of a tenant for an abandoned move. It needs the name's lock.
func (f *Fleet) discardArrival(ctx context.Context, tenant string) error {
	generation := f.garbageOf(tenant)
	if generation == 0 {
		return nil
	}
	if err := f.dropSandboxRecords(ctx, tenant); err != nil {
		return err
	}
	return f.engine.DiscardArrival(ctx, tenant, generation)
}

// discardArrivals drops what has arrived for every abandoned move.
func (f *Fleet) discardArrivals() error {
	for _, move := range f.engine.Moves() {
		if f.garbageOf(move.Tenant) == 0 {
			continue
		}
		// A later move of the tenant may hold the lock for long, but it discards the garbage itself first.
		ctx, cancel := context.WithTimeout(f.ctx, quickTimeout)
		release, err := f.names.acquire(ctx, move.Tenant)
		cancel()
		if err != nil {
			return err
		}
		err = f.discardArrival(f.ctx, move.Tenant)
		release()
		if err != nil {
			return err
		}
	}
	return nil
}
