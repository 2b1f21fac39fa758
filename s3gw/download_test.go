package s3gw

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/semaphore"
)

func TestTheFirstDownloadsLeaveLargeBuffersForLaterOnes(t *testing.T) {
	g := &gateway{downloads: semaphore.NewWeighted(downloadBytes)}
	var counts []int64
	for range 14 {
		counts = append(counts, g.takeLargeBuffers(1<<30))
	}
	require.Equal(t, []int64{8, 6, 4, 3, 2, 2, 1, 1, 1, 1, 1, 1, 1, 0}, counts)
}
