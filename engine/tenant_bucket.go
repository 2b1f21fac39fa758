package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// TenantBucket is a bucket of a tenant's own. It names its secrets, which the engine never stores.
type TenantBucket struct {
	URL string
	// These are paths on the server's host, and may be empty.
	CredentialsFile, KeyFile, OldKeyFile string
}

// OpenedBucket is a TenantBucket that is ready to use: its Bucket, Key and OldKey mean what those of Options do. The
// engine closes it.
type OpenedBucket = store.OpenedBucket

func tenantBucketOf(b *record.Bucket) TenantBucket {
	return TenantBucket{b.GetUrl(), b.GetCredentialsFile(), b.GetKeyFile(), b.GetOldKeyFile()}
}

// settleTenant describes a tenant that was just given settings, once its bucket has been claimed with them.
func (e *Engine) settleTenant(ctx context.Context, t *entry, opts TenantOptions) Tenant {
	if opts.changesBucket() {
		t.account.Bucket.Reconnect(ctx)
	}
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.catalog.describeTenant(t)
}
