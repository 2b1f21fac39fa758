package engine

import (
	"cmp"
	"errors"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// recover loads the last commit and replays the ops after it.
func (e *Engine) recover() error {
	if !e.dir.runBegun {
		e.dir.lastEpoch = e.lastEpoch()
	}
	e.trees = tree.NewStore((*dataLog)(e), e.opts.nodeCacheBytes())
	_ = e.dir.ballast.Hold() // a full host disk must not stop a start; writes will ask again

	found, states, err := e.catchUp()
	if errors.Is(err, index.ErrCorrupt) {
		e.opts.Log.Warn("rebuilding the index from the bucket and the journal", "cause", err)
		if err = e.discardIndex(); err == nil {
			found, states, err = e.catchUp()
		}
	}
	if err != nil {
		return err
	}
	if err := e.beginRun(); err != nil {
		return err
	}
	return e.resumeFrom(found, states)
}

// resumeFrom builds the catalog from the index's states, and the ops that follow them.
func (e *Engine) resumeFrom(found *tail, states []*record.State) error {
	e.account = e.catalog.start(e.trees)
	e.committedAt = e.flushed().Time
	if err := e.load(states); err != nil {
		return err
	}
	if err := e.replay(found); err != nil {
		return err
	}
	for _, d := range e.catalog.byID {
		if d.info.Load().GetName() == "" && !e.catalog.isImageCopy(d) {
			e.catalog.remove(d)
		}
		if e.catalog.markUnswept(d); d.ready() != nil {
			wake(e.cleaner.wanted)
		}
	}
	e.fitHost(true)
	return nil
}

// catchUp opens the index and the journal, and gives the index the commits that it lacks.
func (e *Engine) catchUp() (found *tail, states []*record.State, err error) {
	if err := e.openIndex(); err != nil {
		return nil, nil, err
	}
	found, known, err := e.startOfTail()
	if err != nil {
		return nil, nil, err
	}
	if known.Byte < e.dir.synced.Byte {
		known = e.dir.synced
	}
	e.journal, err = journal.Open(e.dir.journalOptions(), found.position, known, found)
	if err != nil {
		return nil, nil, err
	}
	if !e.deposed && !e.journalMeetsBucket() {
		return nil, nil, errs.New(ErrDamaged, "%s starts later than %s ends; restore the missing journal files, or the bucket's latest objects",
			e.dir.path(journalDir), e.opts.BucketName)
	}
	if err := e.absorb(found); err != nil {
		return nil, nil, err
	}
	states, err = e.indexedStates()
	return found, states, err
}

func (e *Engine) openIndex() (err error) {
	e.index, err = index.Open(index.Options{
		FS: e.opts.fs, Dir: e.dir.path(indexDir), CacheBytes: e.opts.indexCacheBytes(), Ballast: e.dir.ballast, Log: e.opts.Log,
	})
	return err
}

// journalMeetsBucket reports whether the journal holds everything that the bucket lacks.
func (e *Engine) journalMeetsBucket() bool {
	return e.journal.Floor() <= max(e.flushed().Position.Byte, e.dir.id.Start)
}

// startOfTail returns the commit to read the journal from, and how far that was surely durable. It is
// the index's, or for an empty index the bucket's.
func (e *Engine) startOfTail() (*tail, journal.Position, error) {
	applied, flushed := e.index.Applied(), e.flushed()
	t := &tail{position: applied.GetPosition().Journal(), states: map[uint64]*record.State{}}
	if applied.GetPosition() != nil {
		if t.position.Byte < flushed.Position.Byte && e.group == nil { // it lost a write, and the journal may no longer reach back to it
			return nil, t.end, fmt.Errorf("%w: it is older than the bucket", index.ErrCorrupt)
		}
		return t, applied.GetEnd().Journal(), nil
	}
	t.position, t.end, t.lastID = flushed.Position, flushed.End, flushed.LastID
	for id, encoded := range flushed.States {
		t.states[id] = &record.State{}
		if err := record.Decode([]byte(encoded), t.states[id]); err != nil {
			return nil, t.end, err
		}
	}
	return t, t.end, nil
}

// absorb gives the index a tail's commits.
func (e *Engine) absorb(found *tail) (err error) {
	var indexed []*record.State
	if found.whole {
		indexed, err = e.indexedStates()
	}
	if err != nil || found.end.Byte == 0 {
		return err
	}
	commit, end := found.commit(indexed), found.end
	if e.index.Applied().GetPosition() == nil {
		return e.index.Seed(commit, end)
	}
	update, err := e.index.Plan(commit, e.trees)
	if err != nil {
		return err
	}
	return update.Apply(end)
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
	flushed, applied := e.flushed(), e.index.Applied().GetPosition().GetByte()
	for _, state := range states {
		d, err := e.catalog.set(state.GetEntry())
		if err != nil {
			return err
		}
		d.tree, d.totals, d.deferred = e.trees.Open(storedRoot(state)), decodeTotals(state.GetTotals()), state.GetDeferred()
		if flushed.Homes[d.account.id.Home()].Behind || applied > flushed.Position.Byte && !encodes(flushed.States[d.id()], state) {
			d.lastWrite.Store(applied)
		}
	}
	e.catalog.lastID = max(e.catalog.lastID, e.index.Applied().GetLastId())
	return nil
}

// encodes overlooks what is known of an entry's sessions, which is no write to it.
func encodes(encoded string, state *record.State) bool {
	decoded := &record.State{}
	err := record.Decode([]byte(encoded), decoded)
	decoded.Resume = state.GetResume()
	return err == nil && proto.Equal(decoded, state)
}

func storedRoot(state *record.State) tree.Ref {
	return tree.StoredRef(state.GetRoot().Journal(), state.GetMapped())
}
