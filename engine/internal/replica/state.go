package replica

import (
	"errors"
	"io/fs"

	"github.com/cockroachdb/pebble/v2/vfs"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/slotfile"
	"github.com/coppicefs/coppice/internal/errs"
)

// ReadState returns the content of a replica file, which is empty if there is none.
func ReadState(fsys vfs.FS, path string) (*State, error) {
	content, err := slotfile.ReadAll(fsys, path)
	if errors.Is(err, fs.ErrNotExist) {
		return &State{}, nil
	}
	if err != nil {
		return nil, errs.New(errs.ErrFailed, "open the store: %w", err)
	}
	return decodeState(path, content)
}

func decodeState(path string, content []byte) (*State, error) {
	encoded, ok := slotfile.Decode(content)
	if !ok {
		return nil, errs.New(errs.ErrDamaged, "%s is damaged; empty the data directory, and the node rejoins its "+
			"cluster", path)
	}
	state := &State{}
	return state, record.Decode(encoded, state)
}

// WriteState makes a state durable. Its version is the format of its cluster, so that a release which cannot read that
// format refuses the data directory.
func WriteState(fsys vfs.FS, path string, state *State) error {
	state.Version = max(state.GetVersion(), state.GetBase().GetSettings().StoreFormat())
	encoded, err := proto.Marshal(state)
	if err == nil {
		err = slotfile.Write(fsys, path, encoded)
	}
	if err != nil {
		return errs.New(errs.ErrFailed, "write %s: %w", path, err)
	}
	return nil
}

// StoreFormat returns the format that the cluster writes.
func (s *Settings) StoreFormat() uint32 { return max(1, s.GetFormat()) }

// Summary describes a replica that is not running.
type Summary struct {
	State *State
	// Lineage is that of all that its files hold.
	Lineage lineage.Lineage
	// Committed is the offset up to which it knows its log to be committed.
	Committed int64
	// LastCommitRecord is the offset of the last batch that holds a commit record, or zero if none does.
	LastCommitRecord int64
}

// Inspect reads a replica's log, and changes nothing.
func Inspect(state *State, opts journal.Options) (*Summary, error) {
	files, err := journal.OpenCopy(opts)
	if err != nil {
		return nil, err
	}
	defer files.Close()
	base := state.GetBase()
	s := &Summary{State: state, Lineage: base.runs(), Committed: base.GetPoint().GetPlace()}
	if stored := lineage.Lineage(state.GetLineage()); stored.Last().GetEpoch() > s.Lineage.Last().GetEpoch() {
		s.Lineage = stored // It has the ids of any terms whose openings are damaged.
	}
	err = files.Scan(s.Committed, func(b journal.Batch, _ bool) error {
		if uint32(b.Term) > s.Lineage.Last().GetEpoch() {
			s.Lineage = s.Lineage.With(runOf(b))
		}
		if b.HasCommit {
			s.LastCommitRecord = b.Start
		}
		if b.Index <= state.GetCommit() {
			s.Committed = b.End
		}
		return nil
	})
	return s, err
}

// runs returns the lineage up to the base. Of one that release 1 stored, only the last term is known.
func (b *Base) runs() lineage.Lineage {
	runs, point := lineage.Lineage(b.GetLineage()), b.GetPoint()
	if runs.Last().GetEpoch() == uint32(point.GetTerm()) {
		return runs
	}
	return lineage.Lineage{{Epoch: uint32(point.GetTerm()), Start: point.GetPlace() - 1}}
}

// runOf describes the term that a batch opens.
func runOf(opening journal.Batch) *lineage.Run {
	return &lineage.Run{Epoch: uint32(opening.Term), Id: opening.RunID, Start: opening.Start}
}

func pointOf(b journal.Batch) *Point {
	return &Point{Index: b.Index, Term: b.Term, Place: b.End, Ops: b.Ops}
}

// batch has only what the next batch needs of it.
func (p *Point) batch() journal.Batch {
	return journal.Batch{Index: p.GetIndex(), Term: p.GetTerm(), End: p.GetPlace(), Ops: p.GetOps()}
}
