package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyASmallHeapMayTriple(t *testing.T) {
	for live, want := range map[uint64]int{0: 200, 32 << 20: 200, 64 << 20: 100, 128 << 20: 50, 64 << 30: 50} {
		require.Equal(t, want, heapGrowthPercent(live), "%d bytes", live)
	}
}
