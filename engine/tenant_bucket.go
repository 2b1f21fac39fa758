package engine

import (
	"cmp"
	"context"
	"fmt"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// TenantBucket is a bucket of a tenant's own. It names its secrets, which the engine never stores.
type TenantBucket struct {
	URL string
	// These are paths on the server's host, and may be empty.
	CredentialsFile, KeyFile, OldKeyFile string
}

// OpenedBucket is a TenantBucket that is ready to use. Its parts mean what those of Options do, and
// the engine closes it.
type OpenedBucket struct {
	Bucket      backends.Bucket
	Key, OldKey []byte
}

func tenantBucketOf(b *record.Bucket) TenantBucket {
	return TenantBucket{b.GetUrl(), b.GetCredentialsFile(), b.GetKeyFile(), b.GetOldKeyFile()}
}

// tryBucket proves that settings suit a tenant's home, or with none a new tenant.
func (e *Engine) tryBucket(ctx context.Context, h *home, settings *record.Bucket) error {
	if e.opts.ReadOnly {
		return errReadOnlyEngine
	} else if settings.GetKeyFile() != "" && !e.inFolder() && !e.packs.HasKey() {
		return errs.New(ErrInvalid, "a tenant's key needs the server to have one too, for what waits in its bucket while the tenant's is down")
	}
	ctx, cancel := context.WithTimeout(ctx, startPatience)
	defer cancel()
	var id journal.Home
	if h != nil {
		id = h.id.Home()
	}
	c, err := e.dial(ctx, id, settings)
	if err != nil {
		return err
	}
	defer c.bucket.Close()

	switch head, found := c.Head(); {
	case found && (h == nil || head.Tenant != id):
		return errs.New(ErrExists, "%s already holds a store; a tenant needs an empty prefix of its own", bucketName(settings))
	case found:
		err = cmp.Or(h.recognize(c), c.RequireWhole(ctx))
	case h != nil:
		err = h.recognize(c)
	default:
		err = c.RequireUnused(ctx, e.dir.id.Journal)
	}
	if err != nil {
		return err
	} else if err := backends.Probe(ctx, c.bucket); err != nil {
		return errs.New(ErrBucket, "%s: %w", bucketName(settings), err)
	}
	return nil
}

// settleTenant describes a tenant that was just given settings. It first claims the tenant's bucket, so
// that nobody else is given that, and so that a new key is in force.
func (e *Engine) settleTenant(ctx context.Context, t *entry, opts TenantOptions) Tenant {
	if h := t.account.home; opts.changesBucket() {
		if c := h.connection.Load(); c != nil {
			c.spoilt.Store(true)
		}
		if err := h.probe(ctx); err != nil {
			_ = h.note(err)
		}
	}
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.catalog.describeTenant(t)
}

// fault is what Status says of the home.
func (h *home) fault() error {
	flushing, cleaning := h.setbacks()
	switch {
	case h.lost() != nil:
		return h.lost()
	case flushing.cause != nil && !h.settings().GetLeaving():
		return fmt.Errorf("writes wait in the server's bucket, because of %w", flushing.cause)
	case cleaning.cause != nil:
		return fmt.Errorf("cleaning has stopped in %w", cleaning.cause)
	}
	return nil
}
