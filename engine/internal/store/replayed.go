package store

import (
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// replayed is what the journal holds beyond the index.
type replayed struct {
	position journal.Position // of the last commit
	end      journal.Position // of that commit's record, if the index lacks it
	lastID   uint64
	states   map[uint64]*record.State // what the replayed commits have changed; nil for a removed entry
	whole    bool                     // states is the whole catalog, whatever the index holds
	ops      []Op                     // after position
}

// Op is part of journal.Replayer.
func (r *replayed) Op(number uint64, payload []byte) error {
	r.ops = append(r.ops, Op{number, payload})
	return nil
}

// Commit is part of journal.Replayer.
func (r *replayed) Commit(payload []byte, end journal.Position) error {
	commit := &record.Commit{}
	if err := record.Decode(payload, commit); err != nil {
		return err
	}
	if commit.GetBase().Journal() != r.position {
		if !commit.GetWhole() || commit.GetPosition().GetByte() <= r.position.Byte {
			return nil // The index has this commit, or it follows a damaged one, whose ops are replayed instead.
		}
		r.whole = true
		clear(r.states)
		commit.States = append(commit.States, commit.GetUnchanged()...)
	}
	r.position, r.end, r.lastID = commit.GetPosition().Journal(), end, commit.GetLastId()
	for _, state := range commit.GetStates() {
		r.states[state.GetEntry().GetId()] = state
	}
	for _, id := range commit.GetRemoved() {
		r.states[id] = nil
	}
	r.ops = slices.DeleteFunc(r.ops, func(op Op) bool { return op.Number < r.position.Ops })
	return nil
}

// commit returns what takes an index with the given entries to the last commit's position.
func (r *replayed) commit(indexed []*record.State) *record.Commit {
	for _, state := range indexed {
		if id := state.GetEntry().GetId(); r.whole && r.states[id] == nil {
			r.states[id] = nil
		}
	}
	commit := &record.Commit{Position: record.NewPosition(r.position), LastId: r.lastID}
	for _, id := range slices.Sorted(maps.Keys(r.states)) {
		if state := r.states[id]; state != nil {
			commit.States = append(commit.States, state)
		} else {
			commit.Removed = append(commit.Removed, id)
		}
	}
	return commit
}
