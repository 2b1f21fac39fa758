// Package indextest commits trees to a real index, with a journal that is only a slice of bytes. It lets the tests of
// the index, and of the packages that read one, do without an engine.
package indextest

import (
	"log/slog"
	"math"
	"sort"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

const epoch = 1

// Store is a journal, the trees in it, and their index. Its methods fail the test on any error.
type Store struct {
	Index *index.Index
	Trees *tree.Store
	// Cold makes nodes behave as if only the bucket had them: a read that may not wait fails.
	Cold bool

	t       testing.TB
	fs      vfs.FS
	journal []byte
}

// New returns an empty Store, which is closed when the test ends.
func New(t testing.TB) *Store {
	s := &Store{t: t, fs: vfs.NewMem()}
	s.Trees = tree.NewStore(s, 64<<20)
	s.open()
	t.Cleanup(func() { require.NoError(t, s.Index.Close()) })
	return s
}

func (s *Store) open() {
	var err error
	s.Index, err = index.Open(index.Options{
		FS: s.fs, Dir: "index", CacheBytes: 8 << 20, Ballast: &index.Ballast{FS: s.fs},
		Log: slog.New(slog.DiscardHandler),
	})
	require.NoError(s.t, err)
}

// Reopen closes the index and opens it again.
func (s *Store) Reopen() {
	require.NoError(s.t, s.Index.Close())
	s.open()
}

// Append adds bytes to the journal.
func (s *Store) Append(p []byte) journal.Range {
	r := journal.Range{Addr: journal.Addr{Epoch: epoch, Offset: int64(len(s.journal))}, Len: int64(len(p))}
	s.journal = append(s.journal, p...)
	return r
}

// End returns the end of the journal. A position counts a real journal's framing, which addresses do not.
func (s *Store) End() journal.Position {
	position := func(i int) journal.Position { return journal.Position{Epoch: epoch, Byte: int64(i)} }
	return position(sort.Search(math.MaxInt32, func(i int) bool {
		return position(i).Addr().Offset >= int64(len(s.journal))
	}))
}

// Read fills p from the journal.
func (s *Store) Read(_ record.Lane, p []byte, addr journal.Addr) error {
	copy(p, s.journal[addr.Offset:])
	return nil
}

// ReadNode is part of tree.Source.
func (s *Store) ReadNode(p []byte, addr journal.Addr, wait bool) error {
	if s.Cold && !wait {
		return errs.ErrCold
	}
	return s.Read(record.Nodes, p, addr)
}

// Put appends data to the journal, and points a key of the tree at it.
func (s *Store) Put(t *tree.Tree, key string, data []byte) journal.Range {
	r := s.Append(data)
	s.Point(t, key, r)
	return r
}

// Point points a key of the tree at bytes that the journal already has.
func (s *Store) Point(t *tree.Tree, key string, data journal.Range) {
	var batch tree.Batch
	batch.Put(tree.Item{Key: []byte(key), Data: data})
	require.NoError(s.t, t.Prepare(batch))
	t.Apply(batch)
}

// Commit gives the index the present state of some trees, by catalog id. A nil tree removes its entry.
func (s *Store) Commit(trees map[uint64]*tree.Tree) {
	commit := &record.Commit{Position: record.NewPosition(s.End())}
	for id, t := range trees {
		if t == nil {
			commit.Removed = append(commit.Removed, id)
			continue
		}
		root := t.Freeze()
		require.NoError(s.t, s.Trees.Write(root, func(node []byte) (journal.Range, error) {
			return s.Append(node), nil
		}))
		commit.States = append(commit.States, &record.State{
			Version: record.Version, Entry: &record.Entry{Id: id}, Root: record.NewRange(root.Stored()),
			Mapped: root.Mapped(),
		})
	}
	update, err := s.Index.Plan(commit, s.Trees)
	require.NoError(s.t, err)
	s.Append([]byte("the commit record"))
	require.NoError(s.t, update.Apply(s.End()))
}

// Snapshot returns the index as of the last commit. The caller closes the snapshot.
func (s *Store) Snapshot() *index.Snapshot {
	snapshot, err := s.Index.Snapshot()
	require.NoError(s.t, err)
	return snapshot
}
