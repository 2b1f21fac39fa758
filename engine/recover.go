package engine

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// recover loads the last commit and replays the ops after it.
func (e *Engine) recover() error {
	e.backlog.init()
	e.trees = tree.NewStore((*dataLog)(e), e.opts.nodeCacheBytes())
	e.catalog.trees = e.trees
	_ = e.dir.ballast.Hold() // a full host disk must not stop a start; writes will ask again

	found, states, err := e.catchUp()
	if errors.Is(err, index.ErrCorrupt) {
		e.opts.Log.Warn("rebuilding the index from the journal", "cause", err)
		if err = e.discardIndex(); err == nil {
			found, states, err = e.catchUp()
		}
	}
	if err != nil {
		return err
	}
	if err := e.load(states); err != nil {
		return err
	}
	if err := e.replay(found); err != nil {
		return err
	}
	for _, d := range e.catalog.byID {
		if d.info.Load().GetName() == "" {
			e.catalog.remove(d)
		}
		e.catalog.markUnswept(d)
	}
	return nil
}

// catchUp opens the index and the journal, and gives the index the commits that it lacks.
func (e *Engine) catchUp() (found *tail, states []*record.State, err error) {
	e.index, err = index.Open(index.Options{
		FS: e.opts.fs, Dir: e.dir.path(indexDir), CacheBytes: e.opts.indexCacheBytes(), Ballast: e.dir.ballast, Log: e.opts.Log,
	})
	if err != nil {
		return nil, nil, err
	}
	applied := e.index.Applied()
	found = &tail{position: applied.GetPosition().Journal(), states: map[uint64]*record.State{}}
	e.journal, err = journal.Open(journal.Options{
		FS: e.opts.fs, Dir: e.dir.path(journalDir), ID: e.dir.id.Journal, SegmentSize: e.dir.id.SegmentSize,
		Reserve: e.dir.reserve, MayGrow: e.dir.ballast.Hold,
	}, found.position, applied.GetEnd().Journal(), found)
	if err != nil {
		return nil, nil, err
	}
	if found.end.Byte > 0 {
		update, err := e.index.Plan(found.commit(), e.trees)
		if err == nil {
			err = update.Apply(found.end)
		}
		if err != nil {
			return nil, nil, err
		}
	}
	err = e.index.States(func(state *record.State) error {
		states = append(states, state)
		return nil
	})
	return found, states, err
}

func (e *Engine) discardIndex() error {
	if e.journal != nil {
		_ = e.journal.Close() // it holds nothing new, and opening it again shows any fault
	}
	if e.index != nil {
		_ = e.index.Close()
	}
	e.journal, e.index = nil, nil
	if err := e.opts.fs.RemoveAll(e.dir.path(indexDir)); err != nil {
		return errs.New(ErrFailed, "remove the damaged index: %w", err)
	}
	return nil
}

func (e *Engine) load(states []*record.State) error {
	for _, state := range states {
		d, err := e.catalog.set(state.GetEntry())
		if err != nil {
			return err
		}
		d.tree, d.totals = e.trees.Open(storedRoot(state)), decodeTotals(state.GetTotals())
	}
	e.catalog.lastID = max(e.catalog.lastID, e.index.Applied().GetLastId())
	return nil
}

func storedRoot(state *record.State) tree.Ref {
	return tree.StoredRef(state.GetRoot().Journal(), state.GetMapped())
}

// replay applies the ops after the last commit. Each builds on those before it, so one that is
// damaged cannot be stepped over.
func (e *Engine) replay(found *tail) error {
	next, total := found.position.Ops, e.journal.Position().Ops
	cause := errs.New(ErrDamaged, "its record in %s does not verify", e.dir.path(journalDir))
	for _, stored := range found.ops {
		if stored.number != next {
			break
		}
		op := &record.Op{}
		err := record.Decode(stored.payload, op)
		if err == nil {
			err = e.catalog.apply(op)
		}
		if errors.Is(err, ErrDamaged) {
			cause = err
			break
		} else if err != nil {
			return err
		}
		next++
	}
	if next >= total {
		return nil
	}
	if !e.opts.Salvage {
		return fmt.Errorf("a synced change cannot be replayed, because %w. Copy the data directory, then "+
			"start with --salvage to drop the last %d changes", cause, total-next)
	}
	e.opts.Log.Warn("salvage dropped the last changes", "count", total-next, "cause", cause)
	return e.commit() // moves the start of replay past the damage
}

// tail is what the journal holds beyond the index.
type tail struct {
	position journal.Position // of the last commit
	end      journal.Position // of that commit's record, if the index lacks it
	lastID   uint64
	states   map[uint64]*record.State // all those commits in one; nil for a removed entry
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
		return nil // the index has it, or it follows a damaged one, whose ops are replayed instead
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

func (t *tail) commit() *record.Commit {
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
