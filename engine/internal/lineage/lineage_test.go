package lineage

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTwoRestoresOfOneBackupAgreeOnlyUpToTheBackup(t *testing.T) {
	backup := Lineage{}.With(&Run{Id: 1, Epoch: 1})
	a, b := backup.With(&Run{Id: 2, Epoch: 2, Start: 100}), backup.With(&Run{Id: 3, Epoch: 2, Start: 100})
	require.Equal(t, Same, Compare(a, b, 100))
	require.Equal(t, Different, Compare(a, b, 101))
	require.Equal(t, Different, Compare(a, backup, 101))
}

func TestARunReplacesThoseWhoseBytesItOverwrites(t *testing.T) {
	first, lost, next := &Run{Id: 1, Epoch: 1}, &Run{Id: 2, Epoch: 2, Start: 100}, &Run{Id: 3, Epoch: 3, Start: 80}
	before := Lineage{first, lost}
	require.Equal(t, Lineage{first, next}, before.With(next))
	require.Same(t, lost, before.Last(), "the earlier lineage is not changed")
}

func TestPlacesBeforeTheOldestKeptRunAreUnknown(t *testing.T) {
	var l Lineage
	for i := range maxRuns + 1 {
		l = l.With(&Run{Id: NewID(), Epoch: uint32(i), Start: int64(100 * i)})
	}
	require.Equal(t, Unknown, Compare(l, l, 100))
	require.Equal(t, Same, Compare(l, l, 101))
}

func TestARunWithNoIDIsKnownByItsEpoch(t *testing.T) {
	require.True(t, (&Run{Epoch: 1}).Is(&Run{Id: 5, Epoch: 1}))
	require.False(t, (&Run{Epoch: 1}).Is(&Run{Id: 5, Epoch: 2}))
}

func TestAnEpochsWitnessIsItsOwnRunOrElseALaterOne(t *testing.T) {
	l := Lineage{{Epoch: 2}, {Id: 9, Epoch: 3}, {Epoch: 4}, {Id: 7, Epoch: 6}, {Epoch: 7}}
	for epoch, id := range map[uint32]uint64{1: 9, 2: 9, 3: 9, 4: 7, 5: 7, 6: 7} {
		require.Equal(t, id, l.Witness(epoch).GetId(), "epoch %d", epoch)
	}
	require.Nil(t, l.Witness(7))
	require.Nil(t, l.Witness(8))
}

func TestAForgottenEpochSeldomChangesItsWitness(t *testing.T) {
	const runs = 2000
	rng := rand.New(rand.NewPCG(1, 0))
	var l Lineage
	witnesses := map[*Run]bool{}
	for i := range runs {
		l = l.With(&Run{Id: rng.Uint64(), Epoch: uint32(1 + i), Start: int64(100 * i)})
		require.Contains(t, l, l.Witness(1))
		witnesses[l.Witness(1)] = true
	}
	require.Less(t, len(witnesses), runs/20)
}
