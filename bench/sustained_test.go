package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAStallCountsForAsLongAsItLasted(t *testing.T) {
	const log = "1000, 100, 1, 0, 0\n4000, 20, 1, 0, 0\n5000, 500, 1, 0, 0\n"
	require.InDelta(t, 40, meanRate(log, 0, 4), 0.001)
	require.InDelta(t, 260, meanRate(log, 3, 5), 0.001)
}
