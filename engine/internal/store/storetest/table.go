// Package storetest puts the smallest possible catalog on a store, so that the store and the cluster can be tested
// without an engine.
package storetest

import (
	"context"
	"errors"
	"sync"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

const entryID = 1

// Table is a store whose catalog has one entry, a tree that maps keys to data.
type Table struct {
	*store.Store
	// Replayed is how many ops the start found after the last commit.
	Replayed int

	account *store.Account
	mu      sync.Mutex
	tree    tree.Tree
	changed bool
}

// Start starts a store that is open, or that has been elected. If that fails, the caller closes the store.
func Start(s *store.Store) (*Table, error) {
	t := &Table{Store: s, tree: s.Trees().Open(tree.Ref{})}
	t.account = s.NewAccount(func() *record.Entry { return &record.Entry{} })
	return t, s.Start(catalog{t})
}

// Open opens and starts a single server.
func Open(dir string, opts store.Options) (*Table, error) {
	s, err := store.Open(dir, opts)
	if err != nil {
		return nil, err
	}
	t, err := Start(s)
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return t, nil
}

// Put sets a key's value, and does not sync.
func (t *Table) Put(key, value string) error {
	if err := t.account.Admit(journal.UserData); err != nil {
		return err
	}
	t.mu.Lock() // No commit may come between the data and its op.
	defer t.mu.Unlock()
	data, err := t.account.Put([]byte(value))
	if err != nil {
		return err
	}
	var batch tree.Batch
	batch.Put(tree.Item{Key: []byte(key), Data: data})
	if err := t.prepare(batch); err != nil {
		return err
	}
	if _, err := t.AppendOp(&record.Op{Edit: &record.Edit{Disk: entryID, Batch: batch}}, journal.UserData); err != nil {
		return err
	}
	t.tree.Apply(batch)
	t.changed = true
	return nil
}

// prepare fetches the nodes that an edit needs. Unlike an engine, it keeps its lock meanwhile.
func (t *Table) prepare(batch tree.Batch) error {
	for {
		err := t.tree.Prepare(batch)
		cold, isCold := errors.AsType[tree.Cold](err)
		if !isCold {
			return err
		}
		if err := t.Trees().Fetch(cold.Node); err != nil {
			return err
		}
	}
}

// PutAndSync returns once a key's new value is durable.
func (t *Table) PutAndSync(key, value string) error {
	if err := t.Put(key, value); err != nil {
		return err
	}
	return t.SyncAll()
}

// Get returns a key's value, or fails with ErrNotFound.
func (t *Table) Get(key string) (string, error) {
	t.mu.Lock()
	frozen := t.Trees().Open(t.tree.Freeze())
	t.mu.Unlock()
	item, found, err := frozen.Waiting().Get([]byte(key))
	if err != nil {
		return "", err
	}
	if !found {
		return "", errs.ErrNotFound
	}
	value := make([]byte, item.Data.Len)
	err = t.Reader(store.WaitForBucket).ReadAt(value, item.Data.Addr)
	return string(value), err
}

// Flush returns once the bucket has every write so far.
func (t *Table) Flush(ctx context.Context) error { return t.Store.Flush(ctx, nil) }

// catalog is a Table as its store sees it.
type catalog struct{ *Table }

func (c catalog) Load(found *store.Recovered) error {
	for _, state := range found.States {
		c.tree = c.Trees().Open(tree.StoredRef(state.GetRoot().Journal(), state.GetMapped()))
	}
	for _, encoded := range found.Ops {
		op := &record.Op{}
		if err := record.Decode(encoded.Payload, op); err != nil {
			return err
		}
		if err := c.prepare(op.GetEdit().GetBatch()); err != nil {
			return err
		}
		c.tree.Apply(op.GetEdit().GetBatch())
	}
	c.Replayed = len(found.Ops)
	c.changed = c.Replayed > 0 || len(found.States) == 0
	return nil
}

func (c catalog) Freeze(mark func() journal.Position) store.Changes {
	c.mu.Lock()
	defer c.mu.Unlock()
	mark()
	changes := store.Changes{LastID: entryID, Entries: 1}
	if c.changed {
		state := &record.State{Version: record.Version, Entry: &record.Entry{Id: entryID}}
		changes.Changed = []store.Change{{State: state, Root: c.tree.Freeze(), Account: c.account}}
	}
	c.changed = false
	return changes
}

func (c catalog) MarkChanged([]uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.changed = true
}

// The rest of store.Catalog has nothing to do, since a Table has no tenants and puts nothing off.

func (catalog) Sweep(bool) error                           { return nil }
func (catalog) Purge(func() bool, func() error) error      { return nil }
func (catalog) RemoveTenant(context.Context, uint64) error { return nil }
func (catalog) TenantOf(uint64) (uint64, bool)             { return 0, false }
func (catalog) Rest()                                      {}
