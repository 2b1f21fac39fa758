package slotfile

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"github.com/stretchr/testify/require"
)

const path = "/file"

func read(t *testing.T, fsys vfs.FS) string {
	content, err := ReadAll(fsys, path)
	require.NoError(t, err)
	record, ok := Decode(content)
	require.True(t, ok)
	return string(record)
}

func TestPowerLossDuringARewriteLeavesTheOldRecordOrTheNew(t *testing.T) {
	before, after := strings.Repeat("a", 15_000), strings.Repeat("b", 9000)
	mem, rng := vfs.NewCrashableMem(), rand.New(rand.NewPCG(1, 0))
	require.NoError(t, Write(mem, path, []byte(before)))
	seen := map[string]bool{}
	crashAtEachStep := errorfs.InjectorFunc(func(errorfs.Op) error {
		for range 20 {
			seen[read(t, mem.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 50, RNG: rng}))] = true
		}
		return nil
	})
	require.NoError(t, Write(errorfs.Wrap(mem, crashAtEachStep), path, []byte(after)))
	require.Equal(t, map[string]bool{before: true, after: true}, seen)
	require.Equal(t, after, read(t, mem.CrashClone(vfs.CrashCloneCfg{})))
}

func TestEitherSlotIsEnough(t *testing.T) {
	mem := vfs.NewMem()
	require.NoError(t, Write(mem, path, []byte("record")))
	for _, damaged := range [][]int{{0}, {1}, {0, 1}} {
		content, err := ReadAll(mem, path)
		require.NoError(t, err)
		for _, slot := range damaged {
			content[slot*slotSize+headerSize] ^= 1
		}
		record, ok := Decode(content)
		require.Equal(t, len(damaged) == 1, ok)
		require.Equal(t, ok, string(record) == "record")
	}
}

func TestARecordThatDoesNotFitChangesNothing(t *testing.T) {
	mem := vfs.NewMem()
	require.NoError(t, Write(mem, path, []byte("record")))
	require.Error(t, Write(mem, path, make([]byte, slotSize)))
	require.Equal(t, "record", read(t, mem))
}
