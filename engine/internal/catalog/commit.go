package catalog

import (
	"context"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// ForStore returns the catalog as its store sees it.
func (c *Catalog) ForStore() store.Catalog { return storeCatalog{c} }

// storeCatalog is a store.Catalog, which documents its methods.
type storeCatalog struct{ c *Catalog }

func (s storeCatalog) Load(found *store.Recovered) error { return s.c.load(found) }
func (s storeCatalog) Sweep(fetch bool) error            { return s.c.Volumes.Sweep(fetch) }

func (s storeCatalog) Freeze(mark func() journal.Position) (changes store.Changes) {
	s.c.Volumes.Freeze(mark, func() { changes = s.c.takeChanges() })
	return changes
}

func (s storeCatalog) MarkChanged(ids []uint64) {
	for _, id := range ids {
		s.c.Volumes.MarkChanged(id)
	}
}

func (s storeCatalog) Purge(enough func() bool, collect func() error) error {
	reason := "the bucket is full"
	if s.c.Store.InFolder() {
		reason = "the host disk is full"
	}
	return s.c.relieve(shortage{reason: reason, tenant: everyTenant, over: enough, collect: collect})
}

func (s storeCatalog) RemoveTenant(ctx context.Context, id uint64) error {
	request := Request{Right: auth.MayAdminister, Priority: journal.Freeing}
	return s.c.Change(ctx, s.c.Operator(), request, func(ch *Change) error {
		if s.c.Registry.Tenant(id) != nil {
			ch.Drop(id)
		}
		return nil
	})
}

func (s storeCatalog) TenantOf(id uint64) (uint64, bool) {
	s.c.RLock()
	defer s.c.RUnlock()
	info := s.c.infoOf(id)
	return info.TenantID(), info != nil
}

func (s storeCatalog) Rest() {
	s.c.Links.ReleaseMemory()
	if s.c.OnIdle != nil {
		s.c.OnIdle()
	}
}

// takeChanges returns the entries that have changed since it was last called. It needs the exclusive barrier.
func (c *Catalog) takeChanges() store.Changes {
	c.frozenID = c.lastID
	changes := store.Changes{LastID: c.lastID, Entries: c.Len()}
	for _, id := range c.Volumes.TakeChanged() {
		if change, exists := c.save(id); exists {
			changes.Changed = append(changes.Changed, change)
		} else {
			changes.Removed = append(changes.Removed, id)
		}
	}
	return changes
}

// save returns what a commit stores of an entry. A tenant or a token is stored with no root.
func (c *Catalog) save(id uint64) (_ store.Change, exists bool) {
	if e := c.entries[id]; e != nil {
		state, root := e.Save()
		state.Leases = e.Leases.Save()
		if state.GetResume() != nil { // Any change to an absence has made one.
			state.Resume.Absence = e.absence
		}
		return store.Change{State: state, Root: root, Account: e.Tenant().Account}, true
	}
	info, tenant := c.Registry.Find(id)
	if info == nil {
		return store.Change{}, false
	}
	state := &record.State{Version: record.Version, Entry: info, Totals: &record.Totals{}}
	if ns := c.namespaces[id]; ns != nil {
		state.Receipts = slices.Clone(ns.receipts)
	}
	if lastBreak := c.Volumes.LastBreak(); id == record.DefaultTenant && (lastBreak != nil || c.returns.clock > 0) {
		state.Resume = &record.Resume{LastBreak: lastBreak, AbsenceClock: c.returns.clock}
	}
	return store.Change{State: state, Account: tenant.Account}, true
}
