package store

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// EntriesPerCommit decides how often a commit repeats the whole catalog, so that rebuilding the index does not depend
// on every commit ever made. It is what that may cost each commit on average. The last commit before a stop does so
// too.
const EntriesPerCommit = 16

// frozen is everything that has changed since the last commit, as it was at one position in the journal.
type frozen struct {
	Changes
	position journal.Position
	ids      []uint64 // of the changed and the removed entries, in order
	covered  work
	written  map[*Account]int64
}

// Commit writes the changed trees to the journal and brings the index up to date. Writers go on meanwhile. A failure
// loses nothing, since the ops are in the journal.
func (s *Store) Commit() error {
	if s.opts.ReadOnly { // Its history would part from the owner's.
		return nil
	}
	s.commitMu.Lock()
	defer s.commitMu.Unlock()
	began := s.opts.Now()
	f := s.freeze()
	if err := s.writeCommit(f); err != nil {
		err = fmt.Errorf("commit: %w", err)
		s.catalog.MarkChanged(f.ids)
		s.backlog.finish(f.covered, err)
		return err
	}
	s.committedAt = began
	for a, written := range f.written {
		a.committed.Store(written)
	}
	s.backlog.finish(f.covered, nil)
	return nil
}

func (s *Store) freeze() *frozen {
	f := &frozen{written: map[*Account]int64{}}
	f.Changes = s.catalog.Freeze(func() journal.Position {
		f.position, f.covered = s.journal.Position(), s.workSoFar()
		for a := range s.allAccounts {
			if written := a.written.Load(); written != a.committed.Load() {
				f.written[a] = written
			}
		}
		return f.position
	})
	f.ids = slices.Clone(f.Removed)
	for _, change := range f.Changed {
		f.ids = append(f.ids, change.State.GetEntry().GetId())
	}
	slices.Sort(f.ids)
	return f
}

func (s *Store) writeCommit(f *frozen) error {
	commit := &record.Commit{
		Version: record.Version, Base: s.index.Applied().GetPosition(), Position: record.NewPosition(f.position),
		LastId: f.LastID, Removed: f.Removed,
	}
	unchanged := len(f.ids) == 0 && f.position.Ops == commit.GetBase().GetOps() &&
		f.covered.bytes == s.backlog.committed.Load().bytes
	isLast := s.life.Err() != nil
	if unchanged && (!isLast || s.partialCommits == 0) {
		return nil
	}
	if err := s.writeNodes(f.Changed); err != nil {
		return err
	}
	for _, change := range f.Changed {
		change.State.Root, change.State.Mapped = record.NewRange(change.Root.Stored()), change.Root.Mapped()
		commit.States = append(commit.States, change.State)
	}
	update, err := s.index.Plan(commit, s.trees)
	if err != nil {
		return err
	}
	if isLast || s.partialCommits >= f.Entries/EntriesPerCommit {
		if err := s.addUnchanged(commit, f.ids); err != nil {
			return err
		}
	}
	end, err := s.appendCommit(commit)
	if err != nil {
		return err
	}
	s.partialCommits++
	if commit.GetWhole() {
		s.partialCommits = 0
	}
	return update.Apply(end)
}

// writeNodes appends the new nodes of the changed trees, in paced pieces.
func (s *Store) writeNodes(changed []Change) error {
	piece := 0
	for _, change := range changed {
		err := s.trees.Write(change.Root, func(node []byte) (journal.Range, error) {
			piece += len(node)
			if piece > pacedBytes {
				piece = len(node)
				if err := s.paceCommit(); err != nil {
					return journal.Range{}, err
				}
			}
			return change.Account.putNode(node)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) addUnchanged(commit *record.Commit, changed []uint64) error {
	commit.Whole = true
	return s.index.States(func(state *record.State) error {
		if _, found := slices.BinarySearch(changed, state.GetEntry().GetId()); !found {
			commit.Unchanged = append(commit.Unchanged, state)
		}
		return nil
	})
}

// appendCommit returns once the record is durable.
func (s *Store) appendCommit(commit *record.Commit) (journal.Position, error) {
	payload, err := proto.Marshal(commit)
	if err != nil {
		return journal.Position{}, err
	}
	_, end, err := s.journal.Append(journal.Commit, journal.Maintenance, appendNonce(payload))
	if err != nil {
		return journal.Position{}, err
	}
	return end, s.journal.SyncAll()
}
