package index

import (
	"github.com/cockroachdb/pebble/v2"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// nodeBudget is how many nodes one update may count, or may free beyond those that it replaces. The rest of a large
// delete waits in the queue.
const nodeBudget = 1024

// Update is a change to the index that has been planned but not yet applied.
type Update struct {
	x       *Index
	batch   *pebble.Batch
	ledger  ledger
	applied *record.Applied
	queued  bool
	reset   bool // every stored count is dropped
}

// Plan does all the reading that a commit needs, so that what is left for Apply cannot fail by
// itself. The nodes that the commit's roots reach must be readable.
func (x *Index) Plan(commit *record.Commit, nodes Nodes) (*Update, error) {
	return x.newUpdate(nodes).plan(commit)
}

// Seed gives an empty index a commit that holds the whole catalog, and whose record ends at end. It
// reads no node, so it takes the same time for any store, and leaves the counting to Count.
func (x *Index) Seed(commit *record.Commit, end journal.Position) error {
	u := x.newUpdate(nil)
	u.ledger.uncounted = end.Addr()
	if _, err := u.plan(commit); err != nil {
		return err
	}
	return u.Apply(end)
}

// Reset drops every count and queued release, and leaves the counting to Count. It is the only way to release deleted
// nodes that can never be read again.
func (x *Index) Reset() error {
	u := x.newUpdate(nil)
	u.reset, u.queued, u.applied.LiveBytes = true, false, 0
	u.ledger.uncounted, u.ledger.unseen = u.ledger.unseen, journal.Addr{}
	return x.guard(func() error {
		if err := x.awaitFlush(); err != nil {
			return err
		}
		for _, prefix := range []byte{windowPrefix, nodePrefix, queuePrefix, usagePrefix} {
			if err := u.batch.DeleteRange(all(prefix).from, all(prefix).to, nil); err != nil {
				return err
			}
		}
		if err := x.states(x.db, u.retain); err != nil {
			return err
		}
		if err := u.finish(); err != nil {
			return err
		}
		return u.apply()
	})
}

func (u *Update) plan(commit *record.Commit) (*Update, error) {
	u.applied.Position, u.applied.LastId = commit.GetPosition(), commit.GetLastId()
	return u, u.x.guard(func() error {
		if err := u.x.awaitFlush(); err != nil {
			return err
		}
		for _, state := range commit.GetStates() {
			if err := u.replace(state.GetEntry().GetId(), state); err != nil {
				return err
			}
		}
		for _, id := range commit.GetRemoved() {
			if err := u.replace(id, nil); err != nil {
				return err
			}
		}
		return u.finish()
	})
}

// Apply makes the update. Its commit record, which ends at end, must be durable.
func (u *Update) Apply(end journal.Position) error {
	u.applied.End = record.NewPosition(end)
	return u.x.guard(u.apply)
}

// Progress is the outcome of one batch of background work.
type Progress struct {
	// Moved is set if anything was done.
	Moved bool
	// Cold lists the nodes that must be fetched from the bucket before the work can go on.
	Cold []journal.Range
}

// Drain carries out a bounded batch of the queued releases. It leaves those in the homes for which skip returns true.
func (x *Index) Drain(nodes Nodes, skip func(journal.Home) bool) (Progress, error) {
	if !x.queued.Load() {
		return Progress{}, nil
	}
	return x.runStep(nodes, func(u *Update) (err error) {
		u.queued, err = u.ledger.takeQueue(u.batch, nodeBudget, skip)
		if err != nil {
			return err
		}
		x.queued.Store(u.queued || len(u.ledger.pending) > 0)
		return u.finish()
	})
}

// Count counts the references from a bounded batch of the uncounted nodes, down to an address. It fails on a damaged
// node, since the data that this refers to would otherwise be taken for garbage.
func (x *Index) Count(nodes Nodes, downTo journal.Addr) (Progress, error) {
	if x.Uncounted().Compare(downTo) <= 0 {
		return Progress{}, nil
	}
	return x.runStep(nodes, func(u *Update) error {
		if err := u.ledger.countDown(downTo, nodeBudget); err != nil {
			return err
		}
		return u.ledger.writeCounts(u.batch)
	})
}

func (x *Index) runStep(nodes Nodes, work func(*Update) error) (Progress, error) {
	u := x.newUpdate(nodes)
	err := x.guard(func() error {
		if err := x.awaitFlush(); err != nil {
			return err
		}
		if err := work(u); err != nil || !u.ledger.moved {
			return err
		}
		return u.apply()
	})
	if err != nil {
		return Progress{}, err
	}
	return Progress{u.ledger.moved, u.ledger.cold}, nil
}

func (x *Index) newUpdate(nodes Nodes) *Update {
	return &Update{
		x: x, batch: x.db.NewIndexedBatch(), applied: proto.CloneOf(x.Applied()), queued: x.queued.Load(),
		ledger: ledger{
			db: x.db, nodes: nodes, log: x.log, grown: map[journal.Account]int64{},
			uncounted: x.Uncounted(), unseen: x.Applied().GetEnd().Journal().Addr(),
			data: map[journal.Range]int64{}, counts: map[journal.Range]*nodeCount{},
		},
	}
}

// replace sets or, given nil, removes a catalog entry, and moves its reference to the new root.
func (u *Update) replace(id uint64, state *record.State) error {
	key, before := newKey(statePrefix, id), &record.State{}
	if err := get(u.x.db, key, func(b []byte) error { return u.x.decodeState(key, b, before) }); err != nil {
		return err
	}
	if root := before.GetRoot().Journal(); root.Len > 0 {
		u.ledger.pending = append(u.ledger.pending, root)
	}
	deferredData(before, func(data journal.Range) { u.ledger.countData(data, -1) })
	if state == nil {
		return u.batch.Delete(key, nil)
	}
	if err := u.retain(state); err != nil {
		return err
	}
	value, err := u.x.encodeState(key, state)
	if err != nil {
		return err
	}
	return u.batch.Set(key, value, nil)
}

func (u *Update) retain(state *record.State) error {
	deferredData(state, func(data journal.Range) { u.ledger.countData(data, 1) })
	if root := state.GetRoot().Journal(); root.Len > 0 {
		return u.ledger.retain(root)
	}
	return nil
}

func (u *Update) finish() error {
	if err := u.ledger.release(nodeBudget + 2*u.ledger.newNodes); err != nil {
		return err
	}
	u.ledger.pending = append(u.ledger.pending, u.ledger.cold...)
	u.queued = u.queued || len(u.ledger.pending) > 0
	if err := u.ledger.writeCounts(u.batch); err != nil {
		return err
	}
	return u.ledger.writeQueue(u.batch)
}

func (u *Update) set(key []byte, m proto.Message) error {
	value, err := proto.Marshal(m)
	if err != nil {
		return err
	}
	return u.batch.Set(key, value, nil)
}

func (u *Update) apply() error {
	u.applied.Version, u.applied.Uncounted = record.Version, record.NewAddr(u.ledger.uncounted)
	for _, by := range u.ledger.grown {
		u.applied.LiveBytes += by
	}
	if err := u.set(appliedKey, u.applied); err != nil {
		return err
	}
	if err := u.commitWithUsage(); err != nil {
		return err
	}
	u.x.applied.Store(u.applied)
	u.x.queued.Store(u.queued)
	// The flush only shortens the next recovery. If it keeps failing, the next Plan says so.
	if err := u.x.startFlush(); err == nil {
		_ = u.x.awaitFlush()
	}
	return nil
}
