package engine

import (
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// tail is what the journal holds beyond the index.
type tail struct {
	position journal.Position // of the last commit
	end      journal.Position // of that commit's record, if the index lacks it
	lastID   uint64
	states   map[uint64]*record.State // all those commits in one; nil for a removed entry
	whole    bool                     // states is the whole catalog, whatever the index holds
	ops      []storedOp               // after position
}

type storedOp struct {
	number  uint64
	payload []byte
}

// Op is part of journal.Replayer.
func (t *tail) Op(number uint64, payload []byte) error {
	t.ops = append(t.ops, storedOp{number, payload})
	return nil
}

// Commit is part of journal.Replayer.
func (t *tail) Commit(payload []byte, end journal.Position) error {
	commit := &record.Commit{}
	if err := record.Decode(payload, commit); err != nil {
		return err
	}
	if commit.GetBase().Journal() != t.position {
		if !commit.GetWhole() || commit.GetPosition().GetByte() <= t.position.Byte {
			return nil // the index has it, or it follows a damaged one, whose ops are replayed instead
		}
		t.whole = true
		clear(t.states)
		commit.States = append(commit.States, commit.GetUnchanged()...)
	}
	t.position, t.end, t.lastID = commit.GetPosition().Journal(), end, commit.GetLastId()
	for _, state := range commit.GetStates() {
		t.states[state.GetEntry().GetId()] = state
	}
	for _, id := range commit.GetRemoved() {
		t.states[id] = nil
	}
	t.ops = slices.DeleteFunc(t.ops, func(op storedOp) bool { return op.number < t.position.Ops })
	return nil
}

// commit returns what takes an index with the given entries to the tail's position.
func (t *tail) commit(indexed []*record.State) *record.Commit {
	for _, state := range indexed {
		if id := state.GetEntry().GetId(); t.whole && t.states[id] == nil {
			t.states[id] = nil
		}
	}
	commit := &record.Commit{Position: record.NewPosition(t.position), LastId: t.lastID}
	for _, id := range slices.Sorted(maps.Keys(t.states)) {
		if state := t.states[id]; state != nil {
			commit.States = append(commit.States, state)
		} else {
			commit.Removed = append(commit.Removed, id)
		}
	}
	return commit
}
