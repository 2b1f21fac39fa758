package store

import (
	"context"
	"fmt"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// TryBucket checks that settings lead to a bucket which the tenant can use. For a new tenant, b is nil. It changes
// nothing.
func (s *Store) TryBucket(ctx context.Context, b *TenantBucket, settings *record.Bucket) error {
	if s.opts.ReadOnly {
		return ErrReadOnlyServer
	}
	if settings.GetKeyFile() != "" && !s.InFolder() && !s.packs.HasKey() {
		return errs.New(errs.ErrInvalid, "a tenant's key needs the server to have one too, since the server's bucket "+
			"holds the names of the tenant's disks, and its disk holds the tenant's recent writes")
	}
	ctx, cancel := context.WithTimeout(ctx, StartTimeout)
	defer cancel()
	var id journal.Home
	if b != nil {
		id = b.home
	}
	c, err := s.dial(ctx, id, settings)
	if err != nil {
		return err
	}
	defer c.bucket.Close()

	switch head, found := c.Head(); {
	case found && (b == nil || head.Tenant != id):
		return errs.New(errs.ErrExists, "%s already holds a store; a tenant needs an empty prefix of its own",
			nameOfBucket(settings))
	case found:
		if err := b.recognize(c); err != nil {
			return err
		}
		err = c.RequireWhole(ctx)
	case b != nil:
		err = b.recognize(c)
	default:
		err = c.RequireUnused(ctx, s.dir.id.Journal)
	}
	if err != nil {
		return err
	}
	if err := backends.Probe(ctx, c.bucket); err != nil {
		return errs.New(errs.ErrBucket, "%s: %w", nameOfBucket(settings), err)
	}
	return nil
}

// Reconnect claims the bucket with the tenant's present settings, so that no other tenant is given it, and so that a
// new key is in force. A failure shows in Fault.
func (b *TenantBucket) Reconnect(ctx context.Context) {
	if c := b.connection.Load(); c != nil {
		c.stale.Store(true)
	}
	if err := b.probe(ctx); err != nil {
		_ = b.noteOutcome(err)
	}
}

// Fault returns what the tenant and the operator should be told of the bucket, or nil.
func (b *TenantBucket) Fault() error {
	flushing, cleaning := b.retryStates()
	switch {
	case b.TakenOver() != nil:
		return b.TakenOver()
	case flushing.cause != nil && !b.account.Settings().GetLeaving():
		return fmt.Errorf("writes wait %s, because of %w", b.whereWritesWait(), flushing.cause)
	case cleaning.cause != nil:
		return fmt.Errorf("cleaning has stopped in %w", cleaning.cause)
	}
	return nil
}
