package engine

import (
	"cmp"
	"errors"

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
	if states, err = e.indexedStates(); err != nil || found.end.Byte == 0 {
		return found, states, err
	}
	update, err := e.index.Plan(found.commit(states), e.trees)
	if err == nil {
		err = update.Apply(found.end)
	}
	if err == nil {
		states, err = e.indexedStates()
	}
	return found, states, err
}

func (e *Engine) indexedStates() ([]*record.State, error) {
	var states []*record.State
	if err := e.index.States(func(state *record.State) error {
		states = append(states, state)
		return nil
	}); err != nil {
		return nil, err
	}
	return states, nil
}

func (e *Engine) discardIndex() error {
	if e.journal != nil {
		_ = e.journal.Close() // it holds nothing new, and opening it again shows any fault
	}
	if e.index != nil {
		_ = e.index.Close()
	}
	e.journal, e.index = nil, nil
	aside := e.dir.path(indexDir + ".damaged")
	if err := cmp.Or(e.opts.fs.RemoveAll(aside), e.opts.fs.Rename(e.dir.path(indexDir), aside)); err != nil {
		return errs.New(ErrFailed, "move the damaged index aside: %w", err)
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
