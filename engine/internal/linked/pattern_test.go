package linked

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/filesys"
)

func TestNeighboursAreWantedAfterMissesOfManyFilesAndNotAfterManyMissesOfOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p accessPattern
		for ino := filesys.Ino(2); ino < 10; ino++ {
			for range 20 {
				require.False(t, p.near(ino))
			}
		}
		require.True(t, p.near(10))
	})
}
