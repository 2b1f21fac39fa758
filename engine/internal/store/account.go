package store

import (
	"sync/atomic"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Account is one tenant's way into the journal. It marks what the tenant writes as the tenant's, which decides whose
// usage the bytes count towards, and which bucket they are flushed to.
type Account struct {
	ID journal.Account
	// Bucket is nil unless the tenant has one of its own.
	Bucket *TenantBucket

	store  *Store
	tenant func() *record.Entry

	// These are running totals of the bytes that it has added to the journal, and of those that the last commit covers.
	written, committed atomic.Int64
	unsynced           atomic.Int64
	changes            atomic.Uint64
	share              share

	notedUntil atomic.Int64 // the store knows the tenant as a writer of the segment that ends here
}

// NewAccount opens a tenant's account. The function returns the tenant's current catalog entry.
func (s *Store) NewAccount(tenant func() *record.Entry) *Account {
	a := &Account{store: s, tenant: tenant}
	a.ID = journal.NewAccount(tenant().GetId(), a.Settings().GetBucket() != nil)
	if a.ID.Home() != 0 {
		a.Bucket = newTenantBucket(a)
	}
	s.accounts.Store(a.ID, a)
	s.shares.tenants.Add(1)
	a.updateActive()
	return a
}

// Close forgets the account of a tenant that has been removed.
func (a *Account) Close() {
	a.store.accounts.Delete(a.ID)
	a.store.shares.tenants.Add(-1)
	a.updateActive()
	if a.Bucket != nil {
		a.Bucket.replaceConnection(nil)
	}
}

// Settings returns the tenant's settings.
func (a *Account) Settings() *record.Settings { return a.tenant().GetSettings() }

// ReadAt reads data, and fails with ErrCold rather than wait for a bucket.
func (a *Account) ReadAt(p []byte, addr journal.Addr) error {
	return a.store.readAt(record.Data, p, addr, WaitForHost)
}

// Put appends data, and returns where it is. Nothing refers to it until an op does.
func (a *Account) Put(p []byte) (journal.Range, error) {
	stored, _, err := a.store.journal.Append(journal.Data, journal.UserData, p)
	return a.countData(stored, err)
}

// PutBulk is Put for data that is not worth a place in the host's page cache.
func (a *Account) PutBulk(p []byte) (journal.Range, error) {
	stored, _, err := a.store.journal.AppendBulk(p)
	return a.countData(stored, err)
}

func (a *Account) countData(stored journal.Range, err error) (journal.Range, error) {
	if err != nil {
		return journal.Range{}, err
	}
	a.store.backlog.add(0, int(stored.Len))
	a.NoteChange(int(stored.Len))
	stored.Account = a.ID
	return stored, nil
}

func (a *Account) putNode(node []byte) (journal.Range, error) {
	stored, _, err := a.store.journal.Append(journal.Data, journal.Maintenance, node)
	a.charge(stored.Len + recordOverhead)
	a.noteWriter()
	stored.Account = a.ID
	return stored, err
}

// NoteChange counts one change of the tenant's, which has added about n bytes to the journal.
func (a *Account) NoteChange(n int) {
	a.written.Add(int64(n))
	a.unsynced.Add(int64(n))
	a.changes.Add(1)
	a.charge(int64(n) + recordOverhead)
	a.noteWriter()
}

// Changes counts the calls of NoteChange. While the count is unchanged, another commit would not lower Used.
func (a *Account) Changes() uint64 { return a.changes.Load() }

// Admit returns once the store, the tenant's share and its bucket have room for a change. The caller holds no lock.
func (a *Account) Admit(priority journal.Priority) error {
	if err := a.store.Admit(priority); err != nil {
		return err
	}
	if err := a.awaitShare(priority); err != nil {
		return err
	}
	if err := a.Bucket.awaitRoom(); err != nil {
		return err
	}
	a.GiveWay()
	return nil
}

// AdmitNewEntry is for a checkpoint or the like, which adds little, and so need not queue behind the tenant's writers.
// It follows Store.AdmitCatalogChange.
func (a *Account) AdmitNewEntry() error {
	if err := a.awaitShare(journal.Metadata); err != nil {
		return err
	}
	return a.Bucket.AwaitClaim()
}

// Sync is Store.Sync for one of the tenant's callers. Other tenants' bulk writes give way to small ones.
func (a *Account) Sync(place int64) error {
	a.store.fairness.noteSync(a)
	return a.store.Sync(place)
}

// Used returns the tenant's live bytes. It takes all that was written since the last commit to be new, and nothing to
// have been freed.
func (a *Account) Used() int64 {
	recent := a.written.Load() - a.committed.Load()
	return a.store.index.Usage(a.ID) + recent
}

// HasBucket reports whether the tenant's data goes anywhere but the host's disk.
func (a *Account) HasBucket() bool { return !a.store.InFolder() || a.Bucket != nil }

// FlushedTo returns the place up to which the tenant's bucket, or else the server's, has all of the tenant's changes.
func (a *Account) FlushedTo() int64 { return a.store.Flushed().Reach(a.ID.Home()).Position.Byte }

// BucketIsBehind reports whether some of the tenant's data waits for its own bucket.
func (a *Account) BucketIsBehind() bool { return a.store.Flushed().Homes[a.ID.Home()].Behind }
