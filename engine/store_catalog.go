package engine

import (
	"context"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// storeCatalog is the engine as its store sees it.
type storeCatalog Engine

// Load is part of store.Catalog, as are the rest of these.
func (c *storeCatalog) Load(found *store.Recovered) error { return (*Engine)(c).load(found) }

func (c *storeCatalog) Freeze(mark func() journal.Position) store.Changes {
	c.freezeMu.Lock()
	defer c.freezeMu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.frozenAt = mark().Addr()
	return c.catalog.freeze()
}

func (c *storeCatalog) MarkChanged(ids []uint64) {
	for _, id := range ids {
		c.catalog.markChanged(id)
	}
}

func (c *storeCatalog) Sweep(fetch bool) error { return (*Engine)(c).sweep(fetch) }

func (c *storeCatalog) Purge(enough func() bool, collect func() error) error {
	return (*Engine)(c).relieve(shortage{reason: "the host disk is full", tenant: everyTenant, over: enough, collect: collect})
}

func (c *storeCatalog) RemoveTenant(ctx context.Context, id uint64) error {
	return c.changeCatalog(ctx, mayAdminister, journal.Freeing, nil, func(change *catalogChange) error {
		tenant := change.byID[id]
		if tenant == nil {
			return nil
		}
		return change.removeAll([]*entry{tenant}, RemoveOptions{})
	})
}

func (c *storeCatalog) TenantOf(id uint64) (uint64, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	d := c.catalog.byID[id]
	if d == nil {
		return 0, false
	}
	return d.info.Load().TenantID(), true
}

func (c *storeCatalog) Rest() {
	c.links.ReleaseMemory()
	if c.opts.OnIdle != nil {
		c.opts.OnIdle()
	}
}

// freeze returns the entries that have changed since it was last called. It needs Engine.mu for writing.
func (c *catalog) freeze() store.Changes {
	c.frozenID = c.lastID
	changes := store.Changes{LastID: c.lastID, Entries: len(c.byID)}
	for _, id := range c.takeChanged() {
		d := c.byID[id]
		if d == nil {
			changes.Removed = append(changes.Removed, id)
			continue
		}
		state := &record.State{
			Version: record.Version, Entry: d.info.Load(), Totals: encodeTotals(d.totals), Deferred: slices.Clip(d.deferred),
			Leases: d.leases.encode(), Receipts: slices.Clone(d.receipts), Resume: proto.CloneOf(d.resume), Edited: d.edited.Load(),
		}
		changes.Changed = append(changes.Changed, store.Change{State: state, Root: d.tree.Freeze(), Account: d.account.Account})
	}
	return changes
}

// takeChanged returns the ids of the entries that have changed since it was last called, in order.
func (c *catalog) takeChanged() []uint64 {
	c.changesMu.Lock()
	defer c.changesMu.Unlock()
	ids := slices.Sorted(maps.Keys(c.changed))
	clear(c.changed)
	return ids
}
