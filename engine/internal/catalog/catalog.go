// Package catalog is the table of a store's entries: its disks, checkpoints, links, tenants and tokens.
//
// It gives out ids and names, applies ops, hands changed entries to each commit, and builds itself again from the last
// commit and the ops after it. The same code applies an op while the engine runs and while it recovers. An entry with a
// tree is an Entry, which wraps a volume.Volume. Tenants and tokens are kept in an auth.Registry.
//
// Every change that a caller asks for goes through Catalog.Change, or ChangeCheckpoints, and is one op. The nameless
// copies that Pin adds take an id, but are in no op. Every lookup for a caller goes through Catalog.Find, which checks
// that the caller's token covers the entry.
//
// A method that "needs the catalog locked" may be called between RLock and RUnlock, between Lock and Unlock, or while a
// Change is being built. The other methods take their own locks.
package catalog

import (
	"cmp"
	"errors"
	"iter"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/lease"
	"github.com/coppicefs/coppice/engine/internal/links"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Config is what a Catalog needs.
type Config struct {
	Store *store.Store
	Now   func() time.Time
	Log   *slog.Logger
	// MaxEntries bounds the catalog's memory.
	MaxEntries int
	// Salvage lets recovery drop the ops that it cannot replay.
	Salvage bool
	// OnIdle, if it is set, is called when the store has been idle for a while.
	OnIdle func()
}

// Parts keep the state of the catalog's entries. Each of them also calls the catalog, so they are given after New.
type Parts struct {
	Registry *auth.Registry
	Volumes  *volume.Group
	Leases   *lease.Manager
	Links    *links.Table
	Watchers []Watcher
}

// Watcher is told of changes to disks and checkpoints, as their ops are applied. It must not call the catalog.
type Watcher interface {
	// Changed follows each new record of an entry. Was is the previous record, or nil.
	Changed(e *Entry, was *record.Entry)
	// Retired says that an entry has left the catalog.
	Retired(e *Entry)
}

// Catalog is safe for concurrent use.
type Catalog struct {
	Config
	Parts

	measuredAt atomic.Pointer[time.Time] // when a Stale measurement of space last made a commit

	// The fields below are guarded by the volumes' barrier, held exclusively, or by the shared barrier together with
	// mu. So a checkpoint can add itself under mu, and need not stop other disks' users while it appends its op.
	mu         lockorder.RWMutex[lockorder.Catalog]
	entries    map[uint64]*Entry
	namespaces map[uint64]*namespace // by tenant
	images     map[uint64]*Entry
	lastID     uint64
	frozenID   uint64 // lastID, when a commit last froze the trees
	reserved   int    // entries whose ops are being appended, and which are not in the tables yet

	purgeOrder purgeOrder
	returns    returns
	tokensMade int // since the expired tokens were last removed

	lastChange atomic.Int64 // the end in the journal of the last op that changed the catalog
	requests   sync.Map     // for each request that Once is running, a channel that is closed after it
}

// namespace is what the catalog keeps for each tenant.
type namespace struct {
	disks        map[string]*Entry
	entries      int // its disks, checkpoints, links and tokens, with the deleted and the nameless ones
	deletedDisks int
	// overLimit counts the entries that rollbacks have added since the tenant's entries last fitted the catalog.
	overLimit int
	receipts  []*record.Receipt // oldest first
}

// New returns an empty catalog. Its Parts must be set before it is used.
func New(config Config) *Catalog {
	return &Catalog{
		Config:  config,
		entries: map[uint64]*Entry{}, namespaces: map[uint64]*namespace{}, images: map[uint64]*Entry{},
		purgeOrder: newPurgeOrder(),
	}
}

// RLock locks the catalog for reading.
func (c *Catalog) RLock() {
	c.Volumes.Barrier.RLock()
	c.mu.RLock()
}

// RUnlock undoes RLock.
func (c *Catalog) RUnlock() {
	c.mu.RUnlock()
	c.Volumes.Barrier.RUnlock()
}

// Lock holds the barrier exclusively. That stops every change, so the caller may also read any volume without its lock.
func (c *Catalog) Lock() { c.Volumes.Barrier.Lock() }

// Unlock undoes Lock.
func (c *Catalog) Unlock() { c.Volumes.Barrier.Unlock() }

// The methods from here to Settle need the catalog locked.

// Len counts the entries of every kind.
func (c *Catalog) Len() int { return len(c.entries) + c.Registry.Len() }

// LastID returns the highest id that has been given out.
func (c *Catalog) LastID() uint64 { return c.lastID }

// Entry returns the entry with an id, even a deleted one, or nil.
func (c *Catalog) Entry(id uint64) *Entry { return c.entries[id] }

// All yields every entry that has a tree, in no order.
func (c *Catalog) All() iter.Seq[*Entry] { return maps.Values(c.entries) }

// Select returns the entries that match, oldest first.
func (c *Catalog) Select(match func(*Entry) bool) (found []*Entry) {
	for _, e := range c.entries {
		if match(e) {
			found = append(found, e)
		}
	}
	slices.SortFunc(found, ByID)
	return found
}

// disks returns a tenant's disks by name.
func (c *Catalog) disks(tenant uint64) map[string]*Entry {
	if ns := c.namespaces[tenant]; ns != nil {
		return ns.disks
	}
	return nil
}

// Named returns a tenant's disk or checkpoint, whoever asks.
func (c *Catalog) Named(tenant uint64, ref vfs.Ref) (*Entry, error) {
	disk := c.disks(tenant)[ref.Disk]
	switch {
	case disk == nil:
		return nil, errs.New(errs.ErrNotFound, "there is no disk %.80q", ref.Disk)
	case ref.Checkpoint == "":
		return disk, nil
	case disk.checkpoints[ref.Checkpoint] == nil:
		return nil, errs.New(errs.ErrNotFound, "disk %q has no checkpoint %.80q", ref.Disk, ref.Checkpoint)
	}
	return disk.checkpoints[ref.Checkpoint], nil
}

// DiskOf returns a checkpoint's disk, or nil for any other entry.
func (c *Catalog) DiskOf(e *Entry) *Entry { return c.entries[e.Info().GetDisk()] }

// RefOf names the entry with an id. It is zero if the entry has no name, or was deleted or purged.
func (c *Catalog) RefOf(id uint64) vfs.Ref {
	e := c.Visible(id)
	if e == nil {
		return vfs.Ref{}
	}
	return c.lastRefOf(e.Volume)
}

// lastRefOf returns the name that a volume has, or had when it was deleted.
func (c *Catalog) lastRefOf(v *volume.Volume) vfs.Ref {
	if disk := c.entries[v.Info().GetDisk()]; disk != nil {
		return vfs.Ref{Disk: disk.Name(), Checkpoint: v.Name()}
	}
	return vfs.Ref{Disk: v.Name()}
}

// In a cluster, this node may have lost the lead without knowing it, and it holds changes in memory that a majority
// does not have yet. Settling keeps both from callers. It waits for the network, so its caller holds no lock.

// Settle returns once the catalog as it is, and the journal up to a place, would survive a failover. On a single server
// it returns at once.
func (c *Catalog) Settle(place int64) error {
	if !c.Store.InCluster() {
		return nil
	}
	return c.Store.Sync(max(place, c.lastChange.Load()))
}

// SettleAnswer is deferred by a call whose answer comes from the catalog. It replaces the call's error if it fails.
func (c *Catalog) SettleAnswer(err *error) {
	if !errors.Is(*err, errs.ErrUnavailable) {
		*err = cmp.Or(c.Settle(0), *err)
	}
}
