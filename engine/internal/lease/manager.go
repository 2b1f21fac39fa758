// Package lease keeps the sessions of clients in other processes, so that they outlast connections and restarts.
//
// A lease is in the journal, with its locks and its exclusive use, until its client has been silent for vfs.LeaseTime.
// Each connection of the client is a Conn, with a volume.Session of its own. The client numbers its changes, keeps them
// until they are durable, and replays those that a restarted server lacks.
//
// Each volume has a Table of its leases. The table travels with the volume's tree through ops, commits and flushes, so
// the two always agree on which changes the volume has. For that reason the same locks guard both.
package lease

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// maxOpenings is how many leases may be waiting for the barrier in order to open. The rest wait in
// Manager.BeginOpening, where a client that gives up and calls again leaves nothing behind.
const maxOpenings = 16

// Catalog is what leases need of the table that holds the volumes. Its callers hold the barrier.
type Catalog interface {
	// Volume returns the volume with an id, or nil.
	Volume(id uint64) *volume.Volume
	// NameOf returns a volume's full name.
	NameOf(*volume.Volume) vfs.Ref
	// NewAbsence returns an absence that begins now. It returns nil if the current one, which may be nil, still counts,
	// or if none can be recorded.
	NewAbsence(current *record.Absence) *record.Absence
	// IsOverdue reports whether an absence, which may be nil, has lasted for too long.
	IsOverdue(*record.Absence) bool
}

// Config is what a Manager needs.
type Config struct {
	Store   *store.Store
	Volumes *volume.Group
	Catalog Catalog
	Now     func() time.Time
	Log     *slog.Logger
	// ReadOnly is set on a read-only server, which keeps its leases only in memory.
	ReadOnly bool
	// MaxHeld is how many leases clients may hold, in all tenants.
	MaxHeld int64
}

// Manager is what the leases of one store share.
type Manager struct {
	Config
	openings *semaphore.Weighted

	mu           sync.Mutex
	held         int64
	heldByTenant map[*auth.Tenant]int64
}

// NewManager returns one with no leases.
func NewManager(config Config) *Manager {
	return &Manager{
		Config: config, openings: semaphore.NewWeighted(maxOpenings), heldByTenant: map[*auth.Tenant]int64{},
	}
}

// BeginOpening waits until the caller may take the locks for Table.Open. It must call done afterwards.
func (m *Manager) BeginOpening(ctx context.Context) (done func(), err error) {
	if err := m.openings.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	return func() { m.openings.Release(1) }, nil
}

// count adds n to the leases that a tenant's clients hold.
func (m *Manager) count(tenant *auth.Tenant, n int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.held += n
	m.heldByTenant[tenant] += n
	if m.heldByTenant[tenant] == 0 {
		delete(m.heldByTenant, tenant)
	}
}

// heldBy returns how many leases a tenant's clients hold.
func (m *Manager) heldBy(tenant *auth.Tenant) int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.heldByTenant[tenant]
}

// checkRoom refuses another lease if there are too many. The last eighth of the limit is for administrators, and for
// tenants that hold few.
func (m *Manager) checkRoom(caller *auth.Caller, tenant *auth.Tenant) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	own, limit := m.heldByTenant[tenant], m.MaxHeld
	switch {
	case m.held >= limit:
		return errs.New(errs.ErrTooLarge,
			"this memory budget holds at most %d remote mounts and attachments; end some, or raise it", limit)
	case m.held >= limit-limit/8 && own >= limit/64 && !caller.Admin():
		return errs.New(errs.ErrTooLarge,
			"the server is nearly full of remote mounts and attachments, and this tenant has %d; end some", own)
	}
	return nil
}
