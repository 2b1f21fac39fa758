package engine

import (
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// cut is everything that changed since the last commit, frozen at one place in the journal.
type cut struct {
	commit  *record.Commit
	roots   []tree.Ref // one for each of the commit's states
	writers []*account // likewise
	written map[*account]int64
	ids     []uint64
	entries int // in the whole catalog
	covered work
}

// commit writes the changed trees to the journal and brings the index up to date. Writers go on
// meanwhile. A failure loses nothing, since the ops are in the journal.
func (e *Engine) commit() error {
	if e.opts.ReadOnly { // or its history would part from the owner's
		e.catalog.changesMu.Lock()
		defer e.catalog.changesMu.Unlock()
		clear(e.catalog.changed) // each export adds its pin
		return nil
	}
	e.commitMu.Lock()
	defer e.commitMu.Unlock()
	began := e.opts.now()
	c := e.freeze()
	err := e.writeCommit(c)
	if err == nil {
		e.committedAt = began
		for a, written := range c.written {
			a.committed.Store(written)
		}
	} else {
		err = fmt.Errorf("commit: %w", err)
		for _, id := range c.ids {
			e.catalog.markChanged(id)
		}
	}
	e.backlog.finish(c.covered, err)
	return err
}

func (e *Engine) freeze() cut {
	e.cutMu.Lock()
	defer e.cutMu.Unlock()
	e.mu.Lock()
	defer e.mu.Unlock()
	c := cut{covered: e.workSoFar(), entries: len(e.catalog.byID), commit: &record.Commit{
		Version:  record.Version,
		Base:     e.index.Applied().GetPosition(),
		Position: record.NewPosition(e.journal.Position()),
		LastId:   e.catalog.lastID,
	}}
	e.lastCut, e.catalog.frozenID = c.commit.GetPosition().Journal().Addr(), e.catalog.lastID
	e.catalog.changesMu.Lock()
	c.ids = slices.Sorted(maps.Keys(e.catalog.changed))
	clear(e.catalog.changed)
	e.catalog.changesMu.Unlock()

	c.written = map[*account]int64{}
	for _, t := range e.catalog.tenants {
		if written := t.account.written.Load(); written != t.account.committed.Load() {
			c.written[t.account] = written
		}
	}
	for _, id := range c.ids {
		d := e.catalog.byID[id]
		if d == nil {
			c.commit.Removed = append(c.commit.Removed, id)
			continue
		}
		state := &record.State{Version: record.Version, Entry: d.info.Load(), Totals: encodeTotals(d.totals), Deferred: slices.Clip(d.deferred)}
		state.Leases, state.Receipts = d.leases.encode(), slices.Clone(d.receipts)
		state.Resume, state.Edited = proto.CloneOf(d.resume), d.edited.Load()
		c.commit.States = append(c.commit.States, state)
		c.roots, c.writers = append(c.roots, d.tree.Freeze()), append(c.writers, d.account)
	}
	return c
}

func (e *Engine) writeCommit(c cut) error {
	unchanged := len(c.ids) == 0 && c.commit.GetPosition().GetOps() == c.commit.GetBase().GetOps() &&
		c.covered.bytes == e.backlog.committed.Load().bytes
	last := e.closing.Err() != nil
	if unchanged && (!last || e.partial == 0) {
		return nil
	}
	for i, state := range c.commit.GetStates() {
		root := c.roots[i]
		if err := e.trees.Write(root, c.writers[i].putNode); err != nil {
			return err
		}
		state.Root, state.Mapped = record.NewRange(root.Stored()), root.Mapped()
	}
	update, err := e.index.Plan(c.commit, e.trees)
	if err != nil {
		return err
	}
	if last || e.partial >= c.entries/entriesPerCommit {
		if err := e.addUnchanged(c); err != nil {
			return err
		}
	}
	payload, err := proto.Marshal(c.commit)
	if err != nil {
		return err
	}
	_, end, err := e.journal.Append(journal.Commit, journal.Upkeep, appendNonce(payload))
	if err != nil {
		return err
	}
	if err := e.journal.SyncAll(); err != nil {
		return err
	}
	if e.partial++; c.commit.GetWhole() {
		e.partial = 0
	}
	return update.Apply(end)
}

// Now and then, and at a shutdown, a commit repeats the whole catalog, so that rebuilding the index
// does not depend on every commit ever made. This is what that may cost each commit on average.
const entriesPerCommit = 16

func (e *Engine) addUnchanged(c cut) error {
	c.commit.Whole = true
	return e.index.States(func(state *record.State) error {
		if _, changed := slices.BinarySearch(c.ids, state.GetEntry().GetId()); !changed {
			c.commit.Unchanged = append(c.commit.Unchanged, state)
		}
		return nil
	})
}
