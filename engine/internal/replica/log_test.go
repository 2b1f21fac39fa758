package replica

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

const testBatch = 10 * placeholderScale

// logOf returns a log whose base is batch 1 of term 1, and which then has one batch for each of the given runs. A run's
// term is its id divided by ten, so 21 and 22 are two different runs of term 2.
func logOf(runs ...uint64) *log {
	l := newLog(&Base{Point: &Point{Index: 1, Term: 1, Place: testBatch}})
	for _, run := range runs {
		appendTo(l, run)
	}
	return l
}

func appendTo(l *log, run uint64) {
	l.append(journal.Batch{
		Index: l.last.Index + 1, Term: run / 10, RunID: run, Start: l.last.End, End: l.last.End + testBatch,
	})
}

func termsOf(t *testing.T, l *log) (terms []uint64) {
	for index := l.baseIndex(); index <= l.last.Index; index++ {
		term, err := l.Term(index)
		require.NoError(t, err)
		terms = append(terms, term)
	}
	return terms
}

func TestATruncatedLogForgetsTheTermsOfItsOldTail(t *testing.T) {
	l := logOf(20, 20, 30, 30)
	l.truncate(2)
	appendTo(l, 40)
	require.Equal(t, []uint64{1, 2, 4}, termsOf(t, l))
	require.Nil(t, l.lineage.OfEpoch(3))
	require.EqualValues(t, 2*testBatch, l.at(3).Start)
}

func TestACompactedLogKeepsTheOffsetsOfTheRest(t *testing.T) {
	l := logOf(20, 20, 30, 30)
	l.compact(&Base{Point: pointOf(l.at(3))})
	require.Equal(t, []uint64{2, 3, 3}, termsOf(t, l))
	require.Equal(t, journal.Batch{Index: 5, Term: 3, Start: 4 * testBatch, End: 5 * testBatch}, l.at(5))
	_, err := l.Entries(3, 5, 1000)
	require.ErrorIs(t, err, raft.ErrCompacted)
}

func TestRaftsLimitOnAMessageCountsTheBatchesItDoesNotSee(t *testing.T) {
	l := logOf(20, 20, 20, 20)
	for limit, want := range map[uint64]int{0: 1, 40: 2, 1000: 4} {
		entries, err := l.Entries(2, 6, limit)
		require.NoError(t, err)
		require.Len(t, entries, want)
	}
}

// meetLeader returns what a follower makes of the first message from a leader that has the given log.
func meetLeader(follower *log, committed uint64, leader *log) error {
	g := &Group{node: &Node{}, log: follower, hard: &pb.HardState{Commit: &committed}}
	return g.checkLeader(&pb.Message{Type: pb.MsgApp.Enum()}, &Member{Name: "leader"}, leader.lineage)
}

func TestAFollowerStopsRatherThanDropCommittedBatches(t *testing.T) {
	require.NoError(t, meetLeader(logOf(20, 20), 3, logOf(20, 20, 30)))
	require.ErrorIs(t, meetLeader(logOf(20, 20, 20), 4, logOf(20, 20, 30)), errs.ErrFenced)
	require.ErrorIs(t, meetLeader(logOf(21, 21), 3, logOf(22, 22, 30)), errs.ErrFenced,
		"a restored leader reused a term")
}

func TestAFollowerCopiesATailThatMayHaveBeenAcknowledgedBeforeItDropsIt(t *testing.T) {
	var tail *uncertainTail
	require.ErrorAs(t, meetLeader(logOf(20, 20, 20), 3, logOf(20, 20, 30)), &tail)
	require.EqualValues(t, 4, tail.last.GetIndex())
	require.NoError(t, meetLeader(logOf(20, 20, 30), 3, logOf(20, 20, 40)), "the opening of a term holds no write")
}

func TestARestoredNodeVotesOnlyForALogAsGoodAsTheBest(t *testing.T) {
	g := &Group{node: &Node{}}
	votesFor := func(term, index uint64) bool { return g.mayVoteFor(&pb.Message{LogTerm: &term, Index: &index}) }
	require.True(t, votesFor(1, 1))
	g.node.restored.Store(true)
	require.False(t, votesFor(9, 9), "it has yet to learn which log is the best")
	g.bestLog = &Point{Term: 3, Index: 7}
	require.False(t, votesFor(3, 6))
	require.False(t, votesFor(2, 100))
	require.True(t, votesFor(3, 7))
}
