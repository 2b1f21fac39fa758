package index

import (
	"errors"

	"github.com/cockroachdb/pebble/v2"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// releaseBudget is the nodes that one update frees beyond those that it replaces. The rest of a
// large delete waits in the queue.
const releaseBudget = 1024

// Update is a change to the index that has been worked out but not made.
type Update struct {
	x       *Index
	batch   *pebble.Batch
	ledger  ledger
	applied *record.Applied
	queued  bool
}

// Plan does all the reading that a commit needs, so that what is left for Apply cannot fail by
// itself. The nodes that the commit's roots reach must be readable.
func (x *Index) Plan(commit *record.Commit, nodes Nodes) (*Update, error) {
	u := x.newUpdate(nodes)
	u.applied.Position, u.applied.LastId = commit.GetPosition(), commit.GetLastId()
	return u, x.guard(func() error {
		if err := x.awaitFlush(); err != nil {
			return err
		}
		if x.Applied().GetPosition() == nil {
			if err := u.startRebuild(); err != nil {
				return err
			}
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

// Drain does a bounded share of the queued releases.
func (x *Index) Drain(nodes Nodes) error {
	u := x.newUpdate(nodes)
	return x.guard(func() (err error) {
		if err := x.awaitFlush(); err != nil {
			return err
		}
		if u.queued, err = u.ledger.takeQueue(u.batch, releaseBudget); err != nil {
			return err
		}
		if len(u.ledger.pending) == 0 {
			x.queued = false
			return nil
		}
		if err := u.finish(); err != nil {
			return err
		}
		return u.apply()
	})
}

func (x *Index) newUpdate(nodes Nodes) *Update {
	u := &Update{x: x, batch: x.db.NewIndexedBatch(), applied: proto.CloneOf(x.Applied()), queued: x.queued}
	u.ledger = ledger{db: x.db, nodes: nodes, log: x.log, live: x.Applied().GetLiveBytes()}
	u.ledger.reset()
	return u
}

// startRebuild lets the first commit, which may cover a whole store, be counted in bounded memory.
// Until it is applied the index means nothing, so parts can be stored early, and are wiped here if
// an earlier try left some.
func (u *Update) startRebuild() error {
	db := u.x.db
	u.ledger.spill = func() error {
		part := db.NewBatch()
		if err := u.ledger.writeCounts(part); err != nil {
			return err
		}
		u.ledger.reset()
		return explain(part.Commit(pebble.NoSync))
	}
	return explain(db.DeleteRange([]byte{windowPrefix}, []byte{windowPrefix + 1}, pebble.NoSync))
}

// replace sets or, given nil, removes a catalog entry, and moves its reference to the new root.
func (u *Update) replace(id uint64, state *record.State) error {
	key, before := stateKey(id), &record.State{}
	if err := get(u.x.db, key, func(b []byte) error { return record.Decode(b, before) }); err != nil {
		return err
	}
	if root := before.GetRoot().Journal(); root.Len > 0 {
		u.ledger.pending = append(u.ledger.pending, root)
	}
	if state == nil {
		return u.batch.Delete(key, nil)
	}
	if root := state.GetRoot().Journal(); root.Len > 0 {
		if err := u.ledger.retain(root); err != nil {
			return err
		}
	}
	return u.set(key, state)
}

func (u *Update) finish() error {
	if err := u.ledger.release(releaseBudget + 2*u.ledger.born); err != nil {
		return err
	}
	u.queued = u.queued || len(u.ledger.pending) > 0
	return errors.Join(u.ledger.writeCounts(u.batch), u.ledger.writeQueue(u.batch))
}

func (u *Update) set(key []byte, m proto.Message) error {
	value, err := proto.Marshal(m)
	if err != nil {
		return err
	}
	return u.batch.Set(key, value, nil)
}

func (u *Update) apply() error {
	u.applied.Version, u.applied.LiveBytes = record.Version, u.ledger.live
	if err := u.set(appliedKey, u.applied); err != nil {
		return err
	}
	if err := u.batch.Commit(pebble.NoSync); err != nil {
		return explain(err)
	}
	u.x.applied.Store(u.applied)
	u.x.queued = u.queued
	// The flush only shortens the next recovery. If it keeps failing, the next Plan says so.
	if err := u.x.startFlush(); err == nil {
		_ = u.x.awaitFlush()
	}
	return nil
}
