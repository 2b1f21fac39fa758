package auth

import (
	"cmp"
	"sync/atomic"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// Tenant is a tenant in memory. Its Account writes its data to the journal.
type Tenant struct {
	*store.Account
	registry *Registry
	info     atomic.Pointer[record.Entry] // The record is replaced, and never changed.
	quota    quotaState
	visits   visits
}

func newTenant(r *Registry, info *record.Entry) *Tenant {
	t := &Tenant{registry: r}
	t.info.Store(info)
	t.Account = r.Store.NewAccount(t.info.Load)
	return t
}

// Info returns the tenant's record, which must not be changed.
func (t *Tenant) Info() *record.Entry { return t.info.Load() }

// ID returns the id of the tenant's catalog entry.
func (t *Tenant) ID() uint64 { return t.Info().GetId() }

// Name returns the tenant's name.
func (t *Tenant) Name() string { return t.Info().GetName() }

// Removed reports whether the tenant has been removed, or is only waiting for its bucket to be erased.
func (t *Tenant) Removed() bool { return t.registry.TenantNamed(t.Name()) != t }

// LinkCredentialsFile returns the file with the credentials for the tenant's linked disks. It is empty if there is
// none.
func (t *Tenant) LinkCredentialsFile() string {
	return cmp.Or(t.Settings().GetLinkCredentialsFile(), t.Settings().GetBucket().GetCredentialsFile())
}

// AdmitWrite returns once the store and the tenant's quota have room for a change that adds n bytes. The caller holds
// no lock.
func (t *Tenant) AdmitWrite(priority journal.Priority, n int64) error {
	if err := t.Admit(priority); err != nil {
		return err
	}
	return t.RequireQuota(priority, n)
}

// SyncWrites makes the journal durable up to a place. It fails if the tenant's own bucket has been taken over, since
// the writes would then never reach that bucket.
func (t *Tenant) SyncWrites(place int64) error {
	if err := t.Sync(place); err != nil {
		return err
	}
	return t.Bucket.TakenOver()
}
