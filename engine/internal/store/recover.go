package store

import (
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// recover loads the last commit and replays the ops after it.
func (s *Store) recover() error {
	s.rewindWaitingTenants()
	if !s.dir.used && s.dir.needsEncryption() {
		if err := s.dir.encrypt(&s.opts); err != nil {
			return err
		}
	}
	if !s.dir.runBegun {
		s.dir.lastEpoch = s.lastEpoch()
	}
	_ = s.dir.ballast.Hold() // A full host disk must not stop a start, and writes will try again.

	found, states, err := s.catchUp()
	if errors.Is(err, index.ErrCorrupt) {
		s.opts.Log.Warn("rebuilding the index from the bucket and the journal", "cause", err)
		if err = s.discardIndex(); err == nil {
			found, states, err = s.catchUp()
		}
	}
	if err != nil {
		return err
	}
	if err := s.beginRun(); err != nil {
		return err
	}
	s.runs = s.dir.lineage()
	return s.loadCatalog(found, states)
}

// loadCatalog gives the catalog the index's states, and the ops that follow them.
func (s *Store) loadCatalog(found *replayed, states []*record.State) error {
	s.committedAt = s.Flushed().Time
	applied := s.index.Applied()
	err := s.catalog.Load(&Recovered{
		States: states, Committed: found.position, LastID: applied.GetLastId(), Ops: found.ops,
		JournalDir: s.dir.path(journalDir), JournalStart: s.dir.id.Start, LeftCluster: s.dir.cluster != nil,
	})
	if err == nil {
		s.sizeCaches(true)
	}
	return err
}

// catchUp opens the index and the journal, and gives the index the commits that it lacks.
func (s *Store) catchUp() (found *replayed, states []*record.State, err error) {
	if err := s.openIndex(); err != nil {
		return nil, nil, err
	}
	found, known, err := s.startOfReplay()
	if err != nil {
		return nil, nil, err
	}
	if known.Byte < s.dir.synced.Byte {
		known = s.dir.synced
	}
	opts := s.dir.journalOptions()
	opts.GapsBefore = s.Flushed().Position.Byte
	if s.deposed || s.InFolder() && !s.opts.Salvage {
		opts.GapsBefore = known.Byte // A gap after the last flush then shows as a journal that starts too late.
	}
	s.journal, err = journal.Open(opts, found.position, known, found)
	if err != nil {
		return nil, nil, err
	}
	if err := s.findLostSegments(); err != nil {
		return nil, nil, err
	}
	if !s.deposed && !s.journalMeetsBucket() {
		return nil, nil, errs.New(errs.ErrDamaged, "%s starts later than %s ends; restore the missing journal files, "+
			"or the bucket's latest objects", s.dir.path(journalDir), s.opts.BucketName)
	}
	if err := s.applyCommits(found); err != nil {
		return nil, nil, err
	}
	states, err = s.indexedStates()
	return found, states, err
}

func (s *Store) openIndex() (err error) {
	s.index, err = index.Open(index.Options{
		FS: s.opts.FS, Dir: s.dir.path(indexDir), CacheBytes: s.opts.indexCacheBytes(), Ballast: s.dir.ballast,
		Log: s.opts.Log, Cipher: s.dir.indexCipher(),
	})
	return err
}

// journalMeetsBucket reports whether the journal holds everything that the bucket lacks.
func (s *Store) journalMeetsBucket() bool {
	return s.journal.Floor() <= max(s.Flushed().Position.Byte, s.dir.id.Start)
}

// startOfReplay returns the commit to read the journal from, and how far that was surely durable. It is
// the index's, or for an empty index the bucket's.
func (s *Store) startOfReplay() (*replayed, journal.Position, error) {
	applied, flushed := s.index.Applied(), s.Flushed()
	t := &replayed{position: applied.GetPosition().Journal(), states: map[uint64]*record.State{}}
	if applied.GetPosition() != nil {
		// Such an index has lost a write, and the journal may no longer reach back to its position.
		if t.position.Byte < flushed.Position.Byte && s.group == nil {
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

// applyCommits gives the index the commits that a replay has found.
func (s *Store) applyCommits(found *replayed) (err error) {
	var indexed []*record.State
	if found.whole {
		indexed, err = s.indexedStates()
	}
	if err != nil || found.end.Byte == 0 {
		return err
	}
	commit, end := found.commit(indexed), found.end
	if s.index.Applied().GetPosition() == nil {
		return s.index.Seed(commit, end)
	}
	update, err := s.index.Plan(commit, s.trees)
	if err != nil {
		return err
	}
	return update.Apply(end)
}

func (s *Store) indexedStates() ([]*record.State, error) {
	var states []*record.State
	if err := s.index.States(func(state *record.State) error {
		states = append(states, state)
		return nil
	}); err != nil {
		return nil, err
	}
	return states, nil
}

func (s *Store) discardIndex() error {
	if s.journal != nil {
		_ = s.journal.Close() // It holds nothing new, and opening it again shows any fault.
	}
	if s.index != nil {
		_ = s.index.Close()
	}
	s.journal, s.index = nil, nil
	aside := s.dir.path(damagedIndexDir)
	if err := s.opts.FS.RemoveAll(aside); err != nil {
		return errs.New(errs.ErrFailed, "delete the index that was found damaged earlier: %w", err)
	}
	if err := s.opts.FS.Rename(s.dir.path(indexDir), aside); err != nil {
		return errs.New(errs.ErrFailed, "move the damaged index aside: %w", err)
	}
	return nil
}
