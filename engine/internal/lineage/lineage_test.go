package lineage

import (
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
